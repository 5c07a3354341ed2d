"""Gathers and scatters."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Namespace, alias, along, normalise, normalise_all, op, spread
from onnx2jax.core.derivatives import jvp_of
from onnx2jax.core.dtypes import int64, is_float, is_integer, require_same_type
from onnx2jax.core.labels import Along, Axes, leading, working_across
from onnx2jax.core.rounding import divide_exactly
from onnx2jax.core.tagged import Permutable
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import (
    AsIs,
    InconclusiveDimensionOperation,
    is_static,
    is_symbolic,
    rank_of,
    to_namespace,
)
from onnx2jax.errors import InvalidInput, InvalidModel

Index = tuple[Array, ...]

# Each reduction as a method of JAX's `.at[]`, and as a NumPy function.
_SCATTERS = {
    "add": ("add", np.add),
    "mul": ("multiply", np.multiply),
    "max": ("max", np.maximum),
    "min": ("min", np.minimum),
}


def checked(xp: Namespace, ctx: Context, indices: Array, size: int) -> Array:
    """Indices as a tensor of `xp`. Static ones are always checked, and traced ones on request."""
    if not is_integer(indices.dtype):
        raise InvalidModel(f"indices must be integers, not {indices.dtype}")
    if is_static(indices) and indices.dtype != object and not is_symbolic(size):
        if (outside := indices[(indices < -size) | (indices >= size)]).size:
            raise InvalidInput(f"index {outside[0]} is out of range for an axis of {size}")
    elif ctx.checks_values and xp is not np:
        indices = to_namespace(xp, indices)
        within = (indices >= -size) & (indices < size)
        ctx.require(within, f"an index is out of range for an axis of {size}")
    return to_namespace(xp, indices)


def _take(xp: Namespace, x: Array, index: Index) -> Array:
    """Past the end, floats become NaN: JAX's default, the nearest item, would look like an answer."""
    if xp is np:
        return x[index]
    if not x.size:
        return jnp.zeros((*jnp.broadcast_shapes(*(i.shape for i in index)), *x.shape[len(index) :]), x.dtype)
    return jnp.asarray(x).at[index].get(mode="fill")


def gather_axes(call: Call, axis: int) -> Axes:
    """For an operator whose second input picks slices of its first."""
    data, picks = range(rank_of(call.args[0])), [f"index {i}" for i in range(rank_of(call.args[1]))]
    axis = normalise(axis, len(data))
    return Axes([data, picks], [[*data[:axis], *picks, *data[axis + 1 :]]])


@op("Gather", axes=lambda call: gather_axes(call, call.get("axis")), moves=("x",), positions=("indices",))
def gather(xp: Namespace, ctx: Context, x: Array, indices: AsIs[Array], *, axis: int = 0) -> Array:
    axis = normalise(axis, x.ndim)
    if is_static(indices) and indices.dtype == object and xp is np:
        raise InconclusiveDimensionOperation("an index is symbolic")
    if is_static(indices) and not indices.ndim and indices.dtype != object:
        return x[along(axis, int(checked(np, ctx, indices, x.shape[axis])))]
    indices = checked(xp, ctx, indices, x.shape[axis])
    if not x.size:
        return xp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return np.take(x, indices, axis) if xp is np else jnp.take(x, indices, axis, mode="fill")


def _element_index(xp: Namespace, ctx: Context, x: Array, indices: Array, axis: int) -> Index:
    axis = normalise(axis, x.ndim)
    sizes = [pair for other, pair in enumerate(zip(indices.shape, x.shape, strict=False)) if other != axis]
    if indices.ndim != x.ndim or any(not is_symbolic(a, b) and a > b for a, b in sizes):
        raise InvalidInput("indices must have the data's rank, and be no larger along the other axes")
    chosen = checked(xp, ctx, indices, x.shape[axis])
    grids = (spread(xp.arange(size, dtype=chosen.dtype), i, x.ndim) for i, size in enumerate(indices.shape))
    return tuple(chosen if other == axis else grid for other, grid in enumerate(grids))


def _first_only(call: Call) -> set[int]:
    """The axes along which fixed indices have one item. It meets the data's first, and does not broadcast."""
    indices = call.given("indices")
    sizes = indices.shape if isinstance(indices, Permutable) else ()
    return {axis for axis, size in enumerate(sizes) if size == 1}


def _gather_elements_axes(call: Call) -> Axes:
    labels = range(call.rank("indices"))
    unknown = {normalise(call.get("axis"), len(labels))} | _first_only(call)
    return Axes([[None if label in unknown else label for label in labels], labels], [labels])


class _AlongIndices(Along):
    def __call__(self, call: Call) -> Axes | None:
        return working_across(call, self.chosen(call) | _first_only(call), "indices", "updates")


@op("GatherElements", axes=_gather_elements_axes, moves=("x",), positions=("indices",))
def gather_elements(xp: Namespace, ctx: Context, x: Array, indices: AsIs[Array], *, axis: int = 0) -> Array:
    return _take(xp, x, _element_index(xp, ctx, x, indices, axis))


def _tuple_index(xp: Namespace, ctx: Context, x: Array, indices: Array, batch_dims: int = 0) -> Index:
    depth = indices.shape[-1]
    if batch_dims + depth > x.ndim or not 0 <= batch_dims < indices.ndim:
        raise InvalidInput(f"indices of depth {depth} do not fit the data's rank")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InvalidInput(f"the data and the indices must agree in their first {batch_dims} axes")
    batch = [spread(xp.arange(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return (*batch, *(checked(xp, ctx, indices[..., i], x.shape[batch_dims + i]) for i in range(depth)))


def _gather_nd_axes(call: Call) -> Axes | None:
    batch, depth, rows = call.get("batch_dims"), call.args[1].shape[-1], range(call.rank("indices") - 1)
    if not isinstance(depth, int):
        return None
    items = [f"item {axis}" for axis in range(batch + depth, call.rank("x"))]
    return Axes([[*rows[:batch], *[None] * depth, *items], rows], [[*rows, *items]])


@op("GatherND", ranks={"indices": at_least(1)}, axes=_gather_nd_axes, moves=("x",), positions=("indices",))
def gather_nd(xp: Namespace, ctx: Context, x: Array, indices: AsIs[Array], *, batch_dims: int = 0) -> Array:
    if not (index := _tuple_index(xp, ctx, x, indices, batch_dims)):
        return xp.broadcast_to(x, (*indices.shape[:-1], *x.shape))
    return _take(xp, x, index)


def _scatter(xp: Namespace, x: Array, index: Index, updates: Array, reduction: str) -> Array:
    if reduction not in ("none", "mean", *_SCATTERS):
        raise InvalidModel(f"there is no reduction {reduction!r}")
    require_same_type(x, updates)
    if not updates.size:
        return x
    if reduction == "mean":
        return _scatter_mean(xp, x, index, updates)
    if xp is np:
        return _scatter_on_host(x, index, updates, reduction)
    places = jnp.asarray(x).at[index]
    if reduction == "none":
        return places.set(updates, mode="drop")
    if x.dtype == np.bool_:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction == "mul" and is_float(x.dtype):
        return x * _products(x, index, updates)
    return getattr(places, _SCATTERS[reduction][0])(updates, mode="drop")


def _scatter_on_host(x: Array, index: Index, updates: Array, reduction: str) -> Array:
    if any(part.dtype == object for part in index):
        raise InconclusiveDimensionOperation("an index is symbolic")
    y = np.array(x, np.result_type(x, updates))
    if reduction == "none":
        y[index] = updates
    else:
        _SCATTERS[reduction][1].at(y, index, updates)
    return y


def _scatter_mean(xp: Namespace, x: Array, index: Index, updates: Array) -> Array:
    """The item in place counts as one of the terms. Integers round down."""
    wide = x.dtype if x.dtype.itemsize >= 4 else np.float32 if is_float(x.dtype) else np.int32
    total = _scatter(xp, x.astype(wide), index, updates.astype(wide), "add")
    count = _scatter(xp, xp.ones(x.shape, wide), index, xp.ones(updates.shape, wide), "add")
    if not is_float(x.dtype):
        return (total // count).astype(x.dtype)
    return (total / count if xp is np else divide_exactly(total, count)).astype(x.dtype)


def _products(x: Array, index: Index, updates: Array) -> Array:
    """The product of the updates at each place. JAX has no gradient for it where indices repeat."""

    @jax.custom_jvp
    def products(factors: Array, index: Index) -> Array:
        return jnp.ones(x.shape, x.dtype).at[index].multiply(factors, mode="drop")

    @jvp_of(products)
    def slope(primals: tuple[Array, Index], tangents: tuple[Array, object]) -> tuple[Array, Array]:
        (factors, index), empty = primals, jnp.zeros(x.shape, x.dtype)
        is_zero = factors == 0
        nonzero = jnp.where(is_zero, 1, factors)
        other_zeros = empty.at[index].add(is_zero.astype(x.dtype))[index] - is_zero
        others = jnp.where(other_zeros > 0, 0, products(nonzero, index)[index] / nonzero)
        return products(factors, index), empty.at[index].add(others * tangents[0], mode="drop")

    return products(updates, index)


@op("ScatterElements", axes=_AlongIndices(), arithmetic="no larger", positions=("indices",))
def scatter_elements(
    xp: Namespace,
    ctx: Context,
    x: Array,
    indices: AsIs[Array],
    updates: Array,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Array:
    if indices.shape != updates.shape:
        raise InvalidInput("indices and updates must have one shape")
    return _scatter(xp, x, _element_index(xp, ctx, x, indices, axis), updates, reduction)


alias("Scatter", scatter_elements)


@op(
    "ScatterND",
    ranks={"indices": at_least(1)},
    axes="its indices can name any item",
    arithmetic="no larger",
    positions=("indices",),
)
def scatter_nd(
    xp: Namespace, ctx: Context, x: Array, indices: AsIs[Array], updates: Array, *, reduction: str = "none"
) -> Array:
    if updates.shape != (expected := (*indices.shape[:-1], *x.shape[indices.shape[-1] :])):
        raise InvalidInput(f"updates must have the shape {list(expected)}")
    if not indices.shape[-1]:
        whole = (xp.zeros(indices.shape[:-1], int),)
        return _scatter(xp, x[None], whole, updates, reduction)[0]
    return _scatter(xp, x, _tuple_index(xp, ctx, x, indices), updates, reduction)


@op("TensorScatter", axes=leading(1, "update", "write_indices"), positions=("write_indices",))
def tensor_scatter(
    ctx: Context,
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    axis = normalise(axis, cache.ndim)
    if mode not in ("linear", "circular") or not axis:
        raise InvalidModel("mode must be linear or circular, and axis cannot be the batch's")
    if update.ndim != cache.ndim:
        raise InvalidInput("the update must have the rank of the cache")
    batch, length = cache.shape[0], cache.shape[axis]
    starts = jnp.zeros(batch, int64()) if write_indices is None else write_indices
    positions = starts[:, None] + jnp.arange(update.shape[axis], dtype=starts.dtype)
    positions = positions % length if mode == "circular" else checked(jnp, ctx, positions, length)
    rows = jnp.moveaxis(cache, axis, 1).at[jnp.arange(batch)[:, None], positions]
    return jnp.moveaxis(rows.set(jnp.moveaxis(update, axis, 1), mode="drop"), 1, axis)


def reversed_within(x: Array, lengths: Array, xp: Namespace = jnp) -> Array:
    """`x[time, batch, ...]`, with the first `lengths[batch]` frames of each sequence reversed."""
    time = xp.arange(x.shape[0])[:, None]
    return x[xp.where(time < lengths, lengths - 1 - time, time), xp.arange(x.shape[1])]


@op("ReverseSequence", axes="each sequence is reversed within a length of its own", moves=("x",))
def reverse_sequence(
    xp: Namespace, ctx: Context, x: Array, lengths: AsIs[Array], *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    axes = normalise_all((time_axis, batch_axis), x.ndim)
    if lengths.shape != (x.shape[batch_axis],):
        raise InvalidInput("there must be one length for each sequence of the batch")
    lengths = checked(xp, ctx, lengths, x.shape[time_axis] + 1)
    return xp.moveaxis(reversed_within(xp.moveaxis(x, axes, (0, 1)), lengths, xp), (0, 1), axes)
