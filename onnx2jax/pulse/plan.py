"""A graph at one chunk size: its facts, and its step as a function of weights and state."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array
from onnx2jax.core.dtypes import is_float, lowest
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import Weights, concrete, is_host_only, traced
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.pulse import rules  # noqa: F401
from onnx2jax.pulse.counting import INT32_MAX, StepCounter
from onnx2jax.pulse.dispatch import run_graph
from onnx2jax.pulse.ports import Fact, Port
from onnx2jax.pulse.refusals import Misfit
from onnx2jax.pulse.step import Clock, Step
from onnx2jax.pulse.timed import Readable, Running, Signal, Sizes, Stacked, Timed
from onnx2jax.pulse.timeline import Length, Timeline
from onnx2jax.runtime.interpreter import Interpreter, onnx_semantics
from onnx2jax.runtime.program import Program

State = dict[str, Any]
Arrays = Mapping[str, Array]
StepResult = tuple[State, list[Array]]

_BLOCK_ITEMS = 2**17  # `scan` takes chunks together while its widest tensor stays in the cache
_BLOCK_CHUNKS = 64


@dataclass(frozen=True, eq=False)
class Source:
    """What is streamed. `contents` has the weights in ONNX's layout, and `packed` their types in a step."""

    program: Program
    contents: Arrays
    packed: Weights
    max_context: int | None
    consulted: set[str] = field(default_factory=set)
    """The weights whose values a plan has looked at."""

    def content(self, name: str) -> np.ndarray | None:
        self.consulted.add(name)
        return concrete(self.contents[name])

    @cached_property
    def required(self) -> frozenset[str]:
        return find_static(self.program.prepared, self.program.stored.constants).required


class Plan:
    """The static data of a `Stream`. Making one refuses what cannot stream.

    All is decided in one walk of the untuned graph. Steps then run the same nodes on packed weights.
    Lengths count the frames of the fastest input. A slower one has its share of them, rounded up or down.
    A plan that is `under_way` does not wait for what a reflected start needs: see `opening.py`.
    """

    def __init__(
        self,
        source: Source,
        ports: Mapping[str, Port],
        size: int,
        round_up: bool = True,
        *,
        under_way: bool = False,
        tried: int | None = None,
    ) -> None:
        self.source, self.ports, self.first_size, self.round_up = source, ports, size, round_up
        self._under_way, self._tried = under_way, tried
        for name, port in ports.items():
            if (share := size * port.ratio).denominator > 1:
                raise Misfit(f"input {name!r} would have {share} frames in a step", share.denominator)
        self.inputs = {name: port.fact(size) for name, port in ports.items()}
        self.streamed = {name: x for name, x in self.inputs.items() if x.axis is not None}
        self.fixed = {name: fact for name, fact in self.inputs.items() if fact.axis is None}
        self.sizes = {name: int(size * ports[name].ratio) for name in self.streamed}
        self.fastest = max(self.streamed, key=lambda name: ports[name].ratio)
        self.size = self.sizes[self.fastest]
        self._memo: dict[str, object] = {}
        self._tuned = True
        weights = {
            name: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
            for name, x in source.contents.items()
        }
        jax.eval_shape(self._plan, weights, zeros_of(self.inputs))
        self._make_programs()

    def _make_programs(self) -> None:
        self.init, self.step = jax.jit(self.first_state), jax.jit(self.next_state)
        self.scan = jax.jit(self._scan)

    def with_chunks(self, count: int, *, under_way: bool = False) -> "Plan":
        """The plan whose step takes this many of this one's chunks."""
        return Plan(self.source, self.ports, self.first_size * count, self.round_up, under_way=under_way)

    def _plan(self, weights: Arrays, inputs: Arrays) -> None:
        readable = {name: Readable(x, partial(self.source.content, name)) for name, x in weights.items()}
        step, results = self._trace(readable, None, inputs, Clock(jnp.int32(0), jnp.int32(0)), planning=True)
        self.timeline, self.priming_steps, self._widest = step.timeline, step.priming_steps, step.widest
        self.lengths = [y.length if isinstance(y, Signal) else None for y in results]
        self.output_names = self.source.program.graph.outputs
        self.outputs = dict(zip(self.output_names, map(_fact, results), strict=True))
        self.input_lengths = {name: self._length(step.timeline, name) for name in self.streamed}
        self.delays, self.opening_steps = step.delays, step.opening_steps
        state = [*(slot.initial for slot in step.slots.values()), *(inputs[name] for name in self.fixed)]
        self.state_bytes = 8 + sum(x.size * x.dtype.itemsize for x in state)
        self.counter = StepCounter.covering(self.size, step.delays)
        if self.counter.horizon < 2 * self.counter.reserve:
            raise InvalidInput(f"a chunk of {self.first_size} frames is too large to count in 32 bits")
        for length in step.counted:
            if self.source.max_context is not None:
                self.timeline.limit(length, self.source.max_context, "max_context bounds its positions")
            most = (self.counter.last_open_step - 1) * length.rate
            self.timeline.limit(length, most, "its positions are counted in 32 bits")

    def untuned(self) -> "Plan":
        """For `first_state` and `next_state` on the nodes of the file, with `source.contents` as weights."""
        plan = copy.copy(self)
        plan._tuned, plan.counter = False, replace(self.counter, takes_other_sizes=False)
        return plan

    @cached_property
    def flush_steps(self) -> int:
        """An input that ends within the first chunk has as far to go as any."""
        return int(self.steps_for(np.arange(1, self.size + 1)).max()) - 1

    def real_frames(self, state: State) -> list[Array | None]:
        """For each output with a time axis, which frames were real in the step that gave `state`."""
        clock = self.counter.last_clock(state["clock"])

        def real(length: Length, delay: int) -> Array:
            at = clock.index * length.rate - delay + np.arange(length.rate, dtype=np.int32)
            inside = (at >= 0) & (at < length.at(clock.total, jnp))
            # An empty input gives no frames, unless the model takes it: then padding alone may give some.
            return inside & (clock.total > 0) if self.timeline.shortest else inside

        pairs = zip(self.lengths, self.outputs.values(), strict=True)
        return [None if length is None else real(length, fact.delay) for length, fact in pairs]

    @cached_property
    def state_types(self) -> State:
        return jax.eval_shape(self.init, self.source.packed, zeros_of(self.fixed))

    def _length(self, timeline: Timeline, name: str) -> Length:
        share = Fraction(self.ports[name].ratio, self.ports[self.fastest].ratio)
        scaled = timeline.probes * share.numerator + (share.denominator - 1) * self.round_up
        return timeline.length(scaled // share.denominator)

    def _trace(
        self, weights: Weights, buffers: Arrays | None, inputs: Arrays, clock: Clock, planning: bool = False
    ) -> tuple[Step, list[Signal | Array]]:
        source, program = self.source, self.source.program
        stages = program.lowered_for_streams.stages
        tuned = self._tuned and not planning
        graph = stages.graph if tuned else program.prepared
        required = stages.static.required if tuned else source.required
        interpreter = Interpreter(program.settings, required, jax.random.key(0))
        timeline = Timeline(self.size, self._tried)
        step = Step(timeline, interpreter, clock, buffers, source.max_context, self._memo, planning)
        step.under_way = self._under_way
        values = {**program.stored.constants, **weights, **inputs}
        with onnx_semantics(program.settings):
            for name, fact in self.streamed.items():
                length = self._length(timeline, name)
                values[name] = step.masked(step.signal(inputs[name], fact.axis or 0, length, 0))
            results = run_graph(step, graph, values, program.graph.producers)
            return step, [_finished(step, *pair) for pair in zip(program.graph.outputs, results, strict=True)]

    def first_state(self, weights: Weights, fixed: Arrays) -> State:
        silence, endless = zeros_of(self.streamed), jnp.int32(self.counter.endless)
        step, _ = self._trace(weights, None, {**fixed, **silence}, Clock(jnp.int32(0), endless))
        buffers = {name: slot.initial for name, slot in step.slots.items()}

        def prime(buffers: dict[str, Array], index: Array) -> tuple[dict[str, Array], None]:
            step, _ = self._trace(weights, buffers, {**fixed, **silence}, Clock(index, endless, priming=True))
            return _next_buffers(step), None

        if self.priming_steps > 0:
            buffers, _ = jax.lax.scan(prime, buffers, np.arange(-self.priming_steps, 0, dtype=np.int32))
        layout = layout_mark(step.layout, {name: x.shape for name, x in buffers.items()})
        return {"clock": self.counter.start(), "buffers": buffers, "fixed": dict(fixed), "layout": layout}

    def next_state(self, weights: Weights, state: State, chunk: Arrays, valid: Array) -> StepResult:
        state, outputs, clock = self.unchecked_step(weights, state, chunk, valid)
        return state, self.if_sound(clock, outputs)

    def unchecked_step(
        self, weights: Weights, state: State, chunk: Arrays, valid: Array
    ) -> tuple[State, list[Array], Clock]:
        """For a caller on the host, which has put the input's length through `require`."""
        clock, count = self.counter.tick(state["clock"], valid)
        step, results = self._trace(weights, state["buffers"], state["fixed"] | chunk, clock)
        outputs = [untagged(step.masked(y).array) if isinstance(y, Signal) else y for y in results]
        return state | {"clock": count, "buffers": _next_buffers(step)}, outputs, clock

    def if_sound(self, clock: Clock, outputs: list[Array]) -> list[Array]:
        """`require`, for a step that cannot raise."""
        timeline, total = self.timeline, clock.total
        # A saved step never gets the state of another chunk size, which alone can spoil the clock.
        tests = [total >= 0] if self._tuned else []
        if timeline.longest is not None:
            frames = jnp.minimum(total, (clock.index + 1) * self.size)
            tests.append(frames <= min(timeline.longest, INT32_MAX))
        if timeline.shortest > 1:
            tests.append((total >= timeline.shortest) | (total == 0))
        if not timeline.fits.all():
            tests.append(jnp.asarray(timeline.fits)[total % self.size] | (total >= self.counter.endless))
        if timeline.rounding_node:
            latest = jnp.asarray(timeline.latest_ends, np.int32)[total % self.size]
            tests.append((total <= latest) | (total >= self.counter.endless))
        if not tests:
            return outputs
        sound = reduce(jnp.logical_and, tests)
        return [jnp.where(sound, y, np.nan if is_float(y.dtype) else lowest(y.dtype)) for y in outputs]

    def _scan(self, weights: Weights, fixed: Arrays, chunks: Arrays, valid: Array) -> list[Array]:
        """All steps' frames joined, or the last running value."""

        def step(state: State, x: tuple[Arrays, Array]) -> StepResult:
            return self.unchecked_step(weights, state, *x)[:2]

        _, outputs = jax.lax.scan(step, self.init(weights, fixed), (chunks, valid))
        return [
            y[-1] if fact.axis is None else jnp.moveaxis(y, 0, fact.axis).reshape(fact.shape_with(-1))
            for y, fact in zip(outputs, self.outputs.values(), strict=True)
        ]

    @cached_property
    def blocks(self) -> "Plan":
        """The same stream with longer chunks, which are cheaper for each frame."""
        count = min(max(_BLOCK_ITEMS // self._widest, 1), _BLOCK_CHUNKS)
        if self.timeline.longest is not None:
            count = max(min(count, self.timeline.longest // (4 * self.size)), 1)
        return self if count == 1 else self.with_chunks(count)

    def require_at_most(self, total: int) -> None:
        if self.timeline.longest is not None and total > self.timeline.longest:
            raise InvalidInput(
                f"this stream takes at most {self.timeline.longest} frames of {self.fastest!r}, "
                f"as {self.timeline.why_longest}; it got {total}"
            )

    def require(self, totals: Mapping[str, int]) -> int:
        """The length of the whole input, if the model takes inputs of these lengths."""
        total = totals[self.fastest]
        for name, length in self.input_lengths.items():
            if totals[name] != (expected := length.frames(total)):
                raise InvalidInput(
                    f"input {name!r} has {totals[name]} frames, "
                    f"but {total} of {self.fastest!r} go with {expected}"
                )
        return self.require_total(total)

    def require_total(self, total: int) -> int:
        timeline = self.timeline
        self.require_at_most(total)
        if 0 < total < timeline.shortest:
            raise InvalidInput(
                f"the stream needs at least {timeline.shortest} frames, but ends after {total}"
            )
        if total and not timeline.fits[total % self.size]:
            raise InvalidInput(
                f"the model does not take {total} frames: what is left after whole chunks of {self.size} "
                f"must be one of {np.flatnonzero(timeline.fits)[:12].tolist()}"
            )
        if not timeline.surely_ends(total) and (node := _misrounding_node(self, total)):
            raise InvalidInput(
                f"the stream cannot end after {total} frames: {node} rounds a length in floats, which is off "
                "by a frame there. End at another length, or export the model with its lengths in integers"
            )
        return total

    def steps_for(self, total: np.ndarray | int) -> np.ndarray:
        """How many steps give all results, the last input step included."""
        total = np.asarray(total, np.int64)
        ends = [-(-(n.at(total) + delay) // n.rate) for n, delay in self.delays.items()]
        return np.maximum(np.max(ends, 0), 1)

    def output_lengths(self, total: int) -> Sequence[int]:
        if total < self.timeline.shortest:
            return [0] * len(self.lengths)
        return [0 if n is None else max(n.frames(total), 0) for n in self.lengths]


def _misrounding_node(plan: Plan, total: int) -> str:
    """Plans again with this length among the probes, which shows what floats make of it."""
    try:
        again = Plan(plan.source, plan.ports, plan.first_size, plan.round_up, tried=total)
    except NotStreamable:
        return plan.timeline.rounding_node
    return again.timeline.misrounding_node


def layout_mark(*facts: object) -> dict[str, None]:
    """Names what a state's arrays mean. As a key it is known under any transformation, and it is no leaf."""
    return {hashlib.sha256(repr(facts).encode()).hexdigest()[:16]: None}


def zeros_of(facts: Mapping[str, Fact]) -> dict[str, Array]:
    return {name: fact.zeros(jnp) for name, fact in facts.items()}


def _finished(step: Step, name: str, y: Any) -> Signal | Array:
    """An output as a signal that starts no earlier than the first step, or as a plain array."""
    step.node = name
    if isinstance(y, Timed):
        if len(y.lengths) > 1 or y.outer > 1:
            raise NotStreamable(
                f"output {name!r} has two time axes, or time merged with an axis before it, so it is no "
                "run of frames. Choose another with compile(..., outputs=)."
            )
        return step.delayed(step.as_signal(y), 0)
    y = y.array if isinstance(y, Running) else y
    if isinstance(y, Sizes | Stacked | PaddedTensor | tuple | None) or is_host_only(y):
        raise NotStreamable(
            f"output {name!r} is the total length, or no tensor of a fixed shape. "
            "Choose another with compile(..., outputs=)."
        )
    return traced(untagged(y))


def _fact(y: Signal | Array) -> Fact:
    if isinstance(y, Signal):
        return Fact(y.axis, y.length.rate, int(y.delay), tuple(y.shape), y.dtype)
    return Fact(None, None, 0, y.shape, y.dtype)


def _next_buffers(step: Step) -> dict[str, Array]:
    return {name: slot.value.astype(slot.initial.dtype) for name, slot in step.slots.items()}
