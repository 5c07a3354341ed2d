"""Exact convolutions of 8-bit tensors, channels last, as products of their patches.

XLA has no fast integer convolution, and a float32 one rounds once its sums pass 2**24.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.values import Array
from onnx2jax.core.windows import Window
from onnx2jax.kernels.integer import Matrix, offset, real_matrix, signed, signed_product
from onnx2jax.kernels.products import unfused
from onnx2jax.kernels.variants import Kernel

# float32 holds a sum of this many products of centred codes exactly.
_EXACT_TERMS = 2**24 // 255**2


def _patches(window: Window, group: int, x: Array, fill: Any) -> Array:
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
    return unfused(functools.partial(jnp.einsum, "...gk,kgm->...gm"), patches, columns).reshape(
        *positions, rows.shape[1]
    )


def smooth_convolution(window: Window, group: int, x: Array, x_zero: Any, w: Matrix, w_zero: Any) -> Array:
    x, rows = (
        jnp.asarray(x).astype(np.float32) - offset(x_zero, 0, np.float32),
        jnp.asarray(real_matrix(w, w_zero)),
    )
    if w.shape[1] > 1 or group == 1:
        return _grouped(_patches(window, group, x, 0), rows)
    x = x if w.shape[0] == group else jnp.repeat(x, w.shape[0] // group, -1)
    return sum(tap * rows[index] for index, tap in enumerate(window.taps(x, range(1, x.ndim - 1))))


@Kernel
def exact_convolution(
    ctx: Context, window: Window, group: int, x: Array, x_zero: Any, w: Matrix, w_zero: Any
) -> Array:
    codes, shift = signed(x, x_zero)
    zero = offset(x_zero, shift)
    if group == 1:
        return signed_product(_patches(window, 1, codes, zero)[..., 0, :], zero, w, w_zero)
    if w.codes.shape[0] <= _EXACT_TERMS:
        return smooth_convolution(window, group, x, x_zero, w, w_zero).astype(np.int32)
    patches = _patches(window, group, codes, zero).astype(np.int32) - zero
    return _grouped(patches, real_matrix(w, w_zero).astype(np.int32))
