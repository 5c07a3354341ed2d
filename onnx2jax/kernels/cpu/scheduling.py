"""Keeps weights quantised until they are needed.

XLA's CPU scheduler starts whatever depends on weights alone at once, so that a whole model would be
in float32 at the same time. A false dependency on the activation lets each layer reuse one buffer.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.registry import INTERNAL, op
from onnx2jax.core.tagged import PaddedTensor, Permuted, Tagged
from onnx2jax.core.values import Array
from onnx2jax.kernels.products import is_on_mesh


@jax.custom_batching.custom_vmap
def _zero_after(x: Array) -> Array:
    """XLA cannot fold a float times zero."""
    item = x[(0,) * x.ndim].astype(np.float32)
    return 0 * jnp.where(jnp.isfinite(item), item, 0)


@_zero_after.def_vmap
def _one_zero_for_the_batch(size: Any, batched: Any, x: Array) -> tuple[Array, bool]:
    return _zero_after(x) if x.size else jnp.float32(0), False


@op("After", domain=INTERNAL, accepts=(PaddedTensor, Permuted), axes="it only orders work")
def after(ctx: Context, scale: Array, activation: Array) -> Array:
    """`scale`, once `activation` has been computed."""
    x = activation.array if isinstance(activation, Tagged) else activation
    if ctx.settings.platform != "cpu" or is_on_mesh(x) or x.size == 0:
        return scale
    return scale + _zero_after(jax.lax.stop_gradient(x)).astype(scale.dtype)
