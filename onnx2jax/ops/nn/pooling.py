"""Pools. They work on their input as it lies in memory, channels first or last."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Ints, Window, forwards, op, spread
from onnx2jax.core.dtypes import int64
from onnx2jax.core.labels import Axes, leading
from onnx2jax.core.rounding import quotient
from onnx2jax.core.sizes import Dim, chosen, least, same, true_size
from onnx2jax.core.tagged import Permutable, as_stored, permuted, untagged
from onnx2jax.core.traits import MAXIMUM, SUM, zero
from onnx2jax.core.values import Static, is_symbolic
from onnx2jax.kernels.windows import pool
from onnx2jax.ops.math.arithmetic import root
from onnx2jax.ops.math.reductions import mean_over


@dataclass(frozen=True, kw_only=True)
class PoolGeometry:
    """The attributes that all pools share."""

    kernel_shape: Sequence[int]
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: Ints = None
    pads: Ints = None
    strides: Ints = None

    def declared(self, sizes: Sequence[Dim]) -> Window:
        window = Window.of(self.kernel_shape, self.strides, self.dilations, self.pads)
        return window.auto_padded(sizes, self.auto_pad)

    def window(self, sizes: Sequence[Dim]) -> Window:
        """With `ceil_mode`, more padding for a last partial window, unless that would start in the padding.

        Without it, ONNX Runtime still gives one window for an input that falls short by less than a stride.
        """
        window, pads = self.declared(sizes), list[Any]()
        axes: Iterable[Any] = zip(sizes, window.pads, window.extents, window.strides, strict=True)
        for size, (before, after), extent, stride in axes:
            span = size + before + after - extent
            rounds_up: Dim = self.ceil_mode or (0 if is_symbolic(span) else (span > -stride) * (span < 0))
            if not same(rounds_up, 0):
                last = least(-(-span // stride), (size + before - 1) // stride)
                after = chosen(rounds_up, last * stride + extent - size - before, after)
            pads.append((before, after))
        return replace(window, pads=tuple(pads))


def _max_pool_axes(call: Call) -> Axes | None:
    return None if call.ctx.wants(1) else leading(2)(call)  # its indices count the items of the whole tensor


def _global_axes(call: Call) -> Axes:
    return Axes([range(call.rank("x"))], [[0, 1]])


@op("MaxPool", axes=_max_pool_axes, selects=("x",))
@forwards(to=PoolGeometry)
def max_pool(ctx: Context, x: Permutable, *, storage_order: int = 0, **given: Any) -> list[Permutable]:
    window = PoolGeometry(**given).window(x.shape[2:])
    stored, axes = as_stored(x)
    y = permuted(pool(ctx, stored, axes[2:], window, MAXIMUM), axes)
    return [y, _max_indices(untagged(x), untagged(y), window, storage_order)] if ctx.wants(1) else [y]


def _max_indices(x: Array, y: Array, window: Window, storage_order: int) -> Array:
    """Flat over the whole tensor; of equal items, the first."""
    spatial = range(2, x.ndim)
    flat = jnp.arange(x.size, dtype=int64()).reshape(x.shape)
    if storage_order:  # column-major over the spatial axes
        flat = flat.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *spatial[::-1])
    found = jnp.full(y.shape, -1, flat.dtype)
    for items, indices in zip(window.taps(x, spatial), window.taps(flat, spatial, -1), strict=True):
        found = jnp.where((found < 0) & ((items == y) | jnp.isnan(items)), indices, found)
    return found


@op("AveragePool", upcast=True, axes=leading(2), divides=True)
@forwards(to=PoolGeometry)
def average_pool(ctx: Context, x: Permutable, *, count_include_pad: int = 0, **given: Any) -> Permutable:
    geometry = PoolGeometry(**given)
    stored, axes = as_stored(x)
    total = pool(ctx, stored, axes[2:], geometry.window(x.shape[2:]), SUM)
    count = ctx.true_size("count", None)
    if count is None:
        count = items_averaged(
            geometry, x.shape[2:], [total.shape[axis] for axis in axes[2:]], count_include_pad
        )
    count = count[None, None].transpose(np.argsort(axes))
    return permuted(quotient(ctx, total, jnp.maximum(count, 1).astype(x.dtype)), axes)


def items_averaged(
    geometry: PoolGeometry, sizes: Sequence[Dim], counts: Sequence[int], with_pads: int
) -> Array:
    """For each of `counts` windows along the spatial axes, how many of its items count."""
    window, factors = geometry.declared(sizes), []
    for axis, (size, (before, after)) in enumerate(zip(sizes, window.pads, strict=True)):
        first, end = map(true_size, (0, before + size + after) if with_pads else (before, before + size))
        starts = jnp.arange(counts[axis])[:, None] * window.strides[axis]
        positions = starts + jnp.arange(window.kernel[axis]) * window.dilations[axis]
        factors.append(spread(((positions >= first) & (positions < end)).sum(1), axis, len(sizes)))
    return functools.reduce(jnp.multiply, factors)


def _lp_root(total: Array, p: int) -> Array:
    if p <= 2:
        return root(total) if p == 2 else total
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))  # a finite slope at zero


@op("LpPool", upcast=True, axes=leading(2))
@forwards(to=PoolGeometry)
def lp_pool(ctx: Context, x: Permutable, *, p: int = 2, **given: Any) -> Permutable:
    stored, axes = as_stored(x)
    total = pool(ctx, jnp.abs(stored) ** p, axes[2:], PoolGeometry(**given).window(x.shape[2:]), SUM)
    return permuted(_lp_root(total, p), axes)


@op("GlobalAveragePool", upcast=True, axes=_global_axes, monoid=SUM, divides=True)
def global_average_pool(ctx: Context, x: Permutable) -> Permutable:
    stored, axes = as_stored(x)
    return permuted(mean_over(jnp, ctx, stored, axes[2:]), axes)


@op("GlobalMaxPool", axes=_global_axes, monoid=MAXIMUM, selects=("x",))
def global_max_pool(x: Permutable) -> Permutable:
    stored, axes = as_stored(x)
    return permuted(stored.max(axes[2:], keepdims=True), axes)


@op("GlobalLpPool", upcast=True, axes=_global_axes, ignores=zero)
def global_lp_pool(x: Permutable, *, p: int = 2) -> Permutable:
    stored, axes = as_stored(x)
    return permuted(_lp_root((jnp.abs(stored) ** p).sum(axes[2:], keepdims=True), p), axes)


@op("MaxUnpool", integers=("indices",), axes="its indices count the items of the whole tensor")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Static[list[int]] | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    sizes = Window.of(kernel_shape, strides, None, pads).spanned_sizes(x.shape[2:])
    shape = output_shape or [*x.shape[:2], *sizes]
    return jnp.zeros(math.prod(shape), x.dtype).at[indices.ravel()].set(x.ravel(), mode="drop").reshape(shape)
