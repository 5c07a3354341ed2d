"""Matrix products and determinants."""

from typing import Annotated

import jax.numpy as jnp

from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, Namespace, PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products


@op("MatMul", accepts=(products.ByColumns,))
def matmul(ctx: Context, a: Array, b: Annotated[Array, PackedBy(products.pack_matrix)]) -> Array:
    require_same_type(products.factor(jnp, ctx, a), b)
    return products.matmul(ctx, a, b)


def gemm_matrix(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0) -> Array:
    return products.pack_matrix(xp, ctx, b.T if transB else b)


@op("Gemm", accepts=(products.ByColumns,))
def gemm(
    ctx: Context,
    a: Array,
    b: Annotated[Array, PackedBy(gemm_matrix)],
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
) -> Array:
    if not a.ndim or b.ndim != 2:
        raise InvalidInput("A must have at least one axis, and B must be a matrix")
    y = matmul(ctx, a.mT if transA and a.ndim > 1 else a, b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + jnp.broadcast_to(c if beta == 1 else beta * c, y.shape)
    return y.astype(a.dtype)


@op("Einsum")
def einsum(ctx: Context, first: Array, *others: Array, equation: str) -> Array:
    require_same_type(first, *others)
    if equation.partition("->")[0].count(",") != len(others):
        raise InvalidModel(f"the equation {equation!r} does not have {1 + len(others)} operands")
    if not others:
        return jnp.einsum(equation.replace(" ", ""), first)
    return products.einsum(ctx, equation.replace(" ", ""), first, *others)


@op("Det", upcast=True)
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
