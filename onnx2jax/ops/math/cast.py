"""Conversions between element types."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Namespace, op, values
from onnx2jax.core.dtypes import available, from_onnx, is_float, is_integer
from onnx2jax.core.values import TEXT, Shaped, concrete, is_text, traced
from onnx2jax.errors import InvalidModel, Unsupported


@op("Cast", elementwise=True, arithmetic="adds")
def cast(
    xp: Namespace, ctx: Context, x: Array, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Array:
    return _cast(xp, ctx, x, from_onnx(to), saturate, round_mode)


@op("CastLike", elementwise=True, arithmetic="adds", steps=True)
def cast_like(
    xp: Namespace, ctx: Context, x: Array, like: Shaped[Array], *, saturate: int = 1, round_mode: str = "up"
) -> Array:
    return _cast(xp, ctx, x, np.dtype(np.int64) if like.dtype == object else like.dtype, saturate, round_mode)


@op("BitCast", elementwise=True, steps=True)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = available(jnp, to)
    if dtype != from_onnx(to):
        raise Unsupported("a 64-bit pattern needs jax.config.update('jax_enable_x64', True)")
    if dtype.itemsize != x.dtype.itemsize:
        raise InvalidModel(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)


def _cast(xp: Namespace, ctx: Context, x: Array, dtype: np.dtype, saturate: int, round_mode: str) -> Array:
    if is_text(x):
        return x if dtype == TEXT else convert(np, _parsed(x, dtype), dtype, saturate, round_mode)
    if dtype == TEXT:
        if not ctx.on_host:
            raise values.NeedsHost("it makes text, which XLA cannot hold")
        if (content := concrete(x)) is None:
            raise values.NeedsValue(x, "it makes text, which XLA cannot hold")
        return np.array([_spelled(item) for item in content.ravel().tolist()], TEXT).reshape(x.shape)
    if x.dtype == object:
        return x if dtype in (np.int32, np.int64) else convert(jnp, traced(x), dtype)
    return convert(xp, x, dtype, saturate, round_mode)


def convert(
    xp: Namespace, x: Array, dtype: np.dtype | type, saturate: int = 1, round_mode: str = "up"
) -> Array:
    """`x` as another numeric type, by ONNX's rules for the small floats."""
    dtype = available(xp, dtype)
    if x.dtype == dtype:
        return x
    if x.dtype.itemsize == 1 and x.dtype.kind not in "biu":  # ml_dtypes converts few pairs directly
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if dtype == jnp.float8_e8m0fnu:
        return _power_of_two(xp, x.astype(np.float32), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1:
        x = x if x.dtype == np.float64 else x.astype(np.float32)
        largest = float(jnp.finfo(dtype).max)
        return (xp.clip(x, -largest, largest) if saturate else x).astype(dtype)
    if is_float(x.dtype) and is_integer(dtype) and jnp.iinfo(dtype).bits < 8:
        # ONNX Runtime rounds to these types. Out of range is undefined, and 0 in the standard's tests.
        whole, span = xp.trunc(x + xp.copysign(xp.full_like(x, 0.5), x)), jnp.iinfo(dtype)
        x = xp.where((whole >= span.min) & (whole <= span.max), whole, xp.zeros_like(x))
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        x = x.astype(np.int32)  # out of range, ONNX Runtime wraps where XLA saturates
    return x.astype(dtype)


def _power_of_two(xp: Namespace, x: Array, saturate: int, round_mode: str) -> Array:
    """float8e8m0 holds an exponent alone."""
    if round_mode not in ("up", "nearest", "down"):
        raise InvalidModel(f"there is no round_mode {round_mode!r}")
    bits = x.view(np.uint32)
    exponent, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    threshold = {"up": 1, "nearest": 0x400000, "down": 0x800000}[round_mode]
    rounded = xp.minimum(exponent + (fraction >= threshold), 254 if saturate else 255)
    return xp.where(xp.isnan(x), 255, rounded).astype(np.uint8).view(jnp.float8_e8m0fnu)


def _parsed(text: Array, dtype: np.dtype) -> np.ndarray:
    items = text.ravel().tolist()
    if is_integer(dtype):
        whole = [int(item) if item.strip().lstrip("+-").isdigit() else int(float(item)) for item in items]
        return np.array(whole, np.uint64 if dtype == np.uint64 else np.int64).reshape(text.shape)
    return np.array([float(item) for item in items]).reshape(text.shape)


def _spelled(number: float) -> str:
    if isinstance(number, float):
        return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(str(number), f"{number:.8g}")
    return str(int(number))
