"""The product at the heart of a mixture of experts."""

import jax.numpy as jnp

from onnx2jax.core.context import Context
from onnx2jax.core.labels import leading
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, AsIs, surely_at_most
from onnx2jax.errors import InvalidInput
from onnx2jax.kernels import products
from onnx2jax.ops.tensor.indexing import checked


@op(
    "GroupedMatMul",
    since=29,
    upcast=True,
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
        raise InvalidInput(
            "the inputs must be [tokens, inner], [groups, rows, columns] and [tokens, choices]"
        )
    groups, matrix = weights.shape[0], "nk" if transB else "kn"
    chosen = checked(jnp, ctx, group_indices, groups)
    if surely_at_most(chosen.size, groups):  # a few tokens read only their own experts
        y = products.einsum(ctx, f"mk,ms{matrix}->msn", x, jnp.take(weights, chosen, 0, mode="fill"))
    else:
        every = products.einsum(ctx, f"mk,g{matrix}->mgn", x, weights)
        y = jnp.take_along_axis(every, chosen[..., None], 1, mode="fill")
    return y if bias is None else y + jnp.take(bias, chosen, 0, mode="fill")
