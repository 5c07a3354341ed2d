"""The sums of a convolution and of its gradient to the filters, in the forms that XLA runs fastest on a CPU.

Tensors are channels last, and filters are `[*kernel, channels of a group, features]`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from onnx2jax.core import Array, Context, Window, flow
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_symbolic, surely_at_most
from onnx2jax.kernels import products, windows
from onnx2jax.kernels.cpu.bilinear import Shape
from onnx2jax.kernels.cpu.products import ByColumns

MOST_TAPS = 32  # each tap of an unrolled form is more for XLA to compile
_NARROW = 64  # channels times features
_FEW_CHANNELS = 8
_SMALL_MAP = 64  # output positions
_MIDDLING_MAP = 1000
_SHORT_SIGNAL = 256  # as in one step of a stream


def _spatial(x: Array) -> range:
    return range(1, x.ndim - 1)


def _has_known_sizes(x: Array) -> bool:
    """Slices of a symbolic axis need constraints on it, and XLA's convolution does not."""
    return not any(map(is_symbolic, x.shape[1:-1]))


def _padded_once(x: Array, window: Window) -> tuple[Array, Window]:
    """The barrier keeps XLA from folding the padding, and whatever made `x`, into each read."""
    x, window = windows.padded_ahead(x, window)
    return optimization_barrier(x), window


def _by_group(x: Array, group: int) -> Array:
    return x.reshape(*x.shape[:-1], group, x.shape[-1] // group)


def _groups_first(x: Array, group: int) -> Array:
    return jnp.moveaxis(_by_group(x, group), -2, 0)


def _groups_joined(x: Array) -> Array:
    return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], x.shape[0] * x.shape[-1])


def is_worth_unfolding(x: Array, matrix: Tensor, window: Window) -> bool:
    """Patches are worth copying while they are few, or no larger than the input."""
    taps, rows = math.prod(window.kernel), x.shape[0] * math.prod(window.output_sizes(x.shape[1:-1]))
    most = _MIDDLING_MAP if isinstance(matrix, ByColumns) else _SHORT_SIGNAL if x.ndim == 3 else _SMALL_MAP
    return taps == 1 or (taps <= MOST_TAPS and surely_at_most(rows, most))


def _is_narrow(x: Array, features: int, group: int) -> bool:
    """Whether the products of a group would leave most of each vector idle."""
    channels, features = x.shape[-1] // group, features // group
    return is_float(x.dtype) and 0 < channels * features <= _NARROW and channels <= max(group, features)


def _channels_as_taps(x: Array, window: Window, group: int) -> tuple[Array, Window]:
    """For a depthwise sum whose channels are the groups, over one more axis: the channels of a group."""
    pads = (*window.pads, (0, 0))
    kernel = (*window.kernel, x.shape[-1] // group)
    return _by_group(x, group).mT, Window(kernel, (*window.strides, 1), (*window.dilations, 1), pads)


def products_of(ctx: Context, x: Array, w: Array, window: Window, group: int) -> Array:
    """A convolution. XLA's own grouped one is several times slower than a loop over the groups."""
    if _is_narrow(x, w.shape[-1], group) and _has_known_sizes(x):
        inputs, deeper = _channels_as_taps(products.factor(jnp, ctx, x), window, group)
        y = optimization_barrier(shifted_sum(inputs, optimization_barrier(_by_group(w, group).mT), deeper))
        return y.mT.reshape(*y.shape[:-2], w.shape[-1]).astype(x.dtype)
    if group == 1:
        return _direct(ctx, x, w, window)
    pairs = _groups_first(x, group), _groups_first(w, group)
    return _groups_joined(jax.lax.map(lambda pair: _direct(ctx, pair[0], pair[1], window), pairs))


def unfolded(ctx: Context, x: Array, matrix: Tensor, window: Window, group: int) -> Array:
    """One product over copied patches. The matrix has a row for each tap and channel of a group."""
    counts, taps = window.output_sizes(x.shape[1:-1]), math.prod(window.kernel)
    patches: Array
    if x.ndim == 3 and taps > 1 and surely_at_most(counts[0], _SHORT_SIGNAL):  # one kernel for all taps
        at = np.arange(counts[0])[:, None] * window.strides[0] + np.arange(taps) * window.dilations[0]
        patches = jnp.take(window.padded(x, [1]), at.ravel().astype(np.int32), 1, mode="clip")
    else:
        patches = jnp.concatenate(list(window.taps(x, _spatial(x))), -1)
    rows, (inner, features) = (x.shape[0], *counts), matrix.shape
    if group == 1:
        return products.dense(ctx, patches.reshape(*rows, inner), matrix)
    patches = _groups_first(patches.reshape(*rows, taps, x.shape[-1]), group)
    factors = patches.reshape(group, math.prod(rows), inner), _groups_first(untagged(matrix), group)
    return _groups_joined(products.contract(ctx, jnp.matmul, *factors)).reshape(*rows, features)


def _xla(ctx: Context, x: Array, w: Array, window: Window) -> Array:
    # JAX takes no symbolic padding, and XLA uses a naive loop if the filters are larger than the input.
    sizes = x.shape[1:-1]
    are_known = not any(map(is_symbolic, chain(sizes, window.kernel, *window.pads)))
    if not are_known or any(map(operator.gt, window.kernel, sizes)):
        x, window = _padded_once(x, window)
    data, filters = (0, x.ndim - 1, *_spatial(x)), (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    numbers = jax.lax.ConvDimensionNumbers(data, filters, data)
    return products.contract(
        ctx, partial(windows.xla_convolution(window, 1), dimension_numbers=numbers), x, w
    )


def _direct(ctx: Context, x: Array, w: Array, window: Window) -> Array:
    """XLA is quick for two spatial axes. The taps along a third become channels."""
    if x.ndim <= 4 or window.kernel[0] > MOST_TAPS or not _has_known_sizes(x):
        return _xla(ctx, x, w, window)
    depth, plane = (
        Window(window.kernel[axes], window.strides[axes], window.dilations[axes], window.pads[axes])
        for axes in (slice(1), slice(1, None))
    )
    x = jnp.concatenate(list(depth.taps(x, [1])), -1)
    w = jnp.moveaxis(w, 0, -3).reshape(*plane.kernel, x.shape[-1], w.shape[-1])
    y = _direct(ctx, x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), w, plane)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def shifted_sum(x: Array, w: Array, window: Window) -> Array:
    """A depthwise convolution, in float32 or wider. XLA's own is some fifty times slower."""
    x, window = _padded_once(x, window)
    return _sum_of_taps(x, w.astype(jnp.promote_types(x.dtype, np.float32)), window)


def _sum_of_taps(x: Array, w: Array, window: Window) -> Array:
    """Many taps are taken in a loop, a slab of the kernel at a time. There is no padding."""
    taps, axis = math.prod(window.kernel), int(np.argmax(window.kernel))
    if taps <= 2 * MOST_TAPS:
        rows = jnp.unstack(w.reshape(taps, *w.shape[-2:]))
        terms = [tap * row for tap, row in zip(window.taps(x, _spatial(x)), rows, strict=True)]
        return sum(terms[1:], terms[0])
    size, counts = window.kernel[axis], window.output_sizes(x.shape[1:-1])

    def slab(start: Array | int, thickness: int) -> Array:
        filters = jax.lax.dynamic_slice_in_dim(w, start, thickness, axis)
        part = replace(window, kernel=filters.shape[:-2])
        span = part.spanned_sizes(counts)[axis]
        inputs = jax.lax.dynamic_slice_in_dim(x, start * window.dilations[axis], span, 1 + axis)
        return _sum_of_taps(optimization_barrier(inputs), optimization_barrier(filters), part)

    thickness = max(MOST_TAPS * size // taps, 1)
    first = size % thickness
    shape = jnp.broadcast_shapes((x.shape[0], *counts, 1), w.shape[-2:])
    y = slab(0, first) if first else jnp.zeros(shape, w.dtype)
    starts = np.arange(first, size, thickness, dtype=np.int32)
    return flow.scan(lambda y, start: (y + slab(start, thickness), None), y, starts)[0]


def filter_gradient(ctx: Context, x: Array, y: Array, window: Window, group: int) -> Array:
    """From the input, and the cotangent of the result."""
    channels, features, rows = x.shape[-1] // group, y.shape[-1] // group, math.prod(y.shape[:-1])
    if group > 1 and _is_narrow(x, y.shape[-1], group):
        inputs, deeper = _channels_as_taps(x, window, group)
        sums = depthwise_gradient(inputs, optimization_barrier(_by_group(y, group).mT), deeper, kept=2)
        return sums.mT.reshape(*window.kernel, channels, y.shape[-1])
    if min(channels, features) < _FEW_CHANNELS:
        pairs = _groups_first(x, group), _groups_first(y, group)
        return _groups_joined(jax.lax.map(lambda pair: _correlated(ctx, pair[0], pair[1], window), pairs))
    slopes = _groups_first(y, group).reshape(group, rows, features)

    def product(tap: Array) -> Array:
        inputs = _groups_first(tap, group).reshape(group, rows, channels)
        return _groups_joined(products.einsum(ctx, "gpc,gpf->gcf", inputs, slopes))

    return _tap_by_tap(product, x, window)


def _correlated(ctx: Context, x: Array, y: Array, window: Window) -> Array:
    """A convolution of each channel, with the cotangent as filters and the batch as channels."""
    if y.shape[-1] < x.shape[-1] and max(window.strides) == 1:  # XLA copies patches, so give it the narrower
        pads = tuple((n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.extents, window.pads, strict=True))
        return jnp.flip(_correlated(ctx, y, x, replace(window, pads=pads)), range(len(pads))).mT
    swapped = Window(y.shape[1:-1], window.dilations, window.strides, pads_as_read(window, x.shape, y.shape))
    return jnp.moveaxis(_xla(ctx, x.swapaxes(0, -1), jnp.moveaxis(y, 0, -2), swapped), 0, -2)


def pads_as_read(window: Window, inputs: Shape, results: Shape) -> tuple[tuple[int, int], ...]:
    """The padding, less the items at the end of each axis that the last window does not reach."""
    by_axis = zip(window.pads, inputs[1:-1], window.spanned_sizes(results[1:-1]), strict=True)
    return tuple((before, after - (size - read)) for (before, after), size, read in by_axis)


def depthwise_gradient(x: Array, y: Array, window: Window, kept: int = 1) -> Array:
    """The gradient of `shifted_sum` to its filters, which have the last `kept` axes of `y`."""
    y = y.astype(jnp.promote_types(y.dtype, np.float32))
    return _tap_by_tap(lambda tap: (tap * y).sum(range(y.ndim - kept)), x, window)


def _tap_by_tap(function: Callable[[Array], Array], x: Array, window: Window) -> Array:
    """`function` of the items that each tap meets. A loop holds one copy at a time, and compiles quickly."""
    counts = window.output_sizes(x.shape[1:-1])
    x, _ = _padded_once(x, window)
    span = x.shape[0], *((n - 1) * s + 1 for n, s in zip(counts, window.strides, strict=True)), x.shape[-1]

    def at(start: Array) -> Array:
        zero = np.uint32(0)  # XLA must see that a mesh may split these axes
        tap = jax.lax.dynamic_slice(x, (zero, *jnp.unstack(start), zero), span)
        return function(jax.lax.slice(tap, (0,) * x.ndim, span, (1, *window.strides, 1)))

    rows = jax.lax.map(at, np.uint32(np.array(list(np.ndindex(window.kernel))) * window.dilations))
    return rows.reshape(*window.kernel, *rows.shape[1:])
