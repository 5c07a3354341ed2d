"""Sequences of tensors that have a time axis: how exporters spell `chunk`, `unbind` and `stack`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx2jax.core import Call, normalise
from onnx2jax.core.values import is_static
from onnx2jax.ops.tensor import indexing, sequences, shape, stacked_rows
from onnx2jax.pulse.dispatch import op, rule, with_running
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Sizes, Stacked, StreamValue, Timed


def stack(step: Step, call: Call, items: Sequence[StreamValue], axis: int) -> StreamValue:
    rows = [op(step, call, shape.unsqueeze, x, axes=[axis]) for x in items]
    return op(step, call, shape.concat, *rows, axis=axis)


@rule(sequences.sequence_construct)
@with_running(sequences.sequence_construct)
def construct(step: Step, call: Call) -> StreamValue:
    return tuple(call.args)


@rule(stacked_rows.row_at, stacked_rows.row_count)
@rule(sequences.sequence_at, sequences.sequence_insert, sequences.sequence_erase, sequences.sequence_length)
@with_running(sequences.sequence_insert)
def by_position(step: Step, call: Call) -> StreamValue:
    """The operator runs on a sequence of the items' numbers, which says where each goes."""
    sequence, *rest = call.args
    added, rest = (rest[:1], rest[1:]) if call.op.function is sequences.sequence_insert else ([], rest)
    rows = sequence.frames if isinstance(sequence, Stacked) else sequence
    if isinstance(rows, Timed) and not added and call.op.function is not sequences.sequence_erase:
        if not rest:
            return op(step, call, indexing.gather, op(step, call, shape.shape_of, rows), np.array(0))
        return op(step, call, indexing.gather, rows, op(step, call, shape.reshape, *rest, shape=[]))
    if not isinstance(sequence, tuple) or not all(x is None or is_static(x) for x in rest):
        return None
    items = [*sequence, *added]
    numbers = [np.array(index) for index in range(len(items))]
    (y,) = call(tuple(numbers[: len(sequence)]), *numbers[len(sequence) :])
    if call.op.function in (sequences.sequence_length, stacked_rows.row_count):
        return y
    return tuple(items[int(index)] for index in y) if isinstance(y, tuple) else items[int(y)]


@rule(sequences.split_to_sequence)
def split(step: Step, call: Call) -> StreamValue:
    x, sizes = call.args[0], call.given("split")
    axis = normalise(call.get("axis"), x.ndim)
    if not isinstance(x, Timed) or axis in x.lengths or isinstance(sizes, Sizes):
        return None
    (parts,) = call(np.arange(x.shape[axis]), axis=0)
    return tuple(op(step, call, indexing.gather, x, part, axis=axis) for part in parts)


@rule(stacked_rows.appended)
@with_running(stacked_rows.appended)
def append(step: Step, call: Call) -> StreamValue:
    rows, sequence = call.args
    if isinstance(sequence, Running) and isinstance(sequence.array, tuple):
        sequence = tuple(replace(sequence, array=x, edge=None) for x in sequence.array)
    if not isinstance(sequence, tuple):
        return None
    if isinstance(rows, Running):
        rows = [op(step, call, indexing.gather, rows, np.array(row)) for row in range(rows.shape[0])]
    if not isinstance(rows, Timed):
        return (*sequence, *rows)
    before = [op(step, call, shape.unsqueeze, x, axes=[0]) for x in sequence]
    return Stacked(op(step, call, shape.concat, *before, rows, axis=0) if before else step.as_signal(rows))


@rule(sequences.concat_from_sequence, stacked_rows.join_rows)
def join(step: Step, call: Call) -> StreamValue:
    (items,), axis, stacks = call.args, call.get("axis"), call.get("new_axis")
    if not isinstance(items, Stacked | Timed):
        return stack(step, call, items, axis) if stacks else op(step, call, shape.concat, *items, axis=axis)
    x = items.frames if isinstance(items, Stacked) else items
    axis = normalise(axis, x.ndim if stacks else x.ndim - 1)
    y = op(step, call, shape.transpose, x, perm=[*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
    if stacks:
        return y
    return op(step, call, shape.reshape, y, np.array([*y.shape[:axis], -1, *y.shape[axis + 2 :]]))
