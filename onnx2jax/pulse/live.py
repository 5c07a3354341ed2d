"""A stream that is fed from Python, in pieces of any length."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.api.outputs import one_or_many
from onnx2jax.errors import InvalidInput
from onnx2jax.pulse.plan import Plan, State
from onnx2jax.pulse.ports import Fact, by_name, checked


class Live:
    """Made by `Stream.open`. Results are NumPy arrays; joined along time, they equal the model's.

    It keeps what is short of a whole chunk until the next piece. Use it from one thread at a time.
    """

    def __init__(self, plan: Plan, weights: Mapping[str, Any], state: State) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((weights, state))):
            raise InvalidInput("open keeps state on the host; under a transformation, use step or scan")
        self._plan, self._given = plan, jax.device_put(plan.given.pack((weights, state["fixed"]), np))
        self._state = _donatable(plan.changing.pack((state["clock"], state["buffers"]), np))
        self._whole = jax.device_put(np.int32(plan.size))
        self._pending = [_silence(x, 0) for x in plan.streamed.values()]
        self._steps, self._closed, self._aligned = 0, False, True
        self._warm = max(-(-x.delay // (x.size or 1)) for x in plan.outputs.values())
        self._latest: Sequence[Any] | None = None

    def push(self, piece: Any) -> Any:
        """Takes the next frames, and returns those of each output that are now complete."""
        plan = self._require_open()
        given = by_name(plan.streamed, piece, "push")
        if self._aligned and self._steps >= self._warm and (chunk := self._as_chunk(given)):
            plan.require_at_most((self._steps + 1) * plan.size)
            return one_or_many(
                plan.source.output_names, list(map(np.array, self._advance(chunk, self._whole)))
            )
        pending = [
            np.concatenate([old, checked(name, fact, given[name], None)], fact.axis)
            for old, (name, fact) in zip(self._pending, plan.streamed.items(), strict=True)
        ]
        received = self._received(pending)
        plan.require_at_most(received[plan.fastest])
        self._pending = pending
        return self._run(min(received[name] // x.shape[x.axis] for name, x in plan.streamed.items()), None)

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

    def _as_chunk(self, given: Mapping[str, Any]) -> list[Any] | None:
        """The usual piece, which needs no conversion: exactly one chunk, of the right type."""
        chunk = []
        for (name, fact), like in zip(self._plan.streamed.items(), self._pending, strict=True):
            x = given[name]
            if type(x) is not np.ndarray or x.shape != fact.shape or x.dtype != like.dtype:
                return None
            chunk.append(x)
        return chunk

    def _received(self, pending: Sequence[Any]) -> dict[str, int]:
        pairs = zip(self._plan.streamed.items(), pending, strict=True)
        return {name: self._steps * x.shape[x.axis] + waiting.shape[x.axis] for (name, x), waiting in pairs}

    def _advance(self, chunk: list[Any], valid: Any) -> Sequence[Any]:
        self._state, outputs = self._plan.advance(self._given, self._state, chunk, valid)
        self._steps, self._latest = self._steps + 1, outputs
        return outputs

    def _run(self, steps: int, total: int | None) -> Any:
        """Goes on until `steps` are done. `total` is the input's length, once that is known."""
        plan, first, rows = self._plan, self._steps, []
        while self._steps < steps:
            left = plan.size if total is None else max(total - self._steps * plan.size, 0)
            rows.append(self._advance(self._next_chunk(), self._valid(left)))
        self._aligned = not any(x.size for x in self._pending)
        ends = [None] * len(plan.outputs) if total is None else plan.output_lengths(total)
        results = []
        for index, (fact, end) in enumerate(zip(plan.outputs.values(), ends, strict=True)):
            if fact.axis is None:
                results.append(np.array(self._running()[index]))
                continue
            parts = [_silence(fact, 0), *(np.asarray(row[index]) for row in rows)]
            start = first * fact.shape[fact.axis] - fact.delay
            stop = None if end is None else max(end - start, 0)
            results.append(fact.frames(np.concatenate(parts, fact.axis), max(-start, 0), stop))
        return one_or_many(plan.source.output_names, results)

    def _valid(self, frames: int) -> Any:
        return self._whole if frames >= self._plan.size else jax.device_put(np.int32(frames))

    def _next_chunk(self) -> list[Any]:
        """Past the end, it is filled up with zeros."""
        chunk = []
        for index, fact in enumerate(self._plan.streamed.values()):
            waiting, size = self._pending[index], fact.shape[fact.axis]
            x, self._pending[index] = fact.frames(waiting, 0, size), fact.frames(waiting, size, None)
            if missing := size - x.shape[fact.axis]:
                x = np.concatenate([x, _silence(fact, missing)], fact.axis)
            chunk.append(x)
        return chunk

    def _running(self) -> Sequence[Any]:
        if self._latest is None:  # before the first step: what an empty stream would give
            silence = [_silence(x, x.size) for x in self._plan.streamed.values()]
            spare = _donatable(self._state)
            self._latest = self._plan.advance(self._given, spare, silence, self._valid(0))[1]
        return self._latest


def _silence(fact: Fact, frames: int) -> np.ndarray:
    return np.zeros(fact.shape_with(frames), jax.dtypes.canonicalize_dtype(fact.dtype))


def _donatable(arrays: Sequence[Any]) -> list[Any]:
    return [jax.device_put(np.array(x), may_alias=False) for x in arrays]
