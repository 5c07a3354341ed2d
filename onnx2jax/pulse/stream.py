"""`pulsify`, and the `Stream` that it returns."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from onnx2jax.api.model import Model, packed_weights, program_of
from onnx2jax.api.outputs import one_or_many
from onnx2jax.core import Array, Spec
from onnx2jax.core.checks import enforce
from onnx2jax.core.values import Weights, is_static, is_top_level, is_tracer
from onnx2jax.errors import InvalidInput, listed, plain
from onnx2jax.passes.analysis.uses import NO_USE, Use, Uses
from onnx2jax.pulse import saving
from onnx2jax.pulse.chunking import make_plan
from onnx2jax.pulse.live import Driver, Live, run_whole
from onnx2jax.pulse.opening import Phases, at_least_delay, phases_of
from onnx2jax.pulse.plan import Plan, Source, State, StepResult
from onnx2jax.pulse.ports import Fact, by_name, checked, completed, find_ports, is_count
from onnx2jax.pulse.rules.bounds import HIDDEN
from onnx2jax.runtime.program import Program


def pulsify(
    model: Model,
    *,
    axis: str | Mapping[str, int],
    size: int | Mapping[str, int],
    dims: Mapping[str, int] | None = None,
    max_context: int | None = None,
) -> "Stream":
    """Turns a model of whole sequences into one that takes them chunk by chunk, with the same results.

    Args:
        model: From `compile`. Its params may be tracers, so gradients reach them through the stream.
        axis: The name of the time dimension, or each streamed input's time axis by input name.
        size: The frames that a step takes of the first streamed input; those of the others follow
            from the graph. Or the frames of each, by input name.
        dims: Sizes for the other symbolic dimensions, which are 1 by default.
        max_context: The most frames that a stream may have if it attends back to its start, or uses
            positions as data. Past it, `push` and `scan` raise and `step` gives NaN.

    Raises:
        NotStreamable: Some node needs the whole sequence or has no rule, or `size` does not suit the strides.
    """
    if not isinstance(model, Model):
        raise InvalidInput(f"pulsify takes what onnx2jax.compile returns, not {type(model).__name__}")
    if max_context is not None and not is_count(max_context):
        raise InvalidInput(f"max_context must be a positive integer, not {max_context!r}")
    program = program_of(model)
    tensors = program.loaded.tensors
    specs = {name: completed(name, spec, program.graph, tensors) for name, spec in model.inputs.items()}
    ports = find_ports(specs, axis, dims or {})
    streamed = [name for name, port in ports.items() if port.axis is not None]
    sizes = size if isinstance(size, Mapping) else dict.fromkeys(streamed, size)
    if sizes.keys() != set(streamed) or not all(map(is_count, sizes.values())):
        raise InvalidInput(
            f"size must be a positive integer, or one for each of {listed(streamed)}; not {size!r}"
        )
    first = int(sizes[streamed[0]])
    if isinstance(size, Mapping):
        ports |= {name: replace(ports[name], ratio=Fraction(int(sizes[name]), first)) for name in streamed}
    weights = packed_weights(model, program.lowered_for_streams)
    # Masks may be stored as tables. Under a transformation, those of the file are read.
    params = {name: x for name, x in model.params.items() if not is_tracer(x)}
    contents = program.stored.params | program.stored.buffers | params
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    source = Source(program, contents, types, max_context and int(max_context))
    plans = Plans(make_plan(source, ports, first, rates_given=isinstance(size, Mapping)))
    for name, traced in model.params.items():
        if name in source.consulted and name not in params:
            _require_same_mask(program, name, traced)
    return Stream(plans, weights)


def _require_same_mask(program: Program, name: str, traced: Array) -> None:
    """The plan follows the file's mask, but `jit` runs it for every model that differs only in its params."""
    stored = program.stored.params[name]
    levels = np.unique(stored)
    if np.any(levels <= HIDDEN):
        same = (traced <= HIDDEN) == (stored <= HIDDEN)
    elif 0 in levels and (len(levels) == 2 or (len(levels) > 2 and _is_factor(program, name))):
        same = (traced == 0) == (stored == 0)
    else:
        return
    message = (
        f"the stream was planned for another mask than the param {name!r} holds. Call pulsify outside "
        'jit and grad, or compile with params="learnt"'
    )
    enforce(same.all()[None], [message])


def _is_factor(program: Program, name: str) -> bool:
    """Zeros hide what they multiply. Those of a bias are free to change."""
    return Use.FACTOR in Uses(program.selected, program.loaded).of_tensor.get(name, NO_USE)


class Plans:
    """The static data of a `Stream`: the plan that suits each way to run it."""

    def __init__(self, plan: Plan) -> None:
        self.plain, self.pushed = plan, phases_of(plan)
        self.stepped = at_least_delay(plan, self.pushed)

    @cached_property
    def scanned(self) -> Driver:
        return Driver(Phases(self.plain.blocks, self.plain.blocks, 1))


@jax.tree_util.register_pytree_node_class
class Stream:
    """A model that takes its input chunk by chunk, and a pytree whose leaves are its packed weights.

    Made by `pulsify`. It holds no state and never changes. Streamed inputs are one array, a tuple in
    graph order or a dict by name; outputs come as from the model.
    """

    def __init__(self, plans: Plans, weights: Weights) -> None:
        self._plans, self._plan, self._weights = plans, plans.stepped, weights

    @property
    def inputs(self) -> dict[str, Fact]:
        """The time `axis` of each input and its `size`, the frames in a step; None if it has none."""
        return dict(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, Fact]:
        """The `axis`, `size` and `delay` of each output: step t holds frames from `t * size - delay`.

        An output whose `axis` is None gives its running value, which is exact once the stream is flushed.
        """
        return dict(self._plan.outputs)

    @property
    def flush_steps(self) -> int:
        """How many steps with `valid=0` finish any stream, after the last that took frames."""
        return self._plan.flush_steps

    def output_lengths(self, frames: int | Mapping[str, int]) -> dict[str, int | None]:
        """Each output's frames, or None if it has no time axis. `frames` counts as `valid` does in `step`."""
        plan = self._plan
        given, share = self._of_fastest(frames, "output_lengths")
        if not isinstance(given, int | np.integer) or given < 0:
            raise InvalidInput(f"output_lengths takes a count of frames, not {frames!r}")
        lengths = plan.output_lengths(plan.require_total(int(int(given) * share)))
        return {
            name: n if x.size else None for (name, x), n in zip(plan.outputs.items(), lengths, strict=True)
        }

    def init(self, fixed: object = None) -> State:
        """The state before the first chunk, a pytree of arrays. `fixed` has the inputs with no time axis."""
        return self._plan.init(self._weights, self._fixed(fixed, "init"))

    def _fixed(self, fixed: object, caller: str) -> dict[str, Array]:
        facts = self._plan.fixed
        given = by_name(facts, fixed, f"{caller}, for the inputs with no time axis,")
        return {name: checked(name, facts[name], given[name]) for name in facts}

    def step(
        self, state: State, chunk: object, valid: object = None, active: object = None
    ) -> tuple[State, Any]:
        """The next state and one step's outputs. It is pure and jitted, and a `lax.scan` body as it stands.

        A `valid` below the chunk's size ends the stream after that many frames of the first streamed
        input; a dict gives them by input. Steps after that flush the delay, and ignore their chunk.
        Output frames outside the sequence are zero. Where `active` is false, the state stays as it is
        and all outputs are zero, so that one row of a `vmap` can pause.
        """
        plan = self._plan
        self._require_own(state)
        given = by_name(plan.streamed, chunk, "step")
        chunk = {name: checked(name, fact, given[name], fact.size) for name, fact in plan.streamed.items()}
        frames = np.int32(plan.size) if valid is None else self._valid(valid)
        if active is None:
            state, outputs = plan.step(self._weights, state, chunk, frames)
        else:
            flag = active if isinstance(active, jax.Array) else np.asarray(active)
            if flag.shape or flag.dtype != bool:
                raise InvalidInput(f"active must be one boolean, not {active!r}")
            # With no frames, a NaN in a paused row's chunk stays out of the gradients.
            stepped = plan.step(self._weights, state, chunk, frames * flag)
            state, outputs = _unless_paused(flag, state, *stepped)
        return state, one_or_many(plan.output_names, outputs)

    def _require_own(self, state: State) -> None:
        plan = self._plan
        if not isinstance(state, Mapping) or not state.keys() >= {"clock", "buffers", "fixed", "layout"}:
            raise InvalidInput("step takes the state that init or the last step returned, and then a chunk")
        if state["layout"] != plan.state_types["layout"]:
            raise InvalidInput(
                "this state is from another stream. It passes between streams of one model that differ only "
                "in size, and only if the size changes no delay or history; here it does, or more differs"
            )
        if jnp.shape(clock := state["clock"]) != (2,):
            raise InvalidInput("this state holds several streams; step them with jax.vmap(stream.step)")
        if (
            plan.size > 1
            and not is_tracer(clock)
            and plan.counter.is_between_chunks(at := np.asarray(clock)[0])
        ):
            raise InvalidInput(
                f"this state has taken {at} frames of {plan.fastest!r}, which is no multiple of this "
                f"stream's {plan.size}. Go on in smaller chunks until it is"
            )

    def _of_fastest(self, frames: object, what: str) -> tuple[object, Fraction]:
        """A count of frames, and the factor that makes it one of the fastest input."""
        plan = self._plan
        if isinstance(frames, Mapping | tuple):
            return by_name(plan.streamed, frames, what)[plan.fastest], Fraction(1)
        return frames, Fraction(plan.size, plan.first_size)

    def _valid(self, valid: object) -> Array:
        given, share = self._of_fastest(valid, "valid")
        most = int(self._plan.size / share)
        count = given if isinstance(given, jax.Array) else np.asarray(given)
        if count.shape or count.dtype.kind not in "iu" or (is_static(count) and not 0 <= count <= most):
            raise InvalidInput(f"valid must be an integer from 0 to {most}, not {valid!r}")
        count = count.astype(np.int32)
        return count if share == 1 else count * share.numerator // share.denominator

    def scan(self, inputs: object) -> Any:
        """All of the model's inputs to its outputs, many chunks at a time.

        Outside a transformation and on one device, one program serves any length.
        """
        self._plan.source.program.settings.require_x64()
        facts, named = self._plan.inputs, by_name(self._plan.inputs, inputs, "scan")
        given = {name: checked(name, fact, named[name]) for name, fact in facts.items()}
        total = self._plan.require({name: facts[name].length_of(given[name]) for name in self._plan.streamed})
        plan = self._plans.plain.blocks
        fixed = {name: given.pop(name) for name in plan.fixed}
        if is_top_level() and not any(map(_is_on_several_devices, jax.tree.leaves((self, fixed, given)))):
            return run_whole(self._plans.scanned, self._weights, fixed, given)
        steps = int(plan.steps_for(total))
        chunks = {name: _in_chunks(given[name], fact, steps) for name, fact in plan.streamed.items()}
        valid = np.clip(total - plan.size * np.arange(steps), 0, plan.size).astype(np.int32)
        outputs = plan.scan(self._weights, fixed, chunks, valid)
        results = map(_without_delay, outputs, plan.outputs.values(), plan.output_lengths(total))
        return one_or_many(plan.output_names, list(results))

    def open(self, fixed: object = None) -> Live:
        """A stream with state of its own, which takes pieces of any length through `push` and `close`.

        It is compiled here, so no push ever is.
        """
        return Live(self._driver, self._weights, self._fixed(fixed, "open"))

    @cached_property
    def _driver(self) -> Driver:
        return Driver(self._plans.pushed, self._weights)

    def to_onnx(self) -> onnx.ModelProto:
        """One step with explicit state, which starts as zeros. ONNX Runtime runs it alone."""
        return saving.to_proto(self._plan, self._weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_onnx()`; past 2 GB, with the weights in a file beside it. A failure changes no file."""
        saving.save(self._plan, self._weights, path)

    def __repr__(self) -> str:
        lines = [f"Stream with {self._plan.state_bytes:,} bytes of state"]
        sides = ("inputs", self.inputs, "fixed"), ("outputs", self.outputs, "running value")
        for title, facts, timeless in sides:
            lines.append(f"  {title}:")
            for name, x in facts.items():
                timing = f"axis {x.axis}, {x.size} frames a step, delay {x.delay}" if x.size else timeless
                lines.append(f"    {plain(name)}: {Spec(x.dtype, x.shape)}, {timing}")
        return "\n".join(lines)

    def tree_flatten(self) -> tuple[tuple[Weights], Plans]:
        return (self._weights,), self._plans

    @classmethod
    def tree_unflatten(cls, plans: Plans, children: Iterable[Weights]) -> "Stream":
        return cls(plans, *children)


@jax.jit
def _unless_paused(active: Array, old: State, new: State, outputs: list[Array]) -> StepResult:
    state = jax.tree.map(partial(jnp.where, active), new, old)
    return state, [jnp.where(active, y, jnp.zeros_like(y)) for y in outputs]


def _is_on_several_devices(x: object) -> bool:
    """Steps that Python counts would gather it on the host."""
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1


def _in_chunks(x: Array, fact: Fact, steps: int) -> Array:
    """`[steps, *chunk]`, filled up with zeros."""
    xp, axis = np if is_static(x) else jnp, fact.axis or 0
    missing = steps * fact.shape[axis] - x.shape[axis]
    x = xp.pad(x, [(0, missing if own == axis else 0) for own in range(x.ndim)])
    return xp.moveaxis(x.reshape(*x.shape[:axis], steps, *fact.shape[axis:]), axis, 0)


def _without_delay(y: Array, fact: Fact, frames: int) -> Array:
    start = fact.delay if frames else 0
    return y if fact.axis is None else jax.lax.slice_in_dim(y, start, start + frames, axis=fact.axis)
