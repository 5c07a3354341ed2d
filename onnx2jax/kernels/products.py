"""Sums of products at the precision that the user chose, with float weights or weights of a few bits."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from onnx2jax.core import Array, Context, Namespace
from onnx2jax.core.derivatives import differentiated_as
from onnx2jax.core.dtypes import is_float, is_half
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.kernels.finishing import Activation, finished
from onnx2jax.kernels.variants import Kernel

_FUSES_WRONGLY = jaxlib.__version__ == "0.10.2"


@Kernel
def product_type(ctx: Context, dtype: np.dtype) -> np.dtype:
    is_lowered = ctx.settings.precision == "bfloat16" and (dtype == np.float32 or is_half(dtype))
    return np.dtype(jnp.bfloat16) if is_lowered else dtype


def factor(xp: Namespace, ctx: Context, x: Array) -> Array:
    """A tensor in the type that it is multiplied in. As a packer, it converts a weight once."""
    dtype = product_type(ctx, x.dtype)
    return x if dtype == x.dtype else x.astype(dtype)


@Kernel
def laid_out(ctx: Context, w: Array) -> Tensor:
    """A weight matrix, stored as `dense` reads it fastest."""
    return w


def pack_matrix(xp: Namespace, ctx: Context, w: Array) -> Tensor:
    """The packer for the right-hand side of `dense`."""
    return laid_out(ctx, factor(xp, ctx, w))


@Kernel
def pack_transposed(ctx: Context, xp: Namespace, w: Array) -> Tensor:
    """As `pack_matrix`, for the transposition of `w`."""
    return pack_matrix(xp, ctx, w.T)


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
    summed = np.dtype(np.float32) if is_half(first.dtype) else first.dtype
    return unfused(partial(function, preferred_element_type=summed), *factors).astype(first.dtype)


def is_on_mesh(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.auto_axes)


@Kernel
def dense(
    ctx: Context,
    a: Array,
    b: Tensor,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    """`activation(a @ b + bias + residual)`."""
    return finished(contract(ctx, jnp.matmul, a, untagged(b)), bias, activation, residual)


def against_keys(ctx: Context, query: Array, key: Array) -> Array:
    """`query @ key`, where `key` is a transposition. For a cache, XLA would carry that out at every token."""
    if ctx.uses_buffer and query.shape[-2] < query.shape[-1]:
        return dense(ctx, key.mT, query.mT).mT
    return dense(ctx, query, key)


@Kernel
def ordered_after(ctx: Context, scale: Array, activation: Tensor) -> Array:
    """The scale of quantised weights, which need not be expanded before `activation` has been computed."""
    return scale


@Kernel
def einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    return contract(ctx, partial(jnp.einsum, equation), *operands)


def split_rows(packed: Array, bits: int) -> Array:
    """The codes in each row of bytes as rows of their own, in float32."""
    shifts = np.arange(0, 8, bits, dtype=np.int32)[:, None]
    codes = (jnp.asarray(packed, np.int32)[:, None] >> shifts) & (2**bits - 1)
    return codes.astype(np.float32).reshape(-1, packed.shape[1])


@Kernel
def blockwise_product(ctx: Context, a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> Array:
    """Weights have a scale and a zero point for each block of rows.

    `packed` is `[blocks, bytes of a block, features]`, and `a` is float32 with whole blocks.
    """
    _, width, features = packed.shape
    codes = split_rows(packed.reshape(-1, features), bits).reshape(-1, width * 8 // bits, features)
    return dense(ctx, a, ((codes - zeros[:, None]) * scales[:, None]).reshape(-1, features))
