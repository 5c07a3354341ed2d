"""Reads off which keys each query can see, by evaluating the attention weights on the host.

Whatever follows from positions is worked out exactly, and data is taken to be of moderate size.
So it does not matter how an exporter spelled the mask.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from onnx2jax.core.dtypes import is_float
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import arithmetic, unary
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.ops.math.randomness import dropout, dropout_at_inference, dropout_with_float_mask
from onnx2jax.pulse.rules.reach import Periodic, Reach, covering_reads
from onnx2jax.pulse.step import Contents, Step
from onnx2jax.pulse.timed import Field, Span, Spans, StreamTensor

HIDDEN = -1000  # a score this low has no weight in float32 or float64

_SPARSE_ROWS = np.array([0, 1, 509, 2053, 4099, 6007, 7919, 8191])
_SPARSE_KEYS = 16384
_DENSE_ROWS = 2048
_LONGEST_HISTORY = 2**17  # a stream that ends later than this needs max_context to bound its history
_UNMASKED = "no mask keeps a query from the keys at the end, so it needs the whole sequence"

Interval = tuple[np.ndarray, np.ndarray]
Sees = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _product(a: Interval, b: Interval) -> Interval:
    corners = np.broadcast_arrays(*(x * y for x in a for y in b))
    return np.minimum.reduce(corners), np.maximum.reduce(corners)


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    surely, maybe = condition[0] > 0, condition[1] > 0
    low = np.where(surely, a[0], np.where(maybe, np.minimum(a[0], b[0]), b[0]))
    return low, np.where(surely, a[1], np.where(maybe, np.maximum(a[1], b[1]), b[1]))


def _quotient(a: Interval, b: Interval) -> Interval:
    signed = (b[0] > 0) | (b[1] < 0)
    return _product(a, (np.where(signed, 1 / b[1], -1), np.where(signed, 1 / b[0], 1)))


def _monotone(function: np.ufunc) -> Callable[..., Interval]:
    return lambda *terms: (reduce(function, [x[0] for x in terms]), reduce(function, [x[1] for x in terms]))


_KEEP_FLOATS = (cast, cast_like, dropout, dropout_at_inference, dropout_with_float_mask)
_INTERVALS: dict[Callable[..., object], Callable[..., Interval]] = {
    arithmetic.add: _monotone(np.add),
    arithmetic.total: _monotone(np.add),
    arithmetic.subtract: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    unary.negative: lambda a: (-a[1], -a[0]),
    arithmetic.multiply: _product,
    arithmetic.div: _quotient,
    arithmetic.where: _where,
    arithmetic.logical_and: _monotone(np.minimum),
    arithmetic.logical_or: _monotone(np.maximum),
    unary.logical_not: lambda a: (1 - a[1], 1 - a[0]),
    arithmetic.minimum: _monotone(np.minimum),
    arithmetic.maximum: _monotone(np.maximum),
}


@dataclass
class _Probe:
    """Bounds on a tensor of queries by keys, at some positions."""

    step: Step
    queries: Span
    keys: Span
    normalised: list[np.ndarray] = field(default_factory=list)  # what each softmax sums over
    positional: list[np.ndarray] = field(default_factory=list)
    _contents: Contents = field(default_factory=dict)
    _bounds: dict[Hashable, Interval] = field(default_factory=dict)

    def bounds(self, value: StreamTensor, spans: Spans) -> Interval:
        if not isinstance(value, Field):
            return self._work_out(value, spans)
        if (key := (value, *spans.items())) not in self._bounds:
            self._bounds[key] = self._work_out(value, spans)
        return self._bounds[key]

    def _work_out(self, value: StreamTensor, spans: Spans) -> Interval:
        if (content := self.step.content(value, spans, self._contents)) is not None:
            self.positional.append(content)
            return (content.astype(np.float32),) * 2
        unknown = np.array(0 if value.dtype == bool else -1, np.float32), np.array(1, np.float32)
        if not isinstance(value, Field):
            return unknown
        routes = list(zip(value.operands, value.route(spans), strict=True))
        terms = [self.bounds(x, own) for x, own in routes if hasattr(x, "dtype")]
        if value.normalised is not None:
            if spans[value.normalised] is not self.keys:
                raise NotStreamable("its weights are normalised over the queries, not over the keys")
            visible = ~(terms[0][1] <= HIDDEN)
            self.normalised.append(self.table(visible, value, spans))
            return np.array(0, np.float32), visible.astype(np.float32)
        op = value.op
        if op.function in _INTERVALS:
            return _INTERVALS[op.function](*terms)
        if (op.function in _KEEP_FLOATS and is_float(value.dtype)) or (op.elementwise and len(op.moves) == 1):
            return terms[0]
        moves_first = op.foldable and op.places(op.moves, len(value.operands)) == [0]
        if moves_first and terms[0][1].ndim and all(x is None or is_static(x) for x in value.operands[1:]):
            (x, own), others = routes[0], value.operands[1:]
            shape = [
                own[axis].outer * own[axis].count if axis in own else n for axis, n in enumerate(x.shape)
            ]
            low, high = (value.compute([np.broadcast_to(end, shape), *others], spans) for end in terms[0])
            return np.asarray(untagged(low)), np.asarray(untagged(high))
        return unknown

    def table(self, truths: np.ndarray, value: Field, spans: Spans) -> np.ndarray:
        """`[queries, keys]`: whether something holds for any head or item of the batch."""
        truths = truths.reshape((1,) * (value.ndim - truths.ndim) + truths.shape)
        axes = [next(a for a, own in spans.items() if own is span) for span in (self.queries, self.keys)]
        truths = np.moveaxis(truths, axes, (0, 1))
        anywhere = truths.any(tuple(range(2, truths.ndim)))
        return np.broadcast_to(anywhere, (self.queries.count, self.keys.count))


@dataclass
class Mask:
    """`weights` has queries and keys along its `axes`. `sees` tells from its bounds where a key counts."""

    step: Step
    weights: Field
    axes: Sequence[int]
    delays: tuple[int, int]
    sees: Sees

    def __post_init__(self) -> None:
        self.queries, self.keys = (self.weights.lengths[axis] for axis in self.axes)

    def reach(self) -> tuple[Reach, bool, bool]:
        """The band; whether it is the same in every step; and whether only `max_context` bounds it."""
        rows, keys = (self.step.timeline.most_frames(length) for length in (self.queries, self.keys))
        if (keys or 0) > _LONGEST_HISTORY:
            rows = keys = None
        if rows is not None and keys is not None and max(rows, keys) <= _DENSE_ROWS:
            return self._within(np.arange(max(rows, 1)), max(keys, 1)), False, False
        widest = int(self._keys_for(_SPARSE_KEYS))
        keys = min(keys or widest, widest)
        sparse = _SPARSE_ROWS[self._keys_for(_SPARSE_ROWS) <= keys // 2]
        far_first, far_last, _ = self._ends(sparse, np.arange(keys))
        if np.any(far_last == keys - 1):
            raise NotStreamable(_UNMASKED)
        own = self._keys_for(sparse)
        ahead, back = max((far_last - own).max(), 0), (own - far_first)[far_first > 0].max(initial=0)
        eight_bands = 8 * (ahead + back) * self.queries.rate // self.keys.rate
        count = min(max(eight_bands, 256), max(_DENSE_ROWS, 4 * back))
        dense = np.arange(min(count, (rows or 2 * count) // 2))
        columns = np.arange(min(self._keys_for(len(dense)) + 2 * ahead + 64, keys - self.keys.rate))
        *ends, positional = self._ends(dense, columns)
        first, last = (Periodic.of(end, self.queries, self.keys) for end in ends)
        if last is None or np.any(last.at(sparse) < far_last):
            raise NotStreamable("how far its mask looks ahead follows no steady pattern")
        if first is None or np.any(first.at(sparse) > far_first):
            return self._from_the_start(last, rows), False, rows is None
        reach = Reach.of(covering_reads(self.queries, first, last), self.queries, self.keys, self.delays)
        later = self._ends(dense + self.queries.rate, columns + self.keys.rate)[2] if rows is None else []
        return reach, bool(later) and all(map(np.array_equal, positional, later)), False

    def _keys_for(self, queries: np.ndarray | int) -> np.ndarray:
        return np.asarray(queries) * self.keys.rate // self.queries.rate

    def _within(self, rows: np.ndarray, keys: int) -> Reach:
        """For a stream that is short enough to look at all of the mask."""
        first, last, _ = self._ends(rows, np.arange(keys))
        if last[0] == keys - 1 > 0:
            raise NotStreamable(_UNMASKED)
        return Reach.of((rows, first, last), self.queries, self.keys, self.delays)

    def _from_the_start(self, last: Periodic, most: int | None) -> Reach:
        if most is None and self.step.max_context is None:
            raise NotStreamable(
                "its mask lets a query see back to the start, so its history would grow without end. "
                "Bound it with pulsify(..., max_context=frames)"
            )
        rows = np.arange(most or -(-(self.step.max_context or 0) * self.queries.rate // self.keys.rate))
        return Reach.of((rows, 0 * rows, last.at(rows)), self.queries, self.keys, self.delays)

    def _ends(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The first and last key that counts for each query, and all that came from positions."""
        probe = _Probe(self.step, Span.over(self.queries, rows), Span.over(self.keys, columns))
        spans = dict(zip(self.axes, (probe.queries, probe.keys), strict=True))
        with np.errstate(all="ignore"):
            seen = probe.table(self.sees(*probe.bounds(self.weights, spans)), self.weights, spans)
        own = np.minimum(self._keys_for(rows) - columns[0], len(columns) - 1)
        for table in probe.normalised:
            if np.any(~table.any(1) | (table.argmax(1) > own)):
                raise NotStreamable(
                    "its mask leaves a query no key, which then attends to the whole sequence"
                )
            seen = seen | table
        blind = ~seen.any(1)
        first, last = seen.argmax(1), len(columns) - 1 - seen[:, ::-1].argmax(1)
        return np.where(blind, own, first), np.where(blind, own, last), probe.positional
