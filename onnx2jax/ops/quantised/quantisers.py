"""QuantizeLinear and DequantizeLinear, with a scale for each tensor, slice or block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2jax.core.axes import along, normalise, spread
from onnx2jax.core.dtypes import available
from onnx2jax.core.registry import MICROSOFT, op
from onnx2jax.core.tagged import Permuted, as_stored, permuted, untagged
from onnx2jax.core.values import Array, Namespace
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.quantised.codes import (
    Codes,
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

    zero = None if zero_point is None else fitted(untagged(zero_point))
    return permuted(function(x, fitted(as_float(xp, untagged(scale))), zero), axes)


@op("QuantizeLinear", accepts=(Permuted,))
@op("QuantizeLinear", domain=MICROSOFT, accepts=(Permuted,))
def quantize_linear(
    xp: Namespace,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    carried: int = 0,
) -> Array:
    dtype = available(xp, output_dtype or (np.uint8 if zero_point is None else zero_point.dtype))
    if zero_point is not None and zero_point.dtype != dtype:
        raise InvalidModel(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    working = available(xp, precision or np.float32)  # ONNX Runtime divides float16 in float32

    def quantize(x: Array, scale: Array, zero: Array | None) -> Array:
        steps = as_float(xp, in_steps(xp, x.astype(working), scale.astype(working)))
        return encode(xp, steps, zero, dtype, carried, saturate)

    return _with_parameters(xp, quantize, x, scale, zero_point, axis, block_size)


@op("DequantizeLinear", accepts=(Permuted,))
@op("DequantizeLinear", domain=MICROSOFT, accepts=(Permuted,))
def dequantize_linear(
    xp: Namespace,
    x: Codes,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = available(xp, output_dtype or (scale.dtype if scale.dtype.itemsize > 1 else np.float32))

    def dequantize(x: Array, scale: Array, zero: Array | None) -> Array:
        return rounded_product(xp, centred(xp, x, zero), scale).astype(dtype)

    return _with_parameters(xp, dequantize, x, scale, zero_point, axis, block_size)


@op("DynamicQuantizeLinear", accepts=(Permuted,))
def dynamic_quantize_linear(xp: Namespace, x: Array, *, carried: int = 0) -> list[Array]:
    x, axes = as_stored(x)
    codes, scale, zero_point = dynamic_codes(xp, as_float(xp, x))
    return [permuted(codes if carried else codes.astype(np.uint8), axes), scale, zero_point]
