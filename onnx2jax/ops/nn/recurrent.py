"""RNN, GRU and LSTM, with the inputs' projections hoisted out of the loop over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Context, Namespace, forwards, op
from onnx2jax.core.labels import Axes, labelled
from onnx2jax.core.tagged import Tensor
from onnx2jax.core.values import PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation
from onnx2jax.kernels.recurrent import (
    Gating,
    GruCell,
    LstmCell,
    Projection,
    RecurrentCell,
    RnnCell,
    State,
    projected,
    sweep,
)
from onnx2jax.ops.math import activations
from onnx2jax.ops.tensor.indexing import reversed_within

_ACTIVATIONS = {name.lower(): function for name, function in activations.BY_NAME.items()}


def require_directions(w: Array) -> None:
    if w.ndim != 3 or w.shape[0] not in (1, 2):
        raise InvalidModel(f"the weights must have rank 3 and 1 or 2 directions, not shape {list(w.shape)}")


def pack_gates(xp: Namespace, ctx: Context, w: Array) -> tuple[Tensor, ...]:
    """For each direction, the matrix of all gates, ready to multiply from the right."""
    require_directions(w)
    return tuple(products.pack_matrix(xp, ctx, w[index].T) for index in range(w.shape[0]))


Gates = Annotated[tuple[Tensor, ...], PackedBy(pack_gates)]
LstmGates = Annotated[Sequence[Tensor | Projection], PackedBy(pack_gates)]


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

    def gating(self, index: int, *defaults: str) -> Gating:
        """The activations of one direction."""
        parameters = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        bound: list[Activation] = []
        names = self.activations or defaults * 2
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise InvalidModel(f"there is no activation {name!r}")
            function = _ACTIVATIONS[name.lower()]
            # Only ScaledTanh has no defaults of its own.
            wanted = {key: 1.0 if x is None else x for key, x in activations.parameters_of(function).items()}
            bound.append(partial(function, **{key: next(parameters[key], x) for key, x in wanted.items()}))
        if len(bound) < len(self.reversals) * len(defaults):
            raise InvalidModel(f"activations must name {len(defaults)} functions for each direction")
        own = slice(index * len(defaults), (index + 1) * len(defaults))
        is_standard = self.clip is None and tuple(name.lower() for name in names[own]) == defaults
        return Gating(tuple(bound[own]), self.clip, is_standard)

    def run(
        self,
        ctx: Context,
        x: Array,
        w: Sequence[Tensor | Projection],
        r: Sequence[Tensor | Projection],
        lengths: Array | None,
        initial: Sequence[Array | None],
        make_cell: Callable[[int], tuple[RecurrentCell, Array | None]],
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
            frames, state = projected(ctx, x, w[index], bias), tuple(h[index] for h in starts)
            results.append(_swept(ctx, cell, state, frames, lengths, reverse))
        y, *finals = (jnp.stack(parts, -3) for parts in zip(*results, strict=True))
        return [y.transpose(2, 0, 1, 3), *(h.swapaxes(0, 1) for h in finals)] if self.layout else [y, *finals]


def _swept(
    ctx: Context, cell: RecurrentCell, state: State, frames: Array, lengths: Array | None, reverse: bool
) -> list[Array]:
    """In place of `lengths`, a stream gives a mask `[frames, batch]` of the frames that count."""
    if lengths is None or lengths.dtype == bool:
        state, y = sweep(ctx, cell, state, frames, lengths, reverse)
        return [y, *state]
    active = jnp.arange(frames.shape[0])[:, None] < lengths
    state, y = sweep(ctx, cell, state, reversed_within(frames, lengths) if reverse else frames, active, False)
    y = jnp.where(active[..., None], reversed_within(y, lengths) if reverse else y, 0)
    return [y, *(jnp.where(lengths[:, None] > 0, h, 0) for h in state)]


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

    def make_cell(index: int) -> tuple[RecurrentCell, Array | None]:
        return RnnCell(r[index], layer.gating(index, "tanh")), _summed_biases(b, index)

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
    layer = Layer(**attributes)

    def make_cell(index: int) -> tuple[RecurrentCell, Array | None]:
        input_bias, state_bias = (None, None) if b is None else jnp.split(b[index], 2)
        gating = layer.gating(index, "sigmoid", "tanh")
        return GruCell(r[index], state_bias, gating, bool(linear_before_reset)), input_bias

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

    def make_cell(index: int) -> tuple[RecurrentCell, Array | None]:
        gating = layer.gating(index, "sigmoid", "tanh", "tanh")
        cell = LstmCell(r[index], None if peepholes is None else peepholes[index], gating, bool(input_forget))
        return cell, _summed_biases(b, index)

    return layer.run(ctx, x, w, r, sequence_lens, [initial_h, initial_c], make_cell)
