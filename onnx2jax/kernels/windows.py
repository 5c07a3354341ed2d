"""Convolutions and pools."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax

from onnx2jax.core.axes import spread
from onnx2jax.core.context import Context
from onnx2jax.core.tagged import Permutable, untagged
from onnx2jax.core.traits import SUM, Monoid
from onnx2jax.core.values import Array, Namespace
from onnx2jax.core.windows import Ints, Window
from onnx2jax.kernels import products
from onnx2jax.kernels.variants import Kernel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filters:
    """Packed weights. `shape` is that before packing, and `form` names the layout of `array`."""

    array: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    form: str = field(metadata={"static": True})

    @property
    def dtype(self) -> Any:
        return self.array.dtype


@Kernel
def pack_filters(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    return Filters(products.factor(xp, ctx, w), w.shape, "onnx")


@Kernel
def pack_mirrored(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    """For `convolve_transposed`, from the filters of the ordinary convolution that it equals."""
    return pack_filters.portable(ctx, xp, w, window, group)


@Kernel
def convolve(
    ctx: Context, x: Permutable, w: Filters, bias: Array | None, window: Window, group: int
) -> Permutable:
    return _convolved(ctx, x, w, bias, window, group)


@Kernel
def convolve_transposed(
    ctx: Context, x: Permutable, w: Filters, bias: Array | None, window: Window, group: int
) -> Permutable:
    """`window.pads` is what to crop from the full result."""
    pads = tuple((n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.extents, window.pads, strict=True))
    ordinary = replace(window, strides=(1,) * len(pads), pads=pads)
    return _convolved(ctx, x, w, bias, ordinary, group, window.strides)


def _convolved(
    ctx: Context,
    x: Permutable,
    w: Filters,
    bias: Array | None,
    window: Window,
    group: int,
    spacing: Ints = None,
) -> Array:
    y = products.contract(ctx, xla_convolution(window, group, lhs_dilation=spacing), untagged(x), w.array)
    return y if bias is None else y + spread(bias, 1, y.ndim)


def xla_convolution(window: Window, group: int, **options: Any) -> Callable[..., Array]:
    options |= {"window_strides": window.strides, "padding": window.pads, "rhs_dilation": window.dilations}
    return partial(jax.lax.conv_general_dilated, feature_group_count=group, **options)


@Kernel
def pool(ctx: Context, x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> Array:
    """The sum or the maximum of each window."""
    fill = monoid.neutral(x.dtype)
    if max(window.dilations) > 1:  # reduce_window has no gradient with dilations
        return pool_by_taps(ctx, x, axes, window, monoid)
    window.output_sizes([x.shape[axis] for axis in axes])

    def per_axis(values: Sequence[int]) -> list[int]:
        return [dict(zip(axes, values, strict=True)).get(axis, 1) for axis in range(x.ndim)]

    combine, padded = jax.lax.add if monoid is SUM else jax.lax.max, window.padded(x, axes, fill)
    return jax.lax.reduce_window(
        padded, fill, combine, per_axis(window.kernel), per_axis(window.strides), "VALID"
    )


def pool_by_taps(ctx: Context, x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> Array:
    return functools.reduce(monoid.combine, window.taps(x, axes, monoid.neutral(x.dtype)))
