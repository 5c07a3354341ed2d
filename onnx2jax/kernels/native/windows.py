"""Native convolutions and maximum pools, channels last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context, Namespace, Window
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.traits import MAXIMUM, Monoid
from onnx2jax.kernels import products, windows
from onnx2jax.kernels.cpu import windows as cpu
from onnx2jax.kernels.finishing import Activation
from onnx2jax.kernels.native.layers import FusedLayer, Layer, Panels, WeightOrder, Weights, curve_of
from onnx2jax.kernels.native.primitive import Form, Jvp, Shape, are_plain
from onnx2jax.kernels.native.products import MatrixProduct, can_multiply, is_worth_packing
from onnx2jax.kernels.variants import NATIVE
from onnx2jax.kernels.windows import Filters, padded_ahead

_AXES = 3  # the kernels see this many spatial axes, of which the leading ones may have one item
_MOST_TAPS = 2048
_FEW_CHANNELS = 16
_FEWEST_FEATURES = 5  # in a group; fewer leave most of each vector idle, and the portable form is quicker
_MOST_PHASES = 16  # each is a kernel for XLA to compile


def as_numbers(window: Window) -> list[int]:
    """The kernel, the strides, the dilations and the pads in front, three of each."""
    befores = [before for before, _ in window.pads]
    parts = ((1, window.kernel), (1, window.strides), (1, window.dilations), (0, befores))
    return [n for absent, own in parts for n in (*[absent] * (_AXES - len(own)), *own)]


def slid_shape(x: Array, window: Window, channels: int) -> Shape:
    return x.shape[0], *window.output_sizes(x.shape[1:-1]), channels


def can_slide(window: Window) -> bool:
    are_known = all(isinstance(n, int | np.integer) and abs(n) < 2**31 for n in as_numbers(window))
    return len(window.kernel) <= _AXES and are_known


@cpu.pack_taps.variant(NATIVE)
def _pack(ctx: Context, xp: Namespace, w: Array, group: int) -> Tensor:
    w = products.factor(xp, ctx, w)
    by_taps, fills_words = xp.moveaxis(w, (1, 0), (-2, -1)), w.shape[1] * w.dtype.itemsize % 4 == 0
    if fills_words and w.shape[0] >= _FEWEST_FEATURES * group and is_worth_packing(by_taps):
        return Panels.of(by_taps, group)
    return cpu.taps_by_rows(xp, w)


@dataclass(frozen=True)
class Convolution(FusedLayer):
    """Its weights have a row for each tap and channel of a group, and a column for each feature."""

    window: Window
    group: int

    def result(self, operands: Layer) -> tuple[Shape, DTypeLike]:
        x, w = operands[:2]
        return slid_shape(x, self.window, w.shape[-1]), np.float32

    def sums(self, x: Array, w: Weights) -> Array:
        shape = w.shape[1], x.shape[-1] // self.group, *self.window.kernel
        return cpu.channels_last_layer(
            self.ctx, x, Filters(untagged(w), shape, "matrix"), self.window, self.group
        )

    def native(self, operands: Layer) -> Array:
        x, w, bias, residual = operands
        (shape, _), window = self.result(operands), self.window
        if x.shape[-1] < _FEW_CHANNELS:  # the kernel can then read a row of taps as one run
            x, window = padded_ahead(x, window)
        if isinstance(w, Panels):
            weights, layout = w.array, WeightOrder.IN_PANELS
        else:
            weights, layout = w.reshape(len(w), self.group, -1).swapaxes(0, 1), WeightOrder.BY_ROWS
        settings: dict[str, object] = {"window": as_numbers(window), "layout": layout, "groups": self.group}
        settings |= curve_of(self.activation)
        return self.call("convolution", shape, x.astype(w.dtype), weights, bias, residual, **settings)

    def transposed(self, cotangent: Array, operands: Layer, index: int) -> Array | None:
        x, w = operands[:2]
        if w.dtype != np.float32:
            return None
        if index == 0:
            is_wide = x.shape[-1] >= _FEWEST_FEATURES * self.group
            is_quick = is_wide and math.prod(self.window.strides) <= _MOST_PHASES
            return _input_gradient(self, cotangent, x.shape, untagged(w)) if is_quick else None
        gradient = FilterGradient(self.settings, self.window, self.group, library=self.library)
        return None if isinstance(w, Panels) else gradient((x, cotangent))


def _input_gradient(form: Convolution, cotangent: Array, shape: Shape, w: Array) -> Array:
    """The positions that are a stride apart meet the same taps, so each such phase is a convolution."""
    window, rank, channels = form.window, len(form.window.kernel), shape[-1]
    by_group = w.reshape(*window.kernel, channels // form.group, form.group, -1)
    swapped = by_group.swapaxes(-1, -3).reshape(*window.kernel, -1, channels)
    counts = [-(-size // stride) for size, stride in zip(shape[1:-1], window.strides, strict=True)]

    def phase(*offsets: int) -> Array:
        filters, lines = swapped, []
        for axis, offset in enumerate(offsets):
            stride, gap, start = window.strides[axis], window.dilations[axis], offset + window.pads[axis][0]
            taps = [tap for tap in range(window.kernel[axis]) if (start - tap * gap) % stride == 0]
            if not taps:
                return jnp.zeros((shape[0], *counts, channels), np.float32)
            common = math.gcd(stride, gap)
            filters = jnp.flip(jax.lax.slice_in_dim(filters, taps[0], None, stride // common, axis), axis)
            before = (taps[-1] * gap - start) // stride
            after = counts[axis] - cotangent.shape[1 + axis] + (start - taps[0] * gap) // stride
            lines.append((len(taps), 1, gap // common, (before, after)))
        own = replace(form, window=Window(*zip(*lines, strict=True)))
        return own.bare(cotangent, filters.reshape(-1, channels))

    phases = jnp.stack([phase(*offsets) for offsets in np.ndindex(window.strides)], -2)
    by_axis = phases.reshape(shape[0], *counts, *window.strides, channels)
    interleaved = by_axis.transpose(0, *(1 + axis + part for axis in range(rank) for part in (0, rank)), -1)
    whole = interleaved.reshape(shape[0], *np.multiply(counts, window.strides), channels)
    return whole[tuple(map(slice, shape))]


@dataclass(frozen=True)
class FilterGradient(Form[tuple[Array, Array]]):
    """To the weights of a `Convolution`, from its input and the gradient to its result."""

    window: Window
    group: int

    @property
    def is_bilinear(self) -> bool:
        return True

    def by_row(self, operands: tuple[Array, Array]) -> tuple[int, ...]:
        return ()

    def result(self, operands: tuple[Array, Array]) -> tuple[Shape, DTypeLike]:
        x, slopes = operands
        return (math.prod(self.window.kernel) * x.shape[-1] // self.group, slopes.shape[-1]), np.float32

    def portable(self, operands: tuple[Array, Array]) -> Array:
        x, slopes = operands
        layer = Convolution(self.settings, self.window, self.group, library=self.library)
        return jax.vjp(lambda w: layer.sums(x, w), jnp.zeros(*self.result(operands)))[1](slopes)[0]

    def native(self, operands: tuple[Array, Array]) -> Array:
        (x, slopes), (shape, _), window = operands, self.result(operands), self.window
        if x.shape[-1] < _FEW_CHANNELS:
            x, window = padded_ahead(x, window)
        volumes = len(slopes), *[1] * (_AXES - len(window.kernel)), *slopes.shape[1:-1]
        by_group = jnp.moveaxis(slopes.reshape(*volumes, self.group, -1), -2, 0)
        return self.call("filter_gradient", shape, x, by_group, window=as_numbers(window))


@dataclass(frozen=True)
class Depthwise(FusedLayer):
    """Its weights are `[*kernel, 1, channels]`."""

    window: Window

    def result(self, operands: Layer) -> tuple[Shape, DTypeLike]:
        return slid_shape(operands[0], self.window, operands[0].shape[-1]), np.float32

    def sums(self, x: Array, w: Weights) -> Array:
        return cpu.depthwise(x, untagged(w), self.window, x.shape[-1])

    @property
    def is_bilinear(self) -> bool:
        return False  # so that it takes the portable form's own derivative

    def derivative(self, operands: Layer, along: Jvp[Layer]) -> tuple[Array, Array]:
        return along(self.portable)

    def native(self, operands: Layer) -> Array:
        x, w, bias, residual = operands
        shape, _ = self.result(operands)
        weights = untagged(w).reshape(-1, shape[-1])
        settings = {"window": as_numbers(self.window), **curve_of(self.activation)}
        return self.call("channelwise", shape, x, weights, bias, residual, **settings)


def _is_convolution(x: Array, w: Filters, window: Window, group: int, *_: object) -> bool:
    if w.form == "depthwise":
        fits = group > 1 and math.prod(window.kernel) <= _MOST_TAPS
    else:
        fits = w.array.shape[1] >= _FEWEST_FEATURES * group
    return fits and can_slide(window) and are_plain(x, w.array) and can_multiply(x, w.array)


@cpu.channels_last_layer.variant(NATIVE, when=_is_convolution)
def _convolve(
    ctx: Context,
    x: Array,
    w: Filters,
    window: Window,
    group: int,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    weights = w.array if isinstance(w.array, Panels) else untagged(w.array)
    form: FusedLayer
    if w.form == "depthwise":
        form, x = Depthwise(ctx.settings, window), cpu.per_output(x, untagged(weights), group)
    elif group == 1 and window == Window.of([1] * len(window.kernel)):
        form = MatrixProduct(ctx.settings)
    else:
        form = Convolution(ctx.settings, window, group)
    return form.fused(x, weights, bias, activation, residual)


@dataclass(frozen=True)
class MaximumPool(Form[tuple[Array]]):
    window: Window

    def result(self, operands: tuple[Array]) -> tuple[Shape, DTypeLike]:
        return slid_shape(operands[0], self.window, operands[0].shape[-1]), np.float32

    def portable(self, operands: tuple[Array]) -> Array:
        return windows.pool(self.ctx, operands[0], range(1, operands[0].ndim - 1), self.window, MAXIMUM)

    def derivative(self, operands: tuple[Array], along: Jvp[tuple[Array]]) -> tuple[Array, Array]:
        return along(self.portable)

    def native(self, operands: tuple[Array]) -> Array:
        (x,), (shape, _) = operands, self.result(operands)
        settings = {"window": as_numbers(self.window), **curve_of(None)}
        return self.call("channelwise", shape, x, None, None, None, **settings)


def _is_maximum(x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> bool:
    is_channels_last = list(axes) == list(range(1, x.ndim - 1)) and x.dtype == np.float32
    is_small = math.prod(window.kernel) <= _MOST_TAPS
    return monoid is MAXIMUM and is_channels_last and is_small and can_slide(window) and are_plain(x)


@windows.pool.variant(NATIVE, when=_is_maximum)
def _maximum(ctx: Context, x: Array, axes: Sequence[int], window: Window, monoid: Monoid) -> Array:
    return MaximumPool(ctx.settings, window)((x,))
