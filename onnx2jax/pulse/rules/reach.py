"""Which frames of an input a step needs, from a sample of the frames or indices that each result reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax.core import Array
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Span
from onnx2jax.pulse.timeline import Length

IRREGULAR = "the frames that it reads follow no steady pattern along time"
_SAMPLE = 4096
_FAR_ROWS = np.array([10_007, 65_537, 262_147])
_FURTHEST_ROW = 2**22
_WHOLE_TABLE = 2**18  # this many indices are all looked at

Reads = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some results, with the first frame and the last frame that each reads."""


@dataclass(frozen=True)
class Periodic:
    """A position for each result. Past those that were sampled, it repeats, `shift` further each `period`."""

    sample: np.ndarray
    period: int
    shift: int

    @classmethod
    def of(cls, sample: np.ndarray, results: Length, frames: Length) -> "Periodic | None":
        """None unless the later half keeps pace with the input in a pattern that repeats."""
        tail, unit = sample[len(sample) // 2 :], results.rate // math.gcd(results.rate, frames.rate)
        for period in range(unit, len(tail) // 2 + 1, unit):
            shift = period * frames.rate // results.rate
            if np.all(tail[period:] - tail[:-period] == shift):
                return cls(sample, period, shift)
        return None

    def at(self, rows: np.ndarray) -> np.ndarray:
        repeats = np.maximum((rows - len(self.sample)) // self.period + 1, 0)
        return self.sample[rows - repeats * self.period] + repeats * self.shift


def covering_reads(results: Length, first: Periodic, last: Periodic) -> Reads:
    """Enough results to meet every phase of the patterns at every place in a step."""
    rows = np.arange(len(first.sample) + math.lcm(results.rate, first.period, last.period))
    return rows, first.at(rows), last.at(rows)


@dataclass(frozen=True)
class Reach:
    """Results have `delay`, and read the `count` frames of their input from `t * rate - back`."""

    delay: int
    back: int
    count: int

    @classmethod
    def of(cls, reads: Reads, results: Length, frames: Length, delays: tuple[int, int]) -> "Reach":
        """`delays` has the least delay of the results, and the delay of the input."""
        rows, first, last = reads
        arrives = (last + delays[1]) // frames.rate
        delay = max(int((arrives * results.rate - rows).max()), delays[0], results.least_delay)
        origins = (rows + delay) // results.rate * frames.rate
        back = int((origins - first).max())
        return cls(delay, back, back + int((last - origins).max()) + 1)

    def span(self, frames: Length, *, relative: bool = False) -> Span:
        return Span(frames, self.back, self.count, relative=relative)


def indices_at(step: Step, indices: Field, rows: np.ndarray) -> np.ndarray:
    """`[rows, items]`. Along a second time axis, the same rows count as items."""
    content = step.content(indices, {axis: Span.over(n, rows) for axis, n in indices.lengths.items()})
    if content is None:
        raise NotStreamable("there is no rule for indices along time that are computed from data")
    if content.min() < 0:
        raise NotStreamable("some of its indices along time count from the end, which is not yet known")
    return np.moveaxis(content, min(indices.lengths), 0).reshape(len(rows), -1)


def landmarks(fields: Sequence[Field], most: int) -> np.ndarray:
    """Rows below `most` at which a pattern may change: those around the integers that go into it."""
    numbers, done, pending = set[int](), set[Field](), list[object](fields)
    while pending:
        if isinstance(x := pending.pop(), Field) and x not in done:
            done.add(x)
            pending += x.operands
        elif is_static(x) and x.size == 1 and is_integer(x.dtype):
            numbers.add(abs(int(x.item())))
    rows = {times * number + off for number in numbers for times in (1, 2) for off in (-1, 0, 1)}
    return np.array(sorted(row for row in rows if 0 <= row < most), np.int64)


def sample_rows(step: Step, indices: Field) -> np.ndarray:
    """The first rows and a few far out, of those that a stream can have."""
    items = math.prod(indices.shape) // math.prod(n.rate for n in indices.lengths.values())
    count = max(16 * _SAMPLE // items, 64) if len(indices.lengths) == 1 else 256
    most = min(step.timeline.most_frames(n) or _FURTHEST_ROW for n in indices.lengths.values())
    rows = np.concatenate([np.arange(count), _FAR_ROWS, landmarks([indices], min(most, _FURTHEST_ROW))])
    return np.unique(rows.clip(0, most - 1))


def reads_of(step: Step, indices: Field, frames: Length) -> Reads:
    """As `steady_reads`; but all rows of a short stream, whose indices may be stored."""
    (length,) = indices.lengths.values()
    most = step.timeline.most_frames(length)
    if not most or most * math.prod(indices.shape) > _WHOLE_TABLE * length.rate:
        return steady_reads(step, indices, frames)
    every = indices_at(step, indices, np.arange(most))
    return np.arange(most), every.min(1), every.max(1)


def steady_reads(step: Step, indices: Field, frames: Length) -> Reads:
    """Rows of `indices` that stand for all of them, with the least and the greatest index in each."""
    (length,) = indices.lengths.values()
    items = math.prod(indices.shape) // length.rate
    sample = indices_at(step, indices, np.arange(max(_SAMPLE // items, 64, 4 * length.rate)))
    rows = sample_rows(step, indices)
    more = indices_at(step, indices, rows)
    first, last = (Periodic.of(side, length, frames) for side in (sample.min(1), sample.max(1)))
    if (
        first is None
        or last is None
        or np.any((more.min(1) != first.at(rows)) | (more.max(1) != last.at(rows)))
    ):
        raise NotStreamable(IRREGULAR)
    return covering_reads(length, first, last)


def moves_on_by(step: Step, indices: Field, advance: Array | int) -> bool:
    """Whether each step adds this much to the indices, for ever. A vector goes along their last axis."""
    ((axis, length),) = indices.lengths.items()
    rows = _FAR_ROWS[0] + np.arange(length.rate + 64)
    spans = [{axis: Span.over(length, at)} for at in (rows, rows + length.rate)]
    try:
        now, later = (step.content(indices, own) for own in spans)
    except InvalidInput:  # they come from a table, which ends sooner
        return False
    return now is not None and later is not None and bool(np.all(later - now == advance))
