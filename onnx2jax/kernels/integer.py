"""Exact products and convolutions of 8-bit tensors.

XLA's only fast integer kernel is int8 by int8. So uint8 codes are shifted by 128, and the zero
points are taken out of the product afterwards, through sums of rows and columns.

A convolution is a product of channels-last patches: XLA has no fast integer one, and a float32 one rounds
once its sums pass 2**24.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context, Namespace, Window
from onnx2jax.core.derivatives import differentiated_as
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels.products import is_on_mesh, unfused
from onnx2jax.kernels.variants import Kernel

# float32 holds a sum of this many products of centred codes exactly.
_EXACT_TERMS = 2**24 // 255**2


def is_carried(codes: Array) -> bool:
    return bool(codes.dtype == np.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Codes less `shift`, as int8, with the sum of each column. Other types than 8-bit stay as they are.

    `shape` is that of the tensor in the ONNX file.
    """

    codes: Tensor
    sums: Array | None
    shift: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.shift else self.codes.dtype


def is_byte(codes: Tensor) -> bool:
    return codes.dtype in (np.int8, np.uint8)


@Kernel
def span_with_zero(ctx: Context, x: Array) -> Array:
    """The least and the greatest of zero and all the items. A NaN makes both NaN."""
    return jnp.stack([x.min(initial=0), x.max(initial=0)])


@Kernel
def laid_out_codes(ctx: Context, codes: Array) -> Tensor:
    """int8 weights, stored as `signed_product` reads them fastest."""
    return codes


def pack_codes(xp: Namespace, ctx: Context, b: Array) -> Matrix:
    columns = b[:, None] if b.ndim == 1 else b
    if not is_byte(b):
        return Matrix(columns, None, 0, b.shape)
    codes, shift = _signed(columns, None)
    return Matrix(laid_out_codes(ctx, codes), xp.sum(codes, -2, np.int32, keepdims=True), int(shift), b.shape)


def _signed(codes: Array, zero_point: Array | None) -> tuple[Array, Array | int]:
    """8-bit codes, carried or not, as int8, and what was subtracted to make them so."""
    like = zero_point if is_carried(codes) else codes
    if like is None:
        shift: Array | int = jnp.where(jnp.any(codes > 127), 128, 0).astype(np.int32)
    elif is_byte(like) and (zero_point is None or zero_point.dtype == like.dtype):
        shift = 128 if like.dtype == np.uint8 else 0
    else:
        raise InvalidModel("a tensor and its zero point must both be int8 or both be uint8")
    if is_carried(codes):
        return (codes.astype(np.int32) - shift).astype(np.int8), shift
    return ((codes ^ np.uint8(128)).view(np.int8) if shift else codes), shift


def _offset(zero_point: Array | None, shift: Array | int, dtype: DTypeLike = np.int32) -> Array:
    """The zero point of shifted codes."""
    return jnp.asarray(-shift, dtype) + (0 if zero_point is None else zero_point.astype(dtype))


@Kernel
def signed_product(ctx: Context, a: Array, codes: Tensor, sums: Array) -> Array:
    """Of two int8 tensors, in int32. `sums` are those of the columns of `codes`."""
    if codes.ndim > 2 or is_on_mesh(a):
        return jnp.matmul(a, untagged(codes), preferred_element_type=np.int32)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])  # the fast kernels are of rank 2
    y = jnp.matmul(rows, untagged(codes), preferred_element_type=np.int32)
    return y.reshape(*a.shape[:-1], codes.shape[1])


def _offset_product(ctx: Context, a: Array, a_offset: Array, b: Matrix, b_zero: Array | None) -> Array:
    """`(a - a_offset) @ (b - b_zero)` in int32, for an int8 `a` of rank 2 or more."""
    codes, shift = _signed(untagged(b.codes), b_zero) if b.sums is None else (b.codes, b.shift)
    sums = untagged(codes).sum(-2, np.int32, keepdims=True) if b.sums is None else b.sums
    raw = signed_product(ctx, a, codes, sums)
    row_sums = a.sum(-1, np.int32, keepdims=True) - a.shape[-1] * a_offset
    return raw - a_offset * sums - _offset(b_zero, shift) * row_sums


def _centred(codes: Tensor, zero_point: Array | None, shift: int = 0) -> jax.Array:
    return jnp.asarray(untagged(codes)).astype(np.float32) - _offset(zero_point, shift, np.float32)


@Kernel
def exact_product(ctx: Context, a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    codes, shift = _signed(a, a_zero)
    return _offset_product(ctx, codes, _offset(a_zero, shift), b, b_zero)


def smooth_product(a: Array, a_zero: Array | None, b: Matrix, b_zero: Array | None) -> Array:
    return unfused(jnp.matmul, _centred(a, a_zero), _centred(b.codes, b_zero, b.shift))


def summed_as_float(
    exact: Callable[..., Array], smooth: Callable[..., Array], bias: Array | None, *operands: object
) -> Array:
    """An exact int32 result plus its bias, rounded once to float32, with the derivative of `smooth`."""

    def rounded(bias: Array, *operands: object) -> Array:
        return (exact(*operands) + bias.astype(np.int32)).astype(np.float32)

    def unrounded(bias: Array, *operands: object) -> Array:
        return smooth(*operands) + bias.astype(np.float32)

    return differentiated_as(rounded, unrounded, jnp.int32(0) if bias is None else bias, *operands)


def _patches(window: Window, group: int, x: Array, fill: Array | int) -> Array:
    """[batch, *positions, group, taps * channels of a group]."""
    taps, channels = math.prod(window.kernel), x.shape[-1] // group
    x = window.padded(x, range(1, x.ndim - 1), fill)
    for axis in reversed(range(len(window.kernel))):  # an axis at a time takes fewer, longer copies
        line = Window.of([window.kernel[axis]], [window.strides[axis]], [window.dilations[axis]])
        x = jnp.concatenate(list(line.taps(x, [1 + axis])), -1)
    by_group = x.reshape(*x.shape[:-1], taps, group, channels).swapaxes(-2, -3)
    return by_group.reshape(*x.shape[:-1], group, taps * channels)


def _grouped(patches: Array, rows: Array) -> Array:
    *positions, group, depth = patches.shape
    columns = rows.reshape(depth, group, rows.shape[1] // group)
    y = unfused(functools.partial(jnp.einsum, "...gk,kgm->...gm"), patches, columns)
    return y.reshape(*positions, rows.shape[1])


def smooth_convolution(
    window: Window, group: int, x: Array, x_zero: Array | None, w: Matrix, w_zero: Array | None
) -> Array:
    x, rows = _centred(x, x_zero), _centred(w.codes, w_zero, w.shift)
    if w.shape[1] > 1 or group == 1:
        return _grouped(_patches(window, group, x, 0), rows)
    x = x if w.shape[0] == group else jnp.repeat(x, w.shape[0] // group, -1)
    terms = (tap * rows[index] for index, tap in enumerate(window.taps(x, range(1, x.ndim - 1))))
    return functools.reduce(jnp.add, terms)


@Kernel
def exact_convolution(
    ctx: Context, window: Window, group: int, x: Array, x_zero: Array | None, w: Matrix, w_zero: Array | None
) -> Array:
    codes, shift = _signed(x, x_zero)
    zero = _offset(x_zero, shift)
    if group == 1:
        return _offset_product(ctx, _patches(window, 1, codes, zero)[..., 0, :], zero, w, w_zero)
    if w.codes.shape[0] <= _EXACT_TERMS:
        return smooth_convolution(window, group, x, x_zero, w, w_zero).astype(np.int32)
    patches = _patches(window, group, codes, zero).astype(np.int32) - zero
    return _grouped(patches, _centred(w.codes, w_zero, w.shift).astype(np.int32))
