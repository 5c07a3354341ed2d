"""Recurrent cells, and the sweep of one over a sequence whose inputs are projected already."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context, flow
from onnx2jax.core.tagged import Tagged, Tensor, untagged
from onnx2jax.kernels.finishing import Activation
from onnx2jax.kernels.products import dense
from onnx2jax.kernels.variants import Kernel

State = tuple[Array, ...]


@dataclass(frozen=True)
class Projection:
    """Stands for a quantised matrix of gates: its shape, and the product with it."""

    shape: tuple[int, ...]
    apply: Callable[[Array], Array]


def projected(ctx: Context, x: Array, w: Tensor | Projection, bias: Array | None = None) -> Array:
    if not isinstance(w, Projection):
        return dense(ctx, x, w, bias)
    return w.apply(x) if bias is None else w.apply(x) + bias


@dataclass(frozen=True)
class Gating:
    """A cell's activations, and the limit on their arguments. `is_standard` says that both are defaults."""

    functions: tuple[Activation, ...]
    clip: float | None
    is_standard: bool

    def __call__(self, which: int, x: Array) -> Array:
        return self.functions[which](x if self.clip is None else jnp.clip(x, -self.clip, self.clip))


Step = Callable[[State, Array], State]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RnnCell:
    r: Tensor | Projection
    gating: Gating = field(metadata={"static": True})

    def step(self, ctx: Context) -> Step:
        return lambda state, frame: (self.gating(0, frame + projected(ctx, state[0], self.r)),)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GruCell:
    r: Tensor
    bias: Array | None
    gating: Gating = field(metadata={"static": True})
    resets_after: bool = field(metadata={"static": True})

    def step(self, ctx: Context) -> Step:
        split = 2 * self.r.shape[0]
        # With the reset applied first, the candidate needs a product of its own.
        first, second = (self.r, None) if self.resets_after else jnp.split(untagged(self.r), [split], 1)

        def times(h: Array, w: Tensor, start: int) -> Array:
            return dense(ctx, h, w, None if self.bias is None else self.bias[start : start + w.shape[1]])

        def step(state: State, frame: Array) -> State:
            (h,) = state
            recalled = times(h, first, 0)
            update, reset = jnp.split(self.gating(0, frame[:, :split] + recalled[:, :split]), 2, 1)
            memory = reset * recalled[:, split:] if second is None else times(reset * h, second, split)
            return ((1 - update) * self.gating(1, frame[:, split:] + memory) + update * h,)

        return step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LstmCell:
    r: Tensor | Projection
    peepholes: Array | None
    gating: Gating = field(metadata={"static": True})
    couples_gates: bool = field(metadata={"static": True})

    def step(self, ctx: Context) -> Step:
        def gate(total: Array, which: int, c: Array) -> Array:
            peeks = self.peepholes
            return self.gating(0, total if peeks is None else total + jnp.split(peeks, 3)[which] * c)

        def step(state: State, frame: Array) -> State:
            h, c = state
            i, o, forget, candidate = jnp.split(frame + projected(ctx, h, self.r), 4, 1)
            admitted = gate(i, 0, c)
            kept = 1 - admitted if self.couples_gates else gate(forget, 2, c)
            c = kept * c + admitted * self.gating(1, candidate)
            return gate(o, 1, c) * self.gating.functions[2](c), c

        return step


RecurrentCell = RnnCell | GruCell | LstmCell


@Kernel
def sweep(
    ctx: Context, cell: RecurrentCell, state: State, frames: Array, active: Array | None, reverse: bool
) -> tuple[State, Array]:
    """The final state and every hidden state. Where `active[frame, row]` is false, the state holds still."""
    if ctx.is_portable and isinstance(cell.r, Tagged):  # XLA would undo a kernel's layout at every step
        cell = replace(cell, r=untagged(cell.r))
    advance = cell.step(ctx)

    def step(old: State, inputs: tuple[Array, Array | None]) -> tuple[State, Array]:
        frame, live = inputs
        new = advance(old, frame)
        if live is not None:
            new = tuple(jnp.where(live[:, None], a, b) for a, b in zip(new, old, strict=True))
        return new, new[0]

    if frames.shape[0] == 1:
        state, y = step(state, (frames[0], None if active is None else active[0]))
        return state, y[None]
    return flow.scan(step, state, (frames, active), reverse=reverse)
