"""Classification losses."""

import jax.numpy as jnp

from onnx2jax.core.context import Context
from onnx2jax.core.registry import op
from onnx2jax.core.rounding import quotient
from onnx2jax.core.values import Array
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.math.activations import log_softmax
from onnx2jax.ops.tensor.indexing import checked

_WHOLE_BATCH = "a loss may be summed or averaged over the whole batch"


@op("NegativeLogLikelihoodLoss", since=12, upcast=True, axes=_WHOLE_BATCH)
def negative_log_likelihood(
    ctx: Context,
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    if reduction not in ("none", "sum", "mean"):
        raise InvalidModel(f"there is no reduction {reduction!r}")
    if x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        raise InvalidInput("the labels must have the scores' shape, without the class axis")
    counted = jnp.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    labels = checked(jnp, ctx, jnp.where(counted, target, 0), x.shape[1])
    weights = jnp.where(counted, 1 if weight is None else jnp.take(weight, labels, mode="fill"), 0).astype(
        x.dtype
    )
    losses = weights * jnp.where(counted, -jnp.take_along_axis(x, labels[:, None], 1, mode="fill")[:, 0], 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else quotient(ctx, losses.sum(), weights.sum())


@op("SoftmaxCrossEntropyLoss", since=12, upcast=True, axes=_WHOLE_BATCH)
def softmax_cross_entropy(
    ctx: Context,
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Array]:
    logs = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(ctx, logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [loss, logs]
