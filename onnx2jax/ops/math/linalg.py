"""Matrix products, that of a mixture of experts among them, and determinants."""

from collections.abc import Hashable
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Context, Namespace, forwards, op
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.labels import Axes, leading, product_axes
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.traits import zero
from onnx2jax.core.values import AsIs, PackedBy, rank_of, surely_at_most
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.ops.tensor.indexing import checked

# The fused forms of these operators have the same traits.
MATMUL_TRAITS = {"axes": product_axes(), "ignores": zero, "arithmetic": "multiplies", "learns": ("a", "b")}
GEMM_TRAITS = MATMUL_TRAITS | {"axes": product_axes("c"), "learns": ("a", "b", "c")}

PackedFactor = Annotated[Array, PackedBy(products.pack_matrix)]


@op("MatMul", **MATMUL_TRAITS)
def matmul(ctx: Context, a: Array, b: PackedFactor) -> Array:
    require_same_type(products.factor(jnp, ctx, a), b)
    return products.against_keys(ctx, a, untagged(b)) if ctx.uses_buffer else products.dense(ctx, a, b)


def activated_gemm(
    ctx: Context,
    a: Array,
    b: Tensor,
    c: Array | None,
    activation: Activation | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
) -> Array:
    if not a.ndim or b.ndim != 2:
        raise InvalidInput("A must have at least one axis, and B must be a matrix")
    require_same_type(products.factor(jnp, ctx, a), b)
    a = a.mT if transA and a.ndim > 1 else a
    bias = None if c is None or beta == 0 else c if beta == 1 else beta * c
    if bias is not None and bias.shape != b.shape[1:]:  # the product does not broadcast to it
        bias = jnp.broadcast_to(bias, (*a.shape[:-1], b.shape[1]))
    if alpha == 1:
        return products.dense(ctx, a, b, bias, activation).astype(a.dtype)
    return finished(alpha * products.dense(ctx, a, b), bias, activation).astype(a.dtype)


def _pack_gemm_matrix(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0) -> Tensor:
    return products.pack_transposed(ctx, xp, b) if transB else products.pack_matrix(xp, ctx, b)


GemmFactor = Annotated[Array, PackedBy(_pack_gemm_matrix)]


@op("Gemm", **GEMM_TRAITS)
@forwards(to=activated_gemm)
def gemm(ctx: Context, a: Array, b: GemmFactor, c: Array | None = None, **scaling: Any) -> Array:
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


@op(
    "GroupedMatMul",
    since=29,
    axes=leading(1, "group_indices"),
    positions=("group_indices",),
    learns=("weights", "bias"),
)
def grouped_matmul(
    ctx: Context,
    x: Array,
    weights: Array,
    group_indices: AsIs[Array],
    bias: Array | None = None,
    *,
    transB: int = 0,
) -> Array:
    if (x.ndim, weights.ndim, group_indices.ndim) != (2, 3, 2) or x.shape[0] != group_indices.shape[0]:
        raise InvalidInput("it needs [tokens, inner], [groups, rows, columns] and [tokens, choices]")
    groups, matrix = weights.shape[0], "nk" if transB else "kn"
    chosen = checked(jnp, ctx, group_indices, groups)
    if surely_at_most(chosen.size, groups):  # a few tokens read only their own experts
        y = products.einsum(ctx, f"mk,ms{matrix}->msn", x, jnp.take(weights, chosen, 0, mode="fill"))
    else:
        every = products.einsum(ctx, f"mk,g{matrix}->mgn", x, weights)
        y = jnp.take_along_axis(every, chosen[..., None], 1, mode="fill")
    return y if bias is None else y + jnp.take(bias, chosen, 0, mode="fill")
