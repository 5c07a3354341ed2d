"""The rules that follow from an operator's traits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.labels import Along
from onnx2jax.core.tagged import untagged
from onnx2jax.core.traits import Monoid
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse import floats
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Sizes

USES_LENGTH = "it computes with the total length, which is not known until the stream ends"


def within_domain(step: Step, call: Call) -> Call:
    """One NaN in a frame that nobody reads would still reach the gradients of the weights."""

    def harmless(index: int, x: object) -> object:
        if not isinstance(x, Signal):
            return x
        safe = call.op.safe_item(call.op.parameter(index).name, x.dtype)
        return x if safe is None else step.masked(x, safe)

    return replace(call, args=[harmless(index, x) for index, x in enumerate(call.args)])


def real_frames(step: Step, x: Signal, monoid: Monoid) -> Array:
    step.prime(x)
    frames = untagged(step.masked(x, monoid.neutral(x.dtype)).array)
    return frames.astype(np.float32) if is_half(x.dtype) else frames


def summary(step: Step, call: Call, x: Signal, monoid: Monoid) -> Running:
    """A reduction over time, of the frames so far."""
    part = untagged(call(real_frames(step, x, monoid))[0])
    if call.op.divides:  # a mean over a whole step, but the state must suit any size of step
        part = part * x.length.rate
    total = step.slot("total", jnp.full_like(part, monoid.neutral(part.dtype)))
    y = total.value = monoid.combine(total.value, part)
    if call.op.divides:
        y = y / (step.positions(x.span)[-1] + 1).astype(y.dtype)
    return Running(y.astype(jax.dtypes.canonicalize_dtype(x.dtype)), call.ctx.label)


def size_arithmetic(step: Step, call: Call) -> list[Sizes | np.ndarray]:
    """Works an operator on sizes out at all probes."""
    if not call.op.foldable or not all(x is None or isinstance(x, Sizes) or is_static(x) for x in call.args):
        raise NotStreamable(USES_LENGTH)
    call, along = replace(call, must_fold=True), call.op.axes
    if call.op.elementwise:
        with np.errstate(all="ignore"):
            return [floats.elementwise(step, call)]
    if call.op.monoid and isinstance(along, Along) and along.reduces:
        axes = sorted(along.chosen(call))
        return [step.as_sizes(call(call.args[0].values, axes=axes)[0] if axes else call.args[0].values)]
    if not (outputs := call.moved(step.sizes_of)):
        raise NotStreamable("there is no rule for this operator on sizes that depend on the total length")
    return floats.moved(step, call, outputs)
