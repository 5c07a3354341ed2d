"""Native sweeps of an LSTM or a GRU, where XLA's loop would spend more on each step than the step takes."""

import enum
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.core.tagged import untagged
from onnx2jax.kernels.native.layers import Panels, WeightOrder
from onnx2jax.kernels.native.primitive import Form, Shape, are_plain
from onnx2jax.kernels.native.products import can_multiply
from onnx2jax.kernels.recurrent import GruCell, LstmCell, Projection, RecurrentCell, RnnCell, State, sweep
from onnx2jax.kernels.variants import NATIVE

_LARGEST_MATRIX = 2**19  # items; one thread sweeps a sequence, and a larger product is worth sharing


class CellKind(enum.IntEnum):
    LSTM = 0
    GRU = 1
    GRU_RESET_AFTER = 2


_Swept = tuple[RecurrentCell, State, Array, Array | None]


@dataclass(frozen=True)
class Sweep(Form[_Swept]):
    """Its operands are `sweep`'s. Its result has each frame's output, and then the last state."""

    reverse: bool

    def by_row(self, operands: _Swept) -> tuple[int, ...]:
        return ()

    def result(self, operands: _Swept) -> tuple[Shape, DTypeLike]:
        _, state, frames, _ = operands
        return (frames.shape[0] + len(state), *state[0].shape), np.float32

    def portable(self, operands: _Swept) -> Array:
        state, y = sweep(self.ctx, *operands, self.reverse)
        return jnp.concatenate([y, jnp.stack(state)])

    def native(self, operands: _Swept) -> Array:
        cell, state, frames, active = operands
        kind, bias = CellKind.LSTM, None
        if isinstance(cell, GruCell):
            kind, bias = CellKind.GRU_RESET_AFTER if cell.resets_after else CellKind.GRU, cell.bias
        assert not isinstance(cell.r, Projection)
        if isinstance(cell.r, Panels):
            r, layout = cell.r.array, WeightOrder.IN_PANELS
        else:
            r, layout = untagged(cell.r)[None], WeightOrder.BY_ROWS
        active = None if active is None else active.astype(np.float32)
        settings = {"kind": kind, "reversed": self.reverse, "layout": layout}
        tensors = frames, r, bias, active, jnp.stack(state)
        return self.call("recurrence", self.result(operands)[0], *tensors, **settings)


def _is_standard(
    cell: RecurrentCell, state: State, frames: Array, active: Array | None, reverse: bool
) -> bool:
    if isinstance(cell, RnnCell) or isinstance(cell.r, Projection) or not cell.gating.is_standard:
        return False
    if isinstance(cell, LstmCell) and (cell.peepholes is not None or cell.couples_gates):
        return False
    biases = [cell.bias] if isinstance(cell, GruCell) and cell.bias is not None else []
    are_float32 = all(x.dtype == np.float32 for x in (cell.r, frames, *state, *biases))
    batch, units = state[0].shape
    columns = units * (4 if isinstance(cell, LstmCell) else 3)
    fit = cell.r.shape == (units, columns) and frames.shape[1:] == (batch, columns)
    fit &= all(x.shape == (columns,) for x in biases)
    is_small = math.prod(cell.r.shape) <= _LARGEST_MATRIX
    is_readable = are_plain(cell, state, frames, active) and can_multiply(frames, cell.r)
    return is_readable and are_float32 and fit and is_small


@sweep.variant(NATIVE, when=_is_standard)
def _in_one_call(
    ctx: Context, cell: RecurrentCell, state: State, frames: Array, active: Array | None, reverse: bool
) -> tuple[State, Array]:
    active = None if active is None else jnp.broadcast_to(active, frames.shape[:2])
    joined = Sweep(ctx.settings, reverse)((cell, state, frames, active))
    return tuple(joined[len(frames) :]), joined[: len(frames)]
