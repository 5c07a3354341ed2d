"""One step of a cell, as JAX traces it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.api.outputs import Padded, presented
from onnx2jax.cells.layout import LENGTH, Layout
from onnx2jax.cells.running import Runner
from onnx2jax.cells.state import State, check_state
from onnx2jax.core import Array, Value, flow
from onnx2jax.core.dtypes import is_float, lowest
from onnx2jax.core.padded import PaddedTensor, filled, fitted, padded_in, sizes_in
from onnx2jax.core.sizes import Dim, Variable, padded_size, same, true_size, varies
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import Weights, describe, traced
from onnx2jax.errors import InvalidInput, NotStatic, Unsupported, listed

_FAILED_BEFORE = (
    "this state comes from a step that failed, as one past max_context does; start again from init"
)
_PADDED_TOO_LATE = (
    "this attention only counts the ones of the mask, so it would write these tokens over earlier ones. "
    "Of steps with several tokens, only the first may have padding: give padded prompts in one step"
)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Verdict:
    """The conditions of a step, each with what to say if it is false."""

    flags: jax.Array
    messages: tuple[str, ...]

    def tree_flatten(self) -> tuple[tuple[jax.Array], tuple[str, ...]]:
        return (self.flags,), self.messages

    @classmethod
    def tree_unflatten(cls, messages: tuple[str, ...], leaves: tuple[jax.Array]) -> "Verdict":
        return cls(leaves[0], messages)


Stepped: TypeAlias = tuple[State, list[object], Verdict | None]


def advance(
    layout: Layout, runner: Runner, weights: Weights, state: State, inputs: Mapping[str, Array]
) -> Stepped:
    check_state(layout, state)
    if layout.context:
        return _GrowingStep(layout, runner, weights, state, inputs).run()
    with _naming_default_sizes(layout, state):
        outputs = runner.plain(weights, {**inputs, **state})
    new = {name: _next_value(layout, name, old, outputs) for name, old in state.items()}
    return new, [presented(outputs[name]) for name in layout.outputs], None


@contextlib.contextmanager
def _naming_default_sizes(layout: Layout, state: State) -> Iterator[None]:
    """A node that rejects its inputs cannot know that a size of 1 is only the cell's guess."""
    try:
        yield
    except InvalidInput as error:
        guessed = dict.fromkeys(
            declared or f"axis {axis} of {name}"
            for name, x in layout.carried.items()
            for axis, declared in enumerate(x.spec(layout.context).shape or ())
            if state[name].shape[axis] == 1 and not isinstance(declared, int) and declared not in layout.dims
        )
        if not guessed:
            raise
        raise InvalidInput(
            f"{error}. In the state, {listed(guessed, 4)} is 1. If that is to blame, size it in dims= or init"
        ) from None


def _next_value(layout: Layout, name: str, old: jax.Array, outputs: Mapping[str, Value]) -> jax.Array:
    """Of a state that does not grow."""
    carried = layout.carried[name]
    if carried.is_held:
        return old
    new = outputs[carried.output or ""]
    if any(padded_in(new)) or describe(new := traced(untagged(new))) != describe(old):
        raise InvalidInput(
            f"the state {name!r} is {describe(old)}, but its next value {carried.output!r} is "
            f"{describe(new)}. If they are no pair, give state=. Otherwise give the state's sizes in dims= "
            "or in init. For a cache that grows, dims= needs the sizes of a step's inputs, and not its length"
        )
    return jnp.asarray(new, old.dtype)


class _GrowingStep:
    """Every cache has the same true size, one variable, so the graph's shape arithmetic is provable."""

    def __init__(
        self, layout: Layout, runner: Runner, weights: Weights, state: State, inputs: Mapping[str, Array]
    ) -> None:
        self.layout, self.runner, self.weights, self.state = layout, runner, weights, state
        self.inputs, self.decoder = inputs, layout.decoder
        self.count = self._count()
        if self.count > layout.context:
            raise InvalidInput(f"a step of {self.count} items is longer than max_context, {layout.context}")

    def run(self) -> Stepped:
        length, context = self.state[LENGTH], self.layout.context
        room = context - self.count
        past = Variable(0, room, jnp.clip(length, 0, room)).size
        state, outputs, own = self._either_branch(past) if self.decoder.switch else self._step(past)
        conditions = {
            _FAILED_BEFORE: length >= 0,
            f"the cache is full: this step would take it past max_context, {context}": length <= room,
        }
        if self.decoder.counts_mask and self.count > 1:
            conditions[_PADDED_TOO_LATE] = (length == 0) | self._own_mask().all()
        flags = jnp.concatenate([jnp.stack(list(conditions.values())), own.flags])
        is_sound = flags.all()
        state[LENGTH] = jnp.where(is_sound, length + self.count, -1)
        outputs = jax.tree.map(partial(_spoilt_unless, is_sound), outputs, is_leaf=_is_padded)
        return state, outputs, Verdict(flags, (*conditions, *own.messages))

    def _count(self) -> int:
        """How many items this step adds: its tokens, or else what it makes of an empty cache."""
        if self.decoder.tokens:
            return self._tokens()[1]
        layout, (name, axis) = self.layout, next(iter(self.layout.growing.items()))
        feeds = {key: x for key, x in self.state.items() if key != LENGTH}
        feeds |= {key: _start(self.state[key], own, 0) for key, own in layout.growing.items()}
        output = layout.carried[name].output or ""
        return self.runner.only((output,)).shapes(self.weights, {**self.inputs, **feeds})[output][axis]

    def _tokens(self) -> tuple[int, int]:
        """The batch, and the tokens of each row."""
        name, declared = self.decoder.tokens, self.decoder.batch
        shape = self.inputs[name].shape
        if len(shape) < 2 or not shape[1]:
            raise InvalidInput(f"input {name!r} must be [batch, tokens], with a token, not {list(shape)}")
        for key in self.layout.growing:
            rows = len(self.state[key])
            if self.layout.carried[key].shape[0] == declared and rows != shape[0]:
                raise InvalidInput(
                    f"input {name!r} has a batch of {shape[0]}, but the state has one of {rows}. "
                    f"Make the cell with dims={{{declared!r}: {shape[0]}}}"
                )
        for key in (self.decoder.mask, self.decoder.positions):
            allowed = [shape[:2]] if key == self.decoder.mask else [shape[:2], (1, shape[1])]
            if key in self.inputs and self.inputs[key].shape not in allowed:
                raise InvalidInput(
                    f"input {key!r} must cover only this step's tokens, {list(shape[:2])}, but has shape "
                    f"{list(self.inputs[key].shape)}. The cell keeps the history"
                )
        return shape[0], shape[1]

    def _either_branch(self, past: Dim) -> tuple[State, list[object], Verdict]:
        """A merged decoder has a branch for its first step, which may be the only one with a causal mask.

        A conditional copies the caches, so there is one only where shapes cannot tell which branch is due.
        """
        layout = self.layout
        held = [name for name, x in layout.carried.items() if x.is_held and x.output]
        if not varies(past) or any(not self.state[name].size for name in held):
            return self._step(0, is_first=True)
        starts_empty = all(0 in layout.carried[name].sizes(layout.dims, 0) for name in held)
        if self.count == 1 and starts_empty:
            return self._step(past)

        def branch(past: Dim, is_first: bool) -> tuple[State, list[object], jax.Array]:
            state, outputs, verdict = self._step(past, is_first=is_first)
            return state, outputs, verdict.flags.all()

        state, outputs, passed = flow.cond(
            true_size(past) == 0, lambda: branch(0, True), lambda: branch(past, False)
        )
        return state, outputs, Verdict(passed[None], ("the model rejects the inputs of this step",))

    def _step(self, past: Dim, *, is_first: bool = False) -> tuple[State, list[object], Verdict]:
        layout, decoder = self.layout, self.decoder
        state = {name: x for name, x in self.state.items() if name != LENGTH}
        caches = {name: axis for name, axis in layout.growing.items() if name != decoder.mask}
        feeds: dict[str, Value] = {**state, **self.inputs}
        feeds |= {name: _cache(state[name], axis, past) for name, axis in caches.items()}
        if decoder.tokens:
            feeds = self._positions(past) | feeds
        if decoder.mask:
            state[decoder.mask], feeds[decoder.mask] = self._mask(past)
        if decoder.switch:
            rank = len(layout.inputs[decoder.switch].shape or ())
            feeds[decoder.switch] = np.full([1] * rank, not is_first)
        with _naming_default_sizes(layout, self.state):
            outputs, checks = self.runner.padded(self.weights, feeds)
        for name, carried in layout.carried.items():
            if name in caches:
                state[name] = self._grown(name, caches[name], past, outputs[carried.output or ""])
            elif carried.is_held and is_first and carried.output:
                state[name] = traced(untagged(outputs[carried.output]))
            elif name != decoder.mask:
                state[name] = _next_value(layout, name, state[name], outputs)
        flags = jnp.stack(checks.flags) if checks.flags else jnp.ones(0, bool)
        results = [_result(name, outputs[name]) for name in layout.outputs]
        return state, results, Verdict(flags, tuple(checks.messages))

    def _own_mask(self) -> Array:
        given = self.inputs.get(self.decoder.mask)
        return jnp.ones(self.inputs[self.decoder.tokens].shape[:2], int) if given is None else given

    def _mask(self, past: Dim) -> tuple[jax.Array, Value]:
        """The history with this step in it, and the same as the graph takes it."""
        old, width = self.state[self.decoder.mask], self.layout.carried[self.decoder.mask].shape[1]
        new = jax.lax.dynamic_update_slice_in_dim(old, self._own_mask().astype(old.dtype), true_size(past), 1)
        if isinstance(width, int):  # as long as a buffer of fixed size
            return new, fitted(new, [len(new), width])
        return new, _cache(new, 1, past + self.count)

    def _positions(self, past: Dim) -> dict[str, Value]:
        decoder, before = self.decoder, true_size(past)
        if decoder.mask:
            before = (self.state[decoder.mask] != 0).sum(1, keepdims=True)
        made = {
            decoder.positions: jnp.maximum(before + (self._own_mask() != 0).cumsum(1) - 1, 0),
            decoder.cache_positions: true_size(past) + jnp.arange(self.count),
        }
        types = {name: spec.dtype or np.int64 for name, spec in self.layout.inputs.items() if name in made}
        return {name: made[name].astype(jax.dtypes.canonicalize_dtype(own)) for name, own in types.items()}

    def _grown(self, name: str, axis: int, past: Dim, new: Value) -> jax.Array:
        old = self.state[name]
        shape = getattr(new, "shape", ())
        wanted = (*old.shape[:axis], past + self.count, *old.shape[axis + 1 :])
        if len(shape) != len(wanted) or not all(map(same, shape, wanted)):
            raise Unsupported(
                f"the state {name!r} must grow by {self.count} along axis {axis}, to {list(wanted)}, but "
                f"it becomes {list(shape)}. If the model has a window or a table of positions, make "
                "max_context no longer than that. For a state of fixed size, give its sizes in dims="
            )
        return jnp.asarray(fitted(traced(untagged(filled(new, 0))), old.shape), old.dtype)


def _start(buffer: jax.Array, axis: int, length: int) -> jax.Array:
    return jax.lax.slice_in_dim(buffer, 0, length, axis=axis)


def _cache(buffer: jax.Array, axis: int, size: Dim) -> Value:
    """A rule that appends in place reads only the buffer, and the slice is then never computed."""
    array = _start(buffer, axis, padded_size(size))
    shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    return PaddedTensor(array, shape, is_cleared=True, buffer=buffer) if varies(size) else array


def _result(name: str, value: Value) -> object:
    if isinstance(value, tuple):
        return [_result(name, item) for item in value]
    if not any(padded_in(value)):
        return presented(traced(untagged(value)))
    if any(variable.is_hidden for size in sizes_in(value) for variable in size.variables):
        raise NotStatic(
            f"the size of output {name!r} depends on values; give it a bound in compile(..., bounds=)"
        )
    return presented(PaddedTensor(untagged(filled(value, 0)), getattr(value, "shape", ())))


def _is_padded(y: object) -> bool:
    return isinstance(y, Padded)


def _spoilt_unless(is_sound: jax.Array, y: jax.Array | Padded) -> jax.Array | Padded:
    if isinstance(y, Padded):  # its sizes stay valid, so that it can be trimmed
        return jax.tree.map(lambda leaf: _spoilt_unless(is_sound, leaf) if leaf is y.array else leaf, y)
    if is_float(y.dtype):  # as a factor, it spoils the gradient too
        return y * jnp.where(is_sound, 1, np.nan).astype(y.dtype)
    return jnp.where(is_sound, y, lowest(y.dtype))
