"""`stateful`, and the `Cell` that it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import numpy as np

from onnx2jax.api.model import Model, packed_weights, program_of
from onnx2jax.api.outputs import one_or_many
from onnx2jax.api.signature import Specs, convert
from onnx2jax.cells.growth import with_growing_axes
from onnx2jax.cells.layout import Decoder, Layout, context_for, find_carried, find_decoder, with_history
from onnx2jax.cells.pairing import find_pairs
from onnx2jax.cells.running import Runner
from onnx2jax.cells.state import State, initial_state, keys_of, require_keys
from onnx2jax.cells.step import advance
from onnx2jax.core import Array, Spec
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.values import TEXT, Weights, concrete, is_static, is_tracer, narrowed, traced
from onnx2jax.errors import InvalidInput, Unsupported, listed, plain
from onnx2jax.files.saving import STREAM_KEY


def stateful(
    model: Model,
    state: Mapping[str, str] | None = None,
    fixed: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    max_context: int | None = None,
) -> "Cell":
    """Carries the state of a model that has it as inputs and outputs, such as a decoder's cache.

    Args:
        model: From `compile`. Its params may be tracers, so gradients reach them through the cell.
        state: For each input that is state, the output that is its next value. By default they pair by
            name, else by type and shape.
        fixed: Inputs to bind for good. One that decides a shape or a branch must be bound.
        dims: Sizes for the symbolic dimensions of the state, which are 1 by default.
        max_context: The most items that a growing axis may hold. Past it, `step` raises `InvalidInput`,
            or gives NaN under a transformation.
    """
    if not isinstance(model, Model):
        raise InvalidInput(f"stateful takes what onnx2jax.compile returns, not {type(model).__name__}")
    if max_context is not None and not _is_count(max_context):
        raise InvalidInput(f"max_context must be a positive integer, not {max_context!r}")
    program = program_of(model)
    specs = program.inputs | program.optional_inputs
    bound = _checked_fixed(specs, {} if fixed is None else fixed)
    inputs = {name: spec for name, spec in model.inputs.items() if name not in bound}
    pairs = find_pairs(inputs, model.outputs, state, is_saved_step=STREAM_KEY in model.metadata)
    decoder = find_decoder(program.graph, inputs, pairs)
    sizes = _checked_dims(model.inputs, decoder, {} if dims is None else dims)

    lowered = program.lowered(frozenset(bound.keys() - program.inputs.keys()))
    weights, stages = packed_weights(model, lowered), lowered.stages
    deciding = {name: x for name, x in bound.items() if name in stages.static.required and not is_tracer(x)}
    runner = Runner(stages, {name: np.asarray(x) for name, x in deciding.items()}, program.is_random)
    leaves = {**weights, **{name: traced(x) for name, x in bound.items() if name not in deciding}}

    carried = find_carried(program.graph, inputs, pairs, is_merged="use_cache_branch" in model.inputs)
    carried = with_growing_axes(
        carried, program.graph, inputs, decoder, sizes, partial(runner.shapes, leaves)
    )
    taken = {name: spec for name, spec in inputs.items() if name not in carried}
    _require_numbers(taken)
    if not any(x.axis is not None for x in carried.values()):
        decoder = Decoder()
    if decoder.tokens:
        carried = with_history(carried, inputs, decoder, sizes)
    outputs = tuple(name for name in model.outputs if name not in pairs.values())
    context = context_for(carried, sizes, max_context and int(max_context))
    return Cell(_Plan(Layout(carried, taken, outputs, decoder, sizes, context), runner), leaves)


@dataclass(frozen=True, eq=False)
class _Plan:
    """The static part of a `Cell`. Its programs go when it does."""

    layout: Layout
    runner: Runner

    @cached_property
    def step(self) -> jax.stages.Wrapped:
        return jax.jit(partial(advance, self.layout, self.runner))

    @cached_property
    def inputs(self) -> Specs:
        """As a caller gives them. A step checks the shape of a mask or positions against its tokens."""
        decoder = self.layout.decoder
        return {
            name: replace(spec, shape=None) if name in (decoder.mask, decoder.positions) else spec
            for name, spec in self.layout.inputs.items()
            if name != decoder.switch
        }

    @cached_property
    def state_keys(self) -> frozenset[str]:
        return frozenset(keys_of(self.layout))

    @cached_property
    def required(self) -> list[str]:
        return [name for name in self.inputs if name not in self.layout.decoder.optional]

    def __deepcopy__(self, memo: object) -> "_Plan":
        return self

    def __reduce__(self) -> NoReturn:
        raise Unsupported("a Cell cannot be pickled. Pickle the Model, and call stateful where it is loaded.")


@jax.tree_util.register_pytree_node_class
class Cell:
    """One step of a model with state, and a pytree whose leaves are its packed weights and bound inputs.

    Made by `stateful`. It holds no state and never changes.
    """

    def __init__(self, plan: _Plan, weights: Weights) -> None:
        self._plan, self._weights = plan, weights

    def init(self, values: Mapping[str, object] | None = None) -> State:
        """The state before the first step: zeros and an empty cache, except for `values`, by input name."""
        return initial_state(self._plan.layout, {} if values is None else values)

    def step(self, state: State, inputs: object = None) -> tuple[State, Any]:
        """The next state and the other outputs. It is pure and jitted, and a `lax.scan` body as it stands.

        `inputs` are those that are not state: one array, a tuple in graph order or a dict by name. A
        decoder takes any number of tokens. Its `attention_mask` covers only those, and is ones if omitted;
        omitted `position_ids` count the unmasked tokens.
        """
        plan = self._plan
        if type(state) is not dict or state.keys() != plan.state_keys:
            require_keys(plan.layout, state)
        given = {name: _as_argument(name, plan.inputs[name], x) for name, x in self._by_name(inputs).items()}
        state, outputs, verdict = plan.step(self._weights, dict(state), given)
        if verdict is not None and (flags := concrete(verdict.flags)) is not None and not flags.all():
            raise InvalidInput(verdict.messages[int(flags.argmin())])
        return state, one_or_many(plan.layout.outputs, outputs)

    def _by_name(self, inputs: object) -> Mapping[str, object]:
        if type(inputs) is dict and inputs.keys() == self._plan.inputs.keys():
            return inputs
        names, required = list(self._plan.inputs), self._plan.required
        if type(inputs) is np.ndarray and len(required) == 1:
            return {required[0]: inputs}
        if isinstance(inputs, Mapping):
            named, count = inputs, len(inputs)
        else:
            several = (tuple, list) if len(required) > 1 else (tuple,)
            items = inputs if isinstance(inputs, several) else () if inputs is None else (inputs,)
            in_order = required if len(items) == len(required) else names
            named, count = dict(zip(in_order, items, strict=False)), len(items)
        if count > len(names) or not set(required) <= named.keys() <= set(names):
            got = listed(inputs) if isinstance(inputs, Mapping) else f"{count} inputs"
            optional = [name for name in names if name not in required]
            takes = listed(required) + (f", and optionally {listed(optional)}" if optional else "")
            raise InvalidInput(
                f"step takes {takes}, but got {got}. The state is {listed(self._plan.layout.carried, 4)}; "
                "to pair it otherwise, give stateful state="
            )
        return named

    def __repr__(self) -> str:
        layout = self._plan.layout
        lines = [f"Cell with a context of {layout.context:,}" if layout.context else "Cell", "  inputs:"]
        for name in self._plan.inputs:
            note = "" if name in self._plan.required else ", optional"
            lines.append(f"    {plain(name)}: {layout.inputs[name]}{note}")
        lines.append("  state:")
        for name, x in layout.carried.items():
            source = "held" if x.is_held else f"from {plain(x.output)}" if x.output else "its history"
            growth = "" if x.axis is None else f", grows along axis {x.axis}"
            lines.append(f"    {plain(name)}: {x.spec(layout.context)}, {source}{growth}")
        return "\n".join([*lines, "  outputs:", *(f"    {plain(name)}" for name in layout.outputs)])

    def tree_flatten(self) -> tuple[tuple[Weights], _Plan]:
        return (self._weights,), self._plan

    @classmethod
    def tree_unflatten(cls, plan: _Plan, children: Iterable[Weights]) -> "Cell":
        return cls(plan, *children)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


def _checked_dims(inputs: Specs, decoder: Decoder, dims: object) -> dict[str, int]:
    if not isinstance(dims, Mapping) or not all(map(_is_count, dims.values())):
        raise InvalidInput(f"dims must be a dict from names to positive integers, not {dims!r}")
    declared = [decoder.batch, *(size for spec in inputs.values() for size in spec.shape or ())]
    symbols = sorted({size for size in declared if isinstance(size, str)})
    if unknown := [name for name in dims if name not in symbols]:
        raise InvalidInput(
            f"dims names {listed(unknown)}, but the symbolic dimensions are {listed(symbols)}. "
            "To size one with no name, give that state to init"
        )
    return {name: int(size) for name, size in dims.items()}


def _checked_fixed(inputs: Specs, fixed: object) -> dict[str, Array]:
    if not isinstance(fixed, Mapping):
        raise InvalidInput(f"fixed must be a dict from input names to values, not {type(fixed).__name__}")
    if unknown := [name for name in fixed if name not in inputs]:
        hint = did_you_mean(unknown, inputs)
        raise InvalidInput(f"fixed names {listed(unknown)}, but the model takes {listed(inputs)}{hint}")
    _require_numbers({name: inputs[name] for name in fixed})
    return {name: convert(name, inputs[name], x) for name, x in fixed.items()}


def _require_numbers(inputs: Specs) -> None:
    for name, spec in inputs.items():
        if spec.containers or spec.dtype == TEXT:
            raise Unsupported(f"input {name!r} is a {spec}; a cell takes only tensors of numbers")


def _as_argument(name: str, spec: Spec, value: object) -> Array:
    x = convert(name, spec, value)
    return narrowed(x) if is_static(x) else x
