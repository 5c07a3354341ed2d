"""A stream that is fed from Python, in pieces of any length."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.api.outputs import one_or_many
from onnx2jax.core import Array
from onnx2jax.core.values import Weights, is_tracer
from onnx2jax.errors import InvalidInput
from onnx2jax.pulse.plan import Plan, State
from onnx2jax.pulse.ports import by_name, checked


class Live:
    """Made by `Stream.open`. Results are NumPy arrays; joined along time, they equal the model's.

    It keeps what is short of a whole chunk until the next piece. Use it from one thread at a time.
    """

    def __init__(self, plan: Plan, weights: Weights, state: State) -> None:
        if any(map(is_tracer, jax.tree.leaves((weights, state)))):
            raise InvalidInput("open keeps state on the host; under a transformation, use step or scan")
        self._plan, self._given = plan, jax.device_put(plan.given.pack((weights, state["fixed"]), np))
        self._state = _donatable(plan.changing.pack((state["clock"], state["buffers"]), np))
        self._whole = jax.device_put(np.int32(plan.size))
        self._pending = {name: x.zeros(np, 0) for name, x in plan.streamed.items()}
        self._steps, self._closed, self._aligned = 0, False, True
        self._warm = max(-(-x.delay // (x.size or 1)) for x in plan.outputs.values())
        self._latest: Sequence[Array] | None = None

    def push(self, piece: object) -> Any:
        """Takes the next frames, and returns those of each output that are now complete."""
        plan = self._require_open()
        given = by_name(plan.streamed, piece, "push")
        if self._aligned and self._steps >= self._warm and (chunk := self._as_chunk(given)):
            plan.require_at_most((self._steps + 1) * plan.size)
            outputs = self._advance(chunk, self._whole)
            return one_or_many(plan.output_names, list(map(np.array, outputs)))
        pending: dict[str, Array] = {
            name: np.concatenate([self._pending[name], checked(name, fact, given[name])], fact.axis)
            for name, fact in plan.streamed.items()
        }
        received = self._received(pending)
        plan.require_at_most(received[plan.fastest])
        self._pending = pending
        return self._run(min(received[name] // size for name, size in plan.sizes.items()), None)

    def close(self) -> Any:
        """Ends the input, and returns the rest of each output."""
        plan = self._require_open()
        total = plan.require(self._received(self._pending))
        self._closed = True
        return self._run(plan.steps_for(total), total)

    def _require_open(self) -> Plan:
        if self._closed:
            raise InvalidInput("this stream is closed; open() starts another")
        return self._plan

    def _as_chunk(self, given: Mapping[str, object]) -> list[Array] | None:
        """The usual piece, which needs no conversion: exactly one chunk, of the right type."""
        chunk: list[Array] = []
        for name, fact in self._plan.streamed.items():
            x = given[name]
            if type(x) is not np.ndarray or x.shape != fact.shape or x.dtype != self._pending[name].dtype:
                return None
            chunk.append(x)
        return chunk

    def _received(self, pending: Mapping[str, Array]) -> dict[str, int]:
        facts, sizes = self._plan.streamed, self._plan.sizes
        return {name: self._steps * n + facts[name].length_of(pending[name]) for name, n in sizes.items()}

    def _advance(self, chunk: list[Array], valid: Array) -> Sequence[Array]:
        self._state, outputs = self._plan.advance(self._given, self._state, chunk, valid)
        self._steps, self._latest = self._steps + 1, outputs
        return outputs

    def _run(self, steps: int, total: int | None) -> object:
        """Goes on until `steps` are done. `total` is the input's length, once that is known."""
        plan, first, rows = self._plan, self._steps, []
        while self._steps < steps:
            left = plan.size if total is None else max(total - self._steps * plan.size, 0)
            rows.append(self._advance(self._next_chunk(), self._valid(left)))
        self._aligned = not any(x.size for x in self._pending.values())
        ends = [None] * len(plan.outputs) if total is None else plan.output_lengths(total)
        results: list[Array] = []
        for index, (fact, end) in enumerate(zip(plan.outputs.values(), ends, strict=True)):
            if fact.axis is None:
                results.append(np.array(self._running()[index]))
                continue
            parts = [fact.zeros(np, 0), *(np.asarray(row[index]) for row in rows)]
            start = first * fact.shape[fact.axis] - fact.delay
            stop = None if end is None else max(end - start, 0)
            results.append(fact.frames(np.concatenate(parts, fact.axis), max(-start, 0), stop))
        return one_or_many(plan.output_names, results)

    def _valid(self, frames: int) -> Array:
        return self._whole if frames >= self._plan.size else jax.device_put(np.int32(frames))

    def _next_chunk(self) -> list[Array]:
        """Past the end, it is filled up with zeros."""
        chunk = []
        for name, fact in self._plan.streamed.items():
            waiting, size = self._pending[name], self._plan.sizes[name]
            x, self._pending[name] = fact.frames(waiting, 0, size), fact.frames(waiting, size, None)
            missing = size - fact.length_of(x)
            chunk.append(np.concatenate([x, fact.zeros(np, missing)], fact.axis) if missing else x)
        return chunk

    def _running(self) -> Sequence[Array]:
        if self._latest is None:  # before the first step: what an empty stream would give
            silence = [x.zeros(np) for x in self._plan.streamed.values()]
            spare = _donatable(self._state)
            self._latest = self._plan.advance(self._given, spare, silence, self._valid(0))[1]
        return self._latest


def _donatable(arrays: Sequence[Array]) -> list[Array]:
    return [jax.device_put(np.array(x), may_alias=False) for x in arrays]
