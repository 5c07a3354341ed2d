"""QuantizeLinear and DequantizeLinear, with a scale for each tensor, slice or block."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2jax.core.axes import along, normalise, spread
from onnx2jax.core.call import Call
from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import available
from onnx2jax.core.labels import Axes, working_across
from onnx2jax.core.registry import MICROSOFT, alias, op
from onnx2jax.core.tagged import Permutable, PermutableCodes, as_stored, permuted, untagged
from onnx2jax.core.traits import zero
from onnx2jax.core.values import Array, Namespace
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.quantised.codes import (
    as_float,
    centred,
    dynamic_codes,
    encode,
    in_steps,
    rounded_product,
)


def repeat_blocks(xp: Namespace, parameter: Array, axis: int, block_size: int, length: Any) -> Array:
    """One item for each block along an axis, as one for each position."""
    if block_size < 1 or parameter.shape[axis] != -(-length // block_size):
        raise InvalidModel(f"{length} items are not {parameter.shape[axis]} blocks of {block_size}")
    if parameter.shape[axis] == 1:
        return parameter
    return xp.repeat(parameter, block_size, axis)[along(axis, slice(length))]


def _with_parameters(
    xp: Namespace,
    function: Callable[[Array, Array, Array | None], Array],
    x: Array,
    scale: Array,
    zero_point: Array | None,
    axis: int,
    block_size: int,
) -> Array:
    """`function(x, scale, zero_point)`, with the last two shaped to broadcast. It keeps x's layout."""
    x, axes = as_stored(untagged(x) if block_size else x)

    def fitted(parameter: Array) -> Array:
        if parameter.size == 1 and (not block_size or parameter.ndim != x.ndim):
            return parameter.reshape(())
        index = axes[normalise(axis, x.ndim)]
        if not block_size and parameter.shape == (x.shape[index],):
            return spread(parameter, index, x.ndim)
        others = [[n for i, n in enumerate(y.shape) if i != index] for y in (x, parameter)]
        if not block_size or parameter.ndim != x.ndim or others[0] != others[1]:
            raise InvalidModel(
                f"a scale or zero point of shape {list(parameter.shape)} does not fit axis {axis}"
            )
        return repeat_blocks(xp, parameter, index, block_size, x.shape[index])

    zero = None if zero_point is None else fitted(zero_point)
    return permuted(function(x, fitted(as_float(xp, scale)), zero), axes)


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

    def quantize(x: Permutable, scale: Array, zero: Array | None) -> Permutable:
        steps = as_float(xp, in_steps(xp, x.astype(working), scale.astype(working)))
        return encode(xp, steps, zero, dtype, ctx.carried, saturate)

    return _with_parameters(xp, quantize, x, scale, zero_point, axis, block_size)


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

    def dequantize(x: Permutable, scale: Array, zero: Array | None) -> Permutable:
        return rounded_product(xp, centred(xp, x, zero), scale).astype(dtype)

    return _with_parameters(xp, dequantize, x, scale, zero_point, axis, block_size)


alias("QuantizeLinear", quantize_linear, MICROSOFT)
alias("DequantizeLinear", dequantize_linear, MICROSOFT)


def _dynamic_axes(call: Call) -> Axes:
    """One scale spans the whole tensor, and zero."""
    labels = range(call.rank("x"))
    return Axes([labels], [labels, ()])


@op(
    "DynamicQuantizeLinear",
    gives_codes=True,
    axes=_dynamic_axes,
    ignores=zero,
    steps=True,
)
def dynamic_quantize_linear(xp: Namespace, ctx: Context, x: Permutable) -> list[Permutable]:
    x, axes = as_stored(x)
    codes, scale, zero_point = dynamic_codes(xp, as_float(xp, x))
    return [permuted(codes if ctx.carried else codes.astype(np.uint8), axes), scale, zero_point]
