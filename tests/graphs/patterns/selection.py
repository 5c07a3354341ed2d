"""Selections whose unselected side is singular, and masked assignment."""

import numpy as np

from tests.graphs.patterns.plain import LAST_SIZE, NO_SIZES, activate
from tests.graphs.patterns.registry import pattern


def _singular(builder, x):
    """Something that is finite and smooth above 0, and is not at 0."""
    kind = builder.choice("Log", "Sqrt", "Reciprocal", "Div", "Pow")
    if kind == "Div":
        y = builder.op("Div", builder.op("Cos", x), x)
    else:
        y = builder.op("Pow", x, -0.5) if kind == "Pow" else builder.op(kind, x)
    return builder.commuted(builder.choice("Mul", "Add"), y, 0.7) if builder.chance(0.5) else y


@pattern(frequency=2)
def singular_where(builder):
    x = builder.operand(known=NO_SIZES)
    for _ in range(builder.choice(1, 1, 2)):
        other = builder.choice(0, x, x) if builder.chance(0.7) else builder.partner(x)
        with builder.unbounded():
            arm = _singular(builder, x)
        if builder.chance(0.5):
            x = builder.op("Where", builder.op("Greater", x, 0.1), arm, other)
        else:
            x = builder.op("Where", builder.op("Less", x, 0.1), other, arm)
    return x


@pattern()
def singular_limit(builder):
    """An infinity that Min, Max or Clip cuts off."""
    size = builder.op(builder.choice("Relu", "Abs"), builder.operand(known=NO_SIZES))
    size = builder.op("Abs", size)  # 1 / -0 is the other infinity, and Relu may give either zero
    kind = builder.choice("Log", "Reciprocal")
    with builder.unbounded():
        arm = builder.op(kind, size)
    if builder.chance(0.4):
        return builder.op("Clip", arm, min=-2.0, max=3.0)
    return builder.commuted("Max", arm, -2) if kind == "Log" else builder.commuted("Min", arm, 3)


@pattern()
def nan_to_number(builder):
    x = builder.operand(known=NO_SIZES)
    shifted = builder.op("Add", x, 0.3)
    with builder.unbounded():
        root = builder.op("Sqrt", shifted)
    undefined = builder.op("IsNaN", root)
    if builder.chance(0.5):
        return builder.op("Where", builder.op("Not", undefined), root, x)
    return builder.op("Where", undefined, 0, root)


@pattern(since=11, frequency=2)
def masked_assignment(builder):
    """y[mask] = f(x[mask]), by items or by rows."""
    x = builder.operand(ranks=(1, 2, 3))
    by_rows = x.rank > 1 and builder.chance(0.4)
    mask = builder.mask(builder.op("ReduceMax", x, axes=[-1], keepdims=0) if by_rows else x)

    def positions():
        found = builder.op("NonZero", mask, shape=[mask.rank, None])
        if builder.chance(0.3):
            builder.case.bounds[found.name] = mask.size
        return builder.op("Transpose", found, perm=[1, 0])

    with builder.unbounded():  # the rewrite needs the indices to itself
        indices = positions()
        row_shape = x.shape[LAST_SIZE] if by_rows else ()
        picked = builder.op("GatherND", x, indices, shape=[None, *row_shape])
        step = builder.choice("activation", "singular", "total", "matrix" if by_rows else "running total")
        if step == "singular":
            updates = builder.op("Log", builder.op("Add", builder.op("Abs", picked), 0.5))
        elif step == "total":
            updates = builder.op("Sub", picked, builder.op("ReduceSum", picked, axes=[0]))
        elif step == "matrix":
            updates = builder.op(
                "MatMul", picked, builder.weight(x.shape[-1], x.shape[-1], terms=x.shape[-1])
            )
        elif step == "running total" and x.dtype == np.float32:
            updates = builder.op("CumSum", picked, builder.literal(0, np.int64))
        else:
            updates = activate(builder, picked)
        indices = positions() if builder.chance(0.5) else indices
    return builder.op("ScatterND", x if builder.chance(0.6) else builder.op("Neg", x), indices, updates)
