"""Exact products of 8-bit matrices.

XLA's only fast integer kernel is int8 by int8. So uint8 codes are shifted by 128, and the zero
points are taken out of the product afterwards, through sums of rows and columns.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.derivatives import differentiated_as
from onnx2jax.core.labels import product_axes
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, Codes, Holds, Namespace, PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.products import is_on_mesh, unfused
from onnx2jax.ops.quantised.codes import (
    as_float,
    divide,
    encode,
    is_carried,
    single,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Codes less `shift`, as int8, with the sum of each column. Other types than 8-bit stay as they are.

    `shape` is that of the tensor in the ONNX file.
    """

    codes: Any
    sums: Any
    shift: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})


def is_byte(codes: Array) -> bool:
    return codes.dtype in (np.int8, np.uint8)


def pack_matrix(xp: Namespace, b: Array) -> Matrix:
    columns = b[:, None] if b.ndim == 1 else b
    if not is_byte(b):
        return Matrix(columns, None, 0, b.shape)
    codes, shift = signed(columns, None)
    return Matrix(codes, xp.sum(codes, -2, np.int32, keepdims=True), shift, b.shape)


PackedMatrix = Annotated[Matrix, Holds.CODES, PackedBy(pack_matrix)]


def signed(codes: Array, zero_point: Array | None) -> tuple[Array, Any]:
    """8-bit codes, carried or not, as int8, and what was subtracted to make them so."""
    like = zero_point if is_carried(codes) else codes
    if like is None:
        shift: Any = jnp.where(jnp.any(codes > 127), 128, 0).astype(np.int32)
    elif is_byte(like) and (zero_point is None or zero_point.dtype == like.dtype):
        shift = 128 if like.dtype == np.uint8 else 0
    else:
        raise InvalidModel("a tensor and its zero point must both be int8 or both be uint8")
    if is_carried(codes):
        return (codes.astype(np.int32) - shift).astype(np.int8), shift
    return ((codes ^ np.uint8(128)).view(np.int8) if shift else codes), shift


def offset(zero_point: Array | None, shift: Any, dtype: Any = np.int32) -> Array:
    """The zero point of shifted codes."""
    return jnp.asarray(-shift, dtype) + (0 if zero_point is None else zero_point.astype(dtype))


def signed_product(a: Array, a_offset: Array, b: Matrix, b_zero: Array | None) -> Array:
    """`(a - a_offset) @ (b - b_zero)` in int32, for an int8 `a` of rank 2 or more."""
    codes, sums, shift = b.codes, b.sums, b.shift
    if sums is None:
        codes, shift = signed(codes, b_zero)
        sums = codes.sum(-2, np.int32, keepdims=True)
    if codes.ndim == 2 and not is_on_mesh(a):  # the fast kernels are of rank 2
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        raw = jnp.matmul(rows, codes, preferred_element_type=np.int32).reshape(*a.shape[:-1], codes.shape[1])
    else:
        raw = jnp.matmul(a, codes, preferred_element_type=np.int32)
    row_sums = a.sum(-1, np.int32, keepdims=True) - a.shape[-1] * a_offset
    return raw - a_offset * sums - offset(b_zero, shift) * row_sums


def real_matrix(b: Matrix, b_zero: Array | None) -> Array:
    return as_float(jnp, b.codes) - offset(b_zero, b.shift, np.float32)


def _exact(a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    codes, shift = signed(a, a_zero)
    return signed_product(codes, offset(a_zero, shift), b, b_zero)


def _smooth(a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    return unfused(jnp.matmul, as_float(jnp, a) - offset(a_zero, 0, np.float32), real_matrix(b, b_zero))


def per_row(parameter: Array | None) -> Array | None:
    """A scale or zero point of the left matrix, shaped to broadcast."""
    if parameter is None or parameter.size == 1:
        return None if parameter is None else parameter.reshape(())
    if parameter.ndim > 1 and parameter.shape[-1] != 1:
        raise InvalidModel(f"{list(parameter.shape)} is not the shape of one item for each row")
    return parameter[:, None] if parameter.ndim == 1 else parameter


def per_column(parameter: Array | None) -> Array | None:
    """A scale or zero point of the right matrix, shaped to broadcast."""
    if parameter is None or parameter.size == 1:
        return None if parameter is None else parameter.reshape(())
    if parameter.ndim > 1 and parameter.shape[-2] != 1:
        raise InvalidModel(f"{list(parameter.shape)} is not the shape of one item for each column")
    return parameter


def product(
    a: Array,
    a_zero: Array | None,
    b: Matrix,
    b_zero: Array | None,
    scale: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """The exact int32 product plus an int32 `bias`; with a `scale`, times that, and differentiable."""
    if not a.ndim or a.shape[-1] != b.codes.shape[-2]:
        raise InvalidInput(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    operands = (a[None] if a.ndim == 1 else a, per_row(a_zero), b, per_column(b_zero))
    if scale is None:
        y = _exact(*operands)
    elif any(
        x is not None and x.dtype.itemsize == 1 and not is_byte(x) for x in (a, a_zero, b.codes, b_zero)
    ):
        y = _smooth(*operands) * scale  # float8
    else:
        y = summed_as_float(_exact, _smooth, bias, *operands) * scale
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if len(b.shape) == 1 else y


def summed_as_float(exact: Any, smooth: Any, bias: Array | None, *operands: Any) -> Array:
    """An exact int32 result plus its bias, rounded once to float32, with the derivative of `smooth`."""

    def rounded(bias: Array, *operands: Any) -> Array:
        return (exact(*operands) + bias.astype(np.int32)).astype(np.float32)

    def unrounded(bias: Array, *operands: Any) -> Array:
        return smooth(*operands) + bias.astype(np.float32)

    return differentiated_as(rounded, unrounded, jnp.int32(0) if bias is None else bias, *operands)


def joint_scale(a_scale: Array, b_scale: Array) -> Array:
    return as_float(jnp, per_row(a_scale)) * as_float(jnp, per_column(b_scale))


@op("MatMulInteger", gives_codes=True, axes=product_axes("b_zero", by_row=["a_zero"]))
def matmul_integer(
    ctx: Context, a: Codes, b: PackedMatrix, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return product(a, a_zero, b, b_zero, jnp.float32(1) if ctx.carried else None)


@op("QLinearMatMul", gives_codes=True, axes=product_axes("b_scale", "b_zero", by_row=["a_scale", "a_zero"]))
def qlinear_matmul(
    ctx: Context,
    a: Codes,
    a_scale: Array,
    a_zero: Array,
    b: PackedMatrix,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    scale = divide(jnp, joint_scale(a_scale, b_scale), as_float(jnp, single(y_scale)))
    return encode(jnp, product(a, a_zero, b, b_zero, scale), single(y_zero), y_zero.dtype, ctx.carried)
