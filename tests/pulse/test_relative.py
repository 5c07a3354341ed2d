"""Transformer-XL's relative positions: scores by distance, which are moved to their keys."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, streamable
from tests.support import assert_close, ints, normal

START = (
    POSITIONS
    + """nv = Unsqueeze(n, v0) column = Unsqueeze(at, v1) gap = Sub(column, at) ge = GreaterOrEqual(gap, low)
    le = LessOrEqual(gap, high) mask = And(ge, le) k = Reshape(x, heads) q = Transpose<perm=[0,1,3,2]>(k) """
)
CENTRED = "first = Sub(centre, nv) stop = Add(middle, nv) rows = Slice(table, first, stop, v2) "
LAST = "first = Neg(nv) rows = Slice(table, first, end, v2) "
WAVES = "f = Cast<to=1>(apart) angles = Mul(f, speeds) rows = Sin(angles) "
COMPUTED = "top = Sub(n, s1) bottom = Neg(n) apart = Range(top, bottom, down) " + WAVES
LOOKED_UP = """top = Sub(n, s1) bottom = Neg(n) apart = Range(top, bottom, down) i = Add(apart, middle)
    rows = Gather<axis=2>(table, i) """
HALVES = """up = Cast<to=1>(at) angles = Mul(up, speeds) rising = Sin(angles)
    back = Slice(rising, m1, start, v2, m1) other = Cos(angles)
    ahead = Slice(other, v1, end, v2) rows = Concat<axis=2>(back, ahead) """
SCORED = "by_distance = MatMul(q, rows) "
TURN = """tall = Concat<axis=0>(v1, v2, m1, nv) turned = Reshape(padded, tall)
    dropped = Slice(turned, v1, end, v2) like = Shape(by_distance) shifted = Reshape(dropped, like) """
NEMO = "padded = Pad(by_distance, before) " + TURN + "bias = Slice(shifted, v0, nv, v3)"
ESPNET = (
    """thin = Concat<axis=0>(v1, v2, nv, v1) zeros = ConstantOfShape(thin)
    padded = Concat<axis=-1>(zeros, by_distance) """
    + TURN
    + """scaled = Div(shifted, scale) width = Shape<start=3>(scaled) half = Div(width, s2)
    count = Add(half, s1) bias = Slice(scaled, v0, count, v3)"""
)
FLAT = """padded = Pad(by_distance, after) flat = Flatten<axis=2>(padded) skip = Sub(nv, s1)
    rest = Slice(flat, skip, end, v1) width = Add(skip, nv) used = Mul(width, nv)
    cut = Slice(rest, v0, used, v1) wide = Concat<axis=0>(v1, v2, nv, width) shifted = Reshape(cut, wide)
    bias = Gather<axis=3>(shifted, at)"""
PICKED = """top_row = Sub(n, s1) falling = Range(top_row, down, down) tall = Unsqueeze(falling, v1)
    sum = Add(tall, at) square = Concat<axis=0>(v1, v2, nv, nv) places = Expand(sum, square)
    bias = GatherElements<axis=3>(by_distance, places)"""
ONE_AMISS = PICKED.replace(
    "sum = Add(tall, at)",
    "plain = Add(tall, at) e = Equal(gap, amiss) c = Cast<to=7>(e) sum = Add(plain, c)",
)
SKEW = "padded = Pad(by_distance, before) " + TURN + "bias = Identity(shifted)"
ATTEND = """ scores = MatMul(q, k) both = Add(scores, bias) hidden = Where(mask, zero, never)
    kept = Add(both, hidden) weights = Softmax(kept) y = MatMul(weights, q)"""


def relative(rows, shift, low=-2, high=3, attend=ATTEND, **changed):
    values = {
        "low": np.array(low),
        "high": np.array(high),
        "heads": ints(1, 2, 2, -1),
        "table": normal(2, 2, 47),
        "centre": ints(24),
        "middle": ints(23),
        "speeds": normal(2, 2, 1),
        "start": ints(1 - 2**63),
        "down": np.array(-1),
        "scale": np.float32(2),
        "before": ints(0, 0, 0, 1, 0, 0, 0, 0),
        "after": ints(0, 0, 0, 0, 0, 0, 0, 1),
    }
    return streamable(START + rows + SCORED + shift + attend, x="float[1,4,T]", **values | changed)


@pytest.mark.parametrize(
    ("rows", "shift", "low", "high", "size"),
    [
        (CENTRED, NEMO, -2, 3, 4),
        (CENTRED, ESPNET, 0, 99, 5),
        (HALVES, FLAT, -1, 2, 1),
        (COMPUTED, PICKED, -1, 2, 3),
        (LAST, SKEW, 0, 5, 4),
        (LOOKED_UP, NEMO, -1, 2, 4),
    ],
    ids=["nemo", "espnet", "flattened", "gathered", "causal", "looked up"],
)
def test_each_spelling_streams(rows, shift, low, high, size):
    assert_streams(relative(rows, shift, low, high), -low, size=size, lengths=(2, 24))


def test_as_the_mask_of_the_attention_operator():
    attend = " hidden = Where(mask, bias, never) y = Attention(q, q, q, hidden)"
    assert_streams(relative(CENTRED, NEMO, attend=attend, opset=23), 2, lengths=[11])


def test_only_a_table_ends_the_stream():
    def longest(rows, **changed):
        stream = onnx2jax.pulsify(onnx2jax.compile(relative(rows, NEMO, **changed)), axis="T", size=2)
        return stream._plan.timeline.longest

    assert (longest(CENTRED), longest(COMPUTED)) == (24, None)
    assert longest(LOOKED_UP, table=normal(2, 2, 9999), middle=ints(4999)) == 5000


def test_gradients_reach_the_table():
    model, x = onnx2jax.compile(relative(CENTRED, NEMO)), normal(1, 4, 7)

    streamed = jax.jit(jax.grad(lambda m: onnx2jax.pulsify(m, axis="T", size=4).scan(x).sum()))(model)

    whole = jax.jit(jax.grad(lambda m: m(x).sum()))(model)
    assert_close(jax.tree.leaves(streamed), jax.tree.leaves(whole), atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "shift", "reason"),
    [
        (COMPUTED, ONE_AMISS, "the only rule for that is a shift"),
        (LAST, SKEW, "right only for earlier keys"),
        (CENTRED, "bias = Slice(by_distance, v0, nv, v3)", "the only rule for that is a shift"),
        (CENTRED, NEMO.replace("v0, nv, v3", "m1, from_end, v3, m1"), "the only rule for that is a shift"),
        ("stop = Add(nv, nv) rows = Slice(table, v1, stop, v2) ", NEMO, "depend on the total length"),
        (COMPUTED.replace("Range(top, bottom, down)", "Range(s1, far, s1)"), NEMO, "on the total length"),
        (COMPUTED.replace("Range(top, bottom, down)", "Range(far, s1, down)"), NEMO, "on the total length"),
    ],
)
def test_what_does_not_come_to_distances_is_refused(rows, shift, reason):
    model = relative("far = Add(n, n) from_end = Sub(m1, nv) " + rows, shift, amiss=np.array(700))
    with pytest.raises(onnx2jax.NotStreamable, match=reason):
        onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=2)
