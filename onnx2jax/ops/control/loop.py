"""Loop: which of `lax.scan`, `lax.while_loop`, unrolling and the host runs it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Context, Subgraph, Value, flow, op, values
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.padded import Measured, PaddedTensor, with_padding
from onnx2jax.core.sizes import Dim, Size, greatest, is_hosted, limits_of, next_serial, padded_size, varies
from onnx2jax.core.tagged import LoopIndex, Tensor, Trips, untagged
from onnx2jax.core.values import AsIs, NeedsHost, NeedsValue, PreferStatic, is_static, traced
from onnx2jax.errors import Error
from onnx2jax.ops.control import common
from onnx2jax.ops.control.common import (
    Declared,
    InvalidControlFlow,
    Irregular,
    Shapes,
    carriable,
    single_boolean,
)
from onnx2jax.ops.control.nest import History, in_nest
from onnx2jax.ops.control.while_loop import TracedBody, while_loop

_ENDLESS = 2**31 - 1  # exporters write "while" as a trip count of INT64_MAX or INT32_MAX
_LARGEST_BUFFER = 2**26  # items of scan outputs to set aside for trips that may never run
_SHORT = 32  # XLA takes minutes over a long unrolled chain, where the host can run one compiled body
_PATIENCE = 8  # enough for every way to trace or unroll four loops inside one another
_TRUE = np.array(True)


@op("Loop", bounded=True, axes=RUNS_A_GRAPH, positions=("trips",))
def loop(
    ctx: Context,
    trips: PreferStatic[Array | Measured] | None = None,
    condition: PreferStatic[Array | Measured] | None = None,
    *state: AsIs[Array | PaddedTensor | tuple[Array, ...]] | None,
    body: Subgraph,
    declared: Declared,
    counter_rank: int = 0,
    lists: int = 0,
) -> list[Value]:
    """The body's condition always counts, even if the node omits its own, as in ONNX Runtime.

    The loader adds `declared`, and sets `counter_rank` where the body declares its counter as a vector.
    The last `lists` scan outputs stand for sequences, and are such where the trips run one by one.
    """
    common.require_fitting_body(ctx, body, 2 + len(state), len(state), extra=1)  # the condition
    if trips is not None and (math.prod(trips.shape) != 1 or not is_integer(trips.dtype)):
        raise InvalidControlFlow(f"the trip count must be a single integer, not {values.describe(trips)}")
    go = _TRUE if condition is None else condition
    single_boolean(go)
    trips, go = _folded_together(trips, go)
    with in_nest(ctx) as history:
        running = _Loop(ctx, body, trips, go, list(state), (1,) * counter_rank, declared, history, lists)
        return running.one_by_one() if ctx.on_host or running.never_runs else _traced_or_unrolled(running)


def _folded_together(trips: Any, condition: Any) -> tuple[Any, Array]:
    """A first condition that follows from true sizes becomes part of the trip count."""
    if not (isinstance(trips, Measured) or (is_static(trips) and isinstance(condition, Measured))):
        return trips, untagged(condition)
    count = greatest(trips.items.item() if isinstance(trips, Measured) else trips.item(), 0)
    if isinstance(condition, Measured) and limits_of(count)[1] < _ENDLESS:
        count, condition = count * condition.items.item(), _TRUE.reshape(condition.shape)
    if varies(count) and (not is_hosted(count) or count):
        return Measured(np.array(count, object), trips.dtype), untagged(condition)
    return np.array(0 if varies(count) else count), untagged(condition)


def _traced_or_unrolled(running: "_Loop") -> list[Value]:
    trips, condition, history = running.trips, running.condition, running.history
    can_unroll = is_static(condition) and running.is_short
    # Trying both ways at every level of a nest would double the work with each, so a loop learns.
    if can_unroll and history.failures >= _PATIENCE:
        if history.blocked_by is not None:
            raise NeedsHost(history.blocked_by)
        return running.unrolled()
    try:
        results = running.traced()
        history.failures = 0
        return results
    except (Irregular, NeedsHost, NeedsValue) as obstacle:
        if trips is not None and getattr(obstacle, "value", None) is trips:
            raise
        if can_unroll:
            history.failures += 1
            return running.unrolled()
        if isinstance(obstacle, Irregular):
            raise NeedsHost("the shapes that it carries change") from None
        raise
    except InvalidControlFlow:
        raise
    except Error as error:
        for undecided in (x for x in (trips, condition) if x is not None and not is_static(x)):
            raise NeedsValue(undecided, f"its body does not fit these inputs, if it runs ({error})") from None
        raise


@dataclass(frozen=True)
class _Loop:
    ctx: Context
    body: Subgraph
    trips: Array | Measured | None
    condition: Array
    state: list[Value]
    counter_shape: tuple[int, ...]
    declared: Declared
    history: History
    lists: int

    @property
    def most_trips(self) -> int | None:
        """The trip count if it is static and finite, else None."""
        if not is_static(self.trips):
            return None
        count = self.trips.item()
        return count if values.is_symbolic(count) else None if count >= _ENDLESS else max(count, 0)

    @property
    def true_count(self) -> Dim | None:
        """The trip count, if it is static or follows from true sizes."""
        return self.trips.items.item() if isinstance(self.trips, Measured) else self.most_trips

    @property
    def longest(self) -> int | None:
        return None if self.true_count is None else padded_size(self.true_count)

    @property
    def never_runs(self) -> bool:
        return self.most_trips == 0 or (is_static(self.condition) and not self.condition.item())

    @property
    def is_short(self) -> bool:
        return self.most_trips is not None and values.surely_at_most(self.most_trips, _SHORT)

    @property
    def capacity(self) -> int | None:
        """The most trips that it can take, by its trip count or its bound; or None."""
        count, bound = self.longest, self.ctx.bound
        is_within_bound = bound is None or (count is not None and values.surely_at_most(count, bound))
        return count if is_within_bound else bound

    def traced(self) -> list[Value]:
        state, shapes = common.without_sizes(self.state)
        count, state = self.true_count, [*carriable(state), common.first_verdict(self.ctx)]
        step, always_true, rows, row_shapes = self._trace_body(state, shapes)
        if always_true and count is not None and is_static(self.condition):
            if isinstance(count, Size):
                _, _, state, rows = while_loop(
                    step, state, _TRUE, self._limit(), self.longest, rows, self.ctx.label
                )
            else:
                indices = jnp.arange(count, dtype=int64())
                state, rows = flow.scan(lambda old, index: step(index, _TRUE, old)[1:], state, indices)
            return [*self._last_state(state, shapes), *common.stacked_with_sizes(rows, count, row_shapes)]
        capacity, width = self.capacity, sum(row.size for row in jax.tree.leaves(rows))
        if jax.tree.leaves(rows) and self.ctx.bound is None:
            if self.trips is not None and count is None:
                values.static(self.trips, "the length of its scan outputs depends on a computed trip count")
            if capacity is None or not values.surely_at_most(capacity * width, _LARGEST_BUFFER):
                raise NeedsHost("its scan outputs have no bound on their length")
        limit = self._limit()
        go = traced(single_boolean(self.condition))
        done, more, state, buffers = while_loop(step, state, go, limit, capacity, rows, self.ctx.label)
        if capacity != self.longest:
            message = f"it runs more than the {capacity} trips of its bound; raise it in bounds="
            self.ctx.require(~more | (done >= limit), message)
        outputs = common.stacked_with_sizes(buffers, capacity or 0, row_shapes)
        return [*self._last_state(state, shapes), *self._first_rows(outputs, done, capacity or 0)]

    def _last_state(self, carried: list[Value], shapes: Shapes) -> list[Value]:
        *state, verdict = carried
        common.require_verdict(self.ctx, verdict)
        return common.with_sizes(state, shapes)

    def _first_rows(self, outputs: Sequence[Any], done: Array, capacity: int) -> Iterator[Value]:
        for y in outputs:
            if y is not None:
                rows = self.ctx.padded(with_padding(y), done, capacity)
                y = type(rows)(rows.array, [rows.shape[0], *y.shape[1:]])
            yield y

    def _limit(self) -> Array:
        if self.trips is None or (is_static(self.trips) and self.most_trips is None):
            return jnp.asarray(jnp.iinfo(int64()).max, int64())
        return traced(untagged(self.trips)).reshape(()).astype(int64())

    def _trace_body(self, state: list[Value], shapes: Shapes) -> tuple[TracedBody, bool, list[Any], Shapes]:
        """The body as one jaxpr, whether its condition is provably true, and its rows' types and sizes."""
        always_true, row_shapes, newest = False, list[Any](), next_serial()

        def trip(index: Array, live: Array, old: list[Value]) -> tuple[Array, list[Value], list[Value]]:
            nonlocal always_true, row_shapes
            self.history.count_trace()
            inputs = self._counter(index), _TRUE.reshape(self.condition.shape)
            more, *results = self.body(*inputs, *common.with_sizes(old, shapes), step=index, live=live)
            more = single_boolean(more)
            always_true = is_static(more) and bool(more)
            new = common.next_state(replace(self.ctx, live=live), results[: len(old)], old, shapes, newest)
            rows, row_shapes = common.rows_without_sizes(self._wanted(results), newest)
            if any(isinstance(row, tuple) for row in rows):
                raise InvalidControlFlow("a scan output must be a tensor, not a sequence")
            return traced(more), new, rows

        def step(index: Array, live: Array, carried: list[Any]) -> tuple[Array, list[Value], list[Value]]:
            *old, verdict = carried
            (more, new, rows), verdict = common.with_verdict(
                self.ctx, verdict, lambda: trip(index, live, old)
            )
            return more, [*new, verdict], rows

        step_function, rows = TracedBody.of(step, jnp.zeros((), int64()), _TRUE, state)
        return step_function, always_true, rows, row_shapes

    def _counter(self, index: Array) -> Tensor:
        count = self.capacity if self.longest is None else self.longest
        return index.reshape(self.counter_shape) if count is None else self._bounded_counter(index, count)

    def _bounded_counter(self, index: Array, count: int) -> LoopIndex:
        ends = np.array(0), values.sizes_array(jax.core.max_dim(count - 1, 0))
        first, last = (end.reshape(self.counter_shape) for end in ends)
        trips = Trips(count, self.true_count if count and isinstance(self.true_count, Size) else count)
        return LoopIndex(index.reshape(self.counter_shape), first, last, trips)

    def _wanted(self, results: Sequence[Value]) -> list[Value]:
        return [y if self.ctx.wants(i) else None for i, y in enumerate(results)][len(self.state) :]

    def unrolled(self) -> list[Value]:
        self.history.blocked_by = None
        try:
            return self.one_by_one()
        except NeedsHost as need:
            self.history.blocked_by = need.reason
            raise

    def one_by_one(self) -> list[Value]:
        """Unrolls the loop while tracing; on the host, runs the compiled body once for each trip."""
        if self.never_runs:
            return [*self.state, *self._collected([])]
        if self.trips is not None:
            values.static(self.trips, "the host must run it, and needs its trip count")
        count, more, state = self.most_trips, self.condition, self.state
        if values.is_symbolic(count):
            raise NeedsHost("its shapes change or depend on values, and its trip count is symbolic")
        rows: list[list[Value]] = []
        while (count is None or len(rows) < count) and self._goes_on(more, len(rows), state):
            self.history.count_trace()
            index = np.full(self.counter_shape, len(rows), np.int64)
            more, *results = self.body(index, _TRUE.reshape(self.condition.shape), *state, step=len(rows))
            state = results[: len(state)]
            rows.append(self._wanted(results))
        return [*state, *self._collected(rows)]

    def _collected(self, rows: Sequence[Sequence[Value]]) -> list[Value]:
        count = len(self.ctx.outputs) - len(self.state)
        columns: list[list[Any]] = [[row[index] for row in rows] for index in range(count)]
        tensors, lists = columns[: count - self.lists], columns[count - self.lists :]
        if rows:
            stacks = [
                None if ys[0] is None else common.stacked(self.ctx, ys, i) for i, ys in enumerate(tensors)
            ]
        else:
            stacks = self._no_rows(len(tensors))
        return [*stacks, *(tuple(map(common.by_itself, ys)) for ys in lists)]

    def _goes_on(self, condition: Value, trips: int, state: list[Value]) -> bool:
        is_first_past_limit = trips == limits.UNROLLED_TRIPS + 1
        if is_first_past_limit and any(values.concrete(x) is None for x in jax.tree.leaves(state)):
            what = "trips of a loop unrolled under a JAX transformation"
            limits.enforce(trips, limits.UNROLLED_TRIPS, what)
        if not self.ctx.on_host and not is_static(single_boolean(condition)):
            raise NeedsHost("its shapes change or depend on values, and its condition is computed")
        return common.decided(condition)

    def _no_rows(self, count: int) -> list[Any]:
        if not any(self.ctx.outputs[len(self.state) :][:count]):
            return [None] * count
        counter = self._bounded_counter(jnp.zeros((), int64()), 0)
        inputs = counter.first if self.ctx.on_host else counter, _TRUE.reshape(self.condition.shape)
        first_trip = partial(self.body, *inputs, *self.state, step=0)
        declared = self.declared[1 + len(self.state) :][:count]
        return common.no_rows(self.ctx, lambda: self._wanted(first_trip()[1:])[:count], declared)
