"""The arithmetic between real numbers and their quantised codes.

An integer tensor carries no tangent. So a pass sets `ctx.carried` on quantisers, which then give their codes
as float32, and every operator that reads codes takes them in either form.
"""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Namespace
from onnx2jax.core.derivatives import straight_through
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.rounding import divide_exactly, divide_items, rounded
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels.integer import is_carried, span_with_zero
from onnx2jax.ops.math.cast import convert


def as_float(xp: Namespace, x: Array) -> Array:
    return convert(xp, x, np.float32)


def single(parameter: Array) -> Array:
    """A scale or zero point that has to be one for the whole tensor."""
    if parameter.size != 1:
        raise InvalidModel(f"it needs one scale and zero point for a tensor, not {list(parameter.shape)}")
    return parameter.reshape(())


def divide(xp: Namespace, a: Array, b: Array) -> Array:
    return a / b if xp is np else divide_exactly(a, b)


def in_steps(xp: Namespace, x: Array, scale: Array) -> Array:
    """`divide` for a whole tensor."""
    return x / scale if xp is np else divide_items(x, scale)


def rounded_product(xp: Namespace, a: Array, b: Array) -> Array:
    """A product that XLA cannot fuse into the next sum, where its last bit could move a code."""
    y = xp.multiply(a, b)
    return y if xp is np else rounded(y)


def encode(
    xp: Namespace, steps: Array, zero_point: Array | None, dtype: np.dtype, carried: int, saturate: int = 1
) -> Array:
    """The codes of values that are already divided by their scale. Saturated ones have no gradient."""
    zero = np.float32(0) if zero_point is None else as_float(xp, zero_point)
    if is_integer(dtype):
        low, high = jnp.iinfo(dtype).min, min(jnp.iinfo(dtype).max, 2**31 - 128)  # exact in float32
        codes = stepped(xp, steps, xp.rint(steps)) + zero
        codes = xp.where(codes > high, np.float32(high), xp.where(codes >= low, codes, np.float32(low)))
        return codes if carried else codes.astype(np.int32).astype(dtype)
    codes = convert(xp, steps + zero, dtype, saturate)
    if not carried:
        return codes
    largest = float(jnp.finfo(dtype).max)
    return stepped(xp, xp.where(xp.abs(steps) <= largest, steps, np.float32(0)), as_float(xp, codes))


def stepped(xp: Namespace, smooth: Array, value: Array) -> Array:
    """`value`, with the derivative of `smooth`."""
    return value if xp is np else straight_through(smooth, value)


def centred(xp: Namespace, codes: Array, zero_point: Array | None) -> Array:
    """`codes - zero_point`, in float32."""
    if zero_point is None:
        return as_float(xp, codes)
    if not is_carried(codes) and codes.dtype != zero_point.dtype:
        raise InvalidModel(f"the zero point must be {codes.dtype} like its tensor, not {zero_point.dtype}")
    if codes.dtype == np.int32:
        return as_float(xp, codes - zero_point)
    return as_float(xp, codes) - as_float(xp, zero_point)


def dequantised(codes: Array, scale: Array, zero_point: Array | None) -> Array:
    """A tensor with one scale, as float32."""
    zero = None if zero_point is None else single(zero_point)
    return rounded_product(jnp, centred(jnp, codes, zero), as_float(jnp, single(scale)))


def dynamic_codes(xp: Namespace, ctx: Context, x: Array) -> tuple[Array, Array, Array]:
    """Carried uint8 codes that span the values of `x` and zero, with their scale and zero point."""
    if xp is np:
        low, high = x.min(initial=0), x.max(initial=0)
    else:
        low, high = span_with_zero(ctx, jax.lax.stop_gradient(x))
    scale = xp.where(high == low, np.float32(1), divide(xp, high - low, xp.asarray(255, np.float32)))
    zero = xp.rint(xp.clip(divide(xp, -low, scale), 0, 255))
    steps = in_steps(xp, x, scale)
    return stepped(xp, steps, xp.clip(xp.rint(steps) + zero, 0, 255)), scale, zero.astype(np.uint8)
