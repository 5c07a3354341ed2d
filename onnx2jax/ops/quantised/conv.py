"""Exact convolutions of 8-bit tensors, channels last, as products of their patches.

XLA has no fast integer convolution, and a float32 one rounds once its sums pass 2**24.
"""

import dataclasses
import math
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops import tagged
from onnx2jax.ops.quantised.codes import Codes, as_float, divide, encode, single
from onnx2jax.ops.quantised.matmul import (
    Matrix,
    offset,
    pack_matrix,
    real_matrix,
    signed,
    signed_product,
    summed_as_float,
)
from onnx2jax.ops.registry import MICROSOFT, op
from onnx2jax.ops.tagged import Permuted, untagged
from onnx2jax.ops.values import Array, Namespace, PackedBy
from onnx2jax.ops.windows import Ints, Window

# float32 holds a sum of this many products of centred codes exactly.
_EXACT_TERMS = 2**24 // 255**2


def pack_patch_matrix(xp: Namespace, w: Array) -> Matrix:
    """A row for each position and input channel, and a column for each output channel."""
    if w.ndim < 3:
        raise InvalidModel(f"a kernel cannot have the shape {list(w.shape)}")
    rows = xp.transpose(w, (*range(2, w.ndim), 1, 0)).reshape(math.prod(w.shape[1:]), w.shape[0])
    return dataclasses.replace(pack_matrix(xp, rows), shape=w.shape)


PackedKernel = Annotated[Matrix, PackedBy(pack_patch_matrix)]


def _patches(window: Window, group: int, x: Array, fill: Any) -> Array:
    """[batch, *positions, group, taps * channels of a group]."""
    taps = window.taps(x, range(1, x.ndim - 1), fill)
    return jnp.concatenate([tap.reshape(*tap.shape[:-1], group, x.shape[-1] // group) for tap in taps], -1)


def _grouped(patches: Array, rows: Array) -> Array:
    *positions, group, depth = patches.shape
    columns = rows.reshape(depth, group, -1)
    return jnp.einsum("...gk,kgm->...gm", patches, columns).reshape(*positions, rows.shape[1])


def _smooth(window: Window, group: int, x: Array, x_zero: Any, w: Matrix, w_zero: Any) -> Array:
    x, rows = as_float(jnp, x) - offset(x_zero, 0, np.float32), jnp.asarray(real_matrix(w, w_zero))
    if w.shape[1] > 1 or group == 1:
        return _grouped(_patches(window, group, x, 0), rows)
    x = x if w.shape[0] == group else jnp.repeat(x, w.shape[0] // group, -1)
    return sum(tap * rows[index] for index, tap in enumerate(window.taps(x, range(1, x.ndim - 1))))


def _exact(window: Window, group: int, x: Array, x_zero: Any, w: Matrix, w_zero: Any) -> Array:
    codes, shift = signed(x, x_zero)
    zero = offset(x_zero, shift)
    if group == 1:
        return signed_product(_patches(window, 1, codes, zero)[..., 0, :], zero, w, w_zero)
    if w.codes.shape[0] <= _EXACT_TERMS:
        return _smooth(window, group, x, x_zero, w, w_zero).astype(np.int32)
    patches = _patches(window, group, codes, zero).astype(np.int32) - zero
    return _grouped(patches, real_matrix(w, w_zero).astype(np.int32))


def _per_channel(parameter: Array | None, channels: int) -> Array | None:
    if parameter is not None and parameter.size != 1 and parameter.shape != (channels,):
        raise InvalidModel(f"{list(parameter.shape)} is not one item for each of {channels} output channels")
    return None if parameter is None else untagged(parameter).reshape(-1)


def _operands(
    x: Array, x_zero: Array | None, w: Matrix, w_zero: Array | None, group: int
) -> tuple[Array, Array | None, Matrix, Array | None]:
    if group < 1 or w.shape[0] % group:
        raise InvalidModel(f"a kernel of shape {list(w.shape)} does not fit {group} groups")
    if x.ndim != len(w.shape) or x.shape[-1] != w.shape[1] * group:
        raise InvalidInput(f"the input must have rank {len(w.shape)} and {w.shape[1] * group} channels")
    return x, None if x_zero is None else single(x_zero), w, _per_channel(w_zero, w.shape[0])


def _window(
    x: Array, w: Matrix, auto_pad: str, dilations: Ints, kernel_shape: Ints, pads: Ints, strides: Ints
) -> Window:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidModel(f"kernel_shape is {kernel_shape}, but the weights have {list(w.shape[2:])}")
    return Window.of(w.shape[2:], strides, dilations, pads).auto_padded(x.shape[1:-1], auto_pad)


@op("ConvInteger", accepts=(Permuted,))
def conv_integer(
    x: Codes,
    w: PackedKernel,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    carried: int = 0,
) -> Array:
    x = tagged.channels_last(x)
    window = _window(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    exact, smooth = partial(_exact, window, group), partial(_smooth, window, group)
    operands = _operands(x, x_zero, w, w_zero, group)
    return tagged.channels_first(
        summed_as_float(exact, smooth, None, *operands) if carried else exact(*operands)
    )


@op("QLinearConv", accepts=(Permuted,))
@op("QLinearConv", domain=MICROSOFT, accepts=(Permuted,))
def qlinear_conv(
    x: Codes,
    x_scale: Array,
    x_zero: Array,
    w: PackedKernel,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: int = 0,
    carried: int = 0,
) -> Array:
    x = untagged(x) if channels_last else tagged.channels_last(x)
    window = _window(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    exact, smooth = partial(_exact, window, group), partial(_smooth, window, group)
    sums = summed_as_float(
        exact, smooth, _per_channel(b, w.shape[0]), *_operands(x, x_zero, w, w_zero, group)
    )
    scale = divide(jnp, single(x_scale) * _per_channel(w_scale, w.shape[0]), single(y_scale))
    y = encode(jnp, sums * scale, single(y_zero), y_zero.dtype, carried)
    return y if channels_last else tagged.channels_first(y)
