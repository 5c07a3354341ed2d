"""Convolutions of quantised tensors."""

import dataclasses
import math
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import tagged
from onnx2jax.core.context import Context
from onnx2jax.core.forwarding import forwards
from onnx2jax.core.labels import leading
from onnx2jax.core.registry import INTERNAL, MICROSOFT, alias, op
from onnx2jax.core.tagged import Permutable, PermutableCodes, untagged
from onnx2jax.core.values import Array, Holds, Namespace, PackedBy
from onnx2jax.core.windows import Ints, Window
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.integer import Matrix, pack_codes, summed_as_float
from onnx2jax.kernels.integer_conv import exact_convolution, smooth_convolution
from onnx2jax.ops.quantised.codes import divide, encode, single


def pack_patch_matrix(xp: Namespace, w: Array) -> Matrix:
    """A row for each position and input channel, and a column for each output channel."""
    if w.ndim < 3:
        raise InvalidModel(f"a kernel cannot have the shape {list(w.shape)}")
    rows = xp.transpose(w, (*range(2, w.ndim), 1, 0)).reshape(math.prod(w.shape[1:]), w.shape[0])
    return dataclasses.replace(pack_codes(xp, rows), shape=w.shape)


PackedKernel = Annotated[Matrix, Holds.CODES, PackedBy(pack_patch_matrix)]


def _per_channel(parameter: Array | None, w: Matrix) -> Array:
    if parameter is not None and parameter.size != 1 and parameter.shape != w.shape[:1]:
        raise InvalidModel(
            f"{list(parameter.shape)} is not one item for each of {w.shape[0]} output channels"
        )
    return None if parameter is None else parameter.reshape(-1)


def _sums(
    ctx: Context,
    x: Array,
    x_zero: Array | None,
    w: Matrix,
    w_zero: Array | None,
    bias: Array | None,
    as_floats: int,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """The convolution of a channels-last tensor: in int32, or as differentiable floats with its bias."""
    if group < 1 or w.shape[0] % group:
        raise InvalidModel(f"a kernel of shape {list(w.shape)} does not fit {group} groups")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidModel(f"kernel_shape is {kernel_shape}, but the weights have {list(w.shape[2:])}")
    if x.ndim != len(w.shape) or x.shape[-1] != w.shape[1] * group:
        raise InvalidInput(f"the input must have rank {len(w.shape)} and {w.shape[1] * group} channels")
    window = Window.of(w.shape[2:], strides, dilations, pads).auto_padded(x.shape[1:-1], auto_pad)
    exact, smooth = partial(exact_convolution, ctx, window, group), partial(smooth_convolution, window, group)
    operands = x, None if x_zero is None else single(x_zero), w, _per_channel(w_zero, w)
    return summed_as_float(exact, smooth, _per_channel(bias, w), *operands) if as_floats else exact(*operands)


@op("ConvInteger", gives_codes=True, axes=leading(1))
@forwards(to=_sums)
def conv_integer(
    ctx: Context,
    x: PermutableCodes,
    w: PackedKernel,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    **geometry: Any,
) -> Permutable:
    y = _sums(ctx, tagged.channels_last(x), x_zero, w, w_zero, None, ctx.carried, **geometry)
    return tagged.channels_first(y)


@op("QLinearConv", gives_codes=True, axes=leading(1))
@forwards(to=_sums)
def qlinear_conv(
    ctx: Context,
    x: PermutableCodes,
    x_scale: Array,
    x_zero: Array,
    w: PackedKernel,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    b: Array | None = None,
    *,
    channels_last: int = 0,
    **geometry: Any,
) -> Permutable:
    x = untagged(x) if channels_last else tagged.channels_last(x)
    scale = divide(jnp, single(x_scale) * _per_channel(w_scale, w), single(y_scale))
    steps = _sums(ctx, x, x_zero, w, w_zero, b, True, **geometry) * scale
    y = encode(jnp, steps, single(y_zero), y_zero.dtype, ctx.carried)
    return y if channels_last else tagged.channels_first(y)


alias("QLinearConv", qlinear_conv, MICROSOFT)


@op("DequantisedConv", domain=INTERNAL, axes=leading(1), arithmetic="multiplies")
@forwards(to=_sums)
def dequantised_conv(
    ctx: Context,
    x: PermutableCodes,
    x_scale: Array,
    x_zero: Array,
    w: PackedKernel,
    w_scale: Array,
    w_zero: Array | None = None,
    b: Array | None = None,
    **geometry: Any,
) -> Permutable:
    """Conv, with the dequantisers of its input and its kernel fused in."""
    y = _sums(ctx, tagged.channels_last(x), x_zero, w, w_zero, None, True, **geometry)
    y = y * (single(x_scale) * _per_channel(w_scale, w))
    return tagged.channels_first(y if b is None else y + b)
