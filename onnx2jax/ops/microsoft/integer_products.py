"""Products of 8-bit matrices with their scaling, or their input's quantisation, built in."""

from dataclasses import replace
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, Namespace, forwards, op
from onnx2jax.core.labels import Axes, product_axes
from onnx2jax.core.traits import zero
from onnx2jax.core.values import Codes, Holds, PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.kernels.integer import Matrix, pack_codes
from onnx2jax.kernels.recurrent import Projection
from onnx2jax.ops.nn.recurrent import lstm, require_directions
from onnx2jax.ops.quantised.codes import as_float, divide, dynamic_codes, encode, single
from onnx2jax.ops.quantised.matmul import PackedMatrix, joint_scale, product


@op(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    axes=product_axes("a_scale", "b_scale", "b_zero", "bias", by_row=["a_zero"]),
    arithmetic="multiplies",
    learns=("bias",),
)
def matmul_integer_to_float(
    ctx: Context,
    a: Codes,
    b: PackedMatrix,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    # The optimiser puts here any two factors that followed the product, so they broadcast as in Mul.
    y = product(ctx, a, a_zero, b, b_zero, jnp.float32(1)) * (as_float(jnp, a_scale) * as_float(jnp, b_scale))
    return (y if bias is None else y + bias).astype(a_scale.dtype)


def _dynamic_axes(call: Call) -> Axes:
    """One scale spans all of `a`, and zero."""
    axes = product_axes("b_scale", "b_zero", "bias")(call)
    return replace(axes, mixed=axes.inputs[0])


@op("DynamicQuantizeMatMul", domain=MICROSOFT, axes=_dynamic_axes, ignores=zero, learns=("bias",))
def dynamic_quantize_matmul(
    ctx: Context,
    a: Array,
    b: PackedMatrix,
    b_scale: Array,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    codes, scale, zero_point = dynamic_codes(jnp, ctx, as_float(jnp, a))
    return matmul_integer_to_float(ctx, codes, b, scale, b_scale, zero_point, b_zero, bias).astype(a.dtype)


def _pack_gemm_matrix(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0) -> Matrix:
    return pack_codes(xp, ctx, b.T if transB else b)


@op(
    "QGemm",
    domain=MICROSOFT,
    gives_codes=True,
    axes=product_axes("b_scale", "b_zero", "c", by_row=["a_zero"]),
    arithmetic="multiplies",
)
def quantised_gemm(
    ctx: Context,
    a: Codes,
    a_scale: Array,
    a_zero: Array,
    b: Annotated[Matrix, Holds.CODES, PackedBy(_pack_gemm_matrix)],
    b_scale: Array,
    b_zero: Array | None = None,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
) -> Array:
    if a.ndim != 2 or len(b.shape) != 2:
        raise InvalidInput("A and B must be matrices")
    a, scale = a.T if transA else a, joint_scale(alpha * single(a_scale), b_scale)
    if y_scale is None and y_zero is None:
        return product(ctx, a, a_zero, b, b_zero, scale, c)
    if y_scale is None or y_zero is None:
        raise InvalidModel("y_scale and y_zero_point go together")
    steps = product(ctx, a, a_zero, b, b_zero, divide(jnp, scale, single(y_scale)), c)
    return encode(jnp, steps, single(y_zero), y_zero.dtype, ctx.carried)


@op("MatMulInteger16", domain=MICROSOFT, axes=product_axes(), ignores=zero)
def matmul_integer_16(ctx: Context, a: Array, b: Array) -> Array:
    dtype = np.uint32 if a.dtype == b.dtype == np.uint16 else np.int32
    return products.dense(ctx, a.astype(dtype), b.astype(dtype))


def _projection(ctx: Context, w: Matrix, scale: Array, zero_point: Array) -> Projection:
    return Projection(w.shape, lambda x: dynamic_quantize_matmul(ctx, x, w, scale, zero_point))


def _pack_directions(xp: Namespace, ctx: Context, w: Array) -> tuple[Matrix, ...]:
    require_directions(w)
    return tuple(pack_codes(xp, ctx, matrix) for matrix in w)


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
    """An LSTM whose two products quantise their input as they go."""
    if any(x.shape[:1] != (len(w),) for x in (w_scale, w_zero, r_scale, r_zero)) or len(r) != len(w):
        raise InvalidModel("each direction needs its weights, scales and zero points")
    inputs, states = (
        [_projection(ctx, *parts) for parts in zip(*weights, strict=True)]
        for weights in ((w, w_scale, w_zero), (r, r_scale, r_zero))
    )
    return lstm(ctx, x, inputs, states, b, sequence_lens, initial_h, initial_c, peepholes, **attributes)
