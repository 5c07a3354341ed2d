"""MatMulInteger and QLinearMatMul, and the scales and zero points that all quantised products have."""

from functools import partial
from typing import Annotated

import jax.numpy as jnp

from onnx2jax.core.context import Context
from onnx2jax.core.labels import product_axes
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, Codes, Holds, PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.integer import (
    Matrix,
    exact_product,
    is_byte,
    pack_codes,
    smooth_product,
    summed_as_float,
)
from onnx2jax.ops.quantised.codes import as_float, divide, encode, single

PackedMatrix = Annotated[Matrix, Holds.CODES, PackedBy(pack_codes)]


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
    ctx: Context,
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
        y = exact_product(ctx, *operands)
    elif any(
        x is not None and x.dtype.itemsize == 1 and not is_byte(x) for x in (a, a_zero, b.codes, b_zero)
    ):
        y = smooth_product(*operands) * scale  # float8
    else:
        y = summed_as_float(partial(exact_product, ctx), smooth_product, bias, *operands) * scale
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if len(b.shape) == 1 else y


def joint_scale(a_scale: Array, b_scale: Array) -> Array:
    return as_float(jnp, per_row(a_scale)) * as_float(jnp, per_column(b_scale))


@op("MatMulInteger", gives_codes=True, axes=product_axes("b_zero", by_row=["a_zero"]))
def matmul_integer(
    ctx: Context, a: Codes, b: PackedMatrix, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return product(ctx, a, a_zero, b, b_zero, jnp.float32(1) if ctx.carried else None)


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
    return encode(jnp, product(ctx, a, a_zero, b, b_zero, scale), single(y_zero), y_zero.dtype, ctx.carried)
