"""Convolutions, batch norms, projections and their quantised forms."""

import math

import numpy as np

from tests.graphs.patterns.plain import LAST_SIZE, activate
from tests.graphs.patterns.registry import pattern


def convolve(builder, x, kind="Conv", kernel_of=None):
    """Dense, grouped or depthwise. `kernel_of` makes the kernel from its shape and its number of terms."""
    channels, spatial = x.shape[1], x.rank - 2
    group = builder.choice(1, 1, channels, 2 if channels % 2 == 0 else 1)
    features = group * builder.choice(1, 2) if group > 1 else builder.choice(channels, 2, 4)
    window = [builder.choice(1, 2, 3, 3) for _ in range(spatial)]
    strides = [builder.choice(1, 1, 2) for _ in range(spatial)]
    if kind == "Conv":
        shape = (features, channels // group, *window)
        dilations = [builder.choice(1, 1, 1, 2) for _ in range(spatial)]
        reaches = [(taps - 1) * dilation for taps, dilation in zip(window, dilations, strict=True)]
        before = [builder.choice(reach // 2, reach) for reach in reaches]
        pads = before + [reach - first for reach, first in zip(reaches, before, strict=True)]
    else:
        shape, dilations = (channels, features // group, *window), None
        pads = [builder.choice(0, (taps - 1) // 2) for taps in window] * 2
    kernel = (kernel_of or builder.weight)(*shape, terms=channels // group * math.prod(window))
    bias = [builder.weight(features)] if builder.chance(0.6) else []
    geometry = {"group": group, "strides": strides, "pads": pads, "dilations": dilations}
    return builder.op(kind, x, kernel, *bias, kernel_shape=window, **geometry)


def batch_norm(builder, x):
    channels = x.shape[1]
    gain, offset, mean = (builder.weight(channels) for _ in range(3))
    operands = x, gain, offset, mean, builder.weight(channels, positive=True)
    epsilon = builder.choice(None, 1e-3, 0.1)
    if builder.opset >= 14 and builder.chance(0.4):
        # ONNX Runtime writes the running statistics over the stored ones, so nothing may share those.
        statistics = builder.stored(np.zeros(channels)), builder.stored(np.ones(channels))
        return builder.op(
            "BatchNormalization", *operands[:3], *statistics, epsilon=0.1, training_mode=1, count=3
        )[0]
    return builder.op("BatchNormalization", *operands, epsilon=epsilon)


@pattern(frequency=3)
def conv_and_batch_norm(builder):
    x = builder.operand(ranks=(3, 4), known=slice(1, None))
    y = convolve(builder, x)
    for _ in range(builder.choice(0, 1, 1, 1, 2)):
        y = batch_norm(builder, y)
    if builder.chance(0.5):
        y = activate(builder, y)
    return builder.op("Add", y, x) if y.size and y.shape == x.shape and builder.chance(0.7) else y


@pattern()
def transposed_conv(builder):
    y = convolve(builder, builder.operand(ranks=(3, 4)), "ConvTranspose")
    return batch_norm(builder, y) if builder.chance(0.6) else y


@pattern()
def pooling(builder):
    x = builder.operand(ranks=(3, 4))
    kind = builder.choice("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if kind.startswith("Global"):
        pooled = builder.op(kind, x)
        return builder.op("Mul", x, builder.op("Sigmoid", pooled))
    spatial = x.rank - 2
    strides = [builder.choice(1, 2)] * spatial
    return builder.op(kind, x, kernel_shape=[3] * spatial, strides=strides, pads=[1] * 2 * spatial)


@pattern(frequency=2)
def projections(builder):
    """Several matrices on one input, of which some may be the same, or computed from a weight."""
    x = builder.operand(known=LAST_SIZE)
    depth, results = x.shape[-1], []
    for _ in range(builder.choice(2, 2, 3)):
        width = builder.choice(depth, 4, 4, 1)
        if builder.chance(0.2):
            matrix = builder.op("Transpose", builder.weight(width, depth, terms=depth), perm=[1, 0])
        else:
            matrix = builder.weight(depth, width, terms=depth)
        y = builder.op("MatMul", x, matrix)
        results.append(builder.commuted("Add", y, builder.weight(width)) if builder.chance(0.4) else y)
    return results


def _round_trip(builder, x):
    dtype = builder.choice(np.uint8, np.int8)
    step = builder.choice(0.011, 0.037)  # the smaller one saturates
    zero_point = builder.choice(0, 3) + (128 if dtype == np.uint8 else 0)
    scale, zero = builder.literal(step, np.float32), builder.literal(zero_point, dtype)
    codes = builder.op("QuantizeLinear", x, scale, zero)
    with builder.exact():
        y = builder.op("DequantizeLinear", codes, scale, zero)

    def straight_through():
        start, rounded = builder.anchor(x), builder.anchor(y)
        in_range = builder.op("Less", builder.op("Abs", builder.op("Sub", start, rounded)), step / 2 + 1e-6)
        return builder.op("Add", rounded, builder.op("Where", in_range, builder.op("Sub", x, start), 0))

    builder.stand_in(y, straight_through)
    return y


def _dequantised_weight(builder, shape, terms, axis):
    # Seven bits: ONNX Runtime's own integer products saturate beyond that on some processors.
    codes = builder.stored(builder.data.randint(-63, 64, shape, dtype=np.int64), np.int8)
    scales = (shape[axis],) if builder.opset >= 13 and builder.chance(0.6) else ()
    scale = builder.stored(builder.data.uniform(0.02, 0.04, scales) / math.sqrt(terms), np.float32)
    zero = [builder.stored(builder.data.randint(-2, 3, scales, dtype=np.int64), np.int8)]
    zero = zero if builder.chance(0.7) else []
    return builder.op("DequantizeLinear", codes, scale, *zero, axis=axis if scales else None)


@pattern(since=10, frequency=2)
def quantised_layer(builder):
    kind = builder.choice("Conv", "MatMul", "Gemm")
    x = builder.operand(ranks={"Conv": (3, 4), "MatMul": (2, 3, 4), "Gemm": (2,)}[kind])
    depth, is_half = x.shape[-1], x.dtype == np.float16
    x = builder.cast(x, np.float32) if is_half else x
    x = _round_trip(builder, x) if builder.chance(0.8) else x
    with builder.floats(np.float32):
        if kind == "Conv":
            y = convolve(
                builder, x, "Conv", lambda *shape, terms: _dequantised_weight(builder, shape, terms, 0)
            )
        elif kind == "MatMul":
            y = builder.op(
                "MatMul", x, _dequantised_weight(builder, (depth, 4), depth, builder.usually(1, 0))
            )
        else:
            matrix = _dequantised_weight(builder, (4, depth), depth, builder.usually(0, 1))
            factors = {"alpha": builder.usually(None, 0.5), "beta": builder.usually(None, 2.0)}
            y = builder.op("Gemm", x, matrix, builder.weight(4), transB=1, **factors)
    y = _round_trip(builder, y) if builder.chance(0.5) else y
    return builder.cast(y) if is_half else y
