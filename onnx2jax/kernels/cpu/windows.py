"""Pools and channels-last convolutions for the CPU, each in the form that XLA runs fastest there."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from onnx2jax.core import Array, Context, Namespace, Window
from onnx2jax.core.derivatives import jvp_of
from onnx2jax.core.tagged import Permutable, Tensor, channels_first, channels_last, untagged
from onnx2jax.core.values import is_symbolic, surely_at_most
from onnx2jax.kernels import products, windows
from onnx2jax.kernels.cpu import winograd
from onnx2jax.kernels.cpu.products import ByColumns
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.variants import Kernel
from onnx2jax.kernels.windows import Filters

_MOST_TAPS = 32  # each tap of an unrolled form is a kernel for XLA to compile
_MOST_DEPTHWISE_TAPS = 128
_SMALL_MAP = 64  # output positions
_SHORT_SIGNAL = 256  # as in one step of a stream
_LARGE_MAP = 1024
_WIDE = 64  # channels
_DEEP = 256

_Pair = tuple[Array, Array]

windows.pool.variant("cpu", when=lambda x, axes, window, monoid: math.prod(window.kernel) <= _MOST_TAPS)(
    windows.pool_by_taps
)


@windows.pack_filters.variant("cpu")
def _pack(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    if w.shape[1] == 1 and math.prod(window.kernel) <= (
        _MOST_DEPTHWISE_TAPS if group > 1 else _MOST_TAPS // 2
    ):
        return Filters(xp.transpose(w, (*range(2, w.ndim), 1, 0)), w.shape, "depthwise")
    return Filters(pack_taps(ctx, xp, w, group), w.shape, "matrix")


def taps_by_rows(xp: Namespace, w: Array) -> Array:
    """Filters as a matrix with a row for each tap and channel, and a column for each feature."""
    return xp.moveaxis(w, 1, -1).reshape(w.shape[0], math.prod(w.shape[1:])).T


@Kernel
def pack_taps(ctx: Context, xp: Namespace, w: Array, group: int) -> Tensor:
    taps = math.prod(w.shape[2:])
    # An image network is mostly this wide where its maps have become small.
    deep = w.ndim > 3 and taps <= _MOST_TAPS and min(w.shape[:2]) >= _DEEP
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
    return finished(_channels_last(ctx, x, w, window, group), bias, activation, residual)


def _channels_last(ctx: Context, x: Array, w: Filters, window: Window, group: int) -> Array:
    if w.form == "depthwise":
        return depthwise(x, untagged(w.array), window, group)
    if group > 1:
        return _direct(ctx, x, w.array, window, group)
    taps, rows = math.prod(window.kernel), x.shape[0] * math.prod(window.output_sizes(x.shape[1:-1]))
    large = not is_symbolic(rows) and rows >= _LARGE_MAP
    wide = min(x.shape[-1], w.array.shape[1]) >= _WIDE
    if large and wide and winograd.fits(window) and x.dtype == w.dtype == np.float32:
        return winograd.convolve(ctx, x, w.array, window)
    # Patches are worth copying while they are few, or no larger than the input.
    small = surely_at_most(rows, _SHORT_SIGNAL if x.ndim == 3 else _SMALL_MAP) and taps <= _MOST_TAPS
    if taps == 1 or small or (isinstance(w.array, ByColumns) and not large):
        return _unfolded(ctx, x, w.array, window)
    return _direct(ctx, x, w.array, window, group)


def _unfolded(ctx: Context, x: Array, w: Tensor, window: Window) -> Array:
    """One matrix product over copied patches."""
    counts, taps = window.output_sizes(x.shape[1:-1]), math.prod(window.kernel)
    if x.ndim == 3 and taps > 1 and surely_at_most(counts[0], _SHORT_SIGNAL):  # one kernel for all taps
        at = np.arange(counts[0])[:, None] * window.strides[0] + np.arange(taps) * window.dilations[0]
        patches = jnp.take(window.padded(x, [1]), at.ravel().astype(np.int32), 1, mode="clip")
        return products.dense(ctx, patches.reshape(x.shape[0], counts[0], taps * x.shape[2]), w)
    patches = jnp.concatenate(list(window.taps(x, range(1, x.ndim - 1))), -1)
    return products.dense(ctx, patches, w)


def _direct(ctx: Context, x: Array, w: Tensor, window: Window, group: int) -> Array:
    data, filters = (0, x.ndim - 1, *range(1, x.ndim - 1)), (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    numbers = jax.lax.ConvDimensionNumbers(data, filters, data)
    convolve = partial(windows.xla_convolution(window, group), dimension_numbers=numbers)
    return products.contract(ctx, convolve, x, untagged(w).reshape(*window.kernel, -1, w.shape[1]))


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def depthwise(x: Array, w: Array, window: Window, group: int) -> Array:
    """A sum of shifted products: XLA's grouped convolution is some fifty times slower."""
    rows = jnp.unstack(w.reshape(-1, w.shape[-1]).astype(jnp.promote_types(x.dtype, np.float32)))
    taps = window.taps(per_output(x, w, group), range(1, x.ndim - 1))
    terms = [tap * row for tap, row in zip(taps, rows, strict=True)]
    return sum(terms[1:], terms[0]).astype(x.dtype)


def per_output(x: Array, w: Array, group: int) -> Array:
    return jnp.repeat(x, w.shape[-1] // group, -1) if 1 < group < w.shape[-1] else x


@jvp_of(depthwise, symbolic_zeros=True)
def _depthwise_jvp(window: Window, group: int, primals: _Pair, tangents: _Pair) -> _Pair:
    """Reversed tap by tap, the sum would give XLA a reduction for each, and minutes of compiling."""
    (x, w), (dx, dw) = primals, tangents
    y, slopes = depthwise(x, w, window, group), []
    if not isinstance(dx, SymbolicZero):
        slopes.append(depthwise(jax.lax.optimization_barrier(dx), w, window, group))
    if not isinstance(dw, SymbolicZero):
        rows = dw.reshape(-1, dw.shape[-1])
        inputs = jax.lax.optimization_barrier(per_output(x, w, group))
        taps = jnp.stack(list(window.taps(inputs, range(1, x.ndim - 1))), -2)
        slopes.append((taps * rows).sum(-2).astype(x.dtype))
    return y, jax.lax.optimization_barrier(sum(slopes[1:], slopes[0]))


def _phase_window(window: Window) -> Window:
    """The stride-1 convolution that gives all phases of a transposed one, over its full length."""
    axes = zip(window.kernel, window.dilations, window.extents, window.strides, strict=True)
    shapes = [(size, gap) if stride == 1 else (-(-extent // stride), 1) for size, gap, extent, stride in axes]
    kernel, dilations = zip(*shapes, strict=True)
    reach = [(size - 1) * gap for size, gap in shapes]
    return Window.of(kernel, None, dilations, reach * 2)


def _zeros_before(xp: Namespace, w: Array, count: int) -> Array:
    return xp.pad(w, [(0, 0)] * (w.ndim - 1) + [(count, 0)])


@windows.pack_mirrored.variant("cpu")
def _pack_phases(ctx: Context, xp: Namespace, w: Array, window: Window, group: int) -> Filters:
    """A transposed convolution is an ordinary one with an output channel for each phase of the stride."""
    phases, rank, inputs = _phase_window(window), len(window.kernel), w.shape[1]
    for axis, (stride, gap) in enumerate(zip(window.strides, window.dilations, strict=True)):
        if stride > 1:  # zeros go between dilated taps, and in front up to a whole number of strides
            w = xp.moveaxis(w, 2 + axis, -1)
            w = _zeros_before(xp, w[..., None], gap - 1).reshape(*w.shape[:-1], -1)[..., gap - 1 :]
            w = xp.moveaxis(_zeros_before(xp, w, -w.shape[-1] % stride), -1, 2 + axis)
    split = [size for pair in zip(phases.kernel, window.strides, strict=True) for size in pair]
    w = w.reshape(group, w.shape[0] // group, w.shape[1], *split)
    phase_axes, tap_axes = range(4, 3 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    w = xp.flip(w, tuple(phase_axes)).transpose(0, *phase_axes, 1, 2, *tap_axes)
    return _pack(ctx, xp, w.reshape(-1, inputs, *phases.kernel), phases, group)


@windows.convolve_transposed.variant("cpu")
def _convolve_transposed(
    ctx: Context, x: Permutable, w: Filters, bias: Array | None, window: Window, group: int
) -> Permutable:
    return channels_first(finished(by_phases(ctx, channels_last(x), w, window, group), bias, None))


def by_phases(ctx: Context, x: Array, w: Filters, window: Window, group: int) -> Array:
    """A transposed convolution, channels last."""
    rank = len(window.kernel)
    y = channels_last_layer(ctx, x, w, _phase_window(window), group)
    batch, *steps, channels = y.shape
    channels //= math.prod(window.strides)
    y = y.reshape(batch, *steps, group, *window.strides, channels // group)
    interleaved = [axis for index in range(rank) for axis in (1 + index, 2 + rank + index)]
    lengths = [count * stride for count, stride in zip(steps, window.strides, strict=True)]
    y = y.transpose(0, *interleaved, 1 + rank, y.ndim - 1).reshape(batch, *lengths, channels)
    full = [(n - 1) * s + e for n, s, e in zip(x.shape[1:-1], window.strides, window.extents, strict=True)]
    margins = [(-a, size - b - n, 0) for (a, b), size, n in zip(window.pads, full, lengths, strict=True)]
    return jax.lax.pad(y, jnp.zeros((), y.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
