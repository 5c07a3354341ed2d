"""Sequences, which are tuples of tensors, and optionals, which are a value or None."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Context, Namespace, Subgraph, normalise, op, values
from onnx2jax.core.hosting import joined
from onnx2jax.core.labels import NO_TENSORS
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.values import AsIs, PreferStatic, Shaped, Static, is_static, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.control.common import by_itself
from onnx2jax.ops.control.nest import in_nest
from onnx2jax.ops.tensor.indexing import checked
from onnx2jax.ops.tensor.shape import Untagged, pieces

Tensors = tuple[Any, ...]
"""Each is an array, or a padded tensor if the operator has a rule for those."""


def _position(sequence: Tensors, position: int, *, past_end: int = 0) -> int:
    if not isinstance(sequence, tuple):
        raise InvalidModel("the first input must be a sequence")
    if not -len(sequence) <= position < len(sequence) + past_end:
        raise InvalidInput(f"position {position} is out of range for a sequence of {len(sequence)}")
    return position + len(sequence) if position < 0 else position


@op("SequenceEmpty", axes=NO_TENSORS)
def sequence_empty(xp: Namespace, *, dtype: int = 1) -> Tensors:
    return ()


@op("SequenceConstruct", axes=NO_TENSORS)
def sequence_construct(xp: Namespace, *tensors: AsIs[Array | PaddedTensor]) -> Tensors:
    return tensors


@op("SequenceLength", axes=NO_TENSORS)
def sequence_length(xp: Namespace, sequence: Shaped[Tensors]) -> Array:
    return np.array(len(sequence), np.int64)


@op("SequenceAt", integers=("position",), axes=NO_TENSORS, positions=("position",))
def sequence_at(xp: Namespace, ctx: Context, sequence: AsIs[Tensors], position: PreferStatic[Array]) -> Array:
    kinds = set() if is_static(position) else {(x.shape, x.dtype) for x in sequence}
    if len(kinds) == 1 and not values.is_text(sequence[0]):
        index = checked(jnp, ctx, position.reshape(()), len(sequence))
        return jnp.take(jnp.stack(traced(sequence)), index, 0, mode="fill")
    return sequence[_position(sequence, values.static(position).item())]


@op("SequenceInsert", axes=NO_TENSORS)
def sequence_insert(
    xp: Namespace,
    sequence: AsIs[Tensors],
    tensor: AsIs[Array | PaddedTensor],
    position: Static[int] | None = None,
) -> Tensors:
    at = _position(sequence, len(sequence) if position is None else position, past_end=1)
    return (*sequence[:at], tensor, *sequence[at:])


@op("SequenceErase", axes=NO_TENSORS)
def sequence_erase(xp: Namespace, sequence: AsIs[Tensors], position: Static[int] | None = None) -> Tensors:
    at = _position(sequence, -1 if position is None else position)
    return (*sequence[:at], *sequence[at + 1 :])


@op("SplitToSequence", integers=("split",), axes=NO_TENSORS)
def split_to_sequence(
    xp: Namespace, x: Array, split: Static[np.ndarray] | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = normalise(axis, x.ndim)
    if split is not None and split.ndim:
        limits.enforce(split.size, limits.SPLIT_PARTS, "the parts of a SplitToSequence")
        return tuple(pieces(x, split.ravel().tolist(), axis))
    size, length = 1 if split is None else split.item(), x.shape[axis]
    if size < 1:
        raise InvalidInput(f"the parts must be longer than {size}")
    starts = range(0, length, size)
    limits.enforce(len(starts), limits.SPLIT_PARTS, "the parts of a SplitToSequence")
    parts = pieces(x, [min(size, length - start) for start in starts], axis)
    # The standard ignores keepdims once there is a split. ONNX Runtime heeds it for a scalar one, and
    # PyTorch's unbind relies on that. Longer parts, which ONNX Runtime refuses, follow the standard.
    drops_axis = not keepdims and min(size, length) == 1
    return tuple(part.squeeze(axis) if drops_axis else part for part in parts)


@op("ConcatFromSequence", axes=NO_TENSORS)
def concat_from_sequence(
    xp: Namespace, ctx: Context, sequence: AsIs[Tensors], *, axis: int, new_axis: int = 0
) -> Array:
    if not sequence:
        raise InvalidInput("the sequence is empty")
    if ctx.on_host and not any(isinstance(x, jax.core.Tracer) for x in sequence):
        sequence = tuple(map(np.asarray, sequence))  # XLA would compile a program with one argument for each
    xp = np if all(map(is_static, sequence)) else jnp
    join = partial(xp.stack if new_axis else xp.concatenate, axis=axis)
    return joined(ctx, join, sequence) if xp is np else join(traced(sequence))


@op("SequenceMap", axes=NO_TENSORS)
def sequence_map(
    ctx: Context, sequence: AsIs[Tensors], *others: AsIs[Array | PaddedTensor | Tensors], body: Subgraph
) -> list[Tensors]:
    if any(isinstance(other, tuple) and len(other) != len(sequence) for other in others):
        raise InvalidInput("the sequences must be equally long")
    rows = []
    with in_nest(ctx) as history:
        for index, item in enumerate(sequence):
            history.count_trace()
            rest = (other[index] if isinstance(other, tuple) else other for other in others)
            rows.append(body(item, *rest, step=index))
    return [tuple(by_itself(row[index]) for row in rows) for index in range(body.output_count)]


@op("Optional", axes=NO_TENSORS)
def optional(xp: Namespace, value: AsIs[Untagged] | None = None, *, type: object = None) -> Untagged | None:
    return value


@op("OptionalHasElement", axes=NO_TENSORS)
def optional_has_element(xp: Namespace, value: Shaped[Untagged] | None = None) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement", axes=NO_TENSORS)
def optional_get_element(xp: Namespace, value: AsIs[Untagged]) -> Untagged:
    if value is None:
        raise InvalidInput("the optional is empty")
    return value
