"""A stream that is fed from Python, in pieces of any length."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from onnx2jax.api.outputs import one_or_many
from onnx2jax.api.params import is_frozen
from onnx2jax.core import Array
from onnx2jax.core.values import Weights, is_tracer
from onnx2jax.errors import InvalidInput
from onnx2jax.pulse.bundle import Bundle
from onnx2jax.pulse.opening import Phases
from onnx2jax.pulse.plan import Arrays, Plan, State, StepResult
from onnx2jax.pulse.ports import by_name, checked
from onnx2jax.runtime.inline import inline

Advance = Callable[..., tuple[list[Array], list[Array]]]
Given = tuple[Weights, list[Array]]
"""The weights, and the bundles of the fixed inputs. A kernel would need a weight copied out of a bundle."""

_BUNDLED_ITEMS = 2048  # copying this many costs about as much as one more argument and result
_BUILT_IN_ITEMS = 2**14


class Driver:
    """The steps of both phases as programs on few arguments, which update the state in place.

    A driver for one set of `weights` builds the small ones into its programs. To pass them would take longer
    than to use them.
    """

    def __init__(self, phases: Phases, weights: Weights | None = None) -> None:
        self.phases, plan = phases, phases.steady
        self.built_in = {name: x for name, x in (weights or {}).items() if _can_be_built_in(x)}
        types = plan.state_types
        self.fixed = Bundle(types["fixed"], lambda x: x.ndim < 2)
        self.changing = Bundle((types["clock"], types["buffers"]), lambda x: x.size <= _BUNDLED_ITEMS)
        self.steady = self._program(plan)
        self.opening = self.steady if phases.opening is plan else self._program(phases.opening)

    def _program(self, plan: Plan) -> Advance:
        @jax.jit  # so that the operators meet built-in weights as they do any others, traced
        def step(weights: Weights, state: State, chunk: list[Array], valid: Array) -> StepResult:
            named = dict(zip(plan.streamed, chunk, strict=True))
            return plan.unchecked_step(weights, state, named, valid)[:2]

        def advance(
            given: Given, changing: list[Array], chunk: list[Array], valid: Array
        ) -> tuple[list[Array], list[Array]]:
            clock, buffers = self.changing.unpack(changing)
            state = {"clock": clock, "buffers": buffers, "fixed": self.fixed.unpack(given[1])}
            state, outputs = step({**self.built_in, **given[0]}, state, chunk, valid)
            return self.changing.pack((state["clock"], state["buffers"]), jnp), outputs

        return jax.jit(inline(advance), donate_argnums=1)


class Live:
    """Made by `Stream.open`. Results are NumPy arrays; joined along time, they equal the model's.

    It keeps what is short of a whole chunk until the next piece. Use it from one thread at a time.
    `copy.copy` gives a snapshot, which goes on independently.
    """

    def __init__(self, driver: Driver, weights: Weights, fixed: Arrays, whole: Arrays | None = None) -> None:
        """Given the `whole` input, it will only be closed, so nothing is compiled ahead."""
        plan = driver.phases.steady
        state = plan.init(weights, fixed)
        if any(map(is_tracer, jax.tree.leaves((weights, state)))):
            raise InvalidInput("open keeps state on the host; under a transformation, use step or scan")
        self._driver, self._plan = driver, plan
        placed = list(filter(_is_placed, jax.tree.leaves((weights, fixed, whole))))
        self._device = _replicated(placed[0]) if placed else None
        own = _put(driver.fixed.pack(state["fixed"], np), self._device)
        leaves, structure = jax.tree.flatten({k: x for k, x in weights.items() if k not in driver.built_in})
        self._given: Given = jax.tree.unflatten(structure, _put(leaves, self._device)), own
        self._initial = driver.changing.pack((state["clock"], state["buffers"]), np)
        self._whole = jax.device_put(np.int32(plan.size))
        self._warm = max(driver.phases.steps, *(-(-x.delay // (x.size or 1)) for x in plan.outputs.values()))
        self._empty: Sequence[Array] = ()  # the running values before the first step
        if whole is None:
            self._on_silence(driver.opening, driver.phases.opening)
            self._empty = self._on_silence(driver.steady, plan)
        self.reset()
        self._pending |= {name: np.asarray(x) for name, x in (whole or {}).items()}

    def reset(self) -> None:
        """Starts again with the same fixed inputs, whether or not the stream was closed."""
        self._state, self._latest = self._donatable(self._initial), self._empty
        self._pending = {name: x.zeros(np, 0) for name, x in self._plan.streamed.items()}
        self._steps, self._closed, self._aligned = 0, False, True

    def __copy__(self) -> "Live":
        snapshot = object.__new__(Live)
        vars(snapshot).update(vars(self), _state=self._donatable(self._state), _pending=dict(self._pending))
        return snapshot

    def __deepcopy__(self, memo: object) -> "Live":
        return self.__copy__()

    def push(self, piece: object) -> Any:
        """Takes the next frames, and returns those of each output that are now complete."""
        plan = self._require_open()
        given = by_name(plan.streamed, piece, "push")
        if self._aligned and self._steps >= self._warm and (chunk := self._as_chunk(given)):
            plan.require_at_most((self._steps + 1) * plan.size)
            outputs = self._advance(self._driver.steady, chunk, self._whole)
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
        return self._run(int(plan.steps_for(total)), total)

    def _require_open(self) -> Plan:
        if self._closed:
            raise InvalidInput("this stream is closed; reset() starts it again")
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

    def _advance(self, program: Advance, chunk: list[Array], valid: Array, steps: int = 1) -> Sequence[Array]:
        self._state, outputs = program(self._given, self._state, chunk, valid)
        self._steps, self._latest = self._steps + steps, outputs
        return outputs

    def _run(self, steps: int, total: int | None) -> object:
        """Goes on until `steps` are done. `total` is the input's length, once that is known."""
        plan, first, rows = self._plan, self._steps, []
        while self._steps < steps:
            opens = self._steps == 0
            program, count = (
                (self._driver.opening, self._driver.phases.steps) if opens else (self._driver.steady, 1)
            )
            if total is None and count > steps:
                break
            left = count * plan.size if total is None else max(total - self._steps * plan.size, 0)
            valid = self._valid(min(left, count * plan.size))
            rows.append(self._advance(program, self._next_chunks(count), valid, count))
        self._aligned = not any(x.size for x in self._pending.values())
        ends = [None] * len(plan.outputs) if total is None else plan.output_lengths(total)
        results: list[Array] = []
        for index, (fact, end) in enumerate(zip(plan.outputs.values(), ends, strict=True)):
            if fact.axis is None:
                results.append(np.array(self._latest[index]))
                continue
            parts = [fact.zeros(np, 0), *(np.asarray(row[index]) for row in rows)]
            start = first * fact.shape[fact.axis] - fact.delay
            stop = None if end is None else max(end - start, 0)
            results.append(fact.frames(np.concatenate(parts, fact.axis), max(-start, 0), stop))
        return one_or_many(plan.output_names, results)

    def _valid(self, frames: int) -> Array:
        return self._whole if frames == self._plan.size else jax.device_put(np.int32(frames))

    def _next_chunks(self, count: int) -> list[Array]:
        """Past the end, it is filled up with zeros."""
        chunk = []
        for name, fact in self._plan.streamed.items():
            waiting, size = self._pending[name], count * self._plan.sizes[name]
            x, self._pending[name] = fact.frames(waiting, 0, size), fact.frames(waiting, size, None)
            missing = size - fact.length_of(x)
            chunk.append(np.concatenate([x, fact.zeros(np, missing)], fact.axis) if missing else x)
        return chunk

    def _on_silence(self, program: Advance, plan: Plan) -> Sequence[Array]:
        silence = [x.zeros(np) for x in plan.streamed.values()]
        return program(self._given, self._donatable(self._initial), silence, self._valid(0))[1]

    def _donatable(self, arrays: Sequence[Array]) -> list[Array]:
        """A copy, placed as a step's own results are, so that one program serves both."""
        return [jax.device_put(np.array(x), self._device, may_alias=False) for x in arrays]


def run_whole(driver: Driver, weights: Weights, fixed: Arrays, streamed: Arrays) -> object:
    """All outputs for a whole input. Python counts the steps, so no length compiles."""
    live = Live(driver, weights, fixed, streamed)
    return jax.device_put(live.close(), live._device)


def _can_be_built_in(weight: object) -> bool:
    leaves = jax.tree.leaves(weight)
    return all(is_frozen(x) and not _is_placed(x) and x.size <= _BUILT_IN_ITEMS for x in leaves)


def _put(arrays: Sequence[Array], device: Sharding | None) -> list[Array]:
    return [x if _is_placed(x) else jax.device_put(x, device) for x in arrays]


def _is_placed(x: object) -> bool:
    return isinstance(x, jax.Array) and x.committed


def _replicated(x: jax.Array) -> Sharding:
    """Whole on each device that holds a part of `x`."""
    own = x.sharding
    return NamedSharding(own.mesh, PartitionSpec()) if isinstance(own, NamedSharding) else own
