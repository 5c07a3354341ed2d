"""Running totals."""

import jax
import jax.numpy as jnp

from onnx2jax.core import Call, along
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math.reductions import cum_prod, cum_sum
from onnx2jax.pulse.dispatch import rule
from onnx2jax.pulse.generic import real_frames
from onnx2jax.pulse.rules.positional import running_sum
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Timed, is_positional


@rule(cum_sum, cum_prod)
def cumulative(step: Step, call: Call) -> Timed | None:
    x, monoid = call.args[0], call.op.monoid
    if not isinstance(x, Timed) or monoid is None:
        return None
    if call.get("reverse"):
        raise NotStreamable("it runs backward along time")
    is_sum = call.op.function is cum_sum
    if is_sum and is_positional(x) and len(x.lengths) == 1 and (closed := running_sum(step, call, x)):
        return closed
    x = step.unmerged(x)
    frames = real_frames(step, x, monoid)
    (within,), last = call(frames), along(x.axis, slice(-1, None))
    total = step.slot("total", jnp.full_like(within[last], monoid.neutral(within.dtype)))
    y = monoid.combine(total.value, within)
    total.value = monoid.combine(y[last], frames[last]) if call.get("exclusive") else y[last]
    return step.signal(y.astype(jax.dtypes.canonicalize_dtype(x.dtype)), x.axis, x.length, x.delay)
