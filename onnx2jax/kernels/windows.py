"""Convolutions and pools."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import jax
import numpy as np

from onnx2jax.core import Array, Context, Namespace, Window, spread
from onnx2jax.core.tagged import Permutable, Tensor, untagged
from onnx2jax.core.traits import SUM, Monoid
from onnx2jax.core.values import is_symbolic
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.variants import Kernel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filters:
    """Packed weights. `shape` is that before packing, and `form` names the layout of `array`."""

    array: Tensor
    shape: tuple[int, ...] = field(metadata={"static": True})
    form: str = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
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
    ctx: Context,
    x: Permutable,
    w: Filters,
    bias: Array | None,
    window: Window,
    group: int,
    activation: Activation | None = None,
    residual: Permutable | None = None,
) -> Permutable:
    """The residual broadcasts against the result, as in any sum."""
    y = _convolved(ctx, untagged(x), w, bias, window, group)
    return finished(y, None, activation, untagged(residual))


@Kernel
def convolve_transposed(
    ctx: Context, x: Permutable, w: Filters, bias: Array | None, window: Window, group: int
) -> Permutable:
    """`window.pads` is what to crop from the full result."""
    pads = tuple((n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.extents, window.pads, strict=True))
    ordinary = replace(window, strides=(1,) * len(pads), pads=pads)
    return _convolved(ctx, untagged(x), w, bias, ordinary, group, spacing=window.strides)


def _convolved(
    ctx: Context,
    x: Array,
    w: Filters,
    bias: Array | None,
    window: Window,
    group: int,
    spacing: Sequence[int] | None = None,
) -> Array:
    """`spacing` says how far apart to set the items of `x`, with zeros between them."""
    if is_symbolic(*chain(*window.pads)):  # JAX's convolution takes only numbers
        by_axis = zip(window.pads, spacing or [1] * len(window.pads), strict=True)
        widths = [(0, 0, 0)] * 2 + [(*pads, step - 1) for pads, step in by_axis]
        x, window, spacing = jax.lax.pad(x, np.zeros((), x.dtype), widths), _unpadded(window), None
    convolution = partial(xla_convolution(window, group), lhs_dilation=spacing)
    y = products.contract(ctx, convolution, x, untagged(w.array))
    return y if bias is None else y + spread(bias, 1, y.ndim)


def _unpadded(window: Window) -> Window:
    return replace(window, pads=((0, 0),) * len(window.pads))


def padded_ahead(x: Array, window: Window, fill: Array | int = 0) -> tuple[Array, Window]:
    """A channels-last input with its padding, and the window that is left to slide over it."""
    return window.padded(x, range(1, x.ndim - 1), fill), _unpadded(window)


def xla_convolution(window: Window, group: int) -> Callable[..., Array]:
    return partial(
        jax.lax.conv_general_dilated,
        window_strides=window.strides,
        padding=window.pads,
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )


@Kernel
def pool(ctx: Context, x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> Array:
    """The sum or the maximum of each window."""
    fill = monoid.neutral(x.dtype)
    if max(window.dilations) > 1:  # reduce_window has no gradient with dilations
        return pool_by_taps(ctx, x, axes, window, monoid)
    window.output_sizes([x.shape[axis] for axis in axes])  # refuses an input smaller than the window
    sizes, strides = [1] * x.ndim, [1] * x.ndim
    for axis, size, stride in zip(axes, window.kernel, window.strides, strict=True):
        sizes[axis], strides[axis] = size, stride
    combine = jax.lax.add if monoid is SUM else jax.lax.max
    return jax.lax.reduce_window(window.padded(x, axes, fill), fill, combine, sizes, strides, "VALID")


def pool_by_taps(ctx: Context, x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> Array:
    return functools.reduce(monoid.combine, window.taps(x, axes, monoid.neutral(x.dtype)))
