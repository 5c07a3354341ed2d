"""MatMulInteger and QLinearMatMul, and the scales and zero points that all quantised products have."""

from functools import partial
from typing import Annotated

import jax.numpy as jnp

from onnx2jax.core import Array, Context, op
from onnx2jax.core.labels import product_axes
from onnx2jax.core.values import Codes, Holds, PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import integer
from onnx2jax.kernels.integer import Matrix
from onnx2jax.ops.quantised.codes import as_float, divide, encode, single

PackedMatrix = Annotated[Matrix, Holds.CODES, PackedBy(integer.pack_codes)]


def _per_row(parameter: Array) -> Array:
    """A scale or zero point of the left matrix, shaped to broadcast."""
    if parameter.ndim > 1 and parameter.shape[-1] != 1:
        raise InvalidModel(f"{list(parameter.shape)} is not the shape of one item for each row")
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _per_column(parameter: Array) -> Array:
    """A scale or zero point of the right matrix, shaped to broadcast."""
    if parameter.ndim > 1 and parameter.shape[-2] != 1:
        raise InvalidModel(f"{list(parameter.shape)} is not the shape of one item for each column")
    return parameter.reshape(()) if parameter.size == 1 else parameter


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
    a_zero = None if a_zero is None else _per_row(a_zero)
    operands = a[None] if a.ndim == 1 else a, a_zero, b, None if b_zero is None else _per_column(b_zero)
    given = (x for x in (a, a_zero, b.codes, b_zero) if x is not None)
    exact = partial(integer.exact_product, ctx)
    if scale is None:
        y = exact(*operands)
    elif any(x.dtype.itemsize == 1 and not integer.is_byte(x) for x in given):  # float8
        y = integer.smooth_product(*operands) * scale
    else:
        y = integer.summed_as_float(exact, integer.smooth_product, bias, *operands) * scale
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if len(b.shape) == 1 else y


def joint_scale(a_scale: Array, b_scale: Array) -> Array:
    return as_float(jnp, _per_row(a_scale)) * as_float(jnp, _per_column(b_scale))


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
