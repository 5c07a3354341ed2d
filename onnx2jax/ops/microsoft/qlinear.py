"""The QLinear family: float operators from codes to codes.

Each follows the order of ONNX Runtime's arithmetic, which decides the values that fall near a half.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise, normalise_all
from onnx2jax.core.context import Context
from onnx2jax.core.registry import MICROSOFT, op
from onnx2jax.core.tagged import Permuted, as_stored, channels_first, permuted, untagged
from onnx2jax.core.values import Array
from onnx2jax.core.windows import Ints
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.math import activations
from onnx2jax.ops.nn import pooling
from onnx2jax.ops.quantised.codes import (
    Codes,
    as_float,
    dequantised,
    divide,
    encode,
    in_steps,
    is_carried,
    single,
)


def _zero(zero_point: Array | None) -> Array:
    return jnp.float32(0) if zero_point is None else as_float(jnp, single(zero_point))


def _code_type(*likes: Array | None) -> np.dtype:
    """All codes and zero points of one of these operators have the same type."""
    return next(x.dtype for x in likes if x is not None and not is_carried(x))


def _quantised(y: Array, scale: Array, zero: Array | None, dtype: np.dtype, carried: int) -> Array:
    return encode(jnp, in_steps(jnp, y, single(scale)), _zero(zero), dtype, carried)


@op("QLinearAdd", domain=MICROSOFT, elementwise=True)
def qlinear_add(
    a: Codes,
    a_scale: Array,
    a_zero: Array | None,
    b: Codes,
    b_scale: Array,
    b_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    carried: int = 0,
) -> Array:
    a_ratio, b_ratio = (divide(jnp, single(scale), single(y_scale)) for scale in (a_scale, b_scale))
    fixed = _zero(y_zero) - (a_ratio * _zero(a_zero) + b_ratio * _zero(b_zero))
    y = as_float(jnp, a) * a_ratio + (as_float(jnp, b) * b_ratio + fixed)
    return encode(jnp, y, None, _code_type(y_zero, a_zero, b_zero, a, b), carried)


@op("QLinearMul", domain=MICROSOFT, elementwise=True)
def qlinear_mul(
    a: Codes,
    a_scale: Array,
    a_zero: Array | None,
    b: Codes,
    b_scale: Array,
    b_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    carried: int = 0,
) -> Array:
    steps = in_steps(jnp, dequantised(a, a_scale, a_zero) * dequantised(b, b_scale, b_zero), single(y_scale))
    return encode(jnp, steps + _zero(y_zero), None, _code_type(y_zero, a_zero, b_zero, a, b), carried)


@op("QLinearSigmoid", domain=MICROSOFT, elementwise=True)
def qlinear_sigmoid(
    x: Codes,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    carried: int = 0,
) -> Array:
    y = activations.sigmoid(dequantised(x, x_scale, x_zero))
    return _quantised(y, y_scale, y_zero, _code_type(y_zero, x_zero, x), carried)


@op("QLinearLeakyRelu", domain=MICROSOFT, elementwise=True)
def qlinear_leaky_relu(
    x: Codes,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    alpha: float = 0.01,
    carried: int = 0,
) -> Array:
    y = activations.leaky_relu(dequantised(x, x_scale, x_zero), alpha=alpha)
    return _quantised(y, y_scale, y_zero, _code_type(y_zero, x_zero, x), carried)


@op("QLinearWhere", domain=MICROSOFT, elementwise=True)
def qlinear_where(
    condition: Array,
    a: Codes,
    a_scale: Array,
    a_zero: Array,
    b: Codes,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    carried: int = 0,
) -> Array:
    y = jnp.where(condition, dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero))
    return _quantised(y, y_scale, y_zero, y_zero.dtype, carried)


@op("QLinearConcat", domain=MICROSOFT, accepts=(Permuted,))
def qlinear_concat(
    y_scale: Array, y_zero: Array, *triples: Codes | None, axis: int, carried: int = 0
) -> Array:
    if not triples or len(triples) % 3 or any(x is None for x in (*triples[::3], *triples[1::3])):
        raise InvalidModel("each input needs its scale and zero point")
    axes = as_stored(triples[0])[1]
    stored = [untagged(permuted(x, np.argsort(axes).tolist())) for x in triples[::3]]
    parts = list(map(dequantised, stored, triples[1::3], triples[2::3]))
    y = jnp.concatenate(parts, axes[normalise(axis, len(axes))])
    return permuted(_quantised(y, y_scale, y_zero, y_zero.dtype, carried), axes)


@op("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Codes,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array,
    *,
    opset: int,
    axis: int = -1,
    carried: int = 0,
) -> Array:
    axis = normalise(axis, x.ndim)
    shape = x.shape if opset >= 13 else (*x.shape[:axis], math.prod(x.shape[axis:]))
    y = activations.softmax(dequantised(x, x_scale, x_zero).reshape(shape), axis=axis).reshape(x.shape)
    steps_in_one = jnp.floor(divide(jnp, jnp.float32(1), single(y_scale)))
    return encode(jnp, y * steps_in_one, _zero(y_zero), y_zero.dtype, carried)


def _in_layout(y: Array, axes: Sequence[int], channels_last: int) -> Array:
    y = permuted(y, axes)
    return permuted(y, (0, *range(2, y.ndim), 1)) if channels_last else y


@op("QLinearAveragePool", domain=MICROSOFT, accepts=(Permuted,))
def qlinear_average_pool(
    ctx: Context,
    x: Codes,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
    carried: int = 0,
) -> Array:
    stored, axes = as_stored(channels_first(x) if channels_last else x)
    pooled = pooling.average_pool(
        ctx,
        permuted(dequantised(stored, x_scale, x_zero), axes),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    y, axes = as_stored(pooled)
    steps = in_steps(jnp, y, single(y_scale)) + _zero(y_zero)
    return _in_layout(encode(jnp, steps, None, _code_type(y_zero, x_zero, x), carried), axes, channels_last)


@op("QLinearReduceMean", domain=MICROSOFT)
def qlinear_reduce_mean(
    x: Codes,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
    carried: int = 0,
) -> Array:
    axes = normalise_all(axes, x.ndim)
    total = (as_float(jnp, x) - _zero(x_zero)).sum(axes, keepdims=bool(keepdims))
    count = jnp.asarray(math.prod(x.shape[axis] for axis in axes), np.float32)
    steps = total * divide(jnp, single(x_scale), single(y_scale) * count)
    return encode(jnp, steps, _zero(y_zero), _code_type(y_zero, x_zero, x), carried)


@op("QLinearGlobalAveragePool", domain=MICROSOFT, accepts=(Permuted,))
def qlinear_global_average_pool(
    x: Codes,
    x_scale: Array,
    x_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    channels_last: int = 0,
    carried: int = 0,
) -> Array:
    stored, axes = as_stored(channels_first(x) if channels_last else x)
    y = qlinear_reduce_mean(
        stored, x_scale, x_zero, y_scale, y_zero, axes=axes[2:], keepdims=1, carried=carried
    )
    return _in_layout(y, axes, channels_last)


@op("NhwcMaxPool", domain=MICROSOFT, accepts=(Permuted,))
def nhwc_max_pool(
    ctx: Context,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    geometry: Any = {"dilations": dilations, "pads": pads, "strides": strides}
    y = pooling.max_pool(
        ctx, channels_first(x), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, **geometry
    )[0]
    return _in_layout(*as_stored(y), channels_last=1)
