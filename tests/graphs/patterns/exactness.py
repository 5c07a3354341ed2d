"""Arithmetic whose last bit matters: whole quotients before a rounding, and int64 past 32 bits."""

import numpy as np

from tests.graphs.patterns.plain import NO_SIZES, transpose
from tests.graphs.patterns.registry import pattern

# Times the rounded reciprocal of one of these, some of its multiples fall short of a whole number.
_DIVISORS = (41, 47, 55, 61, 7, 3)


def _whole_numbers(builder, x):
    """From -3 to 3."""
    return builder.op("Floor", builder.op("Add", builder.op("Mul", builder.op("Sin", x), 3), 0.4))


def _step(builder, x):
    kind = builder.choice("Floor", "Ceil", "Cast", "Less", "Greater")
    if kind in ("Floor", "Ceil"):
        return builder.op(kind, x)
    if kind == "Cast":
        return builder.cast(builder.cast(x, builder.choice(np.int32, np.int64)))
    return builder.cast(builder.op(kind, x, builder.choice(1, 2, -1)))


def _pass_on(builder, x):
    """An operator that keeps whole numbers whole."""
    kind = builder.choice(None, "Relu", "Abs", "Max", "Transpose", "ReduceMax", "MaxPool", "Where")
    if kind == "MaxPool" and x.rank > 2 and x.size:
        spatial = x.rank - 2
        return builder.op("MaxPool", x, kernel_shape=[2] * spatial, pads=[1] * spatial + [0] * spatial)
    if kind == "ReduceMax" and x.size and x.rank:
        return builder.op("ReduceMax", x, axes=[builder.axis(x)])
    if kind == "Transpose" and x.rank:
        return transpose(builder, x)
    if kind == "Where":
        return builder.op("Where", builder.op("Greater", x, -1.5), x, 1)
    if kind == "Max":
        return builder.op("Max", x, -1)
    return builder.op(kind, x) if kind in ("Relu", "Abs") else x


@pattern()
def exact_division(builder):
    whole, divisor = _whole_numbers(builder, builder.operand(known=NO_SIZES)), builder.choice(*_DIVISORS)
    with builder.exact():
        quotient = builder.op("Div", builder.op("Mul", whole, divisor), divisor)
    return _step(builder, _pass_on(builder, quotient))


@pattern()
def exact_mean(builder):
    """The mean of many copies of a whole number."""
    whole, copies = _whole_numbers(builder, builder.operand(ranks=(2,))), builder.choice(*_DIVISORS)
    column = builder.op("Unsqueeze", whole, axes=[2])
    if builder.chance(0.5):
        repeated = builder.op("Tile", column, builder.ints(1, 1, copies))
    else:
        repeated = builder.op("Expand", column, builder.ints(1, 1, copies))
    with builder.exact():
        mean = builder.op("ReduceMean", repeated, axes=[2], keepdims=builder.choice(0, 1))
    return _step(builder, _pass_on(builder, mean))


@pattern(since=10, frequency=2)
def wide_integers(builder):
    """A hash that passes 32 bits on its way, and ends small."""
    x = builder.operand(known=NO_SIZES)
    if x.size and builder.chance(0.5):
        ids = builder.input(x.shape, np.int64)
    else:
        ids = builder.cast(builder.op("Mul", builder.op("Abs", builder.op("Sin", x)), 20), np.int64)
    large = builder.commuted("Mul", ids, builder.choice(1103515245, 2**33 + 7))
    for _ in range(builder.choice(0, 1, 1, 2)):
        large = _wide_step(builder, large)
    small = builder.op("Mod", large, builder.choice(7, 13))
    if builder.chance(0.3) and x.size and small.rank < 4:
        return builder.op("Gather", builder.weight(13, 4), small)
    y = builder.op("Mul", builder.cast(small), 0.25)
    return builder.op("Add", x, y) if y.shape == x.shape and x.size else y


def _wide_step(builder, large):
    kind = builder.choice("Add", "Div", "Where", "Max", "Clip", "Transpose", "ReduceSum", "Neg")
    if kind in ("Max", "Clip") and builder.opset >= 12:
        power = builder.op("Pow", builder.op("Mod", large, 100003), 2)
        return (
            builder.op("Max", power, 2**32) if kind == "Max" else builder.op("Clip", power, min=5, max=2**33)
        )
    if kind == "Where":
        quotient = builder.op("Div", large, builder.op("Add", builder.op("Mod", large, 5), 1))
        return builder.op("Where", builder.op("Greater", large, 2**34), quotient, large)
    if kind == "Transpose" and large.size:
        return transpose(builder, large)
    if kind == "ReduceSum":
        return builder.op("ReduceSum", large, axes=[builder.axis(large)])
    if kind == "Neg":
        return builder.op("Neg", large)
    return builder.op("Div" if kind == "Div" else "Add", large, builder.choice(3, 2**32 + 1))
