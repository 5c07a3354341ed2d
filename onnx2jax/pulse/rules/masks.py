"""Reads off which keys each query can see, from bounds on the attention weights.

Memory does not grow with the window, and time only in proportion: see `Mask._ends`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.rules.bounds import HIDDEN, Probe
from onnx2jax.pulse.rules.reach import Periodic, Reach, Reads, covering_reads, landmarks
from onnx2jax.pulse.step import Contents, Step
from onnx2jax.pulse.timed import Field, Span, Spans

_SPARSE_ROWS = np.array([0, 1, 509, 2053, 4099, 6007, 7919, 8191])
_SPARSE_KEYS = 16384
_FURTHER = 8  # for a window wider than the sparse rows reach, they are spread this many times as far
_DENSE_ROWS = 2048
_LONGEST_HISTORY = 2**17  # a stream that ends later than this needs max_context to bound its history
_BLOCK_ITEMS = 2**17
_ANCHOR_ROWS = 127  # a prime, so that the rows that are seen whole meet every phase of a pattern
_MARGIN = 32
_UNMASKED = (
    "no mask is found that keeps a query from the keys at the end. Without one, attention needs the "
    "whole sequence; and there is no rule for one that is computed from data"
)

Sees = Callable[[np.ndarray, np.ndarray], np.ndarray]
Factor = tuple[Field, Sequence[int]]
"""A tensor that weighs the keys, with the axes of its queries and of its keys."""


@dataclass
class Mask:
    """A key counts where `sees` says so, from the bounds of each of the `factors`.

    With a `floor`, they are yet to go through a softmax, in which a hidden key that is above the floor
    still counts for a query that has no other.
    """

    step: Step
    factors: Sequence[Factor]
    delays: tuple[int, int]
    sees: Sees
    floor: float | None = None

    def __post_init__(self) -> None:
        weights, axes = self.factors[0]
        self.queries, self.keys = (weights.lengths[axis] for axis in axes)

    def reach(self) -> tuple[Reach, bool, bool]:
        """The band; whether it is the same in every step; and whether only `max_context` bounds it."""
        rows, keys = (self.step.timeline.most_frames(length) for length in (self.queries, self.keys))
        if (keys or 0) > _LONGEST_HISTORY:
            rows = keys = None
        if rows is not None and keys is not None and max(rows, keys) <= _DENSE_ROWS:
            return self._within(np.arange(max(rows, 1)), max(keys, 1)), False, False
        sparse, far_first, far_last = self._far_ends(1, keys)
        if not far_first.any() and (rows or self.step.max_context or np.inf) > _SPARSE_KEYS:
            sparse, far_first, far_last = self._far_ends(_FURTHER, keys)
        marked = self._marked_ends(rows, keys, sees_start=not far_first.any())
        sparse, far_first, far_last = map(np.append, (sparse, far_first, far_last), marked)
        own = self._keys_for(sparse)
        ahead, back = max((far_last - own).max(), 0), (own - far_first)[far_first > 0].max(initial=0)
        band = (ahead + back) * self.queries.rate // self.keys.rate
        # A sliding window repeats as soon as it has left the start. Chunks take several times their size.
        counts = min(max(8 * band, 256), _DENSE_ROWS + 2 * band), _DENSE_ROWS + 8 * band
        for count in sorted({min(count, rows // 2) if rows else count for count in counts}):
            dense = np.arange(count)
            columns = min(self._keys_for(len(dense)) + 2 * ahead + 64, keys or np.inf)
            ends = self._ends(dense, int(columns))
            first, last = (Periodic.of(end, self.queries, self.keys) for end in ends)
            first = None if first is None or np.any(first.at(sparse) > far_first) else first
            last = None if last is None or np.any(last.at(sparse) < far_last) else last
            if last and (first or not back):
                break
        if last is None:
            raise NotStreamable("there is no rule for a mask that looks ahead in no steady pattern")
        if first is None and rows and keys and rows <= 2 * _SPARSE_KEYS and self._leaves_start(rows, keys):
            firsts, lasts = self._ends(np.arange(rows), keys)
            return self._reach((np.arange(rows), firsts, lasts)), False, False
        if first is None:
            return self._from_the_start(last, rows, sees_start=not back), False, rows is None
        each_step = not (self.queries.rate % first.period or self.queries.rate % last.period)
        relative = rows is None and each_step and self._is_relative(len(dense), int(columns))
        return self._reach(covering_reads(self.queries, first, last)), relative, False

    def _keys_for(self, queries: np.ndarray | int) -> np.ndarray:
        return np.asarray(queries) * self.keys.rate // self.queries.rate

    def _far_ends(self, spread: int, most: int | None) -> Reads:
        widest = int(self._keys_for(spread * _SPARSE_KEYS))
        keys, rows = min(most or widest, widest), np.unique([0, 1, *(spread * _SPARSE_ROWS)])
        rows = rows[self._keys_for(rows) <= keys // 2]
        first, last = self._whole_rows(rows, keys)
        if np.any(last == keys - 1):
            raise NotStreamable(_UNMASKED)
        return rows, first, last

    def _marked_ends(self, queries: int | None, keys: int | None, *, sees_start: bool) -> Reads:
        """At the rows that the mask's own constants point to, and at the last of a stream that ends."""
        # A window that is wider than `max_context` need not be found: that bounds the history sooner.
        furthest = min((sees_start and self.step.max_context) or _LONGEST_HISTORY, _LONGEST_HISTORY // 2)
        most = queries or furthest * self.queries.rate // self.keys.rate
        rows = np.append(landmarks([weights for weights, _ in self.factors], most), (queries or 1) - 1)
        first, last = self._whole_rows(rows, keys or 2 * int(self._keys_for(rows.max())) + _MARGIN)
        return rows, first, last

    def _within(self, rows: np.ndarray, keys: int) -> Reach:
        """For a stream that is short enough to look at all of the mask."""
        first, last = self._whole_rows(rows, keys)
        if last[0] == keys - 1 > 0:
            raise NotStreamable(_UNMASKED)
        return self._reach((rows, first, last))

    def _leaves_start(self, rows: int, keys: int) -> bool:
        return bool(self._whole_rows(np.array([rows - 1]), keys)[0, 0])

    def _from_the_start(self, last: Periodic, most: int | None, *, sees_start: bool) -> Reach:
        if most is None and self.step.max_context is None:
            why = "lets a query see back to the start" if sees_start else "looks back in no steady pattern"
            raise NotStreamable(
                f"its mask {why}, so its history has no bound. Give it one with "
                "pulsify(..., max_context=frames)"
            )
        rows = np.arange(most or -(-(self.step.max_context or 0) * self.queries.rate // self.keys.rate))
        return self._reach((rows, 0 * rows, last.at(rows)))

    def _reach(self, reads: Reads) -> Reach:
        """A causal window keeps all of its keys at any chunk size, so that state can pass between sizes."""
        (rows, first, last), reach = reads, Reach.of(reads, self.queries, self.keys, self.delays)
        width = int((rows - first).max())
        slides = np.array_equal(first, np.maximum(rows - width, 0)) and np.all(last <= rows)
        if not slides or self.queries.rate != self.keys.rate:
            return reach
        back = reach.delay + width
        return Reach(reach.delay, back, reach.count + back - reach.back)

    def _ends(self, rows: np.ndarray, keys: int) -> np.ndarray:
        """The first and last key that counts, for consecutive queries.

        In a large mask, only some rows are seen whole. Those between two of them are seen around the
        ends of these two and at the start; and whole, if their own ends do not lie between those.
        """
        if len(rows) * keys <= 8 * _BLOCK_ITEMS:
            return self._whole_rows(rows, keys)
        anchors = np.unique([*rows[::_ANCHOR_ROWS], rows[-1]])
        ends, known = np.zeros((2, len(rows)), np.int64), self._whole_rows(anchors, keys).T
        for (start, low), (stop, high) in itertools.pairwise(zip(anchors, known, strict=True)):
            near = [np.arange(a - _MARGIN, b + _MARGIN + 1) for a, b in zip(low, high, strict=True)]
            columns = np.unique(np.concatenate([np.arange(_MARGIN), *near]).clip(0, keys - 1))
            block = np.arange(start, stop + 1)
            found, stranded = self._some_columns(block, columns)
            between = not stranded and np.all((low[:, None] <= found) & (found <= high[:, None]))
            ends[:, block] = found if between else self._whole_rows(block, keys)
        return ends

    def _whole_rows(self, rows: np.ndarray, keys: int) -> np.ndarray:
        ends, stranded = self._some_columns(rows, np.arange(keys))
        if stranded:
            raise NotStreamable(
                "there is no rule for a mask that leaves a query no key, so that its softmax covers all"
            )
        return np.where(ends < 0, np.minimum(self._keys_for(rows), keys - 1), ends)

    def _some_columns(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, bool]:
        """The ends among these keys, or -1; and whether a softmax has none of them up to some query."""
        ends, stranded = [], False
        size = max(_BLOCK_ITEMS // len(columns), 1)
        for block in np.split(rows, range(size, len(rows), size)):
            probe = Probe(self.step, Span.over(self.queries, block), Span.over(self.keys, columns))
            seen = np.ones((len(block), len(columns)), bool)
            for weights, axes in self.factors:
                spans = dict(zip(axes, (probe.queries, probe.keys), strict=True))
                with np.errstate(all="ignore"):
                    low, high = probe.bounds(weights, spans)
                    seen &= probe.table(self.sees(low, high), weights, spans)
                if self.floor is not None:
                    faint = probe.table((self.floor < high) & (high <= HIDDEN), weights, spans)
                    stranded |= bool(np.any(faint.any(1) & self._has_no_key(seen, block, columns)))
            for table in probe.normalised:
                stranded |= bool(self._has_no_key(table, block, columns).any())
                seen |= table
            if any(np.any(seen & table) for table in probe.undefined):
                raise NotStreamable(
                    "its relative positions are shifted in a way that is right only for earlier keys, "
                    "and its mask lets a query see later ones"
                )
            found = columns[seen.argmax(1)], columns[::-1][seen[:, ::-1].argmax(1)]
            ends.append(np.where(seen.any(1), found, -1))
        return np.concatenate(ends, 1), stranded

    def _has_no_key(self, seen: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For each query, if the sequence ends with it."""
        return ~seen.any(1) | (columns[seen.argmax(1)] > self._keys_for(rows))

    def _is_relative(self, rows: int, keys: int) -> bool:
        """Whether all that follows from positions is the same a step later, on some rows and some columns."""
        few = [np.unique(np.linspace(0, count - 1, 16).astype(int)) for count in (rows, keys)]
        crosses = (few[0], np.arange(keys)), (np.arange(rows), few[1])
        for (weights, axes), (queries, columns) in itertools.product(self.factors, crosses):
            now, later = (
                self._positional(weights, dict(zip(axes, self._spans(queries, columns, n), strict=True)), {})
                for n in (0, 1)
            )
            if not all(itertools.starmap(np.array_equal, zip(now, later, strict=True))):
                return False
        return True

    def _spans(self, rows: np.ndarray, columns: np.ndarray, steps: int) -> list[Span]:
        return [Span.over(n, at + steps * n.rate) for n, at in ((self.queries, rows), (self.keys, columns))]

    def _positional(self, value: object, spans: Spans, done: Contents) -> Iterator[np.ndarray]:
        """The largest parts of a tensor that follow from positions."""
        if not isinstance(value, Field):
            return
        if (content := self.step.content(value, spans, done)) is not None:
            yield content
            return
        for x, own in zip(value.operands, value.route(spans), strict=True):
            yield from self._positional(x, own, done)
