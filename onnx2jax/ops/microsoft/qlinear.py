"""The QLinear family: float operators from codes to codes.

Each follows the order of ONNX Runtime's arithmetic, which decides the values that fall near a half.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, forwards, normalise, normalise_all, op
from onnx2jax.core.labels import Along, Axes, from_axis_on, leading, working_across
from onnx2jax.core.tagged import Permutable, PermutableCodes, as_stored, channels_first, permuted, untagged
from onnx2jax.core.values import Codes, Single
from onnx2jax.errors import InvalidModel, Unsupported
from onnx2jax.kernels.integer import is_carried
from onnx2jax.ops.math import activations
from onnx2jax.ops.nn import pooling
from onnx2jax.ops.quantised.codes import as_float, dequantised, divide, encode, in_steps, single
from onnx2jax.ops.tensor.shape import joining, reducing_given_axes

Zero = Single | None


def _zero(zero_point: Array | None) -> Array:
    return jnp.float32(0) if zero_point is None else as_float(jnp, single(zero_point))


def _code_type(*likes: Array | None) -> np.dtype:
    """All codes and zero points of one of these operators have the same type."""
    types = [x.dtype for x in likes if x is not None and not is_carried(x)]
    if not types:
        raise Unsupported("after a quantiser, only a zero point tells int8 from uint8; give it one")
    return types[0]


def _quantised(y: Array, scale: Array, zero: Array | None, dtype: np.dtype, carried: int) -> Array:
    return encode(jnp, in_steps(jnp, y, single(scale)), _zero(zero), dtype, carried)


@op("QLinearAdd", domain=MICROSOFT, elementwise=True, gives_codes=True)
def qlinear_add(
    ctx: Context,
    a: Codes,
    a_scale: Single,
    a_zero: Zero,
    b: Codes,
    b_scale: Single,
    b_zero: Zero,
    y_scale: Single,
    y_zero: Zero = None,
) -> Array:
    a_ratio, b_ratio = (divide(jnp, single(scale), single(y_scale)) for scale in (a_scale, b_scale))
    fixed = _zero(y_zero) - (a_ratio * _zero(a_zero) + b_ratio * _zero(b_zero))
    y = as_float(jnp, a) * a_ratio + (as_float(jnp, b) * b_ratio + fixed)
    return encode(jnp, y, None, _code_type(y_zero, a_zero, b_zero, a, b), ctx.carried)


@op("QLinearMul", domain=MICROSOFT, elementwise=True, gives_codes=True)
def qlinear_mul(
    ctx: Context,
    a: Codes,
    a_scale: Single,
    a_zero: Zero,
    b: Codes,
    b_scale: Single,
    b_zero: Zero,
    y_scale: Single,
    y_zero: Zero = None,
) -> Array:
    steps = in_steps(jnp, dequantised(a, a_scale, a_zero) * dequantised(b, b_scale, b_zero), single(y_scale))
    return encode(jnp, steps + _zero(y_zero), None, _code_type(y_zero, a_zero, b_zero, a, b), ctx.carried)


@op("QLinearSigmoid", domain=MICROSOFT, elementwise=True, gives_codes=True)
def qlinear_sigmoid(
    ctx: Context, x: Codes, x_scale: Single, x_zero: Zero, y_scale: Single, y_zero: Zero = None
) -> Array:
    y = activations.sigmoid(dequantised(x, x_scale, x_zero))
    return _quantised(y, y_scale, y_zero, _code_type(y_zero, x_zero, x), ctx.carried)


@op("QLinearLeakyRelu", domain=MICROSOFT, elementwise=True, gives_codes=True)
def qlinear_leaky_relu(
    ctx: Context,
    x: Codes,
    x_scale: Single,
    x_zero: Zero,
    y_scale: Single,
    y_zero: Zero = None,
    *,
    alpha: float = 0.01,
) -> Array:
    y = activations.leaky_relu(dequantised(x, x_scale, x_zero), alpha=alpha)
    return _quantised(y, y_scale, y_zero, _code_type(y_zero, x_zero, x), ctx.carried)


@op("QLinearWhere", domain=MICROSOFT, elementwise=True, gives_codes=True)
def qlinear_where(
    ctx: Context,
    condition: Array,
    a: Codes,
    a_scale: Single,
    a_zero: Single,
    b: Codes,
    b_scale: Single,
    b_zero: Single,
    y_scale: Single,
    y_zero: Single,
) -> Array:
    y = jnp.where(condition, dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero))
    return _quantised(y, y_scale, y_zero, y_zero.dtype, ctx.carried)


@op(
    "QLinearConcat",
    domain=MICROSOFT,
    gives_codes=True,
    axes=lambda call: joining(call, range(2, len(call.args), 3)),
)
def qlinear_concat(
    ctx: Context, y_scale: Single, y_zero: Single, *triples: PermutableCodes | None, axis: int
) -> Permutable:
    inputs = [x for x in triples[::3] if x is not None]
    scales = [untagged(x) for x in triples[1::3] if x is not None]
    if not triples or not len(triples) == 3 * len(inputs) == 3 * len(scales):
        raise InvalidModel("each input needs its scale and zero point")
    axes = as_stored(inputs[0])[1]
    stored = [untagged(permuted(x, np.argsort(axes).tolist())) for x in inputs]
    parts = list(map(dequantised, stored, scales, [untagged(zero) for zero in triples[2::3]]))
    y = jnp.concatenate(parts, axes[normalise(axis, len(axes))])
    return permuted(_quantised(y, y_scale, y_zero, y_zero.dtype, ctx.carried), axes)


def _softmax_axes(call: Call) -> Axes | None:
    return Along()(call) if call.get("opset") >= 13 else from_axis_on()(call)


def _pool_axes(call: Call) -> Axes | None:
    first = 1 if call.get("channels_last") else 2
    return working_across(call, range(first, first + call.rank("x") - 2))


@op("QLinearSoftmax", domain=MICROSOFT, gives_codes=True, axes=_softmax_axes)
def qlinear_softmax(
    ctx: Context,
    x: Codes,
    x_scale: Single,
    x_zero: Zero,
    y_scale: Single,
    y_zero: Single,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    softmax = activations.softmax if opset >= 13 else activations.softmax_before_opset_13
    scores = dequantised(x, x_scale, x_zero)
    if ctx.real_mask is not None:  # finite, so that a row of nothing but padding has a gradient too
        scores = jnp.where(ctx.real_mask, scores, jnp.finfo(scores.dtype).min)
    y = softmax(scores, axis=axis)
    steps_in_one = jnp.floor(divide(jnp, jnp.float32(1), single(y_scale)))
    return encode(jnp, y * steps_in_one, _zero(y_zero), y_zero.dtype, ctx.carried)


def _in_layout(y: Permutable, channels_last: int) -> Permutable:
    return permuted(y, (0, *range(2, y.ndim), 1)) if channels_last else y


@op("QLinearAveragePool", domain=MICROSOFT, gives_codes=True, axes=_pool_axes)
@forwards(to=pooling.average_pool)
def qlinear_average_pool(
    ctx: Context,
    x: PermutableCodes,
    x_scale: Single,
    x_zero: Zero,
    y_scale: Single,
    y_zero: Zero = None,
    *,
    channels_last: int = 0,
    **geometry: Any,
) -> Permutable:
    stored, axes = as_stored(channels_first(x) if channels_last else x)
    real = permuted(dequantised(stored, x_scale, x_zero), axes)
    y, axes = as_stored(pooling.average_pool(ctx, real, **geometry))
    steps = in_steps(jnp, y, single(y_scale)) + _zero(y_zero)
    y = encode(jnp, steps, None, _code_type(y_zero, x_zero, stored), ctx.carried)
    return _in_layout(permuted(y, axes), channels_last)


@op("QLinearReduceMean", domain=MICROSOFT, gives_codes=True, axes=reducing_given_axes)
def qlinear_reduce_mean(
    ctx: Context,
    x: Codes,
    x_scale: Single,
    x_zero: Zero,
    y_scale: Single,
    y_zero: Zero = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Array:
    axes = normalise_all(axes, x.ndim)
    total = jnp.sum(as_float(jnp, x) - _zero(x_zero), axes, keepdims=bool(keepdims))
    count = jnp.asarray(ctx.true_size("count", math.prod(x.shape[axis] for axis in axes)), np.float32)
    steps = total * divide(jnp, single(x_scale), single(y_scale) * count)
    return encode(jnp, steps, _zero(y_zero), _code_type(y_zero, x_zero, x), ctx.carried)


@op("QLinearGlobalAveragePool", domain=MICROSOFT, gives_codes=True, axes=_pool_axes)
def qlinear_global_average_pool(
    ctx: Context,
    x: PermutableCodes,
    x_scale: Single,
    x_zero: Single,
    y_scale: Single,
    y_zero: Single,
    *,
    channels_last: int = 0,
) -> Permutable:
    stored, axes = as_stored(channels_first(x) if channels_last else x)
    y = qlinear_reduce_mean(ctx, stored, x_scale, x_zero, y_scale, y_zero, axes=axes[2:], keepdims=1)
    return _in_layout(permuted(y, axes), channels_last)


@op("NhwcMaxPool", domain=MICROSOFT, axes=leading(1), selects=("x",))
@forwards(to=pooling.PoolGeometry)
def nhwc_max_pool(ctx: Context, x: Permutable, **geometry: Any) -> Permutable:
    return _in_layout(pooling.max_pool(ctx, channels_first(x), **geometry)[0], channels_last=1)
