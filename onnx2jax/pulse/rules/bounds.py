"""Bounds on a tensor of queries by keys, worked out on the host at some positions.

Whatever follows from positions is exact, and data is taken to be of moderate size.
So it does not matter how an exporter spelled a mask.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from onnx2jax.core.dtypes import is_float, is_integer
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import arithmetic, unary
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.ops.math.randomness import dropout, dropout_at_inference, dropout_with_float_mask
from onnx2jax.pulse.step import Contents, Step
from onnx2jax.pulse.timed import Field, Span, Spans, StreamTensor

HIDDEN = -1000  # a score this low has no weight in float32 or float64

Interval = tuple[np.ndarray, np.ndarray]
Routes = Sequence[tuple[StreamTensor, Spans]]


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


def _extreme(function: np.ufunc) -> Callable[..., Interval]:
    """Data may exceed its bounds, so a limit that they never pass must not make the result look known."""

    def bounds(*terms: Interval) -> Interval:
        low, high = _monotone(function)(*terms)
        slack = ~_known(terms) & (low == high)
        return (low - slack, high) if function is np.minimum else (low, high + slack)

    return bounds


def _known(terms: Sequence[Interval]) -> np.ndarray:
    return reduce(np.logical_and, [low == high for low, high in terms])


def _keeps_values(value: Field) -> bool:
    function, given = value.op.function, value.operands[0].dtype
    if function in (cast, cast_like):
        wide = is_integer(given) and is_integer(value.dtype) and value.dtype.itemsize >= 4
        return is_float(value.dtype) or given.kind == "b" or wide
    if function in (dropout, dropout_at_inference, dropout_with_float_mask):
        return is_float(value.dtype)
    return value.op.elementwise and len(value.op.moves) == 1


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
    arithmetic.minimum: _extreme(np.minimum),
    arithmetic.maximum: _extreme(np.maximum),
}


@dataclass
class Probe:
    """Its lists gain a table of `[queries, keys]` for each tensor of their kind that it goes through."""

    step: Step
    queries: Span
    keys: Span
    normalised: list[np.ndarray] = field(default_factory=list)  # what a softmax sums over
    undefined: list[np.ndarray] = field(default_factory=list)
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
            return (content.astype(np.float32),) * 2
        unknown = np.array(0 if value.dtype == bool else -1, np.float32), np.array(1, np.float32)
        if not isinstance(value, Field) or not value.operands:
            return unknown
        if value.undefined is not None:
            self.undefined.append(self.table(value.undefined(spans), value, spans))
        routes = list(zip(value.operands, value.route(spans), strict=True))
        if value.normalised is not None:
            if spans[value.normalised] is not self.keys:
                raise NotStreamable("there is no rule for weights that are normalised over the queries")
            visible = ~(self.bounds(*routes[0])[1] <= HIDDEN)
            self.normalised.append(self.table(visible, value, spans))
            return np.array(0, np.float32), visible.astype(np.float32)
        for x, own in routes:  # a softmax counts wherever it is
            if isinstance(x, Field) and x.delays:
                self.bounds(x, own)
        return unknown if value.undefined else self._from_operands(value, spans, routes) or unknown

    def _from_operands(self, value: Field, spans: Spans, routes: Routes) -> Interval | None:
        op, (x, own), others = value.op, routes[0], value.operands[1:]
        if x is None:
            return None
        if op.function is arithmetic.div and not is_float(value.dtype):  # it rounds
            return self._where_known(value, spans, routes)
        if op.function in _INTERVALS:
            return _INTERVALS[op.function](*(self.bounds(*route) for route in routes))
        if _keeps_values(value):
            return self.bounds(x, own)
        if op.elementwise and op.foldable and not is_float(value.dtype):
            return self._where_known(value, spans, routes)
        moves_first = op.foldable and op.places(op.moves, len(value.operands)) == [0]
        if not moves_first or not all(y is None or is_static(y) for y in others):
            return None
        if not (ends := self.bounds(x, own))[1].ndim:
            return None
        low, high = (value.compute([np.broadcast_to(end, _shape(x, own)), *others], spans) for end in ends)
        return np.asarray(untagged(low)), np.asarray(untagged(high))

    def _where_known(self, value: Field, spans: Spans, routes: Routes) -> Interval | None:
        """A comparison or a Cast is run on the items that are known whatever the data is."""
        if any(x is None for x, _ in routes):
            return None
        terms = [self.bounds(*route) for route in routes]
        if not (known := _known(terms)).any():
            return None
        pairs = zip(terms, routes, strict=True)
        items = [np.broadcast_to(low.astype(x.dtype), _shape(x, own)) for (low, _), (x, own) in pairs]
        if not is_static(y := value.compute(items, spans)):
            return None
        y = y.astype(np.float32)
        return np.where(known, y, 0 if value.dtype == bool else -1), np.where(known, y, 1)

    def table(self, truths: np.ndarray, value: Field, spans: Spans) -> np.ndarray:
        """`[queries, keys]`: whether something holds for any head or item of the batch."""
        truths = truths.reshape((1,) * (value.ndim - truths.ndim) + truths.shape)
        axes = [next(a for a, own in spans.items() if own is span) for span in (self.queries, self.keys)]
        truths = np.moveaxis(truths, axes, (0, 1))
        anywhere = truths.any(tuple(range(2, truths.ndim)))
        return np.broadcast_to(anywhere, (self.queries.count, self.keys.count))


def _shape(x: StreamTensor, spans: Spans) -> list[int]:
    return [spans[axis].outer * spans[axis].count if axis in spans else n for axis, n in enumerate(x.shape)]
