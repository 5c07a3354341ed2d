"""Loop: which of `lax.scan`, `lax.while_loop`, unrolling and the host runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.context import Context, Subgraph
from onnx2jax.ops.control.common import Irregular, carriable, decided, layout_of, single_boolean, stacked
from onnx2jax.ops.control.while_loop import Step, while_loop
from onnx2jax.ops.dtypes import int64, is_integer
from onnx2jax.ops.registry import op
from onnx2jax.ops.tagged import Swept
from onnx2jax.ops.tracing import is_top_level
from onnx2jax.ops.values import (
    Array,
    AsIs,
    NeedsHost,
    NeedsValue,
    PreferStatic,
    describe,
    is_static,
    is_symbolic,
    static,
    traced,
)

_ENDLESS = 2**31 - 1  # exporters write "while" as a trip count of INT64_MAX or INT32_MAX
_LARGEST_BUFFER = 2**26  # items of scan outputs to set aside for trips that may never run
_TRUE = np.array(True)


@op("Loop", bounded=True)
def loop(
    ctx: Context,
    trips: PreferStatic | None = None,
    condition: PreferStatic | None = None,
    *state: AsIs,
    body: Subgraph,
) -> list[Any]:
    """The body's condition always counts, even if the node omits its own, as in ONNX Runtime."""
    if (
        body.input_count != 2 + len(state)
        or body.output_count != 1 + len(ctx.outputs)
        or len(ctx.outputs) < len(state)
    ):
        raise InvalidModel(
            f"its body has {body.input_count} inputs and {body.output_count} outputs, "
            f"but needs {2 + len(state)} and {1 + max(len(ctx.outputs), len(state))}"
        )
    if trips is not None and (trips.size != 1 or not is_integer(trips.dtype)):
        raise InvalidModel(f"the trip count must be a single integer, not {describe(trips)}")
    running = _Loop(ctx, body, trips, _TRUE if condition is None else condition, list(state))
    single_boolean(running.condition)
    if ctx.on_host:
        return running.one_by_one()
    try:
        return running.traced()
    except (Irregular, NeedsHost, NeedsValue) as obstacle:
        if any(getattr(obstacle, "value", None) is x for x in (trips, condition) if x is not None):
            raise
        reason = getattr(obstacle, "reason", "the shapes that it carries change")
    if (
        not is_static(running.condition)
        or running.most_trips is None
        or running.most_trips > limits.UNROLLED_TRIPS
    ):
        raise NeedsHost(reason)
    return running.one_by_one()


@dataclass(frozen=True)
class _Loop:
    ctx: Context
    body: Subgraph
    trips: Any
    condition: Any
    state: list[Any]

    @property
    def most_trips(self) -> Any:
        """The trip count if it is static and finite, else None."""
        if not is_static(self.trips):
            return None
        count = self.trips.item()
        return count if is_symbolic(count) else None if count >= _ENDLESS else max(count, 0)

    def traced(self) -> list[Any]:
        count, state = self.most_trips, carriable(self.state)
        step, always_true, rows = self._trace_body(state)
        if always_true and count is not None and is_static(self.condition) and self.condition.item():
            state, rows = jax.lax.scan(
                lambda old, i: step(i, old)[1:], state, jnp.arange(count, dtype=int64())
            )
            return [*state, *rows]
        bound = self.ctx.bound
        capacity = (
            count
            if bound is None or (count is not None and not is_symbolic(count) and count <= bound)
            else bound
        )
        if (width := sum(row.size for row in jax.tree.leaves(rows))) and bound is None:
            if self.trips is not None:
                static(self.trips, "the length of its scan outputs depends on a computed trip count")
            if capacity is None or is_symbolic(capacity, width) or capacity * width > _LARGEST_BUFFER:
                raise NeedsHost("its scan outputs have no bound on their length")
        if capacity is None and jax.tree.leaves(rows):
            raise NeedsHost("its scan outputs have no bound on their length")
        limit = self._limit()
        go = traced(single_boolean(self.condition))
        done, more, state, buffers = while_loop(step, state, go, limit, capacity, rows, self.ctx.label)
        if capacity is not None and capacity is not count:
            message = f"it runs more than the {capacity} trips of its bound; raise it in bounds="
            within = ~more | (done >= limit)
            done, state = jax.tree.map(lambda x: self.ctx.guarded(x, within, message), (done, state))
        return [*state, *(None if buffer is None else self.ctx.padded(buffer, done) for buffer in buffers)]

    def _limit(self) -> Array:
        if self.trips is None or (is_static(self.trips) and self.most_trips is None):
            return jnp.asarray(jnp.iinfo(int64()).max, int64())
        return traced(self.trips).reshape(()).astype(int64())

    def _trace_body(self, state: list[Any]) -> tuple[Step, bool, list[Any]]:
        """The body as one jaxpr, whether its condition is provably true, and its scan outputs' types."""
        always_true = False

        def step(index: Array, old: list[Any]) -> tuple[Array, list[Any], list[Any]]:
            nonlocal always_true
            counter, count = index, self.most_trips
            if count is not None and not is_symbolic(count):
                counter = Swept(index, np.array(0), np.array(max(count - 1, 0)), object())
            more, *results = self.body(counter, _TRUE.reshape(self.condition.shape), *old, step=index)
            more = single_boolean(more)
            always_true = is_static(more) and bool(more)
            if layout_of(new := carriable(results[: len(old)])) != layout_of(old):
                raise Irregular
            return traced(more), new, carriable(self._wanted(results))

        step_function, (_, _, rows) = Step.of(step, jnp.zeros((), int64()), state)
        return step_function, always_true, rows

    def _wanted(self, results: Sequence[Any]) -> list[Any]:
        return [y if self.ctx.wants(i) else None for i, y in enumerate(results)][len(self.state) :]

    def one_by_one(self) -> list[Any]:
        """Unrolls the loop while tracing; on the host, runs the compiled body once for each trip."""
        if self.trips is not None:
            static(self.trips, "the host must run it, and needs its trip count")
        count, more, state = self.most_trips, self.condition, self.state
        rows: list[list[Any]] = []
        while (count is None or len(rows) < count) and self._goes_on(more, len(rows)):
            index = np.array(len(rows), np.int64)
            more, *results = self.body(index, _TRUE.reshape(self.condition.shape), *state, step=len(rows))
            state = results[: len(state)]
            rows.append(self._wanted(results))
        if not rows:
            return [*state, *self._no_rows()]
        columns = enumerate(zip(*rows, strict=True))
        return [*state, *(None if column[0] is None else stacked(column, index) for index, column in columns)]

    def _goes_on(self, condition: Any, trips: int) -> bool:
        if not is_top_level():
            limits.enforce(
                trips, limits.UNROLLED_TRIPS, "trips of a loop unrolled under a JAX transformation"
            )
        if not self.ctx.on_host and not is_static(condition):
            raise NeedsHost("its shapes change or depend on values, and its condition is computed")
        return decided(condition)

    def _no_rows(self) -> list[Any]:
        """Empty scan outputs, whose other sizes are those that a first trip would give."""
        if not any(self.ctx.outputs[len(self.state) :]):
            return []
        results = self.body(np.array(0), _TRUE.reshape(self.condition.shape), *self.state, step=0)[1:]
        return [
            None if y is None else stacked([y], index)[:0] for index, y in enumerate(self._wanted(results))
        ]
