"""Sums of products at the precision that the user chose. Every matrix multiplication goes through here."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.ops.context import Context
from onnx2jax.ops.dtypes import is_half
from onnx2jax.ops.values import Array, Namespace


def factor(xp: Namespace, ctx: Context, x: Array) -> Array:
    """A tensor in the type that it is multiplied in. As a packer, it converts a weight once."""
    if ctx.settings.precision == "bfloat16" and (x.dtype == np.float32 or is_half(x.dtype)):
        return x.astype(jnp.bfloat16)
    if ctx.settings.platform == "cpu" and x.dtype == np.float16:
        return x.astype(np.float32)  # the CPU has no fast float16 product
    return x


def contract(ctx: Context, function: Callable[..., Array], first: Array, *others: Array) -> Array:
    """`function(*factors, preferred_element_type=)`, summed in float32 or wider, in the type of `first`."""
    factors = [factor(jnp, ctx, x) for x in (first, *others)]
    summed: Any = np.float32 if is_half(first.dtype) else first.dtype
    return function(*factors, preferred_element_type=summed).astype(first.dtype)


def is_on_mesh(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.auto_axes)


def matmul(ctx: Context, a: Array, b: Array) -> Array:
    # The CPU's kernels are fastest at rank 2; but on a mesh, merging axes would gather a split one.
    if a.ndim > 2 and b.ndim == 2 and ctx.settings.platform == "cpu" and not is_on_mesh(a):
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return contract(ctx, jnp.matmul, rows, b).reshape(*a.shape[:-1], b.shape[1])
    return contract(ctx, jnp.matmul, a, b)


def einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    return contract(ctx, lambda *factors, **options: jnp.einsum(equation, *factors, **options), *operands)
