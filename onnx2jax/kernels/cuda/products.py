"""Products on a GPU. Half-precision factors stay so, since tensor cores take no true float32 product."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context, Namespace
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.tagged import Permutable, Permuted, Tensor, untagged
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.halves import as_factor


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _AsStored(Permuted):
    axes: tuple[int, ...] = field(default=(1, 0), metadata={"static": True})


@products.pack_transposed.variant("cuda", when=lambda xp, w: w.ndim == 2)
def _left_as_it_is(ctx: Context, xp: Namespace, w: Array) -> Permutable:
    """A GPU reads either layout as fast, so a transposed copy would only take memory."""
    return _AsStored(products.factor(xp, ctx, w))


@as_factor.variant("cuda")
def _in_its_own_type(ctx: Context, x: Array, dtype: DTypeLike) -> Array:
    return x.astype(dtype)


@products.dense.variant("cuda", when=lambda a, b, *_, **__: a.dtype == np.float32 and is_half(b.dtype))
def _in_the_weights_type(
    ctx: Context,
    a: Array,
    b: Tensor,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    right = products.factor(jnp, ctx, untagged(b))

    def product(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, preferred_element_type=np.float32)

    return finished(products.unfused(product, a.astype(right.dtype), right), bias, activation, residual)


@products.blockwise_product.variant("cuda", when=lambda a, *_: is_half(a.dtype))
def _expanded_to_half(ctx: Context, a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> Array:
    blocks, _, features = packed.shape
    codes = products.split_rows(packed.reshape(-1, features), bits).reshape(blocks, -1, features)
    weights = (codes - zeros[:, None]) * scales[:, None]
    return products.dense(ctx, a, weights.reshape(-1, features).astype(a.dtype))
