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
from onnx2jax.core.padded import Measured, PaddedTensor, sized, with_padding
from onnx2jax.core.placement import placement_of, to_device
from onnx2jax.core.sizes import Variable, product, same
from onnx2jax.core.values import AsIs, Shaped, is_static, is_symbolic, is_tracer, traced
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
    if (room := ctx.room(x.size)) is None or is_static(x):
        return np.array(np.nonzero(np.atleast_1d(ctx.content(x))), np.int64)
    return ctx.padded(*_coordinates(x, room), x.size, axis=1)


@op("SameCount", domain=INTERNAL, axes=SIZED_BY_VALUES)
def same_count(
    xp: Namespace,
    indices: AsIs[Array | PaddedTensor],
    mask: Shaped[Array | PaddedTensor],
    other_indices: AsIs[Array | PaddedTensor],
    other_mask: Shaped[Array | PaddedTensor],
) -> Array | PaddedTensor:
    """`indices`, provably as many as the others if the masks, with one share of ones, are equally large."""
    are_padded = isinstance(indices, PaddedTensor) and isinstance(other_indices, PaddedTensor)
    if are_padded and same(product(mask.shape), product(other_mask.shape)):
        return sized(with_padding(indices), [indices.shape[0], other_indices.shape[1]])
    return indices


@op("AtMost", domain=INTERNAL, axes=FROM_SIZES)
def at_most(ctx: Context, sizes: AsIs[Array]) -> Array | Measured:
    """A tensor of sizes that `bounds=` names."""
    if is_static(sizes):
        return sizes
    if ctx.bound is None or not is_integer(sizes.dtype):
        raise InvalidInput("bounds= must name a tensor of integers here")
    message = f"a size is negative or exceeds the bound of {ctx.bound}; raise it in bounds="
    ctx.require((sizes >= 0) & (sizes <= ctx.bound), message)
    items = [
        Variable(0, ctx.bound, jnp.clip(size, 0, ctx.bound)).size for size in sizes.astype(int64()).ravel()
    ]
    return Measured(
        np.array(items).reshape(sizes.shape), np.dtype(np.int64) if sizes.dtype == int64() else sizes.dtype
    )


@op("Compress", bounded=True, axes=SIZED_BY_VALUES)
def compress(
    xp: Namespace, ctx: Context, x: Array, condition: AsIs[Array], *, axis: int | None = None
) -> Array | PaddedTensor:
    if condition.ndim != 1 or condition.dtype != np.bool_:
        raise InvalidModel("the condition must be a vector of booleans")
    axis = None if axis is None else normalise(axis, x.ndim)
    length = x.size if axis is None else x.shape[axis]
    if is_symbolic(length) and is_static(condition):
        raise InvalidInput("a constant condition cannot select from an axis of symbolic length")
    if (room := ctx.room(length)) is None or is_static(condition):
        return _picked(x, np.flatnonzero(ctx.content(condition)[:length]), axis)
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    if length == 0:
        return ctx.padded(x, jnp.zeros((), int64()), 0, axis)
    positions, count = _first_true(condition[:length], room)
    return ctx.padded(jnp.take(x, positions, axis), count, length, axis)


def _picked(x: Array, positions: Array, axis: int | None) -> Array:
    """A concrete tensor goes through the host, as XLA would compile a program for each count."""
    if is_static(x) or is_tracer(x):
        return (np if is_static(x) else jnp).take(x, positions, axis)
    return to_device(np.take(np.asarray(x), positions, axis), placement_of([x]))


@op("Unique", bounded=True, axes=SIZED_BY_VALUES, steps=True)
def unique(
    xp: Namespace, ctx: Context, x: AsIs[Array], *, axis: int | None = None, sorted: int = 1
) -> list[Array | PaddedTensor]:
    along = 0 if axis is None else normalise(axis, x.ndim)
    length = x.size if axis is None else x.shape[along]
    if ctx.room(length) is None or is_static(x):
        first, inverse, counts = _groups(np, _ranks(ctx.content(x), axis), sorted)
        return [_picked(x, first, None if axis is None else along), first, inverse, counts]
    items = x.ravel() if axis is None else x
    if length == 0:
        none = jnp.zeros(0, int64())
        return _distinct(ctx.padded(items, jnp.zeros((), int64()), 0, along), along, none, none, none)
    keys = jax.lax.stop_gradient(traced(items))
    ranks = jnp.unique(keys, return_inverse=True, axis=None if axis is None else along, size=length)[1]
    first, inverse, counts = _groups(jnp, ranks.ravel().astype(int64()), sorted)
    count, values = ranks.max().astype(int64()) + 1, jnp.take(items, first, along, mode="clip")
    return _distinct(ctx.padded(values, count, length, along), along, first, inverse, counts)


def _distinct(
    values: PaddedTensor, axis: int, first: Array, inverse: Array, counts: Array
) -> list[Array | PaddedTensor]:
    return [values, sized(first, [values.shape[axis]]), inverse, sized(counts, [values.shape[axis]])]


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
