"""Each family of operators, as one graph with many outputs, under `jax.grad` and `jax.export`."""

import re

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, ints, normal

STORED = {
    "one": ints(1),
    "last": ints(-1),
    "both": ints(2, 3),
    "axis": np.int64(1),
    "step": np.int64(2),
    "half": np.float32(0.5),
    "cube": np.float32(3),
    "channels": 1 + normal(4) ** 2,
    "row": normal(6),
    "scales": np.float32([1, 1, 1.5, 0.5]),
    "size": ints(7, 3),
    "flat": ints(0, -1, 1),
    "rows": ints(0, 24, 6),
    "affine": ints(0, 2, 3),
    "six": ints(6),
    "image": ints(5, 4),
    "block": ints(3, 2),
    "boxes": np.float32([[0.3, 0.6, 4.2, 3.9]]),
    "rois": np.float32([[0, 0, 1, 4, 3]]),
    "first": ints(0),
    "kernel": normal(2, 4, 1, 1),
    "taps": normal(24, 1, 2),
}
# `x` is [batch, 4, 6, 6], `m` is [batch, 24, 6], and every y is an output.
FAMILIES = {
    "elementwise": """y1 = Elu(x) y2 = Selu(x) y3 = Celu(x) y4 = Mish(x) y5 = Gelu<approximate="tanh">(x)
        y6 = Softplus(x) y7 = Pow(x, cube) s = Mul(x, x) y8 = Pow(s, half) y9 = Sqrt(s) y10 = Clip(x, half)
        y11 = Softmax(x) y12 = LogSoftmax<axis=1>(x) y13 = Shrink(x) y14 = PRelu(x, row) y15 = Hardmax(x)""",
    "reductions": """y1 = ReduceL2(x, both) y2 = ReduceLogSumExp(x, one) y3 = ReduceMean(x, first)
        y4 = ReduceProd(x, one) y5 = ReduceMax(x) y6 = CumSum<exclusive=1, reverse=1>(x, axis)
        y7, i = TopK(x, one) y8 = GatherElements<axis=-1>(x, i) y9 = ScatterElements<axis=-1>(x, i, y7)""",
    "pools": """y1 = MaxPool<kernel_shape=[2, 2], dilations=[2, 1], ceil_mode=1, strides=[2, 3]>(x)
        y2 = AveragePool<kernel_shape=[6, 6], pads=[1, 1, 0, 0]>(x) y3 = LpPool<kernel_shape=[1, 2], p=3>(x)
        y4 = GlobalLpPool(x) p, i = MaxPool<kernel_shape=[2, 1], strides=[2, 1]>(x)
        y5 = MaxUnpool<kernel_shape=[2, 1], strides=[2, 1]>(p, i)""",
    "normalisations": """y1 = LayerNormalization(x, row) y2 = InstanceNormalization(x, channels, channels)
        y3 = GroupNormalization<num_groups=2>(x, channels, channels) y4 = LpNormalization(x)
        y5 = MeanVarianceNormalization(x) y6 = LRN<size=3>(x) y7 = RMSNormalization(x, row)
        y8, a, b = BatchNormalization<training_mode=1>(x, channels, channels, channels, channels)""",
    "shapes": """y1 = Flatten<axis=2>(x) y2 = DepthToSpace<blocksize=2>(x) y3 = SpaceToDepth<blocksize=3>(x)
        y4, y5 = Split<axis=1, num_outputs=2>(x) y6 = Concat<axis=0>(x, x) s = Shape(x) y7 = Expand(row, s)
        y8 = Gather<axis=1>(x, both) y9 = Resize<mode="cubic">(x, "", scales) n = Shape<end=2>(x)
        t = Concat<axis=0>(n, size) y10 = Resize(x, "", "", t) u = ScatterElements(s, both, block)
        v = ScatterElements(u, one, last) y11 = Reshape(x, v)""",
    "sampling": """r = Slice(x, first, one, one) q = Slice(r, first, one, last) theta = Reshape(q, affine)
        s = Shape(x) grid = AffineGrid(theta, s) y1 = GridSample<padding_mode="reflection">(x, grid)
        o = Concat<axis=1>(r, r) y2 = DeformConv(x, kernel, o) y3 = Col2Im<strides=[2, 1]>(m, image, block)
        y4 = RoiAlign(x, boxes, first) y5 = MaxRoiPool<pooled_shape=[2, 2]>(x, rois)""",
    "sequences": """s = Reshape(x, flat) y1 = STFT(s, step, row) y2 = DFT(s)
        y3 = Attention<is_causal=1>(x, x, x)
        y4, a = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(m, m, m)
        y5, b = CausalConvWithState<activation="silu">(m, taps) labels = ArgMin<axis=1, keepdims=0>(x)
        y6 = SoftmaxCrossEntropyLoss<ignore_index=0>(x, labels, channels)""",
}


def compiled(family):
    body = f"m = Reshape(x, rows) {FAMILIES[family]}"
    outputs = dict.fromkeys(re.findall(r"\by\d+", body))
    return onnx2jax.compile(graph(body, ", ".join(outputs), opset=27, x="float[B,4,6,6]", **STORED))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_finite_at_zero_and_for_large_inputs(family):
    model = compiled(family)
    gradient = jax.jit(jax.grad(lambda x: sum(jax.numpy.nansum(y) for y in model(x))))
    x = normal(2, 4, 6, 6)
    x[0] = 0

    for scale in (1, 100):
        slope = gradient(scale * x)
        assert np.isfinite(slope).all() and slope.any()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_batch_can_be_symbolic(family):
    model, x = compiled(family), normal(3, 4, 6, 6)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 6, 6"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: tuple(model(x))))(spec)

    assert_close(list(exported.call(x)), list(model(x)))
