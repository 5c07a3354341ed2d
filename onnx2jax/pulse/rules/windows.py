"""Windows that slide along time, and their transposes, which overlap and add."""

import math
from dataclasses import replace

import numpy as np

from onnx2jax.core import Array, Call, spread
from onnx2jax.core.dtypes import lowest
from onnx2jax.core.tagged import Permutable, Tensor, as_stored, permuted, untagged
from onnx2jax.core.windows import Window, split_padding
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import signal
from onnx2jax.ops.microsoft.fused import CONVOLUTIONS
from onnx2jax.ops.nn import conv, pooling
from onnx2jax.ops.tensor import shape
from onnx2jax.ops.vision import sampling
from onnx2jax.pulse.dispatch import mixing
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Signal, Span
from onnx2jax.pulse.timeline import Length
from onnx2jax.runtime.tags import propagate

Padding = tuple[int, np.ndarray | int]  # the frames added before the sequence and, at each probe, after it
_POOLS = (pooling.max_pool, pooling.average_pool, pooling.lp_pool)
SLIDING = (*CONVOLUTIONS, *_POOLS)


def window_of(call: Call, x: Signal) -> tuple[Window, int]:
    """The window of a convolution or a pool, and which of its axes time is."""
    kernel = call.get("kernel_shape") if call.op.function in _POOLS else call.given("w").shape[2:]
    index = _spatial(x, 1 if call.get("channels_last") else 2)
    return Window.declared_by(call, kernel), index


def _spatial(x: Signal, first: int = 2) -> int:
    """Which of the spatial axes time is. They start at `first`, and with channels last they end one early."""
    if not first <= x.axis < first + x.ndim - 2:
        raise NotStreamable("time is its channel axis, whose length is baked into it")
    return x.axis - first


def _run(call: Call, frames: Tensor, **changed: object) -> Permutable:
    call = replace(call, args=[frames, *call.args[1:]], attributes={**call.attributes, **changed})
    return propagate(call)[0]


def _padding(step: Step, call: Call, x: Signal, window: Window, index: int) -> Padding:
    mode = call.get("auto_pad")
    if not mode.startswith("SAME"):
        return (0, 0) if mode == "VALID" else window.pads[index]
    frames, stride = x.length.values, window.strides[index]
    before, after = split_padding(np.maximum(-frames % stride + window.extents[index] - stride, 0), mode)
    what = f"with auto_pad={mode} and a stride, the padding before the first frame"
    return step.timeline.fixed(before, what), after


@mixing(*SLIDING, margins=True)
def slide(step: Step, call: Call, x: Signal) -> Signal:
    if call.ctx.wants(1):
        raise NotStreamable("its indices depend on the total length")
    if call.get("z") is not None:
        raise NotStreamable("it adds a tensor that has the length baked in")
    window, index = window_of(call, x)
    extent, stride = window.extents[index], window.strides[index]
    before, after = _padding(step, call, x, window, index)
    room = x.length.values + before + after - extent
    last = room // stride
    if call.get("ceil_mode"):
        last = np.minimum(-(-room // stride), (x.length.values + before - 1) // stride)
    length = step.timeline.strided(x.length, stride, last + 1)
    if np.any(before + after >= extent) or call.get("ceil_mode"):
        step.timeline.require_frames(x.length, 0)
    if call.op.function in _POOLS and stride > 1 and not call.get("ceil_mode"):
        step.timeline.require_frames(length, 1)  # on less than one window, a pool may still give a frame
    frames, delay = step.slide(x, length, extent, stride, before, _outside(call, x))
    others = window.auto_padded(x.shape[x.axis - index :][: len(window.kernel)], call.get("auto_pad"))
    y = _run(call, frames, auto_pad="NOTSET", pads=others.with_pads(index, (0, 0)).onnx_pads)
    if call.op.function is pooling.average_pool and (before or np.any(after) or call.get("ceil_mode")):
        starts = step.offsets(Span.step(length, delay)) * stride - before
        y = _averaged_over_real_frames(step, call, x, y, window, starts, (before, after))
    return step.signal(y, x.axis, length, delay)


def _outside(call: Call, x: Signal) -> Array | None:
    if call.op.function is pooling.max_pool:
        return lowest(x.dtype)
    zero = call.given("x_zero")
    return None if zero is None else untagged(zero).reshape(())


def _averaged_over_real_frames(
    step: Step, call: Call, x: Signal, y: Permutable, window: Window, starts: Array, pads: Padding
) -> Permutable:
    """The operator has divided by all the frames of each window, as it saw no padding."""
    first, end, index = 0, step.end(x.length), x.axis - 2
    if call.get("count_include_pad"):
        first, end = -pads[0], step.end(step.timeline.length(x.length.values + pads[1]))
    at = starts[:, None] + np.arange(window.kernel[index], dtype=np.int32) * window.dilations[index]
    count = ((at >= first) & (at < end)).sum(1).clip(1)
    stored, axes = as_stored(y)
    return permuted(stored * spread(window.kernel[index] / count, axes[x.axis], x.ndim).astype(y.dtype), axes)


@mixing(signal.stft, margins=True)
def stft(step: Step, call: Call, x: Signal) -> Signal | None:
    extent, hop = signal.frame_extent(call), call.get("frame_step")
    if x.axis != 1 or extent is None:
        return None
    length = step.timeline.strided(x.length, hop, (x.length.values - extent) // hop + 1)
    frames, delay = step.slide(x, length, extent, hop)
    return step.signal(_run(call, frames), 1, length, delay)


def _overlap(
    step: Step, x: Signal, length: Length, extent: int, stride: int, crop: int
) -> tuple[Tensor, int, tuple[int, int]]:
    """The frames that add up to one step's results, their delay, and what to crop from the full sum."""
    step.timeline.require_frames(x.length, 0)
    ready = x.delay * stride + crop
    delay = max(ready, length.least_delay)
    back = (delay - ready + extent - 1) // stride
    count = back + x.length.rate
    frames = step.window(step.masked(x), Span(x.length, x.delay + back, count))
    before = back * stride - (delay - ready)
    return frames, delay, (before, (count - 1) * stride + extent - before - length.rate)


@mixing(conv.conv_transpose)
def conv_transpose(step: Step, call: Call, x: Signal) -> Signal:
    if call.get("output_shape"):
        raise NotStreamable("its output_shape has the length baked in")
    window, index = window_of(call, x)
    window = conv.transposed_window(
        window, x.shape[2:], call.get("auto_pad"), call.get("output_padding"), None
    )
    extent, stride, crops = window.extents[index], window.strides[index], window.pads[index]
    length = step.timeline.length((x.length.values - 1) * stride + extent - sum(crops))
    frames, delay, crops = _overlap(step, x, length, extent, stride, crops[0])
    pads = window.with_pads(index, crops).onnx_pads
    y = _run(call, frames, auto_pad="NOTSET", output_padding=None, pads=pads)
    return step.signal(y, x.axis, length, delay)


@mixing(sampling.col2im)
def fold(step: Step, call: Call, x: Signal) -> Signal | None:
    sizes = [step.timeline.dimension(size) for size in step.sizes_of(call.args[1])]
    timed = [(index, size) for index, size in enumerate(sizes) if isinstance(size, Length)]
    if len(timed) != 1:
        raise NotStreamable("its image_shape has the length baked in")
    ((index, length),), window = timed, Window.declared_by(call, call.get("block_shape"))
    extent, stride = window.extents[index], window.strides[index]
    one_block = [extent if axis == index else size for axis, size in enumerate(sizes)]
    if x.axis != 2 or math.prod(np.delete(window.output_sizes(one_block), index)) != 1:
        raise NotStreamable("there is no rule for blocks that move along other axes than time")
    blocks = (length.values + sum(window.pads[index]) - extent) // stride + 1
    step.timeline.require(blocks == x.length.values, "its image_shape does not fit the length of its input")
    frames, delay, (before, after) = _overlap(step, x, length, extent, stride, window.pads[index][0])
    full = [before + length.rate + after if axis == index else size for axis, size in enumerate(sizes)]
    (y,) = call(frames, np.array(full), pads=window.with_pads(index, (0, 0)).onnx_pads)
    crop = replace(window, pads=((-before, -after),)).padded(y, [2 + index])
    return step.signal(crop, 2 + index, length, delay)


@mixing(shape.depth_to_space)
def depth_to_space(step: Step, call: Call, x: Signal) -> Signal:
    _spatial(x)
    block = call.get("blocksize")
    length = step.timeline.length(x.length.values * block)
    return step.signal(_run(call, x.array), x.axis, length, x.delay * block)


@mixing(shape.space_to_depth)
def space_to_depth(step: Step, call: Call, x: Signal) -> Signal:
    _spatial(x)
    block = call.get("blocksize")
    length = step.timeline.strided(x.length, block, x.length.values // block)
    step.timeline.require(x.length.values % block == 0, "its blocks never divide the length of its input")
    frames, delay = step.slide(x, length, block, block)
    return step.signal(_run(call, frames), x.axis, length, delay)
