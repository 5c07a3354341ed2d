"""Operators along time on tensors that follow from position. Their results do too, so they stay `Field`s."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Namespace, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_static, to_namespace
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.pulse.dispatch import op
from onnx2jax.pulse.step import Step, as_array
from onnx2jax.pulse.timed import Field, Readable, Span, Spans, StreamTensor, resized, time_axes
from onnx2jax.pulse.timeline import Length

_SUMMED_ITEMS = 2**18  # the most that are looked at to put a running sum in closed form
_SUMMED_ROWS = 1024  # and the fewest frames
_LATER_ROWS = np.geomspace(_SUMMED_ROWS, 2**24, 512).astype(np.int64)  # at which the pattern must still hold


def namespace(*arrays: object) -> Namespace:
    return np if all(map(is_static, arrays)) else jnp


def _along(
    x: Field,
    axis: int,
    length: Length,
    source: Callable[[Span], Span],
    compute: Callable[[list[Tensor], Spans], Tensor] = lambda operands, _: operands[0],
    *fixed: object,
) -> Field:
    """`x` with another length along an axis, where a span needs the frames that `source` gives."""

    def route(spans: Spans) -> list[Spans]:
        return [{**spans, axis: source(spans[axis])}, *({} for _ in fixed)]

    sizes, lengths = resized(x.shape, axis, length.rate), {**x.lengths, axis: length}
    made = Field(BY_FUNCTION[slicing.slice_], sizes, x.dtype, lengths, compute, [x, *fixed], route)
    return replace(made, counted=x.counted | {axis})


def rearranged(step: Step, x: Field, axis: int, length: Length, place: Callable[[Array], Array]) -> Field:
    """Frame i is frame `place(i)` of `x`."""
    if axis not in x.counted:  # all frames are alike, so the stream need not count them
        alike = _along(x, axis, length, lambda span: replace(span, length=x.lengths[axis]))
        return replace(alike, counted=x.counted)
    return _along(x, axis, length, lambda span: Span.over(x.lengths[axis], place(step.positions(span))))


def frames_at(step: Step, x: Field, axis: int, positions: Array) -> StreamTensor:
    """Frames at fixed positions, which are known before the stream gets there."""
    step.timeline.require_frames(x.lengths[axis], int(positions.max()) + 1)
    fixed = {axis: Span.over(x.lengths[axis], positions)}
    if len(x.lengths) == 1:
        y = step.read(x, fixed)
        return (
            y if is_static(y) or not step.planning else Readable(untagged(y), lambda: step.content(x, fixed))
        )
    lengths = {own: length for own, length in x.lengths.items() if own != axis}
    sizes, operator = resized(x.shape, axis, len(positions)), BY_FUNCTION[slicing.slice_]
    made = Field(
        operator, sizes, x.dtype, lengths, lambda y, _: y[0], [x], lambda spans: [{**spans, **fixed}]
    )
    return replace(made, counted=x.counted - {axis})


def _prefixed(step: Step, x: Field, axis: int, count: int, prefix: object) -> Field:
    """`prefix` has `count` frames along the axis, or broadcasts."""
    step.timeline.require_frames(x.lengths[axis], 0)

    def source(span: Span) -> Span:
        if span.at is None:
            return replace(span, length=x.lengths[axis], delay=span.delay + count)
        return Span.over(x.lengths[axis], (step.positions(span) - count).clip(0))

    def compute(operands: list[Tensor], spans: Spans) -> Array:
        at = step.offsets(spans[axis]) if spans[axis].at is None else step.positions(spans[axis])
        xp = namespace(at, *operands)
        frames, added = (to_namespace(xp, untagged(y)) for y in operands)
        if added.ndim and added.shape[axis] > 1:
            added = xp.take(added, at, axis, mode="clip")
        return xp.where(spread(at < count, axis, x.ndim), added.astype(frames.dtype), frames)

    return _along(x, axis, step.timeline.length(x.lengths[axis].values + count), source, compute, prefix)


def joined(step: Step, call: Call, parts: Sequence[StreamTensor], x: Field) -> Field:
    """Fixed frames, and then `x`. Any after its last frame would be no function of position."""
    if not parts:
        return x
    (axis,) = x.lengths
    prefix = op(step, call, shape.concat, *parts, axis=axis)
    return _prefixed(step, x, axis, prefix.shape[axis], prefix)


def padded(step: Step, call: Call, x: Field, axis: int, before: int, after: np.ndarray) -> Field | None:
    """Padding before the first frame, and cropping at either end."""
    mode, value = call.get("mode"), call.given("value")
    if not step.timeline.holds(after <= 0) or mode not in ("constant", "edge", "reflect"):
        return None
    cropped = max(-before, 0)
    kept = step.timeline.length(x.lengths[axis].values - cropped + np.minimum(after, 0))
    if kept is not x.lengths[axis]:
        x = rearranged(step, x, axis, kept, lambda at: at + cropped)
    if before <= 0:
        return x
    if mode == "constant":
        given = hasattr(value, "shape") and math.prod(value.shape)
        fill = op(step, call, shape.reshape, value, np.zeros(0, np.int64)) if given else None
        return _prefixed(
            step, x, axis, before, fill if given else np.array(value if np.isscalar(value) else 0)
        )
    step.timeline.require_frames(kept, 1 + before * (mode == "reflect"))
    length = step.timeline.length(kept.values + before)
    if mode == "reflect":
        return rearranged(step, x, axis, length, lambda at: namespace(at).abs(at - before))
    return rearranged(step, x, axis, length, lambda at: (at - before).clip(0))


def regrouped(step: Step, x: Field, sizes: list[int], axis: int, length: Length) -> Field:
    """Time merged with the axes after it, or split off them."""
    (source,), runs = x.lengths, math.prod(sizes[:axis])
    items, width = math.prod(x.shape[source + 1 :]), math.prod(sizes[axis + 1 :])
    common = math.gcd(items, width)

    def needed(span: Span) -> tuple[Array, Array]:
        """Frames of `x`, and where among their items those of the span are."""
        # Whole groups of frames are counted apart, since a count of items would overflow long before theirs.
        groups, rest = divmod(step.positions(span)[:, None], items // common)
        at = rest * width + np.arange(width, dtype=np.int32)
        rows, within = (groups * (width // common) + at // items).ravel(), (at % items).ravel()
        if is_static(rows):
            rows, which = np.unique(rows, return_inverse=True)
            return rows, which * items + within
        if span.at is not None:
            return rows, np.arange(len(rows), dtype=np.int32) * items + within
        count = (span.count * width + items - 2) // items + 1
        return rows[0] + np.arange(count, dtype=np.int32), (rows - rows[0]) * items + within

    def compute(operands: Sequence[Tensor], spans: Spans) -> Array:
        places, rows = needed(spans[axis])[1], as_array(operands[0])
        xp = namespace(places, rows)
        y = xp.take(to_namespace(xp, rows).reshape(runs, -1), places, 1, mode="clip")
        return y.reshape(resized(sizes, axis, -1))

    def route(spans: Spans) -> list[Spans]:
        return [{source: Span.over(x.lengths[source], needed(spans[axis])[0])}]

    made = Field(BY_FUNCTION[shape.reshape], tuple(sizes), x.dtype, {axis: length}, compute, [x], route)
    return replace(made, counted=frozenset({axis}))


def running_sum(step: Step, call: Call, x: Field) -> Field | None:
    """A CumSum in closed form, if the terms are whole numbers that soon repeat."""
    ((axis, length),) = x.lengths.items()
    if (found := step.recall("sums", lambda: _repeating_sums(step, x))) is None:
        return None
    (sums, lead), inclusive = found, int(not call.get("exclusive"))
    period = len(sums) - 1 - lead

    def compute(_: object, spans: Spans) -> Array:
        counts = step.positions(spans[axis]) + inclusive
        xp, repeats = namespace(counts), ((counts - lead) // period).clip(0)
        table, gain = (to_namespace(xp, np.moveaxis(y, 0, axis)) for y in (sums, sums[-1:] - sums[lead]))
        y = xp.take(table, counts - repeats * period, axis, mode="clip")
        return y + spread(repeats, axis, x.ndim).astype(y.dtype) * gain

    # As an operand, the table tells a later sum how long this one takes to repeat.
    made = Field(call.op, x.shape, x.dtype, {axis: length}, compute, [sums], lambda _: [{}])
    return replace(made, counted=frozenset({axis}))


def _repeating_sums(step: Step, x: Field) -> tuple[np.ndarray, int] | None:
    """The sums of the first 0, 1, 2... frames up to the end of one period, and where that period starts."""
    ((axis, length),) = x.lengths.items()
    scale, most = _scale(step, x, {axis: Span.over(length, np.arange(1))}), step.timeline.most_frames(length)
    count = min(max(8 * scale, _SUMMED_ROWS), most or math.inf)
    if scale == math.inf or count * math.prod(x.shape) > _SUMMED_ITEMS * length.rate:
        return None
    content = step.content(x, {axis: Span.over(length, np.arange(int(count)))})
    if content is None or (is_float(x.dtype) and (x.dtype.itemsize < 4 or np.any(content % 1 != 0))):
        return None
    terms = np.moveaxis(content, axis, 0)
    sums = np.cumsum(np.concatenate([0 * terms[:1], terms]), 0, terms.dtype)
    for period in range(1, len(terms) // 4):
        if np.array_equal(terms[-period - 1], terms[-1]):
            differ = np.nonzero(terms[period:] != terms[:-period])[0]
            if (lead := int(differ.max(initial=-1)) + 1) <= len(terms) // 2:
                repeats = _repeats_later(step, x, terms[lead : lead + period], lead)
                return (sums[: lead + period + 1], lead) if repeats else None
    return (sums, len(terms) - 1) if count == most else None


def _repeats_later(step: Step, x: Field, pattern: np.ndarray, lead: int) -> bool:
    """Small constants can make a slow pattern too, as in a shift of bits or a cast that overflows."""
    ((axis, length),) = x.lengths.items()
    rows = np.minimum(lead + _LATER_ROWS, (step.timeline.most_frames(length) or 2**31) - 1)
    try:
        terms = step.content(x, {axis: Span.over(length, rows)})
    except InvalidInput:  # they come from a table, which ends sooner
        return False
    expected = np.moveaxis(pattern[(rows - lead) % len(pattern)], 0, axis)
    return terms is not None and np.array_equal(terms, expected)


def _scale(step: Step, x: object, spans: Spans) -> float:
    """About how many frames `x` may take to show its pattern, by its constants; infinity if unknown."""
    if not isinstance(x, Field):
        if not is_static(x):
            return 1 if x is None else math.inf
        return max(float(np.abs(x[np.isfinite(x)].astype(float)).max(initial=1)), x.size)
    if is_float(x.dtype) and x.counted and not (x.op.function is cast or x.op.moves):
        return math.inf
    if not x.operands:
        return _scale(step, step.content(x, spans), {})
    routes = zip(x.operands, x.route(spans), strict=True)
    return math.prod(_scale(step, y, own) * _stretch(x, y) for y, own in routes)


def _stretch(x: Field, operand: object) -> float:
    """By how much an operator may slow a pattern down or put it off, by repeating frames or by padding."""
    pairs = itertools.product(x.lengths.values(), time_axes(operand).values())
    return max(
        (max(new.rate / old.rate, 1) + max(old.least_delay - new.least_delay, 0) for new, old in pairs),
        default=1,
    )
