"""From a model's raw scores to its outputs: `post_transform`, and class labels."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context
from onnx2jax.kernels.exponentials import peak_of, shifted, softmax
from onnx2jax.ops.ml.tables import Items, choice, take


def _probit(p: Array) -> Array:
    """Winitzki's approximation, as in ONNX Runtime; it is off the true value by up to 2e-3 of it."""
    x, a = 2 * p - 1, 0.147
    log = jnp.log((1 - x) * (1 + x))
    middle = 2 / (3.14159 * a) + log / 2
    return math.sqrt(2) * jnp.sign(x) * jnp.sqrt(jnp.maximum(jnp.sqrt(middle**2 - log / a) - middle, 0))


def _softmax_zero(scores: Array) -> Array:
    """A softmax in which a score of zero stays zero."""
    powers = jnp.exp(shifted(jnp, scores, peak_of(jnp, scores, -1)))
    powers = jnp.where(jnp.abs(scores) > 1e-7, powers, scores * powers)
    return powers / powers.sum(-1, keepdims=True)


# In the order of their codes in TreeEnsemble.
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(scores: Array, post_transform: str) -> Array:
    """Of the transforms, ONNX Runtime applies only PROBIT to a single column."""
    transform = choice("post_transform", post_transform, TRANSFORMS)
    return transform(scores) if scores.shape[-1] > 1 or post_transform == "PROBIT" else scores


def both_classes(score: Array, post_transform: str, *, is_probability: bool) -> Array:
    """Two columns from the one that a binary classifier computes."""
    transform = choice("post_transform", post_transform, TRANSFORMS)
    if post_transform == "PROBIT":  # ONNX Runtime leaves the second column unset
        return transform(jnp.concatenate([score, 1 - score], -1))
    if is_probability and post_transform != "LOGISTIC":
        return jnp.concatenate([1 - score, score], -1)
    margins = jnp.concatenate([-score, score], -1)
    return transform(margins) if post_transform == "LOGISTIC" else margins


def predicted_labels(ctx: Context, labels: Items, index: Array) -> Array | None:
    """A classifier's first output. Text labels keep the node traceable as long as nothing reads them."""
    return take(ctx, labels, index.astype(jnp.int32)) if ctx.wants(0) else None
