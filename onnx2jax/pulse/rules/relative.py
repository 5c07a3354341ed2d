"""Positions that are counted from a place that depends on the total length, as relative positions are.

They can be read only from an origin that cancels the length, which `shifts.py` provides.
"""

import jax
import numpy as np

from onnx2jax.core import Array, Call
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import generators
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import op
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Spans, StreamTensor, StreamValue
from onnx2jax.pulse.timeline import Length


class NeedsOrigin(NotStreamable):
    """A tensor was read at positions at which it depends on the total length."""


def drifting_counter(length: Length, firsts: np.ndarray, stride: float, what: str) -> Field:
    """`first + stride * position`, with a first value for each probe. `what` names that value."""

    def compute(_: object, spans: Spans) -> Array:
        span = spans[0]
        starts = {firsts[probe].item() + stride * origin for probe, origin in span.origin.items()}
        if len(starts) != 1 or span.at is None:
            raise NeedsOrigin(f"{what} depends on the total length")
        return (starts.pop() + stride * span.at).astype(firsts.dtype)

    operator, narrowed = BY_FUNCTION[generators.range_], jax.dtypes.canonicalize_dtype(firsts.dtype)
    return Field(operator, (length.rate,), narrowed, {0: length}, compute, counted=frozenset({0}))


def rows_around(
    step: Step, call: Call, x: StreamTensor, axis: int, start: np.ndarray, end: np.ndarray, stride: int
) -> StreamValue:
    """The rows of a table from one that depends on the length, such as those around its centre."""
    timeline, size = step.timeline, x.shape[axis]
    what = f"the first row that {call.ctx.label} takes"
    # Past the table's end the formulas change sign. What they mean shows at the shortest input.
    shortest = int(np.argmax(timeline.probes >= timeline.shortest))
    start, end = (at.astype(np.int64) + size * (at[shortest] < 0) for at in (start, end))
    end = np.minimum(end, size) if timeline.constant(end) is not None else end
    if timeline.constant(end - start) is not None:
        raise NotStreamable(f"{what} depends on the total length")
    length, why = (
        timeline.length(-((start - end) // stride)),
        f"the table of {call.ctx.label} has {size} rows",
    )
    if start[-1] < start[shortest]:
        timeline.limit(timeline.length(size + 1 - start), size + 1, why)
    if timeline.constant(end) is None:
        timeline.limit(timeline.length(end), size, why)
    return op(step, call, indexing.gather, x, drifting_counter(length, start, stride, what), axis=axis)
