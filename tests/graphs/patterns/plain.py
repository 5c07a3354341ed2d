"""Ordinary operators, which stand between the other patterns and carry their tags along."""

import numpy as np

from tests.graphs.patterns.registry import pattern

NO_SIZES, LAST_SIZE = slice(0), slice(-1, None)


def activate(builder, x):
    kind = builder.choice("Relu", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Abs", "Neg", "Softplus", "Clip")
    return builder.op(kind, x, min=-0.5, max=1.5) if kind == "Clip" else builder.op(kind, x)


def reduce(builder, x, kinds=("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")):
    axes = {axis % x.rank: axis for axis in (builder.axis(x) for _ in range(builder.choice(1, 1, 2)))}
    return builder.op(builder.choice(*kinds), x, axes=list(axes.values()), keepdims=builder.choice(0, 1))


def transpose(builder, x):
    return builder.op("Transpose", x, perm=builder.random.sample(range(x.rank), x.rank))


@pattern(frequency=3)
def activation(builder):
    return activate(builder, builder.operand(known=NO_SIZES))


@pattern(frequency=3)
def arithmetic(builder):
    x = builder.operand(known=NO_SIZES)
    return builder.commuted(builder.choice("Add", "Sub", "Mul", "Max", "Min"), x, builder.partner(x))


@pattern(frequency=2)
def reduction(builder):
    x = builder.operand(known=NO_SIZES)
    if x.size is None:  # an axis may be empty, and then only a sum is defined
        return reduce(builder, x, ["ReduceSum"])
    if builder.chance(0.2):
        return builder.cast(builder.op("ArgMax", x, axis=builder.axis(x), keepdims=builder.choice(0, 1)))
    return reduce(builder, x)


@pattern(frequency=3)
def transposition(builder):
    return transpose(builder, builder.operand(ranks=(2, 3, 4), known=NO_SIZES))


@pattern(frequency=3)
def rearrangement(builder):
    x = builder.operand()
    axis = builder.axis(x)
    size = x.shape[axis]
    kind = builder.choice("Concat", "Pad", "Gather", *(["Split", "Slice"] if size > 1 else []))
    if kind == "Concat":
        return builder.op("Concat", x, activate(builder, x), axis=axis)
    if kind == "Split":
        return builder.op("Split", x, axis=axis, split=[size // 2, size - size // 2], count=2)
    if kind == "Gather":
        indices = builder.literal(builder.choice(size - 1, [size - 1, 0, 0]), np.int64)
        return builder.op("Gather", x, indices, axis=axis)
    if kind == "Pad":
        pads = [0] * (2 * x.rank)
        pads[axis % x.rank], pads[axis % x.rank + x.rank] = 1, builder.choice(0, 1)
        mode = builder.choice("constant", "edge", "reflect" if size > 1 else "edge")
        return builder.op("Pad", x, pads=pads, mode=mode)
    if builder.opset >= 10 and builder.chance(0.4):
        return builder.op("Slice", x, starts=[-1], ends=[-(2**63)], axes=[axis], steps=[-2])
    return builder.op("Slice", x, starts=[1], ends=[2**63 - 1], axes=[axis])


@pattern()
def shape_arithmetic(builder):
    x = builder.operand(ranks=(2, 3, 4), known=NO_SIZES)
    sizes = builder.shape_of(x)
    first, second = (builder.op("Gather", sizes, builder.ints(axis)) for axis in (0, 1))
    rest = [builder.op("Slice", sizes, starts=[2], ends=[x.rank], axes=[0])] if x.rank > 2 else []
    merged = builder.op("Concat", builder.op("Mul", first, second), *rest, axis=0)
    rows = None if None in x.shape[:2] else x.shape[0] * x.shape[1]
    y = builder.op("Reshape", x, merged, shape=[rows, *x.shape[2:]])
    return builder.op("Div", y, builder.cast(second)) if builder.chance(0.5) else y


@pattern()
def broadcast_product(builder):
    """A product with a constant that is spread over the whole shape, and then a reduction."""
    x = builder.operand(ranks=(2, 3, 4))
    sizes = builder.shape_of(x) if builder.chance(0.6) else builder.ints(*x.shape)
    if builder.chance(0.5):
        factor = builder.filled(sizes, builder.choice(1, 0.5, -3), x.shape)
    else:
        small = builder.literal(1.5) if builder.chance(0.5) else builder.weight(x.shape[-1])
        factor = builder.op("Expand", small, sizes, shape=x.shape)
    if builder.chance(0.25):
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        product = builder.op("MatMul", x, builder.op("Transpose", factor, perm=swapped))
    else:
        product = builder.commuted("Mul", x, factor)
    return reduce(builder, product, ["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax"])


@pattern()
def other_precision(builder):
    """A step in float16 within a float32 graph, or the reverse."""
    x = builder.operand(known=NO_SIZES)
    other = np.float16 if x.dtype == np.float32 else np.float32
    return builder.cast(activate(builder, builder.cast(x, other)))
