"""Normalisation about the mean, where E[x * x] - E[x] ** 2 would cancel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context
from onnx2jax.core.rounding import divide_items
from onnx2jax.kernels.variants import Kernel


def moments(x: Array, axes: Sequence[int], real: Array | None = None) -> tuple[Array, Array]:
    """The mean of equal items is exact, since a tiny deviation would magnify its last bit.

    `real` has the rank of `x`, and is False where that has zeros for padding.
    """
    axes = tuple(axes)
    if real is None:
        mean = divide_items(x.sum(axes, keepdims=True), math.prod(x.shape[axis] for axis in axes))
        return mean, jnp.square(x - mean).mean(axes, keepdims=True)
    repeats = math.prod(x.shape[axis] for axis in axes if real.shape[axis] == 1)
    count = jnp.maximum(real.sum(axes, keepdims=True) * repeats, 1).astype(x.dtype)
    mean = divide_items(x.sum(axes, keepdims=True), count)
    return mean, jnp.where(real, jnp.square(x - mean), 0).sum(axes, keepdims=True) / count


@Kernel
def normalise_layer(
    ctx: Context, x: Array, axes: Sequence[int], scale: Array, bias: Array | None, epsilon: float
) -> Array:
    mean, variance = moments(x, axes, ctx.real_mask)
    y = (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale
    return y if bias is None else y + bias
