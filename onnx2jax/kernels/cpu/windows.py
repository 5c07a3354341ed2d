"""Pools and channels-last convolutions for the CPU, each in the form that XLA runs fastest there."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from onnx2jax.core import Array, Context, Namespace, Settings, Window
from onnx2jax.core.tagged import Permutable, Tensor, channels_first, channels_last, untagged
from onnx2jax.core.values import is_symbolic
from onnx2jax.kernels import products, windows
from onnx2jax.kernels.cpu import sliding
from onnx2jax.kernels.cpu.bilinear import Bilinear, Shape
from onnx2jax.kernels.cpu.sliding import MOST_TAPS
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.variants import Kernel
from onnx2jax.kernels.windows import Filters

_DEEP = 256  # channels

windows.pool.variant("cpu", when=lambda x, axes, window, monoid: math.prod(window.kernel) <= MOST_TAPS)(
    windows.pool_by_taps
)


@windows.pack_filters.variant("cpu")
def _pack(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    if w.shape[1] == 1 and (group > 1 or math.prod(window.kernel) <= MOST_TAPS // 2):
        return Filters(xp.transpose(w, (*range(2, w.ndim), 1, 0)), w.shape, "depthwise")
    return Filters(pack_taps(ctx, xp, w, group), w.shape, "matrix")


def taps_by_rows(xp: Namespace, w: Array) -> Array:
    """Filters as a matrix with a row for each tap and channel, and a column for each feature."""
    return xp.moveaxis(w, 1, -1).reshape(w.shape[0], math.prod(w.shape[1:])).T


@Kernel
def pack_taps(ctx: Context, xp: Namespace, w: Array, group: int) -> Tensor:
    taps = math.prod(w.shape[2:])
    # An image network is mostly this wide where its maps have become small.
    deep = w.ndim > 3 and taps <= MOST_TAPS and min(w.shape[:2]) >= _DEEP
    pack = products.pack_matrix if group == 1 and (taps == 1 or deep) else products.factor
    return pack(xp, ctx, taps_by_rows(xp, w))


@windows.convolve.variant("cpu")
def _convolve(
    ctx: Context,
    x: Permutable,
    w: Filters,
    bias: Array | None,
    window: Window,
    group: int,
    activation: Activation | None = None,
    residual: Permutable | None = None,
) -> Permutable:
    if residual is not None and residual.ndim > x.ndim:
        return finished(
            untagged(_convolve(ctx, x, w, bias, window, group)), None, activation, untagged(residual)
        )
    if residual is not None and residual.ndim < x.ndim:
        residual = untagged(residual).reshape((1,) * (x.ndim - residual.ndim) + residual.shape)
    finish = bias, activation, None if residual is None else channels_last(residual)
    return channels_first(channels_last_layer(ctx, channels_last(x), w, window, group, *finish))


@Kernel
def channels_last_layer(
    ctx: Context,
    x: Array,
    w: Filters,
    window: Window,
    group: int,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    if w.form == "depthwise":
        y = finished(depthwise(x, untagged(w.array), window, group), bias, activation, residual)
        return optimization_barrier(y)  # fused with a transposition, the sum would not be vectorised
    if sliding.is_worth_unfolding(x, w.array, window):
        return finished(sliding.unfolded(ctx, x, w.array, window, group), bias, activation, residual)
    filters = untagged(w.array).reshape(*window.kernel, x.shape[-1] // group, w.array.shape[1])
    return finished(_ByProducts(ctx.settings, window, group)(x, filters), bias, activation, residual)


def depthwise(x: Array, w: Array, window: Window, group: int) -> Array:
    """`w` is `[*kernel, 1, features]`. It keeps the file's types at any `precision=`."""
    return _ByShifts(Settings(platform="cpu"), window, group)(x, w)


def per_output(x: Array, w: Array, group: int) -> Array:
    return jnp.repeat(x, w.shape[-1] // group, -1) if 1 < group < w.shape[-1] else x


@dataclass(frozen=True)
class _ByProducts(Bilinear):
    """A convolution. XLA's own gradients take up to a hundred times as long for strides and groups."""

    settings: Settings
    window: Window
    group: int

    @property
    def ctx(self) -> Context:
        return Context(self.settings, is_portable=True)

    def forward(self, x: Array, w: Array) -> Array:
        return sliding.products_of(self.ctx, x, w, self.window, self.group)

    def input_gradient(self, w: Array, y: Array, shape: Shape) -> Array:
        return _input_gradient(self.ctx, w, y, shape, self.window, self.group)

    def weight_gradient(self, x: Array, y: Array, shape: Shape) -> Array:
        return sliding.filter_gradient(self.ctx, x, y, self.window, self.group)


class _ByShifts(_ByProducts):
    """A convolution with one channel in each group."""

    def forward(self, x: Array, w: Array) -> Array:
        return sliding.shifted_sum(per_output(x, w, self.group), w, self.window).astype(x.dtype)

    def input_gradient(self, w: Array, y: Array, shape: Shape) -> Array:
        """It is a convolution again, which a native kernel may take."""
        return _input_gradient(Context(self.settings), w, y, shape, self.window, self.group)

    def weight_gradient(self, x: Array, y: Array, shape: Shape) -> Array:
        if self.group == 1:
            return super().weight_gradient(x, y, shape)
        return sliding.depthwise_gradient(per_output(x, y, self.group), y, self.window).reshape(shape)


def _input_gradient(ctx: Context, w: Array, y: Array, shape: Shape, window: Window, group: int) -> Array:
    """The transposed convolution with the same filters, cropped or filled to the input's `shape`."""
    *kernel, channels, features = w.shape
    # With barriers XLA moves whole rows of the filters, and does so once.
    swapped = optimization_barrier(w.reshape(*kernel, channels, group, features // group).swapaxes(-1, -3))
    phases = optimization_barrier(_by_phase(jnp, jnp.flip(swapped, range(len(kernel))), window))
    if phases.shape[-2] == 1:
        filters = Filters(phases, w.shape, "depthwise")
    else:
        filters = Filters(phases.reshape(math.prod(phases.shape[:-1]), phases.shape[-1]), w.shape, "matrix")
    return by_phases(
        ctx, y, filters, replace(window, pads=sliding.pads_as_read(window, shape, y.shape)), group
    )


def _phase_window(window: Window) -> Window:
    """The stride-1 convolution that gives all phases of a transposed one, over its full length."""
    axes = zip(window.kernel, window.dilations, window.extents, window.strides, strict=True)
    shapes = [(size, gap) if stride == 1 else (-(-extent // stride), 1) for size, gap, extent, stride in axes]
    kernel, dilations = zip(*shapes, strict=True)
    reach = [(size - 1) * gap for size, gap in shapes]
    return Window.of(kernel, None, dilations, reach * 2)


def _zeros_before(xp: Namespace, w: Array, axis: int, count: int) -> Array:
    return xp.pad(w, [(count * (index == axis), 0) for index in range(w.ndim)])


def _by_phase(xp: Namespace, w: Array, window: Window) -> Array:
    """A transposed convolution is an ordinary one with an output channel for each phase of the stride.

    This makes `[*kernel, channels, all features]` for that, from `[*kernel, channels, group, features]`.
    """
    phases, rank = _phase_window(window), len(window.kernel)
    for axis, (stride, gap) in enumerate(zip(window.strides, window.dilations, strict=True)):
        if stride > 1:  # zeros go between dilated taps, and in front up to a whole number of strides
            spread = _zeros_before(xp, xp.expand_dims(w, axis + 1), axis + 1, gap - 1)
            w = spread.reshape(*w.shape[:axis], w.shape[axis] * gap, *w.shape[axis + 1 :])
            w = w[(slice(None),) * axis + (slice(gap - 1, None),)]
            w = _zeros_before(xp, w, axis, -w.shape[axis] % stride)
    split = [size for pair in zip(phases.kernel, window.strides, strict=True) for size in pair]
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    w = xp.flip(w.reshape(*split, *w.shape[rank:]), tuple(phase_axes))
    w = w.transpose(*tap_axes, 2 * rank, 2 * rank + 1, *phase_axes, 2 * rank + 2)
    return w.reshape(*w.shape[: rank + 1], math.prod(w.shape[rank + 1 :]))


@windows.pack_mirrored.variant("cpu")
def _pack_phases(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    by_group = w.reshape(group, w.shape[0] // group, *w.shape[1:])
    phases = _by_phase(xp, xp.moveaxis(by_group, (2, 0, 1), (-3, -2, -1)), window)
    return _pack(ctx, xp, xp.moveaxis(phases, (-1, -2), (0, 1)), _phase_window(window), group)


@windows.convolve_transposed.variant("cpu")
def _convolve_transposed(
    ctx: Context, x: Permutable, w: Filters, bias: Array | None, window: Window, group: int
) -> Permutable:
    return channels_first(finished(by_phases(ctx, channels_last(x), w, window, group), bias, None))


def by_phases(ctx: Context, x: Array, w: Filters, window: Window, group: int) -> Array:
    """A transposed convolution, channels last."""
    rank, phases = len(window.kernel), _phase_window(window)
    full = [(n - 1) * s + e for n, s, e in zip(x.shape[1:-1], window.strides, window.extents, strict=True)]
    starts = [before for before, _ in window.pads]
    stops = [size - after for size, (_, after) in zip(full, window.pads, strict=True)]
    for axis, (crops, stride) in enumerate(zip(window.pads, window.strides, strict=True)):
        reach = phases.extents[axis] - 1  # steps that are cropped whole need not be computed
        skipped = [0 if is_symbolic(n) else min(max(n // stride, 0), reach) for n in crops]
        if sum(skipped) < reach + (1 if is_symbolic(x.shape[1 + axis]) else x.shape[1 + axis]):
            phases = phases.with_pads(axis, (reach - skipped[0], reach - skipped[1]))
            starts[axis], stops[axis] = (n - skipped[0] * stride for n in (starts[axis], stops[axis]))
    y = channels_last_layer(ctx, x, w, phases, group)
    batch, *steps, channels = y.shape
    channels //= math.prod(window.strides)
    y = y.reshape(batch, *steps, group, *window.strides, channels // group)
    interleaved = [axis for index in range(rank) for axis in (1 + index, 2 + rank + index)]
    lengths = [count * stride for count, stride in zip(steps, window.strides, strict=True)]
    y = y.transpose(0, *interleaved, 1 + rank, y.ndim - 1).reshape(batch, *lengths, channels)
    margins = [(-start, stop - n, 0) for start, stop, n in zip(starts, stops, lengths, strict=True)]
    return jax.lax.pad(y, jnp.zeros((), y.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
