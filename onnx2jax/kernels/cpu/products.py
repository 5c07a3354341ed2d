"""Dense and blockwise products on the CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, flow
from onnx2jax.core.padded import with_padding
from onnx2jax.core.tagged import Permutable, Permuted, Tensor, untagged
from onnx2jax.core.values import is_static, surely_at_most
from onnx2jax.kernels import products
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.products import blockwise_product

_LARGE_MATRIX = 2**17  # items; a smaller one stays in the cache, where its layout hardly matters
_FEW_ROWS = 64
_FEW_BLOCKWISE_ROWS, _CACHED_WEIGHTS = 16, 2**19


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ByColumns(Permuted):
    """A weight matrix that is stored transposed.

    XLA's CPU kernels rearrange their right-hand matrix on every call. From this layout that is
    quicker, and for an input of few rows the weights can be the left-hand matrix, read in place.
    """

    axes: tuple[int, ...] = field(default=(1, 0), metadata={"static": True})


@products.product_type.variant("cpu")
def _no_float16(ctx: Context, dtype: np.dtype) -> np.dtype:
    """The CPU has no fast float16 product."""
    dtype = products.product_type.portable(ctx, dtype)
    return np.dtype(np.float32) if dtype == np.float16 else dtype


@products.laid_out.variant("cpu")
def _by_columns(ctx: Context, w: Array) -> Permutable:
    """Only what is packed ahead of time is worth transposing."""
    is_large = is_static(w) and w.ndim == 2 and w.size >= _LARGE_MATRIX and w.dtype == np.float32
    return ByColumns(w.T) if is_large else w


def _has_rows(a: Array, b: Tensor, *_: object, **__: object) -> bool:
    """On a mesh, merging axes would gather a split one."""
    return a.ndim >= 2 and b.ndim == 2 and not products.is_on_mesh(a)


@products.dense.variant("cpu", when=_has_rows)
def _at_rank_2(
    ctx: Context,
    a: Array,
    b: Tensor,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if isinstance(b, ByColumns) and surely_at_most(rows.shape[0], _FEW_ROWS):
        # The barrier keeps XLA from swapping the operands back.
        columns = products.unfused(_matmul, b.array, rows.astype(b.dtype).T)
        y = jax.lax.optimization_barrier(columns).T.astype(a.dtype)
    else:
        y = products.contract(ctx, _matmul, rows, untagged(b))
    return finished(y.reshape(*a.shape[:-1], b.shape[1]), bias, activation, residual)


def _matmul(a: Array, b: Array, **options: Any) -> Array:
    """At the highest precision, jaxlib 0.12.2 multiplies by a vector several times more slowly on the CPU.

    The default precision is float32 there too. It is less on other devices, so the device decides.
    """
    product: Callable[..., Array] = partial(jnp.matmul, **options)
    if 1 not in (a.shape[0], b.shape[1]) or a.dtype != np.float32:
        return product(a, b)
    return jax.lax.platform_dependent(a, b, cpu=partial(product, precision="default"), default=product)


@blockwise_product.variant(
    "cpu", when=lambda a, *_: surely_at_most(math.prod(a.shape[:-1]), _FEW_BLOCKWISE_ROWS)
)
def _in_pieces(ctx: Context, a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> Array:
    """A few rows spend their time on expanding weights, which is faster in pieces that stay in the cache."""
    blocks, width, features = packed.shape
    fitting = range(1, max(_CACHED_WEIGHTS // (width * 8 // bits * features), 1) + 1)
    steps = blocks // max(count for count in fitting[:blocks] if blocks % count == 0)
    product = partial(blockwise_product.portable, ctx, bits=bits)
    if steps == 1:
        return product(a, packed, scales, zeros)
    pieces = [x.reshape(steps, -1, *x.shape[1:]) for x in (packed, scales, zeros)]
    columns = jnp.moveaxis(a.reshape(*a.shape[:-1], steps, a.shape[-1] // steps), -2, 0)
    start = jnp.zeros((*a.shape[:-1], features), np.float32)
    return flow.scan(lambda y, piece: (y + product(*piece), None), start, (columns, *pieces))[0]


@products.ordered_after.variant("cpu")
def _with_false_dependency(ctx: Context, scale: Array, activation: Tensor) -> Array:
    """XLA starts all work on weights alone at once, so a whole model would be in float32 at the same time."""
    x = with_padding(activation)
    x = x.array if isinstance(x, Permuted) else untagged(x)
    if products.is_on_mesh(x) or x.size == 0:
        return scale
    return scale + _zero_after(jax.lax.stop_gradient(x)).astype(scale.dtype)


@jax.custom_batching.custom_vmap
def _zero_after(x: Array) -> Array:
    """XLA cannot fold a float times zero."""
    item = x[(0,) * x.ndim].astype(np.float32)
    return 0 * jnp.where(jnp.isfinite(item), item, 0)


@_zero_after.def_vmap
def _one_zero_for_the_batch(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _zero_after(x) if x.size else jnp.float32(0), False
