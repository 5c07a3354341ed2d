"""The operators that passes add for a list which a loop reads or fills, as one tensor of rows."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Namespace, normalise, op, values
from onnx2jax.core.labels import NO_TENSORS, Axes
from onnx2jax.core.registry import INTERNAL
from onnx2jax.core.tagged import LoopIndex, untagged
from onnx2jax.core.values import AsIs, NeedsHost, NeedsValue, PreferStatic, Shaped, Static, is_static
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.ops.tensor.sequences import Tensors, concat_from_sequence, sequence_at

_MOST_TRACED_ITEMS = 256  # each is a result of the program


@op("PositionWithin", domain=INTERNAL, integers=("position",), axes=NO_TENSORS, positions=("position",))
def position_within(xp: Namespace, position: PreferStatic[Array | LoopIndex], length: Static[int]) -> Array:
    """A position in a sequence. If a loop's counter may take it past the end, the trips run one by one."""
    ends = [position.first, position.last] if isinstance(position, LoopIndex) else [position]
    known = [end.item() for end in ends if is_static(end)]
    fits = values.is_symbolic(length, *known) or (length and all(-length <= end < length for end in known))
    if not fits and is_static(position):
        raise InvalidInput(f"position {known[0]} is out of range for a sequence of {length}")
    if not fits:
        raise NeedsValue(position, "its position may be out of range")
    return untagged(position).reshape(())


@op("Appended", domain=INTERNAL, axes=NO_TENSORS)
def appended(ctx: Context, rows: AsIs[Array | Tensors], sequence: AsIs[Tensors]) -> Tensors:
    """A sequence with what a loop has added to it, which comes stacked if the loop was a scan."""
    if not isinstance(sequence, tuple):
        raise InvalidModel("a loop appends to something that is not a sequence")
    if isinstance(rows, tuple):
        return (*sequence, *rows)
    if not ctx.on_host and not values.surely_at_most(rows.shape[0], _MOST_TRACED_ITEMS):
        raise NeedsHost("it makes a long sequence")
    if values.is_symbolic(rows.shape[0]):
        raise NeedsHost("the length of its sequence is symbolic")
    items = jnp.unstack(rows) if values.is_tracer(rows) else map(np.asarray, np.asarray(rows))
    return (*sequence, *items)


@op("RowCount", domain=INTERNAL, axes=NO_TENSORS)
def row_count(xp: Namespace, rows: Shaped[Array | Tensors]) -> Array:
    """SequenceLength of what a loop has collected."""
    return values.sizes_array(len(rows) if isinstance(rows, tuple) else rows.shape[0])


@op("RowAt", domain=INTERNAL, integers=("position",), axes=NO_TENSORS, positions=("position",))
def row_at(xp: Namespace, ctx: Context, rows: AsIs[Array | Tensors], position: PreferStatic[Array]) -> Array:
    """SequenceAt of what a loop has collected."""
    if isinstance(rows, tuple) or rows.shape[0] == 0:
        return sequence_at(xp, ctx, tuple(rows), position)
    return gather(xp, ctx, values.to_namespace(xp, rows), position.reshape(()))


def _join_axes(call: Call) -> Axes | None:
    if not call.get("new_axis"):
        return None
    first, *others = labels = range(call.rank("rows"))
    others.insert(normalise(call.get("axis"), len(labels)), first)
    return Axes([labels], [others])


@op("JoinRows", domain=INTERNAL, axes=_join_axes)
def join_rows(
    xp: Namespace, ctx: Context, rows: AsIs[Array | Tensors], *, axis: int, new_axis: int = 0
) -> Array:
    """ConcatFromSequence of what a loop has collected."""
    if isinstance(rows, tuple) or rows.shape[0] == 0:
        return concat_from_sequence(xp, ctx, tuple(rows), axis=axis, new_axis=new_axis)
    axis = normalise(axis, rows.ndim if new_axis else rows.ndim - 1)
    y = xp.moveaxis(values.to_namespace(xp, rows), 0, axis)
    return (
        y if new_axis else y.reshape(*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :])
    )
