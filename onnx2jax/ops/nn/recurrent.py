"""RNN, GRU and LSTM on `lax.scan`, with the inputs' projections hoisted out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Context, Namespace, flow, forwards, op
from onnx2jax.core.labels import Axes, labelled
from onnx2jax.core.values import PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation
from onnx2jax.ops.math import activations
from onnx2jax.ops.tensor.indexing import reversed_within

State = tuple[Array, ...]
Cell = Callable[[State, Array], State]

_ACTIVATIONS = {name.lower(): function for name, function in activations.BY_NAME.items()}


@dataclass(frozen=True)
class Projection:
    """Stands for a quantised matrix of gates: its shape, and the product with it."""

    shape: tuple[int, ...]
    apply: Callable[[Array], Array]


def require_directions(w: Array) -> None:
    if w.ndim != 3 or w.shape[0] not in (1, 2):
        raise InvalidModel(f"the weights must have rank 3 and 1 or 2 directions, not shape {list(w.shape)}")


def pack_gates(xp: Namespace, ctx: Context, w: Array) -> tuple[Array, ...]:
    """For each direction, the matrix of all gates, ready to multiply from the right."""
    require_directions(w)
    return tuple(products.factor(xp, ctx, w[index].T) for index in range(w.shape[0]))


Gates = Annotated[tuple[Array, ...], PackedBy(pack_gates)]
LstmGates = Annotated[Sequence[Array | Projection], PackedBy(pack_gates)]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The attributes that all three operators share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    @property
    def reversals(self) -> tuple[bool, ...]:
        directions = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
        if self.direction not in directions:
            raise InvalidModel(f"there is no direction {self.direction!r}")
        return directions[self.direction]

    def functions(self, index: int, *defaults: str) -> list[Activation]:
        """The activations of one direction."""
        parameters = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        bound: list[Activation] = []
        for name in self.activations or defaults * 2:
            if name.lower() not in _ACTIVATIONS:
                raise InvalidModel(f"there is no activation {name!r}")
            function = _ACTIVATIONS[name.lower()]
            # Only ScaledTanh has no defaults of its own.
            wanted = {key: 1.0 if x is None else x for key, x in activations.parameters_of(function).items()}
            bound.append(partial(function, **{key: next(parameters[key], x) for key, x in wanted.items()}))
        if len(bound) < len(self.reversals) * len(defaults):
            raise InvalidModel(f"activations must name {len(defaults)} functions for each direction")
        return bound[index * len(defaults) : (index + 1) * len(defaults)]

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else jnp.clip(x, -self.clip, self.clip)

    def run(
        self,
        ctx: Context,
        x: Array,
        w: Sequence[Array | Projection],
        r: Sequence[Array | Projection],
        lengths: Array | None,
        initial: Sequence[Array | None],
        make_cell: Callable[[int], tuple[Cell, Array | None]],
    ) -> list[Array]:
        """`make_cell` gives a direction's cell, and the bias that goes with its input's projection."""
        hidden = r[0].shape[0]
        fits = len(w) == len(r) == len(self.reversals) and self.hidden_size in (None, hidden)
        if x.ndim != 3 or not fits:
            raise InvalidInput("the input's rank, the direction or hidden_size does not fit the weights")
        x = x.swapaxes(0, 1) if self.layout else x
        zeros = jnp.zeros((len(w), x.shape[1], hidden), x.dtype)
        starts = [zeros if h is None else h.swapaxes(0, 1) if self.layout else h for h in initial]
        if any(h.shape != zeros.shape for h in starts):
            raise InvalidInput(f"an initial state must hold {list(zeros.shape)} directions, sequences, units")
        results = []
        for index, reverse in enumerate(self.reversals):
            cell, bias = make_cell(index)
            projected = _times(ctx, x, w[index])
            projected = projected if bias is None else projected + bias
            results.append(_sweep(cell, tuple(h[index] for h in starts), projected, lengths, reverse))
        y, *finals = (jnp.stack(parts, -3) for parts in zip(*results, strict=True))
        return [y.transpose(2, 0, 1, 3), *(h.swapaxes(0, 1) for h in finals)] if self.layout else [y, *finals]


def _times(ctx: Context, x: Array, w: Array | Projection) -> Array:
    return w.apply(x) if isinstance(w, Projection) else products.dense(ctx, x, w)


def _sweep(cell: Cell, state: State, frames: Array, lengths: Array | None, reverse: bool) -> list[Array]:
    """In place of `lengths`, a stream gives a mask `[frames, batch]` of the frames that count."""
    if lengths is None or lengths.dtype == bool:
        active = None if lengths is None else lengths[..., None]
        state, y = scan_cell(cell, state, frames, active, reverse=reverse)
        return [y, *state]
    active = (jnp.arange(frames.shape[0])[:, None] < lengths)[..., None]
    state, y = scan_cell(cell, state, reversed_within(frames, lengths) if reverse else frames, active)
    y = jnp.where(active, reversed_within(y, lengths) if reverse else y, 0)
    return [y, *(jnp.where(lengths[:, None] > 0, h, 0) for h in state)]


def scan_cell(
    cell: Cell, state: State, frames: Array, active: Array | None, *, reverse: bool = False
) -> tuple[State, Array]:
    """The final state and every hidden state. Where a frame is not `active`, the state holds still."""

    def step(old: State, inputs: tuple[Array, Array | None]) -> tuple[State, Array]:
        frame, live = inputs
        new = cell(old, frame)
        if live is not None:
            new = tuple(jnp.where(live, a, b) for a, b in zip(new, old, strict=True))
        return new, new[0]

    if frames.shape[0] == 1:
        state, y = step(state, (frames[0], None if active is None else active[0]))
        return state, y[None]
    return flow.scan(step, state, (frames, active), reverse=reverse)


def _summed_biases(b: Array | None, index: int) -> Array | None:
    """The input's bias plus the recurrence's."""
    return None if b is None else jnp.add(*jnp.split(b[index], 2))


def recurrent_axes(call: Call) -> Axes:
    """Only the batch is kept."""
    x, y = (["batch"], ["batch"]) if call.get("layout") else ([None, "batch"], [None, None, "batch"])
    return Axes(labelled(call, x=x, sequence_lens=["batch"], initial_h=x, initial_c=x), [y, x])


@op("RNN", upcast=True, axes=recurrent_axes, learns=("w", "r", "b"))
@forwards(to=Layer)
def rnn(
    ctx: Context,
    x: Array,
    w: Gates,
    r: Gates,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    layer = Layer(**attributes)

    def make_cell(index: int) -> tuple[Cell, Array | None]:
        (f,) = layer.functions(index, "tanh")

        def cell(state: State, frame: Array) -> State:
            return (f(layer.clipped(frame + products.dense(ctx, state[0], r[index]))),)

        return cell, _summed_biases(b, index)

    return layer.run(ctx, x, w, r, sequence_lens, [initial_h], make_cell)


@op("GRU", upcast=True, axes=recurrent_axes, learns=("w", "r", "b"))
@forwards(to=Layer)
def gru(
    ctx: Context,
    x: Array,
    w: Gates,
    r: Gates,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Array]:
    layer, split = Layer(**attributes), 2 * r[0].shape[0]

    def make_cell(index: int) -> tuple[Cell, Array | None]:
        f, g = layer.functions(index, "sigmoid", "tanh")
        zeros = jnp.zeros(r[index].shape[1], x.dtype)
        input_bias, state_bias = (None, zeros) if b is None else jnp.split(b[index], 2)
        # With the reset applied first, the candidate needs a product of its own.
        first, second = (r[index], None) if linear_before_reset else jnp.split(r[index], [split], 1)

        def cell(state: State, frame: Array) -> State:
            (h,) = state
            recurrent = products.dense(ctx, h, first) + state_bias[: first.shape[1]]
            update, reset = jnp.split(f(layer.clipped(frame[:, :split] + recurrent[:, :split])), 2, 1)
            if second is None:
                memory: Array = reset * recurrent[:, split:]
            else:
                memory = products.dense(ctx, reset * h, second) + state_bias[split:]
            return ((1 - update) * g(layer.clipped(frame[:, split:] + memory)) + update * h,)

        return cell, input_bias

    return layer.run(ctx, x, w, r, sequence_lens, [initial_h], make_cell)


@op("LSTM", upcast=True, axes=recurrent_axes, learns=("w", "r", "b", "peepholes"))
@forwards(to=Layer)
def lstm(
    ctx: Context,
    x: Array,
    w: LstmGates,
    r: LstmGates,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Array]:
    layer = Layer(**attributes)

    def make_cell(index: int) -> tuple[Cell, Array | None]:
        f, g, squash = layer.functions(index, "sigmoid", "tanh", "tanh")

        def gate(total: Array, which: int, c: Array) -> Array:
            total = total if peepholes is None else total + jnp.split(peepholes[index], 3)[which] * c
            return f(layer.clipped(total))

        def cell(state: State, frame: Array) -> State:
            h, c = state
            i, o, forget, candidate = jnp.split(frame + _times(ctx, h, r[index]), 4, 1)
            admitted = gate(i, 0, c)
            kept = 1 - admitted if input_forget else gate(forget, 2, c)
            c = kept * c + admitted * g(layer.clipped(candidate))
            return gate(o, 1, c) * squash(c), c

        return cell, _summed_biases(b, index)

    return layer.run(ctx, x, w, r, sequence_lens, [initial_h, initial_c], make_cell)
