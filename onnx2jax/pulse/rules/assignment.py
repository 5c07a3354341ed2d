"""Assignment to a slice, as in `y[:, 1:] -= z`. Exporters spell it as a scatter at a grid of indices."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Call, along, normalise, spread
from onnx2jax.core.labels import Axes
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static, traced
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse import due
from onnx2jax.pulse.dispatch import op, rule, with_running
from onnx2jax.pulse.framewise import per_frame
from onnx2jax.pulse.refusals import BAKED
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import (
    Field,
    Running,
    Signal,
    Sizes,
    Span,
    StreamTensor,
    StreamValue,
    Timed,
    depends_on_time,
    is_positional,
    resized,
    time_axes,
    unwrapped,
)

_SAMPLED_ITEMS = 2**16
_MOST_ROWS = 4096
_FAR_ROWS = (10_007, 65_535, 720_719, 1_000_003)


@rule(indexing.scatter_nd)
@with_running(indexing.scatter_nd)
def assign(step: Step, call: Call) -> StreamValue:
    x, indices, updates = call.args
    if not isinstance(x, Timed) or isinstance(updates, Sizes):
        return None
    if min(x.lengths) >= indices.shape[-1]:
        return None if depends_on_time(indices) else _across_features(step, call)
    if len(x.lengths) > 1:
        return None
    if isinstance(updates, Timed):
        return _along_time(step, call, x, indices, updates) if is_positional(indices) else None
    return _at_ends(step, call, x, indices, updates)


@rule(indexing.scatter_elements)
@with_running(indexing.scatter_elements)
def assign_elements(step: Step, call: Call) -> StreamValue:
    x, indices, updates = call.args
    axis = normalise(call.get("axis"), x.ndim)
    if list(time_axes(x)) != [axis] or not is_static(indices):
        return None
    grid = np.stack([indices if own == axis else at for own, at in enumerate(np.indices(indices.shape))], -1)
    return op(step, call, indexing.scatter_nd, x, grid, updates, reduction=call.get("reduction"))


def _across_features(step: Step, call: Call) -> StreamValue:
    x, indices, updates = call.args
    depth, rows = indices.shape[-1], [None] * (indices.ndim - 1)
    if isinstance(updates, Running):
        return None
    if [axis - len(rows) + depth for axis in time_axes(updates)] != list(x.lengths):
        raise NotStreamable(BAKED)
    axes = Axes([range(x.ndim), (), [*rows, *range(depth, x.ndim)]], [range(x.ndim)])
    return per_frame(step, call, axes)[0]


def _along_time(step: Step, call: Call, x: Timed, indices: Field, updates: Timed) -> Signal | None:
    """Frame p of the updates goes to frame `first + stride * p`."""
    if len(indices.lengths) > 1 or list(indices.lengths) != list(updates.lengths):
        return None
    ((axis, length),), ((own, count),) = x.lengths.items(), updates.lengths.items()
    stride, rest = divmod(length.rate, count.rate)
    grid = None if rest else step.recall("grid", lambda: _first_grid(step, indices, axis, stride))
    if grid is None:
        return None
    first = int(grid[..., axis].flat[0])
    step.timeline.require(indices.lengths[own].values == count.values, "its inputs differ in length")
    fits = (first + stride * (count.values - 1) < length.values) | (count.values < 1)
    step.timeline.require(fits, "its indices lie past the end of the sequence")
    x, updates = (step.unmerged(y) if isinstance(y, Signal) else y for y in (x, updates))
    delay = max(_delay(x), _delay(updates) * stride - first)
    lag, phase = divmod(delay + first, stride)
    span, is_time = Span.step(length, delay), np.arange(grid.shape[-1]) == axis
    places = spread(phase + stride * np.arange(count.rate), own, grid.ndim)
    frames = untagged(step.read(x, {axis: span}))
    (y,) = call(frames, np.where(is_time, places, grid), step.read(updates, {own: Span.step(count, lag)}))
    at = step.offsets(span) - first
    assigned = (at >= 0) & (at // stride < step.end(count))
    return step.signal(jnp.where(spread(assigned, axis, x.ndim), y, frames), axis, length, delay)


def _delay(x: Timed) -> int:
    ((axis, length),) = x.lengths.items()
    return x.delays.get(axis, length.least_delay)


def _first_grid(step: Step, indices: Field, axis: int, stride: int) -> np.ndarray | None:
    """The indices of the first update, if they name one frame, and later ones only move on by `stride`."""
    ((own, length),) = indices.lengths.items()
    items = max(int(np.prod(indices.shape)) // length.rate, 1)
    rows = np.array([*range(min(max(_SAMPLED_ITEMS // items, 16), _MOST_ROWS)), *_FAR_ROWS])
    rows = rows[rows < (step.timeline.most_frames(length) or np.inf)]
    content = step.content(indices, {own: Span.over(length, rows)})
    if content is None or not content.size:
        return None
    grid = content[along(own, slice(1))]
    moves = spread(stride * rows, own, grid.ndim) * (np.arange(grid.shape[-1]) == axis)
    is_one_frame = np.all(grid[..., axis] == grid[..., axis].flat[0]) and grid[..., axis].min() >= 0
    return grid if is_one_frame and np.array_equal(content, grid + moves) else None


def _at_ends(step: Step, call: Call, x: Timed, indices: StreamTensor, updates: StreamTensor) -> Signal | None:
    """The indices name frames at fixed distances from the start or the end."""
    ((axis, length),) = x.lengths.items()
    grid = step.recall("grid", lambda: _counted_from_ends(step, indices, axis, length.values))
    if grid is None or not grid.size:
        return None
    offsets, x = grid[..., axis], step.unmerged(x)
    from_end = offsets < 0
    step.timeline.require_frames(length, max(offsets.max() + 1, -offsets.min()))
    by_update = offsets.reshape(*offsets.shape, *[1] * (updates.ndim - offsets.ndim))
    start = (length.values, by_update) if from_end.all() else (0, np.maximum(by_update, 0))
    end_is_known = length.least_delay - int(min(offsets.min(), 0))
    x = step.delayed(x, max(end_is_known, due.delay_for(step, updates, length, *start)))
    at = jnp.where(from_end, step.end(length), 0) + offsets.astype(np.int32) - step.start(x.span)
    # Updates for other steps go to a spare frame.
    at = jnp.where((at >= 0) & (at < length.rate), at, length.rate)
    frames = untagged(x.array)
    frames = jnp.concatenate([frames, jnp.zeros(resized(x.shape, axis, 1), x.dtype)], axis)
    places = jnp.where(np.arange(grid.shape[-1]) == axis, at[..., None], traced(grid))
    (y,) = call(frames, places, unwrapped(updates))
    return step.signal(y[along(axis, slice(length.rate))], axis, length, x.delay)


def _counted_from_ends(step: Step, indices: StreamTensor, axis: int, frames: np.ndarray) -> np.ndarray | None:
    """The indices, with those along time that follow the length as negative ones."""
    if not isinstance(indices, Sizes):
        return None if depends_on_time(indices) else step.content(indices, {})
    grid = indices.values.astype(np.int64)
    from_end = grid[..., axis, -1:] > frames[-1] // 2
    grid[..., axis, :] -= from_end * frames
    return step.timeline.settled(grid) if step.timeline.holds(~from_end | (grid[..., axis, :] < 0)) else None
