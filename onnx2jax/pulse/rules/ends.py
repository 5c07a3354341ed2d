"""A sequence's first and last frames, taken apart from it."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, spread
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.tagged import untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math.generators import range_
from onnx2jax.pulse.due import ALWAYS
from onnx2jax.pulse.refusals import BAKED
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Due, Field, Running, Signal, Sizes, Span, Timed

_MOST_FIRST_FRAMES = 2**16
_MOST_LAST_POSITIONS = 256  # each is worked out at every probe


def first_frames(step: Step, call: Call, x: Timed, wanted: range) -> Running | Sizes | np.ndarray:
    """Frames at fixed positions."""
    if len(wanted) > _MOST_FIRST_FRAMES:
        raise NotStreamable(BAKED)
    at = np.array(wanted, np.int32)
    step.timeline.require_frames(next(iter(x.lengths.values())), max(wanted.start + 1, wanted.stop))
    if len(at) and (positions := _positions(step, x, at)) is not None:
        return positions
    x = step.unmerged(x)
    steps = spread((at.astype(np.int64) + x.delay) // x.length.rate, x.axis, x.ndim)
    due = Due(np.asarray(steps), baked=call.ctx.label if len(at) > 1 else "")
    edge = (x, 0) if list(wanted) == [0] else None
    return Running(_kept(step, x, x.span, at, at >= step.start(x.span)), call.ctx.label, edge, due)


def last_frames(step: Step, call: Call, x: Timed, wanted: range) -> Running | Sizes | np.ndarray:
    """Frames at fixed, negative offsets from the end."""
    length, back = next(iter(x.lengths.values())), -min(wanted, default=wanted.start)
    step.timeline.require_frames(length, back)
    offsets = np.array(wanted, np.int32)
    are_few = 0 < len(wanted) <= _MOST_LAST_POSITIONS
    if are_few and (positions := _positions(step, x, offsets[:, None] + length.values)) is not None:
        return step.as_sizes(positions)
    x = step.unmerged(x)
    start, end = step.start(x.span), step.end(x.length)
    at = jnp.minimum(start + x.length.rate, end) + offsets
    span = Span(x.length, x.delay + back - 1, x.length.rate + back - 1)
    edge = (x, -1) if list(wanted) == [-1] else None
    frames = _kept(step, x, span, at, (start < end)[None])
    return Running(frames, call.ctx.label, edge, Due(np.array(ALWAYS), (x.span,)))


def _positions(step: Step, x: Timed, at: np.ndarray) -> np.ndarray | None:
    """Items of a Range, which are known without waiting. An assignment names its frames with them."""
    if not (isinstance(x, Field) and x.op.function is range_ and is_integer(x.dtype)):
        return None
    content = step.content(x, {0: Span.over(x.lengths[0], at.ravel())})
    return None if content is None else content.reshape(at.shape)


def _kept(step: Step, x: Signal, span: Span, wanted: Array, usable: Array) -> Array:
    """State that takes the frames at the positions `wanted` whenever `usable`, and else holds still."""
    step.prime(x)
    frames = untagged(step.pick(x, span, wanted))
    kept = step.slot("kept", jnp.zeros_like(frames))
    kept.value = jnp.where(spread(usable, x.axis, x.ndim), frames, kept.value)
    return kept.value
