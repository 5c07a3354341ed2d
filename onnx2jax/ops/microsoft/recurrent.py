"""DynamicQuantizeLSTM: an LSTM whose two products quantise their input as they go."""

from dataclasses import dataclass
from typing import Annotated, Any

from onnx2jax.core.context import Context
from onnx2jax.core.forwarding import forwards
from onnx2jax.core.registry import MICROSOFT, op
from onnx2jax.core.values import Array, Namespace, PackedBy
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels.integer import Matrix, pack_codes
from onnx2jax.ops.microsoft.integer_products import dynamic_quantize_matmul
from onnx2jax.ops.nn.recurrent import lstm, require_directions


@dataclass(frozen=True)
class _Projection:
    """Stands for a direction's matrix of gates."""

    ctx: Context
    matrix: Matrix
    scale: Array
    zero_point: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def __call__(self, x: Array) -> Array:
        return dynamic_quantize_matmul(self.ctx, x, self.matrix, self.scale, self.zero_point)


def _pack_directions(xp: Namespace, w: Array) -> tuple[Matrix, ...]:
    require_directions(w)
    return tuple(pack_codes(xp, matrix) for matrix in w)


Directions = Annotated[tuple[Matrix, ...], PackedBy(_pack_directions)]


@op(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    axes="one scale spans the whole batch and sequence",
    learns=("b", "peepholes"),
)
@forwards(to=lstm)
def dynamic_quantize_lstm(
    ctx: Context,
    x: Array,
    w: Directions,
    r: Directions,
    b: Array | None,
    sequence_lens: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    **attributes: Any,
) -> list[Array]:
    if any(x.shape[:1] != (len(w),) for x in (w_scale, w_zero, r_scale, r_zero)) or len(r) != len(w):
        raise InvalidModel("each direction needs its weights, scales and zero points")
    inputs, states = (
        tuple(_Projection(ctx, *parts) for parts in zip(*weights, strict=True))
        for weights in ((w, w_scale, w_zero), (r, r_scale, r_zero))
    )
    return lstm(ctx, x, inputs, states, b, sequence_lens, initial_h, initial_c, peepholes, **attributes)
