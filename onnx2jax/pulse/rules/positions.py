"""Checks on indices: they must cover the sequence, and the stream ends before they leave a table."""

import bisect

import numpy as np

from onnx2jax.core import Call
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.microsoft import attention as contrib
from onnx2jax.ops.microsoft.low_bit import gather_block_quantized
from onnx2jax.ops.nn import attention
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import before_frames
from onnx2jax.pulse.refusals import BAKED
from onnx2jax.pulse.rules.relative import NeedsOrigin
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Span, Spans, is_positional, time_axes

_LONGEST_PROBE = 2**20


@before_frames(indexing.gather, gather_block_quantized)
def gather(step: Step, call: Call) -> None:
    axis = call.get("axis" if call.op.function is indexing.gather else "gather_axis")
    _limit_to_table(step, call, call.given("indices"), call.args[0].shape[axis])


@before_frames(indexing.gather_elements, indexing.scatter_elements)
def by_element(step: Step, call: Call) -> None:
    """These indices do not broadcast: with one item along time, they are for the first frame alone."""
    x, indices = call.args[:2]
    if time_axes(x).keys() - time_axes(indices).keys():
        raise NotStreamable(BAKED)
    _limit_to_table(step, call, indices, x.shape[call.get("axis")])


@before_frames(attention.rotary_embedding, contrib.rotary_embedding, contrib.multimodal_rotary_embedding)
def rotary(step: Step, call: Call) -> None:
    _limit_to_table(step, call, call.given("position_ids"), call.given("cos_cache").shape[0])


def _limit_to_table(step: Step, call: Call, indices: object, size: int) -> None:
    if is_positional(indices) and len(indices.lengths) == 1:
        ((axis, length),) = indices.lengths.items()
        count = step.timeline.most_frames(length) or min(8 * size + 64, _LONGEST_PROBE)
        spans = {axis: Span.over(length, np.arange(min(count, _LONGEST_PROBE)))}
        first = step.recall("table", lambda: _first_outside(step, indices, spans, size))
        if first is not None:
            step.timeline.limit(length, first, f"the table of {call.ctx.label} has {size} rows")


def _first_outside(step: Step, indices: Field, spans: Spans, size: int) -> int | None:
    try:
        content = step.content(indices, spans)
    except NeedsOrigin:
        return _most_relative_positions(step, indices, size)
    if content is None:
        return None
    outside = np.nonzero((content >= size) | (content < -size))[min(spans)]
    return int(outside.min()) if outside.size else None


def _most_relative_positions(step: Step, indices: Field, size: int) -> int | None:
    """These all change with the total length, so each length that is tried has its own."""
    ((axis, length),) = indices.lengths.items()
    counts, probes = np.unique(length.values, return_index=True)
    most = min(step.timeline.most_frames(length) or _LONGEST_PROBE, _LONGEST_PROBE)
    probes = probes[(counts > 0) & (counts <= most)].tolist()

    def excess(probe: int) -> int:
        span = Span.over(length, np.arange(length.values[probe]), {probe: 0})
        at = step.content(indices, {axis: span})
        return 0 if at is None else max(int(at.max()) + 1 - size, -size - int(at.min()))

    place = bisect.bisect_right(probes, 0, key=excess)
    if place in (0, len(probes)):
        return None
    fits, fails = probes[place - 1 : place + 1]  # long probes lie far apart
    gap, room = length.values[fails] - length.values[fits], -excess(fits)
    return int(length.values[fits] + gap * room // (excess(fails) + room))
