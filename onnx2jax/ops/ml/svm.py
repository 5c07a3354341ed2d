"""Support vector machines, in libsvm's layout."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import ML, Array, Context, flow, op
from onnx2jax.core.labels import by_row
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.linear import columns, features
from onnx2jax.ops.ml.scores import TRANSFORMS, both_classes, predicted_labels, transformed
from onnx2jax.ops.ml.tables import Floats, Ints, Strings, choice, floats, from_attributes, one_of

_KERNELS = dict.fromkeys(("LINEAR", "POLY", "RBF", "SIGMOID"))


@tables.table
class Machine:
    """Its scores are `kernel(x, vectors) @ coefficients + rho`, or with no vectors `x @ coefficients + rho`.

    A classifier with vectors has `class_sizes[c]` of them for class c, and one score per pair of classes.
    """

    vectors: Array | None
    coefficients: Array
    rho: Array
    calibration: Array | None = None
    class_sizes: tuple[int, ...] = tables.fixed(())
    has_negative_weights: bool = tables.fixed(False)


def _leading(name: str, values: Floats, count: int) -> np.ndarray:
    if len(values) < count:
        raise InvalidModel(f"it needs {count} values in {name}, but has {len(values)}")
    return floats(values[:count])


def _regressor(
    *, coefficients: Floats, rho: Floats, support_vectors: Floats = (), n_supports: int = 0
) -> Machine:
    shift = _leading("rho", rho, 1)
    if n_supports <= 0:
        return Machine(None, columns("coefficients", coefficients, 1), shift)
    vectors = columns("support_vectors", support_vectors, n_supports)
    return Machine(vectors, _leading("coefficients", coefficients, n_supports)[:, None], shift)


def _classifier(
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
) -> tuple[Machine, tables.Items]:
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        weights, shift = columns("coefficients", coefficients, classes), _leading("rho", rho, 1)
        calibration, is_signed = floats(prob_a) if prob_a else None, bool((weights < 0).any())
        return Machine(None, weights, shift, calibration, (), is_signed), tables.as_items(labels)
    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise InvalidModel(f"vectors_per_class does not fit its {classes} classes")
    pairs = classes * (classes - 1) // 2
    calibration = None
    if prob_a or prob_b:
        calibration = np.stack([_leading("prob_a", prob_a, pairs), _leading("prob_b", prob_b, pairs)])
    vectors, shifts = columns("support_vectors", support_vectors, count), _leading("rho", rho, pairs)
    weights = _leading("coefficients", coefficients, (classes - 1) * count).reshape(-1, count).T
    return Machine(vectors, weights, shifts, calibration, tuple(vectors_per_class)), tables.as_items(labels)


def _kernel(ctx: Context, x: Array, machine: Machine, kernel_type: str, kernel_params: Floats) -> Array:
    choice("kernel_type", kernel_type, _KERNELS)
    if machine.vectors is None:
        return features(ctx, x, machine.coefficients)
    gamma, offset, degree = _leading("kernel_params", kernel_params or [0.0] * 3, 3).tolist()
    x = features(ctx, x, machine.vectors)
    if kernel_type == "RBF":
        return jnp.exp(-gamma * _squared_distances(x, machine.vectors))
    products = matmul(ctx, x, machine.vectors)
    if kernel_type == "POLY":
        return (gamma * products + offset) ** (int(degree) if degree.is_integer() else degree)
    return jnp.tanh(gamma * products + offset) if kernel_type == "SIGMOID" else products


@jax.jit
def _squared_distances(x: Array, vectors: Array) -> Array:
    """By differences: a matrix product would cancel to noise for features far from zero."""
    return jnp.square(x[:, :, None] - vectors).sum(1)


@op("SVMRegressor", domain=ML, axes=by_row)
def svm_regressor(
    ctx: Context,
    x: Array,
    machine: Annotated[Machine, from_attributes(_regressor)],
    *,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Array:
    choice("post_transform", post_transform, TRANSFORMS)  # ONNX Runtime applies none of them here
    machine = tables.at_precision(ctx, machine)
    kernels = _kernel(ctx, x, machine, kernel_type, kernel_params)
    scores = matmul(ctx, kernels, machine.coefficients) + machine.rho
    return jnp.where(scores > 0, 1, -1).astype(scores.dtype) if one_class else scores


@op("SVMClassifier", domain=ML, axes=by_row)
def svm_classifier(
    ctx: Context,
    x: Array,
    classifier: Annotated[tuple[Machine, tables.Items], from_attributes(_classifier)],
    *,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> list[Array | None]:
    machine, labels = tables.at_precision(ctx, classifier)
    kernels = _kernel(ctx, x, machine, kernel_type, kernel_params)
    if machine.vectors is None:
        scores = matmul(ctx, kernels, machine.coefficients) + machine.rho
        index = scores.argmax(1)
        if scores.shape[1] == 2 and machine.calibration is None:  # as in ONNX Runtime
            best = scores.max(1)
            index = jnp.where(best > 0 if machine.has_negative_weights else best >= 0.5, 1, index)
        return [predicted_labels(ctx, labels, index), transformed(scores, post_transform)]
    classes = len(machine.class_sizes)
    first, second = np.triu_indices(classes, 1)
    scores = _contests(ctx, kernels, machine)
    winners = jnp.where(scores > 0, first, second)
    label = predicted_labels(ctx, labels, (winners[..., None] == np.arange(classes)).sum(1).argmax(1))
    if machine.calibration is not None:
        slope, shift = machine.calibration
        wins = jnp.clip(jax.nn.sigmoid(-(scores * slope + shift)), 1e-7, 1 - 1e-7)
        pairwise = jnp.zeros((wins.shape[0], classes, classes), wins.dtype)
        scores = _coupled(pairwise.at[:, first, second].set(wins).at[:, second, first].set(1 - wins))
    elif classes == 2:
        return [label, both_classes(scores, post_transform, is_probability=post_transform != "NONE")]
    return [label, transformed(scores, post_transform)]


def _contests(ctx: Context, kernels: Array, machine: Machine) -> Array:
    """The score of each pair of classes. A vector has one coefficient for every class but its own."""
    edges = np.cumsum(machine.class_sizes)[:-1]
    by_class = zip(jnp.split(kernels, edges, 1), jnp.split(machine.coefficients, edges), strict=True)
    against = jnp.stack([matmul(ctx, own, coefficients) for own, coefficients in by_class], 1)
    first, second = np.triu_indices(len(machine.class_sizes), 1)
    return against[:, first, second - 1] + against[:, second, first] + machine.rho


@jax.jit
def _coupled(pairwise: Array) -> Array:
    """Class probabilities from pairwise ones: Wu, Lin and Weng's second method, stopping as libsvm does."""
    classes = pairwise.shape[1]
    q = jnp.eye(classes, dtype=pairwise.dtype) * jnp.square(pairwise).sum(1)[:, None] - pairwise * pairwise.mT

    def slopes(p: Array) -> Array:
        qp = (q * p[:, None]).sum(2)
        return qp - (p * qp).sum(1, keepdims=True)

    def update(index: Array, p: jax.Array) -> Array:
        change = -slopes(p)[:, index] / q[:, index, index]
        return p.at[:, index].add(change) / (1 + change[:, None])

    def sweep(_: Array, p: Array) -> Array:
        unsettled = jnp.abs(slopes(p)).max(1, keepdims=True) >= 0.005 / classes
        return flow.cond(
            unsettled.any(),
            lambda: jnp.where(unsettled, flow.fori_loop(0, classes, update, p), p),
            lambda: p,
        )

    # A fixed count, so that reverse mode works; a sweep costs little once every row has settled.
    return flow.fori_loop(0, 100, sweep, jnp.full(pairwise.shape[:2], 1 / classes, pairwise.dtype))
