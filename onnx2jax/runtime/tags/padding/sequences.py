"""Rules for sequences of padded tensors."""

from typing import cast

import numpy as np

from onnx2jax.core import Call, Value, normalise
from onnx2jax.core.padded import Measured, sized, with_padding
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.sizes import Dim, Size, assumed, equal, varies
from onnx2jax.core.tagged import LoopIndex, Tensor, untagged
from onnx2jax.core.values import is_static, rank_of
from onnx2jax.ops.tensor import sequences, shape, stacked_rows
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.runtime.tags.padding import shapes, slices
from onnx2jax.runtime.tags.padding.base import RULES, NoRule, listed_sizes, require_fixed, rule, run_padded
from onnx2jax.runtime.tags.padding.measures import measured


@rule(shape.identity, sequences.optional, sequences.optional_get_element)
def _identity(call: Call) -> list[Value]:
    return [call.args[0]]


@rule(sequences.optional_has_element)
def _has_element(call: Call) -> list[Value]:
    return [np.array(True)]


@rule(sequences.sequence_at, sequences.sequence_insert, sequences.sequence_erase, sequences.sequence_length)
def _by_position(call: Call) -> list[Value]:
    """These never look inside an item."""
    position = call.given("position")
    if not (position is None or is_static(position)) or isinstance(call.given("tensor"), Measured):
        raise NoRule
    return call()


@rule(sequences.sequence_map)
def _map(call: Call) -> list[Value]:
    return call()


@rule(sequences.split_to_sequence)
def _split(call: Call) -> list[Value]:
    x, split = call.args[0], call.given("split")
    axis = normalise(call.get("axis"), x.ndim)
    if rank_of(split):
        return [tuple(slices.pieces(call, x, listed_sizes(call, "split"), axis))]
    if split is not None and varies(x.shape[axis], size := listed_sizes(call, "split")[0]):
        return [tuple(slices.pieces(call, x, _parts(x.shape[axis], size), axis))]
    require_fixed(x.shape[axis])  # it would decide the length of the sequence
    (parts,) = run_padded(call, with_padding(x))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return [tuple(sized(y, [*before, *y.shape[axis : y.ndim - len(after)], *after]) for y in parts)]


def _parts(length: Dim, size: Dim) -> list[Dim]:
    """For `torch.chunk`, whose parts grow with the length, so that their number stays the same."""
    if not assumed(size > 1):
        raise NoRule
    count = -(-length // size)
    number = count.example if isinstance(count, Size) else count
    if number < 1 or not assumed(equal(count, number)):
        raise NoRule
    return [*[size] * (number - 1), length - size * (number - 1)]


@rule(sequences.concat_from_sequence)
def _concat(call: Call) -> list[Value]:
    items, axis = call.args[0], call.get("axis")
    if call.get("new_axis"):
        axis = normalise(axis, items[0].ndim + 1)
        items = [shapes.reshaped(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in items]
    return [shapes.joined_along(call, items, axis)]


@rule(stacked_rows.position_within)
def _position_within(call: Call) -> list[Value]:
    position, (length,) = call.args[0], listed_sizes(call, "length")
    if isinstance(position, LoopIndex):
        ends = [position.first.item(), *position.true_last]
    else:
        ends = listed_sizes(call, "position") if isinstance(position, Measured) or is_static(position) else []
    if not all(assumed((end >= -length) * (end < length)) for end in ends):
        raise NoRule
    return [untagged(position).reshape(())]


def _rows(call: Call) -> Tensor:
    """A loop's rows as one tensor, which is not empty."""
    rows = call.args[0]
    if isinstance(rows, tuple):
        raise NoRule
    call.ctx.require(rows.shape[0] > 0, "the sequence is empty")
    return rows


@rule(stacked_rows.row_count)
def _row_count(call: Call) -> list[Value]:
    rows = call.args[0]
    return [measured(len(rows) if isinstance(rows, tuple) else rows.shape[0])]


@rule(stacked_rows.row_at)
def _row_at(call: Call) -> list[Value]:
    if isinstance(call.args[0], tuple):
        return _by_position(call)
    (row,) = RULES[gather](Call(BY_FUNCTION[gather], [_rows(call), call.args[1]], {}, call.ctx))
    return [shapes.reshaped(cast(Tensor, row), call.args[0].shape[1:])]


@rule(stacked_rows.appended)
def _appended(call: Call) -> list[Value]:
    rows, sequence = call.args
    if isinstance(rows, tuple):
        return call()
    require_fixed(rows.shape[0])  # it is the length of the sequence
    items = run_padded(call, with_padding(rows), ())[0]
    return [(*sequence, *(sized(item, rows.shape[1:]) for item in items))]


@rule(stacked_rows.join_rows)
def _join_rows(call: Call) -> list[Value]:
    if isinstance(call.args[0], tuple) and call.args[0]:
        return _concat(call)
    (count, *sizes), is_new = _rows(call).shape, call.get("new_axis")
    axis = normalise(call.get("axis"), len(sizes) + bool(is_new))
    (y,) = run_padded(call, with_padding(call.args[0]), axis=axis, new_axis=1)
    y = sized(y, [*sizes[:axis], count, *sizes[axis:]])
    return [y if is_new else shapes.reshaped(y, [*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :]])]
