"""Positions that are counted from a place that depends on the total length, as relative positions are.

They can be read only from an origin that cancels the length, which `shifts.py` provides.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from onnx2jax.core import Array, Call, spread
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import to_namespace
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import generators
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import op
from onnx2jax.pulse.rules.positional import namespace
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Span, Spans, StreamTensor, StreamValue, resized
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


def backward(call: Call, x: Field) -> Field:
    """Positions in reverse, as in the first half of a table of distances that is made on the fly."""
    ((axis, length),) = x.lengths.items()

    def route(spans: Spans) -> list[Spans]:
        span = spans[axis]
        if span.at is None or not span.origin:
            raise NeedsOrigin(f"{call.ctx.label} runs backward along time")
        origin = {probe: int(length.values[probe]) - 1 - place for probe, place in span.origin.items()}
        return [{axis: _counted_from(length, -span.at, origin)}]

    return Field(
        call.op, x.shape, x.dtype, x.lengths, lambda y, _: y[0], [x], route, counted=frozenset({axis})
    )


def back_to_back(step: Step, call: Call, first: Field, second: Field) -> Field:
    """One run of positions after another, which can be read around the place where they meet."""
    (axis,) = first.lengths
    lengths = first.lengths[axis], second.lengths[axis]

    def meeting(span: Span) -> int:
        places = {int(lengths[0].values[probe]) - place for probe, place in span.origin.items()}
        if len(places) != 1:
            raise NeedsOrigin(f"{call.ctx.label} puts one whole sequence after another")
        return places.pop()

    def route(spans: Spans) -> list[Spans]:
        span = spans[axis]
        place, at = meeting(span), np.asarray(span.at)
        later = Span.over(lengths[1], np.maximum(at - place, 0), dict.fromkeys(span.origin, 0))
        return [{axis: _counted_from(lengths[0], np.minimum(at, place - 1), span.origin)}, {axis: later}]

    def compute(operands: Sequence[Tensor], spans: Spans) -> Array:
        xp, is_first = namespace(*operands), np.asarray(spans[axis].at) < meeting(spans[axis])
        return xp.where(
            spread(is_first, axis, first.ndim), *(to_namespace(xp, untagged(y)) for y in operands)
        )

    length = step.timeline.length(lengths[0].values + lengths[1].values)
    sizes = resized(first.shape, axis, length.rate)
    return Field(
        call.op, sizes, first.dtype, {axis: length}, compute, [first, second], route, {}, frozenset({axis})
    )


def _counted_from(length: Length, at: Array, origin: Mapping[int, int]) -> Span:
    """With an origin of zero, if it is the same at all lengths."""
    fixed = min(origin.values()) if len(set(origin.values())) == 1 else 0
    return Span.over(length, at + fixed, {probe: place - fixed for probe, place in origin.items()})
