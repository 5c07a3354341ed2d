"""Arithmetic that rounds as ONNX does, once after each operator.

XLA multiplies by the reciprocal of a divisor, fuses a product into the next sum, and joins the constants
of a chain. Each moves the last bit, which matters where a rounding or a comparison follows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core.context import Context
from onnx2jax.core.derivatives import straight_through
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import Array, is_static


def divide_items(a: Array, b: ArrayLike) -> Array:
    """A correctly rounded quotient of an `a` that is no broadcast. The divisor is never copied."""
    held = jax.lax.stop_gradient(a)
    return a / jnp.where(jnp.isnan(held), held, jnp.asarray(b, a.dtype))


def divide_exactly(a: Array, b: ArrayLike) -> Array:
    """A correctly rounded quotient. Tied to `a`, the divisor is no broadcast even under `vmap`."""
    held = jax.lax.stop_gradient(a)
    return a / jax.lax.optimization_barrier(jnp.where(jnp.isnan(held), held, jnp.asarray(b, a.dtype)))


def rounded(x: Array) -> Array:
    """`x`, so that XLA cannot merge the arithmetic that makes it with the arithmetic that reads it."""
    if is_static(x) or not is_float(x.dtype):
        return x
    # XLA flushes subnormals anyway, but cannot prove that this selection changes nothing.
    subnormal = jnp.abs(x) < jnp.finfo(jnp.promote_types(x.dtype, np.float32)).tiny.astype(x.dtype)
    return straight_through(x, jnp.where(subnormal | jnp.isnan(x), x * 0, x))


def operand(ctx: Context, x: Array) -> Array:
    """An input of a sum or a product, rounded if the node's last bit matters."""
    return rounded(x) if ctx.exact else x


def quotient(ctx: Context, a: Array, b: ArrayLike) -> Array:
    """`a / b` for floats, correctly rounded if the node's last bit matters."""
    is_traced = not isinstance(a, np.ndarray | np.generic)
    return divide_exactly(rounded(a), b) if ctx.exact and is_traced else a / b
