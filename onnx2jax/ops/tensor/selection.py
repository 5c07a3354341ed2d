"""NonZero, Compress and Unique: operators whose result's size depends on values.

With a bound they are traced, and give a padded result. Without one they run on the host, between
two stages, where NumPy needs neither a buffer of the largest size nor a program for each size.
"""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import INTERNAL, Array, Context, Namespace, normalise, op
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.labels import FROM_SIZES, SIZED_BY_VALUES
from onnx2jax.core.tagged import Measured, PaddedTensor, Size
from onnx2jax.core.values import AsIs, is_static, is_symbolic, traced
from onnx2jax.errors import InvalidInput, InvalidModel


def _first_true(mask: Array, most: int) -> tuple[Array, Array]:
    """The first `most` positions where a vector is true, then zeros; and how many there are in all."""
    if not mask.size:
        return jnp.zeros(most, int64()), jnp.zeros((), int64())
    seen = jnp.cumsum(mask, dtype=int64())
    slots, positions = jnp.where(mask, seen - 1, most), jnp.arange(mask.size, dtype=seen.dtype)
    return jnp.zeros(most, seen.dtype).at[slots].set(positions, mode="drop"), seen[-1]


def _coordinates(x: Array, most: int) -> tuple[Array, Array]:
    positions, count = _first_true(x.ravel() != 0, most)
    coordinates = []
    for size in reversed(x.shape or (1,)):
        positions, coordinate = jnp.divmod(positions, jax.core.max_dim(size, 1))
        coordinates.append(coordinate)
    return jnp.stack(coordinates[::-1]), count


@op(
    "NonZero",
    bounded=True,
    grows=lambda x: (x.ndim, int(np.count_nonzero(x))) if is_static(x) else (),
    axes=SIZED_BY_VALUES,
    steps=True,
)
def non_zero(xp: Namespace, ctx: Context, x: AsIs[Array]) -> Array | PaddedTensor:
    """A scalar counts as a vector of one item, as in ONNX Runtime."""
    if ctx.bound is None or is_static(x):
        return np.array(np.nonzero(np.atleast_1d(ctx.content(x))), np.int64)
    return ctx.padded(*_coordinates(x, ctx.bound), axis=1)


@op("NonZero", domain=INTERNAL, pads=True, axes=SIZED_BY_VALUES, steps=True)
def mask_indices(
    xp: Namespace, ctx: Context, x: AsIs[Array], twin: AsIs[Array | PaddedTensor] | None = None
) -> Array | PaddedTensor:
    """NonZero, padded to the size of its mask. `twin` is that of a mask with the same share of ones."""
    if is_static(x) or x.size == 0:
        return non_zero(xp, ctx, x if is_static(x) else np.zeros(x.shape, bool))
    coordinates, count = _coordinates(x, x.size)
    if isinstance(twin, PaddedTensor) and twin.array.shape[1] == x.size:
        # The same tracer, so that the sizes are provably equal.
        return PaddedTensor(coordinates, (len(coordinates), twin.shape[1]))
    return PaddedTensor(coordinates, (len(coordinates), count))


@op("AtMost", domain=INTERNAL, axes=FROM_SIZES)
def at_most(ctx: Context, sizes: AsIs[Array]) -> Array | Measured:
    """A tensor of sizes that `bounds=` names."""
    if is_static(sizes):
        return sizes
    if ctx.bound is None or not is_integer(sizes.dtype):
        raise InvalidInput("bounds= must name a tensor of integers here")
    ok = (sizes >= 0) & (sizes <= ctx.bound)
    message = f"a size is negative or exceeds the bound of {ctx.bound}; raise it in bounds="
    sizes = ctx.guarded(sizes, ok, message)
    items = np.array([Size(size.astype(int64()), ctx.bound) for size in sizes.ravel()]).reshape(sizes.shape)
    return Measured(sizes, items, np.dtype(np.int64) if sizes.dtype == int64() else sizes.dtype)


@op("Compress", bounded=True, axes=SIZED_BY_VALUES)
def compress(
    xp: Namespace, ctx: Context, x: Array, condition: AsIs[Array], *, axis: int | None = None
) -> Array | PaddedTensor:
    if condition.ndim != 1 or condition.dtype != np.bool_:
        raise InvalidModel("the condition must be a vector of booleans")
    x, axis = (x.ravel(), 0) if axis is None else (x, normalise(axis, x.ndim))
    if is_symbolic(x.shape[axis]) and is_static(condition):
        raise InvalidInput("a constant condition cannot select from an axis of symbolic length")
    if ctx.bound is None or is_static(condition):
        return xp.take(x, np.flatnonzero(ctx.content(condition)[: x.shape[axis]]), axis)
    if x.shape[axis] == 0:
        return ctx.padded(x, jnp.zeros((), int64()), axis)
    positions, count = _first_true(condition[: x.shape[axis]], ctx.bound)
    return ctx.padded(jnp.take(x, positions, axis), count, axis)


@op("Unique", bounded=True, axes=SIZED_BY_VALUES, steps=True)
def unique(
    xp: Namespace, ctx: Context, x: AsIs[Array], *, axis: int | None = None, sorted: int = 1
) -> list[Array | PaddedTensor]:
    along = 0 if axis is None else normalise(axis, x.ndim)
    items = x.ravel() if axis is None else x
    if ctx.bound is None or is_static(x):
        first, inverse, counts = _groups(np, _ranks(ctx.content(x), axis), sorted)
        return [(np if is_static(x) else jnp).take(items, first, along), first, inverse, counts]
    length = items.shape[along]
    if length == 0:
        none, count = jnp.zeros(0, int64()), jnp.zeros((), int64())
        return [ctx.padded(items, count, along), ctx.padded(none, count), none, ctx.padded(none, count)]
    keys = jax.lax.stop_gradient(traced(items))
    ranks = jnp.unique(keys, return_inverse=True, axis=None if axis is None else along, size=length)[1]
    first, inverse, counts = _groups(jnp, ranks.ravel().astype(int64()), sorted)
    count, values = ranks.max().astype(int64()) + 1, jnp.take(items, first, along, mode="clip")
    return [ctx.padded(values, count, along), ctx.padded(first, count), inverse, ctx.padded(counts, count)]


def _ranks(x: np.ndarray, axis: int | None) -> np.ndarray:
    """For each item, or each slice along `axis`, its place among the sorted distinct ones."""
    ranks = np.unique(x.ravel(), return_inverse=True)[1]
    if axis is None:
        return ranks
    if not x.size:
        return np.zeros(x.shape[axis], np.int64)
    return np.unique(ranks.reshape(x.shape), return_inverse=True, axis=axis)[1].ravel()


def _groups(xp: Namespace, ranks: Array, is_sorted: int) -> tuple[Array, Array, Array]:
    """Where each distinct item first occurs, which one each item is, and how often each occurs."""
    if xp is np:
        _, first, counts = np.unique(ranks, return_index=True, return_counts=True)
    else:
        counts = xp.zeros_like(ranks).at[ranks].add(1)
        first = xp.full_like(ranks, ranks.size).at[ranks].min(jnp.arange(ranks.size, dtype=ranks.dtype))
    if is_sorted:
        return first, ranks, counts
    order = xp.argsort(first)
    return first[order], xp.argsort(order)[ranks], counts[order]
