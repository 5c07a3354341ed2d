"""Convolutions of quantised tensors."""

import dataclasses
import math
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import INTERNAL, MICROSOFT, Array, Context, Namespace, alias, forwards, op, tagged
from onnx2jax.core.labels import leading
from onnx2jax.core.tagged import Permutable, PermutableCodes
from onnx2jax.core.values import Holds, PackedBy
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels import integer
from onnx2jax.kernels.integer import Matrix
from onnx2jax.ops.nn.conv import Geometry
from onnx2jax.ops.quantised.codes import divide, encode, single


def pack_patch_matrix(xp: Namespace, ctx: Context, w: Array, *, group: int = 1) -> Matrix:
    """A row for each position and input channel, and a column for each output channel."""
    if w.ndim < 3:
        raise InvalidModel(f"a kernel cannot have the shape {list(w.shape)}")
    rows = xp.transpose(w, (*range(2, w.ndim), 1, 0)).reshape(math.prod(w.shape[1:]), w.shape[0])
    ctx = dataclasses.replace(ctx, is_portable=group != 1)  # no native kernel reads groups of codes
    return dataclasses.replace(integer.pack_codes(xp, ctx, rows), shape=w.shape)


PackedKernel = Annotated[Matrix, Holds.CODES, PackedBy(pack_patch_matrix)]


def _per_channel(parameter: Array, w: Matrix) -> Array:
    if parameter.size != 1 and parameter.shape != w.shape[:1]:
        raise InvalidModel(f"{list(parameter.shape)} is not one item for each of {w.shape[0]} outputs")
    return parameter.reshape(-1)


def _sums(
    ctx: Context,
    x: Permutable,
    x_zero: Array | None,
    w: Matrix,
    w_zero: Array | None,
    geometry: Geometry,
    bias: Array | None = None,
    *,
    as_floats: bool = True,
) -> Array:
    """The convolution, channels last: as differentiable floats with its bias, or in int32."""
    window = geometry.window(x.shape, w.shape)
    w_zero, bias = (None if term is None else _per_channel(term, w) for term in (w_zero, bias))
    operands = tagged.channels_last(x), None if x_zero is None else single(x_zero), w, w_zero
    exact = partial(integer.exact_convolution, ctx, window, geometry.group)
    smooth = partial(integer.smooth_convolution, window, geometry.group)
    return integer.summed_as_float(exact, smooth, bias, *operands) if as_floats else exact(*operands)


@op("ConvInteger", gives_codes=True, axes=leading(1))
@forwards(to=Geometry)
def conv_integer(
    ctx: Context,
    x: PermutableCodes,
    w: PackedKernel,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    **geometry: Any,
) -> Permutable:
    y = _sums(ctx, x, x_zero, w, w_zero, Geometry(**geometry), as_floats=ctx.carried)
    return tagged.channels_first(y)


@op("QLinearConv", gives_codes=True, axes=leading(1))
@forwards(to=Geometry)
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
    x = tagged.channels_first(x) if channels_last else x
    scale = divide(jnp, single(x_scale) * _per_channel(w_scale, w), single(y_scale))
    steps = _sums(ctx, x, x_zero, w, w_zero, Geometry(**geometry), b) * scale
    y = encode(jnp, steps, single(y_zero), y_zero.dtype, ctx.carried)
    return y if channels_last else tagged.channels_first(y)


alias("QLinearConv", qlinear_conv, MICROSOFT)


@op("DequantisedConv", domain=INTERNAL, axes=leading(1), arithmetic="multiplies")
@forwards(to=Geometry)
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
    y = _sums(ctx, x, x_zero, w, w_zero, Geometry(**geometry))
    y = y * (single(x_scale) * _per_channel(w_scale, w))
    return tagged.channels_first(y if b is None else y + b)
