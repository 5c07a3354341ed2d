"""Sizes that depend on values, and what follows along such an axis."""

import numpy as np

from tests.graphs.patterns.layers import batch_norm, convolve
from tests.graphs.patterns.plain import activate
from tests.graphs.patterns.registry import pattern


def _kept_along(builder, x, axis, *, may_be_empty=False):
    """One boolean for each position along an axis."""
    others = [other for other in range(x.rank) if other != axis]
    mask = builder.mask(builder.op("ReduceMean", x, axes=others, keepdims=0) if others else x)
    if may_be_empty:
        return mask
    return builder.op("Or", mask, builder.stored(np.arange(x.shape[axis]) == x.shape[axis] // 2, bool))


def _resized(x, axis):
    return [None if other == axis else size for other, size in enumerate(x.shape)]


def _bound(builder, sized, longest):
    builder.case.bounds[sized.name] = longest + builder.choice(0, 0, 3)


def _along_unknown_axis(builder, x):
    """An operator that must not count the padding. `x` is not empty."""
    axis = x.shape.index(None)
    kind = builder.choice(
        *("reduce", "reduce", "softmax", "count", "gram", "concat", "slice", "pad", "argmax"),
        *("integer mean", "running total", "conv", "batch norm", "activation"),
    )
    if kind == "reduce":
        name = builder.choice("ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
        return builder.op(name, x, axes=[axis], keepdims=builder.choice(0, 1))
    if kind == "softmax":
        return builder.op(builder.choice("Softmax", "LogSoftmax"), x, axis=builder.choice(axis, 0))
    if kind == "count":
        return builder.op(
            "Div", x, builder.cast(builder.op("Gather", builder.shape_of(x), builder.ints(axis)))
        )
    if kind == "gram" and x.rank > 1:
        swapped = builder.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return builder.op("Tanh", builder.commuted("MatMul", x, swapped))
    if kind == "concat":
        return builder.op("Concat", x, builder.op("Cos", x), axis=axis)
    if kind == "slice":
        return builder.op("Slice", x, starts=[-2], ends=[2**63 - 1], axes=[axis], shape=x.shape)
    if kind == "pad":
        pads = [int(other == axis) for other in range(x.rank)] * 2
        return builder.op("Pad", x, pads=pads, shape=x.shape)
    if kind == "argmax":
        return builder.cast(builder.op(builder.choice("ArgMax", "ArgMin"), x, axis=axis))
    if kind == "integer mean" and builder.opset >= 11:
        large = builder.op("Mul", builder.cast(builder.op("Mul", x, 3), np.int64), 2**31 + 1)
        with builder.unbounded():
            mean = builder.op("ReduceMean", large, axes=[axis])
        return builder.cast(builder.op("Mod", mean, 7))
    if kind == "running total" and builder.opset >= 11 and x.dtype == np.float32:
        return builder.op("CumSum", x, builder.literal(axis, np.int64), reverse=builder.choice(0, 1))
    if kind == "conv" and x.rank > 2 and x.shape[1]:
        return convolve(builder, x, builder.choice("Conv", "Conv", "ConvTranspose"))
    if kind == "batch norm" and x.rank > 1 and x.shape[1]:
        return batch_norm(builder, x)
    return activate(builder, x)


def _follow(builder, x):
    for _ in range(builder.choice(1, 2, 2, 3)):
        if None in x.shape:
            x = _along_unknown_axis(builder, x)
    return x


@pattern(frequency=2)
def compress(builder):
    x = builder.operand()
    axis, may_be_empty = builder.random.randrange(x.rank), builder.chance(0.2)
    mask = _kept_along(builder, x, axis, may_be_empty=may_be_empty)
    if not may_be_empty:
        kept = builder.op("Compress", x, mask, axis=axis, shape=_resized(x, axis))
        _bound(builder, kept, x.shape[axis])
        return _follow(builder, kept)
    with builder.unbounded():  # few operators are defined on an empty tensor
        kept = builder.op("Compress", x, mask, axis=axis, shape=_resized(x, axis))
        _bound(builder, kept, x.shape[axis])
        activated = activate(builder, kept)
    return builder.op("ReduceSum", activated, axes=[axis])


@pattern()
def gather_non_zero(builder):
    x = builder.operand()
    axis = builder.random.randrange(x.rank)
    found = builder.op("NonZero", _kept_along(builder, x, axis), shape=[1, None])
    _bound(builder, found, x.shape[axis])
    return _follow(builder, builder.op("Gather", x, builder.op("Squeeze", found, axes=[0]), axis=axis))


@pattern(since=10)
def slice_by_count(builder):
    x = builder.operand()
    axis = builder.random.randrange(x.rank)
    mask = builder.op("Greater", builder.partner(x) if builder.chance(0.3) else x, 0)
    count = builder.op("ReduceSum", builder.reshape(builder.cast(mask, np.int64), -1), axes=[0])
    start, end = builder.op("Mod", count, x.shape[axis]), builder.ints(x.shape[axis])
    if builder.chance(0.5):
        start, end = builder.ints(0), builder.op("Add", start, 1)
    kept = builder.op("Slice", x, start, end, builder.ints(axis), shape=_resized(x, axis))
    _bound(builder, kept, x.shape[axis])
    return _follow(builder, kept)
