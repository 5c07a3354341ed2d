"""Training: one step of an optimiser, Gradient, and the classification losses."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context, Subgraph, forwards, op
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.rounding import quotient
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.math.activations import log_softmax
from onnx2jax.ops.math.arithmetic import root
from onnx2jax.ops.tensor.indexing import checked

TRAINING = "ai.onnx.preview.training"
_WHOLE_BATCH = "a loss may be summed or averaged over the whole batch"


def _each_tensor(update: Callable[..., Sequence[Array]], inputs: Sequence[Array], kinds: int) -> list[Array]:
    """Inputs and outputs are listed by kind: all the tensors, then all their gradients, and so on."""
    count, extra = divmod(len(inputs), kinds)
    if extra or not count:
        raise InvalidModel(f"each optimised tensor needs {kinds} inputs")
    results = [[y.astype(inputs[i].dtype) for y in update(*inputs[i::count])] for i in range(count)]
    return [y for kind in zip(*results, strict=True) for y in kind]


@op("Adagrad", domain=TRAINING, axes="it updates whole weights")
def adagrad(
    rate: Array,
    step: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Array]:
    rate = rate / (1 + step.astype(rate.dtype) * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> list[Array]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return [x - rate * gradient / (root(squares) + epsilon), squares]

    return _each_tensor(update, inputs, 3)


@op("Adam", domain=TRAINING, axes="it updates whole weights")
def adam(
    rate: Array,
    step: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Array]:
    steps = jnp.maximum(step, 1).astype(rate.dtype)
    rate = jnp.where(step > 0, rate * jnp.sqrt(1 - beta**steps) / (1 - alpha**steps), rate)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> list[Array]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return [(1 - norm_coefficient_post) * (x - rate * mean / (root(squares) + epsilon)), mean, squares]

    return _each_tensor(update, inputs, 4)


@op("Momentum", domain=TRAINING, axes="it updates whole weights")
def momentum(
    rate: Array, step: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Array]:
    if mode not in ("standard", "nesterov"):
        raise InvalidModel(f"mode must be standard or nesterov, not {mode!r}")

    def update(x: Array, gradient: Array, velocity: Array) -> list[Array]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + jnp.where(step > 0, beta * gradient, gradient)
        return [x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity]

    return _each_tensor(update, inputs, 3)


@op("Gradient", domain=TRAINING, axes=RUNS_A_GRAPH)
def gradient(
    *inputs: Array, xs: Sequence[str], y: str, body: Subgraph, zs: Sequence[str] = ()
) -> list[Array]:
    """`body` is not ONNX's: a pass cuts it out of the graph, from `xs` and `zs` to `y`."""

    def total(*variables: Array) -> Array:
        return traced(untagged(body(*variables, *inputs[len(xs) :])[0])).sum()

    return list(jax.grad(total, tuple(range(len(xs))))(*inputs[: len(xs)]))


@op("NegativeLogLikelihoodLoss", since=12, upcast=True, axes=_WHOLE_BATCH, untrained=("weight",))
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
    weights = 1 if weight is None else jnp.take(weight, labels, mode="fill")
    weights = jnp.where(counted, weights, 0).astype(x.dtype)
    losses = weights * jnp.where(counted, -jnp.take_along_axis(x, labels[:, None], 1, mode="fill")[:, 0], 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else quotient(ctx, losses.sum(), weights.sum())


@op("SoftmaxCrossEntropyLoss", since=12, upcast=True, axes=_WHOLE_BATCH, untrained=("weights",))
@forwards(to=negative_log_likelihood)
def softmax_cross_entropy(
    ctx: Context, scores: Array, labels: Array, weights: Array | None = None, **options: Any
) -> list[Array]:
    logs = log_softmax(scores, axis=1)
    return [negative_log_likelihood(ctx, logs, labels, weights, **options), logs]
