"""Linear classifiers and regressors."""

from typing import Annotated

import numpy as np

from onnx2jax.core import ML, Array, Context, op
from onnx2jax.core.labels import by_row
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.scores import both_classes, predicted_labels, transformed
from onnx2jax.ops.ml.tables import Floats, Ints, Strings, floats, from_attributes, one_of


@tables.table
class Linear:
    weights: Array
    bias: Array


@tables.table
class LinearClasses:
    linear: Linear
    labels: tables.Items
    adds_second_class: bool = tables.fixed()


def columns(name: str, values: Floats, count: int) -> np.ndarray:
    """A matrix from a list that holds `count` vectors, one after another."""
    if count < 1 or not len(values) or len(values) % count:
        raise InvalidModel(f"its {len(values)} {name} do not make {count} vectors")
    return floats(values).reshape(count, -1).T


def features(ctx: Context, x: Array, weights: Array) -> Array:
    x = tables.as_rows(x).astype(ctx.settings.float_type)
    if x.shape[1] != weights.shape[0]:
        raise InvalidInput(f"it takes {weights.shape[0]} features, but the input has {x.shape[1]}")
    return x


def _regressor(*, coefficients: Floats, intercepts: Floats = (), targets: int = 1) -> Linear:
    weights = columns("coefficients", coefficients, targets)
    if len(intercepts) not in (0, targets):
        raise InvalidModel(f"it has {len(intercepts)} intercepts for {targets} targets")
    return Linear(weights, floats(intercepts or [0.0] * targets))


def _classifier(
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,  # says how the model was trained
) -> LinearClasses:
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = len(intercepts) or len(labels)
    if count > len(labels):
        raise InvalidModel(f"it has {count} intercepts for {len(labels)} classes")
    linear = _regressor(coefficients=coefficients, intercepts=intercepts, targets=count)
    adds_second_class = count == 1 and len(labels) == 2
    if count == 1 and not adds_second_class:
        labels = np.arange(2).astype(labels.dtype)
    return LinearClasses(linear, tables.as_items(labels), adds_second_class)


def _scores(ctx: Context, x: Array, linear: Linear) -> Array:
    linear = tables.at_precision(ctx, linear)
    return matmul(ctx, features(ctx, x, linear.weights), linear.weights) + linear.bias


@op("LinearRegressor", domain=ML, axes=by_row)
def linear_regressor(
    ctx: Context,
    x: Array,
    linear: Annotated[Linear, from_attributes(_regressor)],
    *,
    post_transform: str = "NONE",
) -> Array:
    return transformed(_scores(ctx, x, linear), post_transform)


@op("LinearClassifier", domain=ML, axes=by_row)
def linear_classifier(
    ctx: Context,
    x: Array,
    classes: Annotated[LinearClasses, from_attributes(_classifier)],
    *,
    post_transform: str = "NONE",
) -> list[Array | None]:
    scores = _scores(ctx, x, classes.linear)
    index = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0
    label = predicted_labels(ctx, classes.labels, index)
    if classes.adds_second_class:
        return [label, both_classes(scores, post_transform, is_probability=True)]
    return [label, transformed(scores, post_transform)]
