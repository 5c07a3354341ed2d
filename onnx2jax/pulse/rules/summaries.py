"""Running totals, and summaries of all frames so far."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import spread
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import highest, is_half, lowest
from onnx2jax.core.tagged import untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.dispatch import mixing, setting
from onnx2jax.pulse.rules.axes import GLOBAL_POOLS, reduced_axes
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Span

# How two partial results combine, and the value that changes none.
_MONOIDS: dict[str, tuple[Any, Any]] = {
    "Sum": (jnp.add, lambda dtype: 0),
    "Prod": (jnp.multiply, lambda dtype: 1),
    "Max": (jnp.maximum, lowest),
    "Min": (jnp.minimum, highest),
}


def _real_frames(step: Step, x: Signal, fill: Any) -> Any:
    step.prime(x)
    frames = untagged(step.masked(x, fill).array)
    return frames.astype(np.float32) if is_half(x.dtype) else frames


@mixing("CumSum", "CumProd")
def cumulative(step: Step, call: Call, x: Signal) -> Signal:
    if setting(call, "reverse"):
        raise NotStreamable("it runs backward along time")
    combine, neutral = _MONOIDS[call.op.name.removeprefix("Cum")]
    frames = _real_frames(step, x, neutral(x.dtype))
    part = combine.reduce(frames, x.axis, frames.dtype, keepdims=True)
    total = step.slot(jnp.full_like(part, neutral(x.dtype)))
    y = combine(total.value, call(frames)[0])
    total.value = combine(total.value, part)
    return step.signal(y.astype(x.dtype), x.axis, x.length, x.delay)


@mixing(
    "ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean", "GlobalAveragePool", "GlobalMaxPool"
)
def reduce(step: Step, call: Call, x: Signal) -> Running | None:
    averages = call.op.name in ("ReduceMean", "GlobalAveragePool")
    if averages and not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    kind = (
        "Sum" if averages else "Max" if call.op.name in GLOBAL_POOLS else call.op.name.removeprefix("Reduce")
    )
    combine, neutral = _MONOIDS[kind]
    frames = _real_frames(step, x, neutral(x.dtype))
    part = untagged(replace(call, args=[frames, *call.args[1:]])()[0])
    total = step.slot(jnp.full_like(part, neutral(x.dtype)))
    y = total.value = combine(total.value, part)
    if averages:  # each part is a mean over a whole step
        seen = step.positions(x.span)[-1] + 1
        y = y * (x.length.rate / seen).astype(y.dtype)
    assert x.axis in reduced_axes(call)
    return Running(y.astype(x.dtype), call.ctx.label)


def _kept(step: Step, x: Signal, span: Span, wanted: Any, usable: Any) -> Any:
    """State that takes the frames at the positions `wanted` whenever `usable`, and else holds still."""
    step.prime(x)
    frames = untagged(step.pick(x, span, wanted))
    kept = step.slot(jnp.zeros_like(frames))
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
    return Running(
        _kept(step, x, x.span, at, (at >= step.start(x.span))),
        call.ctx.label,
        (x, 0) if list(wanted) == [0] else None,
    )


def last_frames(step: Step, call: Call, x: Signal, wanted: range) -> Running:
    """Frames at fixed, negative offsets from the end."""
    step.timeline.require_frames(x.length, -wanted.start)
    start, end = step.start(x.span), step.end(x.length)
    at = jnp.minimum(start + x.length.rate, end) + np.array(wanted, np.int32)
    span = Span(x.length, x.delay - wanted.start - 1, x.length.rate - wanted.start - 1)
    return Running(
        _kept(step, x, span, at, (start < end)[None]),
        call.ctx.label,
        (x, -1) if list(wanted) == [-1] else None,
    )
