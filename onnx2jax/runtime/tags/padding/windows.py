"""Rules for windows that slide along padded axes, and for their transposes."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Value, Window
from onnx2jax.core.dtypes import lowest
from onnx2jax.core.padded import filled, fitted, moved_by, sized, sizes_in
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.sizes import (
    Dim,
    assumed,
    equal,
    greatest,
    is_hosted,
    padded_size,
    product,
    same,
    true_size,
    varies,
)
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_symbolic, traced
from onnx2jax.ops.math import signal
from onnx2jax.ops.microsoft import qlinear, standard
from onnx2jax.ops.microsoft.fused import CONVOLUTIONS, finish, fused_conv
from onnx2jax.ops.nn import conv, pooling
from onnx2jax.ops.vision.sampling import col2im
from onnx2jax.runtime.tags.padding import base, generic, shapes
from onnx2jax.runtime.tags.padding.base import (
    NoRule,
    code_of_zero,
    given_sizes,
    harmless,
    knowing,
    listed_sizes,
    require_fixed,
    rule,
    run_padded,
)

_CONVOLUTIONS = (*CONVOLUTIONS, standard.nhwc_conv)
_AVERAGES = (pooling.average_pool, qlinear.qlinear_average_pool)
_MAXIMA = (pooling.max_pool, qlinear.nhwc_max_pool)


def _kernel(call: Call) -> tuple[int, ...]:
    """Packed weights remember their shape in ONNX's usual layout."""
    w = call.given("w")
    is_channels_last = call.op.function is standard.nhwc_conv and not call.op.inputs[1].is_packed
    return w.shape[1:-1] if is_channels_last else w.shape[2:]


@rule(*(each for each in _CONVOLUTIONS if each is not fused_conv), *_AVERAGES, *_MAXIMA, pooling.lp_pool)
def _slide(call: Call) -> list[Value]:
    """The padding gets what the operator puts outside the tensor, so it only has to be told the pads."""
    x, function = call.args[0], call.op.function
    is_channels_last = call.get("channels_last") or function in (standard.nhwc_conv, qlinear.nhwc_max_pool)
    spatial = range(1, x.ndim - 1) if is_channels_last else range(2, x.ndim)
    sizes = [x.shape[axis] for axis in spatial]
    if not (varies(*sizes) or call.ctx.wants(1)):
        raise NoRule
    if function in _CONVOLUTIONS:
        require_fixed(x.shape[-1 if is_channels_last else 1], *sizes_in(call.given("w")))
        window, changed = Window.declared_by(call, _kernel(call)).auto_padded(sizes, call.get("auto_pad")), {}
    else:
        geometry = pooling.PoolGeometry(
            **{own.name: call.get(own.name) for own in fields(pooling.PoolGeometry)}
        )
        window, changed = geometry.window(sizes), {"ceil_mode": 0}
    counts = window.output_sizes(sizes)
    for count in counts:
        call.ctx.require(
            is_symbolic(count) or count > 0,
            f"the input is smaller than the window, which spans {list(window.extents)}",
        )
    array, pads = _with_fixed_pads(call, window, spatial, counts)
    shape = [*x.shape[: spatial.start], *counts, *x.shape[spatial.stop :]]
    if function in _AVERAGES:
        rooms = list(map(padded_size, counts))
        items = pooling.items_averaged(geometry, sizes, rooms, call.get("count_include_pad"))
        call = knowing(call, {"count": items})
    if function not in _CONVOLUTIONS:
        y, *indices = run_padded(call, array, auto_pad="NOTSET", pads=pads, **changed)
        return [sized(y, shape), *(sized(_true_indices(call, own, array, window), shape) for own in indices)]
    if (z := call.given("z")) is not None:
        changed = {"z": harmless(call, z)}
    (y,) = run_padded(call, array, auto_pad="NOTSET", pads=pads, **changed)
    channels = -1 if is_channels_last else 1
    shape[channels] = y.shape[channels]
    return [sized(y, shape)]


@rule(fused_conv)
def _slide_and_finish(call: Call) -> list[Value]:
    """A residual that may not fit the result as it is gets added apart, and broadcasts as in any sum."""
    x, z = call.args[0], call.given("z")
    slide = _slide if varies(*x.shape[2:]) else generic.follow
    if z is None:
        return slide(call)
    window = Window.declared_by(call, _kernel(call)).auto_padded(x.shape[2:], call.get("auto_pad"))
    result = [x.shape[0], call.given("w").shape[0], *window.output_sizes(x.shape[2:])]
    pairs = zip(z.shape[::-1], result[::-1], strict=False)
    if z.ndim <= x.ndim and all(same(size, 1) or same(size, own) for size, own in pairs):
        return slide(call)
    (y,) = slide(call.replaced(z=None, activation=""))
    return generic.follow(Call(BY_FUNCTION[finish], [y, z], call.attributes, call.ctx))


def _with_fixed_pads(
    call: Call, window: Window, spatial: Sequence[int], counts: Sequence[Dim]
) -> tuple[Any, list[int]]:
    """An array and its pads, which give as many windows as `counts` have room for."""
    x = call.args[0]
    outside = lowest(x.dtype) if call.op.function in _MAXIMA else code_of_zero(call, "x_zero")
    reads_padding = max(window.extents) > 1 or any(pair != (0, 0) for pair in window.pads)
    array, pads = filled(x, outside) if reads_padding else harmless(call, x), []
    by_axis = zip(spatial, window.pads, window.extents, window.strides, counts, strict=True)
    for axis, (before, after), extent, stride, count in by_axis:
        needed = (padded_size(count) - 1) * stride + extent
        if varies(before):
            array, before, after = moved_by(array, axis, -before, needed, outside), 0, 0
        elif varies(after) or (array.shape[axis] + before + after - needed) // stride != 0:
            array, after = moved_by(array, axis, 0, max(needed - before, 1), outside), 0
        pads.append((before, after))
    return array, replace(window, pads=tuple(pads)).onnx_pads


def _true_indices(call: Call, indices: Array, array: Tensor, window: Window) -> Array:
    """MaxPool's flat indices count the items of the whole array."""
    require_fixed(*(before for before, _ in window.pads))
    order = [0, 1, *range(2, array.ndim)[:: -1 if call.get("storage_order") else 1]]
    lengths = [true_size(call.args[0].shape[axis]) for axis in order]
    return jnp.where(
        indices < 0, indices, shapes.converted_places(indices, [array.shape[axis] for axis in order], lengths)
    )


@rule(pooling.max_unpool)
def _unpool(call: Call) -> list[Value]:
    x, window = call.args[0], Window.declared_by(call, call.get("kernel_shape"))
    shape = [*x.shape[:2], *window.spanned_sizes(x.shape[2:])]
    shape = shape if call.given("output_shape") is None else given_sizes(call, "output_shape")
    indices = base.matched(call, call.given("indices"), x.shape)
    rooms, total = list(map(padded_size, shape)), true_size(product(shape))
    places = traced(untagged(filled(indices, 2**31 - 1)))
    places = jnp.where(places < 0, places + total, places)
    places = jnp.where(
        (places >= 0) & (places < total), shapes.padded_places(places, shape), math.prod(rooms)
    )
    return [sized(run_padded(call, harmless(call, x), places, output_shape=rooms)[0], shape)]


@rule(conv.conv_transpose)
def _conv_transpose(call: Call) -> list[Value]:
    x = call.args[0]
    require_fixed(x.shape[1], *(x.shape[2:] if call.get("output_shape") else ()))
    (y,) = run_padded(call, filled(x, 0))
    strides = call.get("strides") or [1] * (x.ndim - 2)
    # Each further item of the input adds one stride to the result, whatever the pads are.
    by_axis = zip(x.shape[2:], y.shape[2:], strides, strict=True)
    sizes = [length + (size - padded_size(size)) * stride for size, length, stride in by_axis]
    if is_hosted(*sizes) and not all(assumed(size > 0) for size in filter(varies, (*x.shape[2:], *sizes))):
        raise NoRule
    return [sized(y, [x.shape[0], y.shape[1], *(greatest(size, 0) for size in sizes)])]


@rule(signal.stft)
def _stft(call: Call) -> list[Value]:
    x = call.args[0]
    require_fixed(*x.shape[2:], *sizes_in(call.given("frame_step")), *sizes_in(call.given("frame_length")))
    extent = signal.frame_extent(call)
    if extent is None or x.ndim < 2:
        raise NoRule
    (y,) = run_padded(call, harmless(call, x))
    call.ctx.require(x.shape[1] >= extent, f"the signal is shorter than one frame of {extent}")
    return [sized(y, [x.shape[0], (x.shape[1] - extent) // call.get("frame_step") + 1, *y.shape[2:]])]


@rule(col2im)
def _fold(call: Call) -> list[Value]:
    x, image = call.args[0], listed_sizes(call, "image_shape")
    require_fixed(x.shape[1], *listed_sizes(call, "block_shape"))
    window = Window.declared_by(call, call.get("block_shape"))
    counts, rooms = window.output_sizes(image), list(map(padded_size, image))
    for condition in (equal(x.shape[2], product(counts)), *(count > 0 for count in counts)):
        call.ctx.require(condition, "its image_shape does not fit the number of blocks")
    blocks = shapes.reshaped(x, [*x.shape[:2], *counts])
    array = untagged(fitted(filled(blocks, 0), [*x.shape[:2], *window.output_sizes(rooms)]))
    (y,) = run_padded(call, array.reshape(*array.shape[:2], -1), image_shape=rooms)
    return [sized(y, [x.shape[0], y.shape[1], *image])]
