"""Arithmetic on the length: the stream is right at every length that it takes, and refuses the others."""

import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_close, ints, normal, reference

LENGTH = "n = Shape<start=2>(x) "
REST = LENGTH + "over = Mod(n, v4) rest = Sub(v4, over) tail = Concat<axis=0>(v1, v2, rest) "
TO_BATCH = LENGTH + (
    """m = Neg(n) rest = Mod(m, v3) after = Add(rest, v3) p = Concat<axis=0>(widths, after) q = Pad(x, p)
    split = Reshape(q, blocks) moved = Transpose<perm=[3,0,1,2]>(split) phases = Reshape(moved, batch) """
)
FROM_BATCH = """ d = Shape<start=2>(c) to = Concat<axis=0>(v3, v2, v2, d) parts = Reshape(c, to)
    back = Transpose<perm=[1,2,3,0]>(parts) whole = Reshape(back, merged) y = Slice(whole, v0, n, v2)"""
BLOCKS = {
    "x": "float[2,2,T]",
    "widths": ints(0, 0, 3, 0, 0),
    "blocks": ints(2, 2, -1, 3),
    "batch": ints(6, 2, -1),
    "merged": ints(2, 2, -1),
}


def case(name, body, delay, **values):
    return pytest.param(body, delay, values, id=name)


def pulsified(model, size=4):
    return onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=size)


@pytest.mark.parametrize(
    ("body", "delay", "values"),
    [
        case(
            "zeros fill the last window",
            REST + "z = ConstantOfShape(tail) c = Cast<to=1>(z) y = Concat<axis=2>(edge, x, c, edge)",
            0,
            edge=normal(1, 2, 2),
        ),
        case(
            "the last frame fills the last window",
            REST + "l = Slice(x, m1, end, v2) e = Expand(l, tail) y = Concat<axis=2>(x, e)",
            0,
        ),
        case(
            "product of sizes",
            """t = Transpose<perm=[0,2,1]>(x) d = Shape<end=2>(t) p = ReduceProd(d) s = Concat<axis=0>(p, v2)
            r = Reshape(t, s) e = Shape(t) y = Reshape(r, e)""",
            0,
            x="float[3,2,T]",
        ),
        case(
            "layer norm as a batch norm of frames",
            LENGTH
            + """t = Transpose<perm=[0,2,1]>(x) m = ReduceMean<keepdims=0>(t, others)
            v = ReduceSumSquare<keepdims=0>(t, others) g = Expand(one, n)
            y = BatchNormalization(t, g, g, m, v)""",
            0,
            others=ints(0, 2),
        ),
        case(
            "at least one window, counted in floats",
            LENGTH
            + """f = Cast<to=1>(n) s = Div(f, four) c = Clip(s, one) w = Ceil(c) m = Mul(w, four)
            r = Sub(m, f) both = Concat<axis=0>(five, r) p = Cast<to=7>(both) y = Pad(x, p)""",
            0,
            four=np.float32(4),
            five=np.zeros(5, np.float32),
        ),
        case(
            "blocks whose size is fixed but for short inputs",
            LENGTH
            + """k = Min(n, v3) d = Concat<axis=0>(v1, v2, k) z = ConstantOfShape(d)
            l = Slice(x, m1, end, v2) e = Expand(l, d) y = Concat<axis=2>(z, x, e)""",
            0,
        ),
        case("space to batch", TO_BATCH + "k = Conv(phases, k3) c = Tanh(k)" + FROM_BATCH, 3, **BLOCKS),
        case(
            "a branch for short inputs",
            LENGTH
            + """short = Less(n, v3) y = If(short) <then_branch = a () => (float[] t) { t = Sin(x) },
            else_branch = b () => (float[] e) { e = Neg(x) }>""",
            0,
        ),
    ],
)
def test_streams_like_the_whole_sequence(body, delay, values):
    assert_streams(streamable(body, **values), delay, lengths=(3, 8, 9, 10, 11, 23))


@pytest.mark.parametrize("least", [9, 400])
def test_lengths_at_which_a_formula_bends_are_refused(least):
    body = LENGTH + "m = Max(n, least) rest = Sub(m, n) p = Concat<axis=0>(five, rest) y = Pad(x, p)"
    stream = assert_streams(streamable(body, least=ints(least), five=ints(0, 0, 0, 0, 0)), lengths=[least])
    with pytest.raises(onnx2jax.InvalidInput, match=f"needs at least {least} frames"):
        stream.scan(normal(1, 2, least - 1))


def cut_to(formula, **values):
    body = f"""{LENGTH} {formula} count = Cast<to=7>(whole) down = Conv<strides=[{values.pop("old")}]>(q, w)
        t = Transpose<perm=[0,2,1]>(down) flat = Reshape(t, m1) y = Slice(flat, v0, count)"""
    return streamable("q = Pad(x, p) " + body, p=ints(0, 0, 0, 0, 0, 441), **values)


@pytest.mark.parametrize(
    ("formula", "in_floats", "sure"),
    [
        (
            "m = Mul(n, up) f = Cast<to=1>(m) share = Div(f, hop) whole = Ceil(share)",
            lambda n: np.ceil((160 * n).astype(np.float32) / np.float32(441)),
            30_000,
        ),
        (
            "f = Cast<to=1>(n) share = Mul(f, ratio) whole = Floor(share)",
            lambda n: np.floor(n.astype(np.float32) * np.float32(160 / 441)),
            2_000,
        ),
    ],
)
def test_a_stream_ends_only_where_floats_round_its_length_rightly(formula, in_floats, sure):
    numbers = {"up": ints(160), "hop": np.float32(441), "ratio": np.float32(160 / 441)}
    model = cut_to(formula, old=441, w=normal(160, 2, 1), **numbers)
    stream = assert_streams(model, size=441, lengths=[441, 1003])
    plan = stream._plan
    lengths = np.concatenate([np.arange(1, 2**20), np.arange(2**20, 2**26, 97)])

    taken = lengths <= plan.timeline.latest_ends[lengths % 441]

    assert taken[:sure].all()
    assert taken[:160_000].mean() > 0.9
    assert np.array_equal(plan.lengths[0].at(lengths[taken]), in_floats(lengths[taken]))
    is_right = plan.lengths[0].at(lengths) == in_floats(lengths)
    x = normal(1, 2, int(lengths[~taken & is_right][0]))
    assert_close([stream.scan(x)], reference(model, {"x": x}))
    with pytest.raises(onnx2jax.InvalidInput, match="off by a frame"):
        stream.output_lengths(int(lengths[~is_right][0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("up", "down"), [(1, 3), (3, 5), (160, 441), (67, 1000)])
@pytest.mark.parametrize(
    ("formula", "in_floats"),
    [
        ("p = Mul(f, ratio) w = Floor(p)", np.floor),
        ("p = Mul(f, ratio) w = Ceil(p)", np.ceil),
        ("p = Mul(f, ratio) m = Neg(p) r = Floor(m) w = Neg(r)", np.ceil),
    ],
)
def test_step_ends_at_no_length_that_floats_round_wrongly(formula, in_floats, up, down, dtype):
    body = f"{LENGTH} f = CastLike(n, ratio) {formula} k = Cast<to=7>(w) y = ConstantOfShape(k)"
    plan = pulsified(streamable(body, ratio=dtype(up / down)), down)._plan
    lengths = np.concatenate([np.arange(1, 2**17), np.arange(2**17, 2**26, 997)])

    taken = lengths <= plan.timeline.latest_ends[lengths % down]

    is_right = plan.lengths[0].at(lengths) == in_floats(lengths.astype(dtype) * dtype(up / down))
    assert is_right[taken].all()
    assert taken[:8000].all() or not is_right[: 2**17].all()


def test_a_long_stream_ends_where_a_scale_errs_to_the_safe_side():
    body = 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, "", scales)'
    stream = pulsified(streamable(body, scales=np.float32([1, 1, 0.6])), 5)
    state = stream.init()
    state["clock"] = state["clock"].at[0].set(100_000)

    assert np.isfinite(stream.step(state, normal(1, 2, 5), valid=0)[1]).all()


def test_a_stream_runs_on_past_a_length_at_which_it_cannot_end():
    body = LENGTH + "f = Cast<to=1>(n) h = Div(f, three) w = Floor(h) k = Cast<to=7>(w) m = Mul(k, v3) "
    model = streamable(body + "y = Slice(x, v0, m, v2)", three=np.float32(3))
    stream, x = pulsified(model, 3), normal(1, 2, 3)
    state = stream.init()
    state["clock"] = state["clock"].at[0].set(3 * 2**24)

    assert np.isfinite(stream.step(state, x)[1]).all()
    assert np.isnan(stream.step(state, x, valid=2)[1]).all()
    with pytest.raises(onnx2jax.InvalidInput, match=r"\(Floor\) rounds a length in floats"):
        stream.scan(np.broadcast_to(np.float32(0), (1, 2, 3 * 2**24 + 3)))
    assert stream.output_lengths(3 * 2**24) == {"y": 3 * 2**24}
    assert_close([stream.scan(x)], reference(model, {"x": x}))


@pytest.mark.parametrize(
    ("body", "values", "reason"),
    [
        (REST + "z = ConstantOfShape(tail) y = Concat<axis=2>(z, x)", {}, "before the sequence"),
        (REST + "y = ConstantOfShape(tail)", {}, "no rule"),
        (REST + "m = Sub(over, v3) y = Slice(x, v0, m, v2)", {}, "does not grow steadily"),  # `:-0` is empty
        (
            LENGTH + "m = Max(n, far) d = Concat<axis=0>(v1, m) y = ConstantOfShape(d)",
            {"far": ints(50_000)},
            "does not grow steadily",
        ),
        (TO_BATCH + "c = Conv<pads=[1,1]>(phases, k5)" + FROM_BATCH, BLOCKS, "multiples of 3"),
        (
            TO_BATCH + "k = Conv(phases, k3) c = Add(k, by_phase)" + FROM_BATCH,
            BLOCKS | {"by_phase": normal(6, 1, 1)},
            "multiples of 3",
        ),
        (TO_BATCH + "y = Sin(q)", BLOCKS, "multiples of 3"),
    ],
)
def test_near_misses_are_refused(body, values, reason):
    with pytest.raises(onnx2jax.NotStreamable, match=reason):
        pulsified(streamable(body, **values))
