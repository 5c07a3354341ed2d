"""Matrix products and determinants."""

from collections.abc import Hashable
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core.call import Call
from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.forwarding import forwards
from onnx2jax.core.labels import Axes, leading, product_axes
from onnx2jax.core.registry import op
from onnx2jax.core.tagged import Tensor
from onnx2jax.core.traits import zero
from onnx2jax.core.values import Array, Namespace, PackedBy, rank_of
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products


@op(
    "MatMul",
    axes=product_axes(),
    ignores=zero,
    arithmetic="multiplies",
    learns=("a", "b"),
)
def matmul(ctx: Context, a: Array, b: Annotated[Array, PackedBy(products.pack_matrix)]) -> Array:
    require_same_type(products.factor(jnp, ctx, a), b)
    return products.dense(ctx, a, b)


def activated_gemm(
    ctx: Context,
    a: Array,
    b: Tensor,
    c: Array | None,
    activation: products.Activation | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
) -> Array:
    if not a.ndim or b.ndim != 2:
        raise InvalidInput("A must have at least one axis, and B must be a matrix")
    require_same_type(products.factor(jnp, ctx, a), b)
    a, bias = (
        a.mT if transA and a.ndim > 1 else a,
        None if c is None or beta == 0 else c if beta == 1 else beta * c,
    )
    if alpha == 1:
        return products.dense(ctx, a, b, bias, activation).astype(a.dtype)
    return products.finished(alpha * products.dense(ctx, a, b), bias, activation).astype(a.dtype)


def gemm_matrix(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0) -> Array:
    return products.pack_matrix(xp, ctx, b.T if transB else b)


@op(
    "Gemm",
    axes=product_axes("c"),
    ignores=zero,
    arithmetic="multiplies",
    learns=("a", "b", "c"),
)
@forwards(to=activated_gemm)
def gemm(
    ctx: Context,
    a: Array,
    b: Annotated[Tensor, PackedBy(gemm_matrix)],
    c: Array | None = None,
    **scaling: Any,
) -> Array:
    return activated_gemm(ctx, a, b, c, None, **scaling)


def _einsum_axes(call: Call) -> Axes:
    terms, arrow, result = call.get("equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in set(terms) if c.isalpha() and terms.count(c) == 1))

    def spelled(term: str, rank: int) -> list[Hashable]:
        head, dots, tail = term.partition("...")
        return [*head, *range(-(rank - len(head) - len(tail)) if dots else 0, 0), *tail]

    inputs = [spelled(term, rank_of(x)) for term, x in zip(terms.split(","), call.args, strict=False)]
    unnamed = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    return Axes(inputs, [spelled(result, len(result.replace("...", "")) + unnamed)])


@op("Einsum", axes=_einsum_axes, ignores=zero, arithmetic="multiplies")
def einsum(ctx: Context, first: Array, *others: Array, equation: str) -> Array:
    require_same_type(first, *others)
    if equation.partition("->")[0].count(",") != len(others):
        raise InvalidModel(f"the equation {equation!r} does not have {1 + len(others)} operands")
    if not others:
        return jnp.einsum(equation.replace(" ", ""), first)
    return products.einsum(ctx, equation.replace(" ", ""), first, *others)


@op("Det", upcast=True, axes=lambda call: leading(call.rank("x") - 2)(call))
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
