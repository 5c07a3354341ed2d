"""A stream that is fed from Python, in pieces of any length."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InvalidInput
from onnx2jax.outputs import one_or_many
from onnx2jax.pulse.plan import Plan, State
from onnx2jax.pulse.ports import by_name, checked


class Live:
    """Made by `Stream.open`. Results are NumPy arrays; joined along time, they equal the model's.

    It keeps what is short of a whole chunk until the next piece. Use it from one thread at a time.
    """

    def __init__(self, plan: Plan, weights: Mapping[str, Any], state: State) -> None:
        self._plan, self._weights, self._state = plan, weights, state
        self._pending = {name: np.zeros(x.shape_with(0), x.dtype) for name, x in plan.streamed.items()}
        self._steps, self._closed = 0, False
        self._latest: list[Any] | None = None

    def push(self, piece: Any) -> Any:
        """Takes the next frames, and returns those of each output that are now complete."""
        plan = self._require_open()
        given = by_name(plan.streamed, piece, "push")
        pending = {}
        for name, fact in plan.streamed.items():
            x = checked(name, fact, given[name], None)
            if isinstance(x, jax.core.Tracer):
                raise InvalidInput("push keeps state on the host; under a transformation, use step or scan")
            pending[name] = np.concatenate([self._pending[name], x], fact.axis)
        plan.require_at_most(self._received(pending)[plan.fastest])
        self._pending = pending
        count = min(pending[name].shape[x.axis] // x.size for name, x in plan.streamed.items())
        return self._run(count, None)

    def close(self) -> Any:
        """Ends the input, and returns the rest of each output."""
        plan = self._require_open()
        total = plan.require(self._received(self._pending))
        self._closed = True
        return self._run(max(plan.steps_for(total) - self._steps, 0), total)

    def _require_open(self) -> Plan:
        if self._closed:
            raise InvalidInput("this stream is closed; open() starts another")
        return self._plan

    def _received(self, pending: Mapping[str, Any]) -> dict[str, int]:
        facts = self._plan.streamed
        return {name: self._steps * x.size + pending[name].shape[x.axis] for name, x in facts.items()}

    def _run(self, count: int, total: int | None) -> Any:
        """Takes `count` steps. `total` is the input's length, once that is known."""
        plan, first, rows = self._plan, self._steps, []
        for _ in range(count):
            valid = plan.size if total is None else min(max(total - self._steps * plan.size, 0), plan.size)
            self._state, self._latest = plan.step(
                self._weights, self._state, self._next_chunk(), np.int32(valid)
            )
            self._steps += 1
            rows.append(self._latest)
        ends = [None] * len(plan.outputs) if total is None else plan.output_lengths(total)
        results = []
        for index, (fact, end) in enumerate(zip(plan.outputs.values(), ends, strict=True)):
            if fact.axis is None:
                results.append(np.array(self._running()[index]))
                continue
            y = np.concatenate(
                [np.zeros(fact.shape_with(0), fact.dtype), *(row[index] for row in rows)], fact.axis
            )
            start = first * fact.size - fact.delay
            results.append(fact.frames(y, max(-start, 0), None if end is None else max(end - start, 0)))
        return one_or_many(plan.source.output_names, results)

    def _next_chunk(self) -> dict[str, Any]:
        chunk = {}
        for name, fact in self._plan.streamed.items():
            x = self._pending[name]
            chunk[name], self._pending[name] = fact.frames(x, 0, fact.size), fact.frames(x, fact.size, None)
            if missing := fact.size - chunk[name].shape[fact.axis]:
                chunk[name] = np.concatenate(
                    [chunk[name], np.zeros(fact.shape_with(missing), x.dtype)], fact.axis
                )
        return chunk

    def _running(self) -> list[Any]:
        if self._latest is None:  # what an empty stream would give
            silence = {name: np.zeros(x.shape, x.dtype) for name, x in self._plan.streamed.items()}
            self._latest = self._plan.step(self._weights, self._state, silence, np.int32(0))[1]
        return self._latest
