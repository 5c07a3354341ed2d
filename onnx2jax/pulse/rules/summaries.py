"""Running totals."""

import jax
import jax.numpy as jnp

from onnx2jax.core import Call, along
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math.reductions import cum_prod, cum_sum
from onnx2jax.pulse.dispatch import mixing
from onnx2jax.pulse.generic import real_frames
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Signal


@mixing(cum_sum, cum_prod)
def cumulative(step: Step, call: Call, x: Signal) -> Signal:
    if call.get("reverse"):
        raise NotStreamable("it runs backward along time")
    assert call.op.monoid is not None
    monoid = call.op.monoid
    frames = real_frames(step, x, monoid)
    (within,), last = call(frames), along(x.axis, slice(-1, None))
    total = step.slot("total", jnp.full_like(within[last], monoid.neutral(within.dtype)))
    y = monoid.combine(total.value, within)
    total.value = monoid.combine(y[last], frames[last]) if call.get("exclusive") else y[last]
    return step.signal(y.astype(jax.dtypes.canonicalize_dtype(x.dtype)), x.axis, x.length, x.delay)
