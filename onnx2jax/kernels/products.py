"""Sums of products at the precision that the user chose."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.derivatives import differentiated_as
from onnx2jax.core.dtypes import is_float, is_half
from onnx2jax.core.tagged import Permuted, untagged
from onnx2jax.core.values import Array, Namespace, surely_at_most

_LARGE_MATRIX = 2**17  # items; a smaller one stays in the cache, where its layout hardly matters
_FEW_ROWS = 64
_FUSES_WRONGLY = jaxlib.__version__ == "0.10.2"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ByColumns(Permuted):
    """A weight matrix that is stored transposed.

    XLA's CPU kernels rearrange their right-hand matrix on every call. From this layout that is
    quicker, and for an input of few rows the weights can be the left-hand matrix, read in place.
    """

    axes: tuple[int, ...] = field(default=(1, 0), metadata={"static": True})


def factor(xp: Namespace, ctx: Context, x: Array) -> Array:
    """A tensor in the type that it is multiplied in. As a packer, it converts a weight once."""
    if ctx.settings.precision == "bfloat16" and (x.dtype == np.float32 or is_half(x.dtype)):
        return x.astype(jnp.bfloat16)
    if ctx.settings.platform == "cpu" and x.dtype == np.float16:
        return x.astype(np.float32)  # the CPU has no fast float16 product
    return x


def pack_matrix(xp: Namespace, ctx: Context, w: Array) -> Array:
    """The packer for the right-hand side of `matmul`. It transposes only what is packed ahead of time."""
    w = factor(xp, ctx, w)
    large = xp is np and w.ndim == 2 and w.size >= _LARGE_MATRIX and w.dtype == np.float32
    return ByColumns(w.T) if large and ctx.settings.platform == "cpu" else w


def unfused(product: Callable[..., Array], *factors: Array) -> Array:
    """`product(*factors)`, which jaxlib 0.10.2 must not fuse with a reduction on the CPU.

    That fusion gives garbage if a factor is a broadcast constant, or the result is very wide. Rounding to the
    precision that a tensor has already changes nothing, but ends a fusion. Derivatives are products too.
    """
    if not _FUSES_WRONGLY or not is_float(factors[0].dtype):
        return product(*factors)
    return _fence(product(*(differentiated_as(lambda x: x, _fence, x) for x in factors)))


def _fence(x: Array) -> Array:
    bits = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, bits.nexp, bits.nmant)


def contract(ctx: Context, function: Callable[..., Array], first: Array, *others: Array) -> Array:
    """`function(*factors, preferred_element_type=)`, summed in float32 or wider, in the type of `first`."""
    factors = [factor(jnp, ctx, x) for x in (first, *others)]
    summed: Any = np.float32 if is_half(first.dtype) else first.dtype
    return unfused(partial(function, preferred_element_type=summed), *factors).astype(first.dtype)


def is_on_mesh(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.auto_axes)


def matmul(ctx: Context, a: Array, b: Array) -> Array:
    # The CPU's kernels are fastest at rank 2; but on a mesh, merging axes would gather a split one.
    if ctx.settings.platform != "cpu" or a.ndim < 2 or b.ndim != 2 or is_on_mesh(a):
        return contract(ctx, jnp.matmul, a, untagged(b))
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if isinstance(b, ByColumns) and surely_at_most(rows.shape[0], _FEW_ROWS):
        # The barrier keeps XLA from swapping the operands back.
        y = jax.lax.optimization_barrier(unfused(jnp.matmul, b.array, rows.astype(b.dtype).T)).T.astype(
            a.dtype
        )
    else:
        y = contract(ctx, jnp.matmul, rows, untagged(b))
    return y.reshape(*a.shape[:-1], b.shape[1])


def einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    return contract(ctx, lambda *factors, **options: jnp.einsum(equation, *factors, **options), *operands)
