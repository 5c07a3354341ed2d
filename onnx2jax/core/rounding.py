"""Arithmetic that rounds as ONNX does, once after each operator.

XLA multiplies by the reciprocal of a divisor, fuses a product into the next sum, and joins the constants
of a chain. Each moves the last bit, which matters where a rounding or a comparison follows. And on a GPU,
its float32 division is off by a bit for a quarter of all pairs: even `a / a` can be less than 1.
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
    return _divided(a, jnp.where(jnp.isnan(held), held, jnp.asarray(b, a.dtype)))


def divide_exactly(a: Array, b: ArrayLike) -> Array:
    """A correctly rounded quotient. Tied to `a`, the divisor is no broadcast even under `vmap`."""
    held = jax.lax.stop_gradient(a)
    return _divided(
        a, jax.lax.optimization_barrier(jnp.where(jnp.isnan(held), held, jnp.asarray(b, a.dtype)))
    )


@jax.jit
def _divided(a: Array, b: Array) -> Array:
    rough = a / b
    if rough.dtype == np.float64:  # every device that has this type rounds it correctly
        return rough
    return straight_through(rough, _corrected(*map(jax.lax.stop_gradient, (rough, a, b))))


def _corrected(rough: Array, a: Array, b: Array) -> Array:
    accelerators = dict.fromkeys(("cuda", "rocm", "tpu"), long_division)
    return jax.lax.platform_dependent(rough, a, b, default=lambda rough, a, b: rough, **accelerators)


def long_division(rough: Array, a: Array, b: Array) -> Array:
    """`a / b` in integers, which no compiler approximates. `rough` stands where one is no normal float32."""
    top, bottom = (jax.lax.bitcast_convert_type(x.astype(np.float32), np.uint32) for x in (a, b))
    (top_exponent, remainder), (bottom_exponent, divisor) = (
        _exponent_and_digits(top),
        _exponent_and_digits(bottom),
    )
    is_below_one = remainder < divisor
    exponent = top_exponent - bottom_exponent + 127 - is_below_one.astype(np.int32)
    remainder = jnp.where(is_below_one, remainder << 1, remainder) - divisor
    fraction = jnp.zeros_like(remainder)
    for _ in range(3):  # the 23 bits after the point, and one to round by: a quotient is never a tie
        byte = (remainder << 8) // divisor
        fraction, remainder = fraction << 8 | byte, (remainder << 8) - byte * divisor
    magnitude = (exponent.astype(np.uint32) << 23) + ((fraction + 1) >> 1)
    exact = jax.lax.bitcast_convert_type((top ^ bottom) >> 31 << 31 | magnitude, np.float32)
    normal = [(x > 0) & (x < 255) for x in (top_exponent, bottom_exponent, exponent)]
    return jnp.where(normal[0] & normal[1] & normal[2], exact.astype(rough.dtype), rough)


def _exponent_and_digits(bits: Array) -> tuple[Array, Array]:
    return (bits >> 23 & 255).astype(np.int32), bits & (2**23 - 1) | 2**23


def rounded(x: Array) -> Array:
    """`x`, so that XLA cannot merge the arithmetic that makes it with the arithmetic that reads it."""
    if is_static(x) or not is_float(x.dtype):
        return x
    return _rounded(x)


@jax.jit  # traced and lowered once for each shape, of which a model has few
def _rounded(x: Array) -> Array:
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
