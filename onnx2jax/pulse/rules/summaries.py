"""Running totals, and frames at fixed places."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, along, spread
from onnx2jax.core.tagged import untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math.reductions import cum_prod, cum_sum
from onnx2jax.pulse.dispatch import rule
from onnx2jax.pulse.generic import real_frames
from onnx2jax.pulse.rules.positional import running_sum
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Span, Timed, is_positional


@rule(cum_sum, cum_prod)
def cumulative(step: Step, call: Call) -> Timed | None:
    x, monoid = call.args[0], call.op.monoid
    if not isinstance(x, Timed) or monoid is None:
        return None
    if call.get("reverse"):
        raise NotStreamable("it runs backward along time")
    counts = call.op.function is cum_sum and is_positional(x) and len(x.lengths) == 1
    if counts and (closed := running_sum(step, call, x)) is not None:
        return closed
    x = step.unmerged(x)
    frames = real_frames(step, x, monoid)
    (within,), last = call(frames), along(x.axis, slice(-1, None))
    total = step.slot("total", jnp.full_like(within[last], monoid.neutral(within.dtype)))
    y = monoid.combine(total.value, within)
    total.value = monoid.combine(y[last], frames[last]) if call.get("exclusive") else y[last]
    return step.signal(y.astype(jax.dtypes.canonicalize_dtype(x.dtype)), x.axis, x.length, x.delay)


def _kept(step: Step, x: Signal, span: Span, wanted: Array, usable: Array) -> Array:
    """State that takes the frames at the positions `wanted` whenever `usable`, and else holds still."""
    step.prime(x)
    frames = untagged(step.pick(x, span, wanted))
    kept = step.slot("kept", jnp.zeros_like(frames))
    kept.value = jnp.where(spread(usable, x.axis, x.ndim), frames, kept.value)
    return kept.value


def first_frames(step: Step, call: Call, x: Signal, wanted: range) -> Running:
    """Frames at fixed positions."""
    if len(wanted) > 1:
        raise NotStreamable(
            f"it has the end {wanted.stop} baked in. Export the model with a dynamic time axis"
        )
    step.timeline.require_frames(x.length, wanted.stop)
    at = np.array(wanted, np.int32)
    edge = (x, 0) if list(wanted) == [0] else None
    return Running(_kept(step, x, x.span, at, at >= step.start(x.span)), call.ctx.label, edge)


def last_frames(step: Step, call: Call, x: Signal, wanted: range) -> Running:
    """Frames at fixed, negative offsets from the end."""
    step.timeline.require_frames(x.length, -wanted.start)
    start, end = step.start(x.span), step.end(x.length)
    at = jnp.minimum(start + x.length.rate, end) + np.array(wanted, np.int32)
    span = Span(x.length, x.delay - wanted.start - 1, x.length.rate - wanted.start - 1)
    edge = (x, -1) if list(wanted) == [-1] else None
    return Running(_kept(step, x, span, at, (start < end)[None]), call.ctx.label, edge)
