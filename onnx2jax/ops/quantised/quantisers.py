"""QuantizeLinear and DequantizeLinear, with a scale for each tensor, slice or block."""

import math

import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, Namespace, alias, along, normalise, op, spread
from onnx2jax.core.dtypes import available
from onnx2jax.core.labels import Axes, working_across
from onnx2jax.core.tagged import Permutable, PermutableCodes, as_stored, permuted, untagged
from onnx2jax.core.traits import zero
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.quantised import codes
from onnx2jax.ops.quantised.codes import as_float


def repeat_blocks(xp: Namespace, parameter: Array, axis: int, block_size: int, length: int) -> Array:
    """One item for each block along an axis, as one for each position."""
    if block_size < 1 or parameter.shape[axis] != -(-length // block_size):
        raise InvalidModel(f"{length} items are not {parameter.shape[axis]} blocks of {block_size}")
    if parameter.shape[axis] == 1:
        return parameter
    return xp.repeat(parameter, block_size, axis)[along(axis, slice(length))]


def _fitted(xp: Namespace, parameter: Array, x: Permutable, axis: int, block_size: int) -> Array:
    """A scale or a zero point, shaped to broadcast against `x` as it lies in memory."""
    if parameter.size == 1 and (not block_size or parameter.ndim != x.ndim):
        return parameter.reshape(())
    index = normalise(axis, x.ndim)
    if not block_size and parameter.shape == (x.shape[index],):
        return spread(parameter, as_stored(x)[1][index], x.ndim)
    others = [y.shape[:index] + y.shape[index + 1 :] for y in (x, parameter)]
    if not block_size or parameter.ndim != x.ndim or others[0] != others[1]:
        raise InvalidModel(f"a scale or zero point of shape {list(parameter.shape)} does not fit axis {axis}")
    return repeat_blocks(xp, parameter, index, block_size, x.shape[index])


def _with_parameters(
    xp: Namespace, x: Permutable, scale: Array, zero_point: Array | None, axis: int, block_size: int
) -> tuple[Array, tuple[int, ...], Array, Array | None]:
    """`as_stored(x)`, with the scale and the zero point to go with it."""
    x = untagged(x) if block_size else x
    zero_point = None if zero_point is None else _fitted(xp, zero_point, x, axis, block_size)
    return *as_stored(x), _fitted(xp, as_float(xp, scale), x, axis, block_size), zero_point


def _quantiser_axes(call: Call) -> Axes | None:
    if call.get("block_size"):
        return working_across(call, [call.get("axis")], "scale", "zero_point")
    is_single = all(math.prod(x.shape) == 1 for x in call.args[1:] if x is not None)
    return working_across(call, [] if is_single else [call.get("axis")])


@op("QuantizeLinear", gives_codes=True, axes=_quantiser_axes, steps=True)
def quantize_linear(
    xp: Namespace,
    ctx: Context,
    x: Permutable,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Permutable:
    dtype = available(xp, output_dtype or (np.uint8 if zero_point is None else zero_point.dtype))
    if zero_point is not None and zero_point.dtype != dtype:
        raise InvalidModel(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    working = available(xp, precision or np.float32)  # ONNX Runtime divides float16 in float32
    x, axes, scale, zero_point = _with_parameters(xp, x, scale, zero_point, axis, block_size)
    steps = as_float(xp, codes.in_steps(xp, x.astype(working), scale.astype(working)))
    return permuted(codes.encode(xp, steps, zero_point, dtype, ctx.carried, saturate), axes)


@op("DequantizeLinear", axes=_quantiser_axes)
def dequantize_linear(
    xp: Namespace,
    x: PermutableCodes,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Permutable:
    dtype = available(xp, output_dtype or (scale.dtype if scale.dtype.itemsize > 1 else np.float32))
    x, axes, scale, zero_point = _with_parameters(xp, x, scale, zero_point, axis, block_size)
    return permuted(codes.rounded_product(xp, codes.centred(xp, x, zero_point), scale).astype(dtype), axes)


alias("QuantizeLinear", quantize_linear, MICROSOFT)
alias("DequantizeLinear", dequantize_linear, MICROSOFT)


def _dynamic_axes(call: Call) -> Axes:
    """One scale spans the whole tensor, and zero."""
    labels = range(call.rank("x"))
    return Axes([labels], [labels, ()])


@op("DynamicQuantizeLinear", gives_codes=True, axes=_dynamic_axes, ignores=zero, steps=True)
def dynamic_quantize_linear(xp: Namespace, ctx: Context, x: Permutable) -> list[Permutable]:
    x, axes = as_stored(x)
    y, scale, zero_point = codes.dynamic_codes(xp, ctx, as_float(xp, x))
    return [permuted(y if ctx.carried else y.astype(np.uint8), axes), scale, zero_point]
