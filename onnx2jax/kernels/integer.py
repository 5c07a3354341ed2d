"""Exact products of 8-bit matrices.

XLA's only fast integer kernel is int8 by int8. So uint8 codes are shifted by 128, and the zero
points are taken out of the product afterwards, through sums of rows and columns.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.derivatives import differentiated_as
from onnx2jax.core.values import Array, Namespace
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels.products import is_on_mesh, unfused
from onnx2jax.kernels.variants import Kernel


def is_carried(codes: Array) -> bool:
    return bool(codes.dtype == np.float32)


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


def pack_codes(xp: Namespace, b: Array) -> Matrix:
    columns = b[:, None] if b.ndim == 1 else b
    if not is_byte(b):
        return Matrix(columns, None, 0, b.shape)
    codes, shift = signed(columns, None)
    return Matrix(codes, xp.sum(codes, -2, np.int32, keepdims=True), shift, b.shape)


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
    return jnp.asarray(b.codes).astype(np.float32) - offset(b_zero, b.shift, np.float32)


@Kernel
def exact_product(ctx: Context, a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    codes, shift = signed(a, a_zero)
    return signed_product(codes, offset(a_zero, shift), b, b_zero)


def smooth_product(a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    return unfused(
        jnp.matmul, jnp.asarray(a).astype(np.float32) - offset(a_zero, 0, np.float32), real_matrix(b, b_zero)
    )


def summed_as_float(exact: Any, smooth: Any, bias: Array | None, *operands: Any) -> Array:
    """An exact int32 result plus its bias, rounded once to float32, with the derivative of `smooth`."""

    def rounded(bias: Array, *operands: Any) -> Array:
        return (exact(*operands) + bias.astype(np.int32)).astype(np.float32)

    def unrounded(bias: Array, *operands: Any) -> Array:
        return smooth(*operands) + bias.astype(np.float32)

    return differentiated_as(rounded, unrounded, jnp.int32(0) if bias is None else bias, *operands)
