"""Concat along time: a sequence, with a few frames before it and after it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, normalise, spread
from onnx2jax.core.labels import axes_of
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import traced
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import shape
from onnx2jax.pulse import due
from onnx2jax.pulse.dispatch import apply, reading, rule, with_running
from onnx2jax.pulse.rules import positional
from onnx2jax.pulse.rules.fillers import Filler
from onnx2jax.pulse.rules.margins import pad_edges
from onnx2jax.pulse.rules.relative import back_to_back
from onnx2jax.pulse.rules.shapes import measured
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import (
    Pending,
    Signal,
    Sizes,
    StreamTensor,
    Timed,
    depends_on_time,
    is_positional,
    unwrapped,
)


@rule(shape.concat)
@with_running(shape.concat)
def concat(step: Step, call: Call) -> Timed | None:
    parts = [x for x in call.args if 0 not in x.shape]
    places = [index for index, x in enumerate(parts) if isinstance(x, Timed)]
    if not places or any(isinstance(x, Sizes) for x in parts):
        return None
    x, before, after = parts[places[0]], parts[: places[0]], parts[places[0] + 1 :]
    if (axis := normalise(call.get("axis"), x.ndim)) not in x.lengths:
        return None
    if len(parts) == 2 and all(is_positional(y) and list(y.lengths) == [axis] for y in parts):
        return back_to_back(step, call, *parts)
    if len(places) > 1:
        raise NotStreamable("it puts one whole sequence after another")
    if any(isinstance(part, Filler) for part in before):
        raise NotStreamable("how many frames it puts before the sequence depends on the total length")
    if stray := [
        y for y in parts if isinstance(y, Pending) and not (isinstance(y, Filler) and y.axis == axis)
    ]:
        raise stray[0].refusal
    edges = [getattr(part, "edge", None) for part in (*before, *after)]
    if edges and edges == [(x, 0)] * len(before) + [(x, -1)] * len(after):
        return pad_edges(step, x, *(sum(part.shape[axis] for part in side) for side in (before, after)))
    if not after and is_positional(x) and len(x.lengths) == 1 and not any(map(depends_on_time, before)):
        return positional.joined(step, call, before, x)
    y = _joined(step, before, x := step.unmerged(x), after)
    if not after:
        step.rests[y] = sum(part.shape[axis] for part in before), x
    return y


def _joined(step: Step, before: Sequence[StreamTensor], x: Signal, after: Sequence[StreamTensor]) -> Signal:
    step.timeline.require_frames(x.length, 0)
    parts = [*before, *after]
    counts = [
        y.counts if isinstance(y, Filler) else np.full_like(x.length.values, y.shape[x.axis]) for y in parts
    ]
    counts.insert(len(before), x.length.values)
    *starts, total = np.cumsum([0 * x.length.values, *counts], 0)
    prefix, length = int(starts.pop(len(before))[0]), step.timeline.length(total)
    blocks = [part.frame if isinstance(part, Filler) else part for part in parts]
    for block, start in zip(blocks, starts, strict=True):
        offsets = spread(np.arange(block.shape[x.axis]), x.axis, x.ndim)
        x = step.delayed(x, due.delay_for(step, block, length, start, offsets) + prefix)
    frames, at = untagged(x.array), step.offsets(x.span) + prefix
    for index, (block, start) in enumerate(zip(blocks, starts, strict=True)):
        if index < len(before):
            place = at - int(start[0])
            here = (place >= 0) & (at < prefix)
        else:
            place = at - step.end(step.timeline.length(start))
            here = place >= 0
        frames = jnp.where(spread(here, x.axis, x.ndim), _frames_at(block, place, x.axis), frames)
    return step.signal(frames, x.axis, length, x.delay - prefix)


def _frames_at(block: StreamTensor, places: Array, axis: int) -> Array:
    frames = traced(untagged(unwrapped(block)))
    return frames if frames.shape[axis] == 1 else jnp.take(frames, places, axis, mode="clip")


@reading(Filler)
def filler(step: Step, call: Call, x: Filler) -> object:
    if call.op.function is shape.concat:
        return concat(step, call)
    if call.op.function in (shape.shape_of, shape.size_of):
        sizes = np.array(step.sizes_of(x.shape))
        sizes[x.axis] = x.counts
        return measured(step, call, sizes)
    if any(depends_on_time(y) for y in call.args if y is not x) or len(call.ctx.outputs) > 1:
        return None
    on_frame = Call(call.op, [x.frame if y is x else y for y in call.args], call.attributes, call.ctx)
    axes = axes_of(on_frame)
    labels = {axes.of_input(index, x.axis) for index, y in enumerate(call.args) if y is x} if axes else set()
    if axes is None or len(labels) > 1 or not axes.keeps(label := labels.pop()):
        return None
    (frame,), axis = apply(step, on_frame), axes.of_output(0).index(label)
    return Filler.of(frame, axis, x.counts) if frame.shape[axis] == 1 else None
