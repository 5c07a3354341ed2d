"""Frames that are taken apart from a sequence or assigned to, in a graph or by a loop."""

import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, streamable
from tests.support import assert_close, ints, normal, reference

FRAMES = POSITIONS + "t = Transpose<perm=[2,0,1]>(x) "
EARLIER = "a = Slice(t, v0, m1, v0) "


def case(name, body, delay, size=2, **values):
    return pytest.param(body, delay, size, values, id=name)


def assigning(cut, new, reduction="none"):
    return f"""some = Slice(at, {cut}) i = Unsqueeze(some, v1)
        y = ScatterND<reduction="{reduction}">(t, i, {new})"""


def loop(trips, initial, body, results="y"):
    return f"""{results} = Loop({trips}, yes, {initial})
        <body = step (int64 i, bool go, float[] old) => (bool more, float[] new) {{
        more = Identity(yes) {body} }}>"""


ENDS = [
    case(
        "pre-emphasis",
        """f = Slice(x, v0, v1, v2) a = Slice(x, v1, end, v2) b = Slice(x, v0, m1, v2) d = Sub(a, b)
        y = Concat<axis=2>(f, d)""",
        0,
    ),
    case(
        "several first frames come one by one",
        "f = Slice(x, v0, v3, v2) s = Sin(f) r = Slice(x, v3, end, v2) y = Concat<axis=2>(s, r)",
        0,
        size=1,
    ),
    case(
        "first frames that are mixed wait for each other",
        "f = Slice(x, v0, v3, v2) s = Softmax(f) r = Slice(x, v3, end, v2) y = Concat<axis=2>(s, r)",
        2,
        size=1,
    ),
    case(
        "shifted back, with the last frame changed",
        "r = Slice(x, v1, end, v2) l = Slice(x, m1, end, v2) s = Sin(l) y = Concat<axis=2>(r, s)",
        1,
    ),
    case(
        "reflection spelled out",
        "f = Slice(x, v2, v0, v2, m1) l = Slice(x, m2, m4, v2, m1) y = Concat<axis=2>(f, x, l)",
        2,
    ),
    case("less its third frame", "f = Slice(x, v2, v3, v2) y = Sub(x, f)", 2),
    case(
        "an early frame repeated to the length",
        "f = Slice(x, v3, v4, v2) d = Shape(x) e = Expand(f, d) y = Concat<axis=1>(x, e)",
        2,
    ),
]

SCATTERS = [
    case(
        "to a channel",
        "c = Transpose<perm=[1,0,2]>(x) p = Slice(c, v1, v2, v0) s = Sin(p) y = ScatterND(c, i, s)",
        0,
        i=ints([0]),
    ),
    case("from the frame before", FRAMES + EARLIER + assigning("v1, end", "a", "add"), 0),
    case("from the frame after", FRAMES + "a = Slice(t, v1, end, v0) " + assigning("v0, m1", "a"), 1),
    case(
        "to every other frame",
        FRAMES + "a = Slice(t, v1, end, v0, v2) s = Sin(a) " + assigning("v1, end, v0, v2", "s"),
        0,
    ),
    case("to the first frames", FRAMES + assigning("v0, v3", "new"), 0, new=normal(3, 1, 2)),
    case("to the last frames", FRAMES + "a = Slice(t, v0, v2, v0) " + assigning("m2, end", "a"), 2),
    case(
        "to one channel of later frames, by a grid",
        POSITIONS
        + """c = Squeeze(x, v0) later = Slice(at, v1, end) u = Unsqueeze(later, v1) z = Mul(u, s0)
        i = Concat<axis=1>(z, u) r = Gather(c, s1) a = Slice(r, v0, m1) y = ScatterND(c, i, a)""",
        0,
    ),
    case(
        "to the last frame, by element",
        "y = ScatterElements<axis=2>(x, i, new)",
        1,
        i=np.full((1, 2, 1), -1),
        new=normal(1, 2, 1),
    ),
]

ZEROS = FRAMES + "d = Shape(t) z = ConstantOfShape(d) "
WRITE = " u = Unsqueeze(h, v0) place = Reshape(now, one_place) new = ScatterND(old, place, u)"
COPY = " h = Gather(t, i)" + WRITE
SMOOTH = "now = Add(i, s1) f = Gather(t, now) before = Gather(old, i) s = Add(f, before) h = Sin(s)"
LOOPS = [
    case(
        "writes each frame",
        ZEROS + loop("n", "z", "now = Identity(i) f = Gather(t, i) h = Sin(f)" + WRITE),
        0,
        one_place=ints(1, 1),
    ),
    case(
        "reads what it wrote a trip ago",
        FRAMES + "m = Sub(n, s1) " + loop("m", "t", SMOOTH + WRITE),
        0,
        one_place=ints(1, 1),
    ),
    case(
        "starts from the first frame",
        FRAMES
        + """m = Sub(n, s1) first = Gather(t, s0) list = SequenceConstruct(first)
        last, all = Loop(m, yes, first, list) <body = step (int64 i, bool go, float[] h, seq(float[]) old)
        => (bool more, float[] next, seq(float[]) new) { now = Add(i, s1) f = Gather(t, now)
        s = Sum(h, f, first) next = Sin(s) new = SequenceInsert(old, next) more = Identity(yes) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
        0,
        outputs="y, last",
    ),
    case(
        "appends results of the first frame to a list with the sequence",
        """f = Slice(x, v0, v1, v2) list = SequenceConstruct(x) all = Loop(s2, yes, list)
        <body = step (int64 i, bool go, seq(float[]) old) => (bool more, seq(float[]) new) {
        h = Sin(f) new = SequenceInsert(old, h) more = Identity(yes) }>
        y = ConcatFromSequence<axis=2>(all)""",
        0,
    ),
    case(
        "counts as TensorFlow does",
        FRAMES
        + """narrow = Cast<to=6>(n) total = Cast<to=1>(narrow) any = Less(zero, total)
        k, last, y = Loop("", any, nought, row) <body = step (int64 i, bool go, int32 j, float[] h)
        => (bool more, int32 later, float[] next, float[] out) { f = Gather(t, j) s = Add(h, f) next = Sin(s)
        out = Neg(next) later = Add(j, unit) real = Cast<to=1>(later) more = Less(real, total) }>""",
        0,
        nought=np.int32(0),
        unit=np.int32(1),
    ),
    case(
        "maps as TensorFlow does, with the frames and their count carried",
        FRAMES
        + """count = Cast<to=6>(n) most = Cast<to=7>(count) any = Less(nought, count)
        c, j, k, same, y = Loop(most, any, nought, nought, count, t)
        <body = step (int64 i, bool go, int32 trip, int32 place, int32 total, float[] items)
        => (bool more, int32 trip2, int32 place2, int32 total2, float[] items2, float[] out) {
        trip2 = Add(trip, unit) place2 = Add(place, unit) total2 = Identity(total) items2 = Identity(items)
        u = Unsqueeze(place, v0) g = Gather(items, u) f = Squeeze(g, v0) out = Sin(f)
        a = Less(trip2, total2) b = Less(place2, total2) more = And(a, b) }>""",
        0,
        nought=np.int32(0),
        unit=np.int32(1),
    ),
]


@pytest.mark.parametrize(("body", "delay", "size", "values"), ENDS + SCATTERS + LOOPS)
def test_streams_like_the_whole_sequence(body, delay, size, values):
    assert_streams(streamable(body, **values), delay, size=size, lengths=(4, 5, 12))


def test_closing_flushes_a_loop_that_waited_for_its_first_state():
    body = "f = Gather(t, i) s = Add(old, f) new = Sin(s)"
    model, x = streamable(FRAMES + "h = Gather(t, s3) " + loop("n", "h", body)), normal(1, 2, 6)
    live = onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=1).open()
    live.push(x)
    assert_close([live.close()], reference(model, {"x": x}))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("l = Slice(x, m1, end, v2) y = Concat<axis=2>(l, x)", "first frames need the result"),
        ("l = Slice(x, m1, end, v2) y = Sub(x, l)", "known only when the stream ends"),
        ("f = Slice(x, v0, v8, v2) y = Conv(f, k3)", r"\(Slice\) cannot stream: it has the length baked in"),
        (FRAMES + "l = Slice(t, m1, end, v0) " + assigning("v0, v1", "l"), "first frames need the result"),
        (FRAMES + "h = Div(at, s2) i = Unsqueeze(h, v1) y = ScatterND(t, i, t)", "no rule"),
        (FRAMES + "h = Min(at, far) i = Unsqueeze(h, v1) y = ScatterND(t, i, t)", "no rule"),
        (FRAMES + "h = Add(at, s1) i = Unsqueeze(h, v1) y = ScatterND(t, i, t)", "past the end"),
        (ZEROS + loop("n", "z", "now = Div(i, s2) h = Gather(t, i)" + WRITE), "no rule"),
        (ZEROS + loop("n", "z", "now = Identity(i) j = Sub(i, s1) h = Gather(old, j)" + WRITE), "no rule"),
        (ZEROS + loop("n", "z", "now = Identity(i) h = ReduceSum<keepdims=0>(old, v0)" + WRITE), "no rule"),
        (ZEROS + loop("n", "z", "r = Mod(i, s8) k = Div(r, s7) now = Sub(i, k)" + COPY), "no rule"),
        (ZEROS + loop("n", "z", "now = Gather(table, i)" + COPY), "no rule"),
        (
            ZEROS + loop("n", "z", "now = Identity(i) j = Add(i, s1) h = Gather(old, j)" + WRITE),
            "later frame",
        ),
        (FRAMES + "l = Gather(t, back) " + loop("n", "l", "new = Sin(old)"), "known only when"),
        ("y = ArgMax<axis=2>(x)", "no rule"),
    ],
)
def test_near_misses_are_refused(body, reason):
    model = streamable(
        body, one_place=ints(1, 1), far=np.array(20_000), back=np.array(-1), table=np.arange(50)
    )
    with pytest.raises(onnx2jax.NotStreamable, match=reason):
        onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=2)
