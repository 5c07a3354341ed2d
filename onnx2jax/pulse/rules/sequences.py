"""Sequences of tensors that have a time axis: how exporters spell `chunk`, `unbind` and `stack`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.values import is_static
from onnx2jax.pulse.dispatch import op, rule, setting
from onnx2jax.pulse.rules.shapes import argument
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Sizes, Stacked, Timed


def stack(step: Step, call: Call, items: Sequence[Any], axis: int) -> Any:
    return op(step, call, "Concat", *(op(step, call, "Unsqueeze", x, axes=[axis]) for x in items), axis=axis)


@rule("SequenceConstruct")
def construct(step: Step, call: Call) -> Any:
    return tuple(call.args)


@rule("SequenceAt", "SequenceInsert", "SequenceErase", "SequenceLength")
def by_position(step: Step, call: Call) -> Any:
    """The operator does its work on the items' numbers."""
    sequence, *rest = call.args
    added, rest = (rest[:1], rest[1:]) if call.op.name == "SequenceInsert" else ([], rest)
    if not isinstance(sequence, tuple) or not all(x is None or is_static(x) for x in rest):
        return None
    items = [*sequence, *added]
    numbers = [np.array(index) for index in range(len(items))]
    (y,) = call(tuple(numbers[: len(sequence)]), *numbers[len(sequence) :])
    if call.op.name == "SequenceLength":
        return y
    return tuple(items[int(index)] for index in y) if isinstance(y, tuple) else items[int(y)]


@rule("SplitToSequence")
def split(step: Step, call: Call) -> Any:
    x, sizes = call.args[0], argument(call, "split")
    axis = normalise(setting(call, "axis"), x.ndim)
    if not isinstance(x, Timed) or axis in x.lengths or isinstance(sizes, Sizes):
        return None
    (parts,) = call(np.arange(x.shape[axis]), axis=0)
    return tuple(op(step, call, "Gather", x, part, axis=axis) for part in parts)


@rule("ConcatFromSequence")
def join(step: Step, call: Call) -> Any:
    (items,), axis = call.args, call.get("axis")
    if not isinstance(items, Stacked):
        return (
            stack(step, call, items, axis)
            if call.get("new_axis")
            else op(step, call, "Concat", *items, axis=axis)
        )
    x = items.frames
    axis = normalise(axis, x.ndim - (not call.get("new_axis")))
    y = op(step, call, "Transpose", x, perm=[*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
    if call.get("new_axis"):
        return y
    return op(step, call, "Reshape", y, np.array([*y.shape[:axis], -1, *y.shape[axis + 2 :]]))
