import jax
import pytest

import onnx2jax
from tests.ops.ml.nodes import TRANSFORMS, check_node, labels, one_node
from tests.support import assert_close, normal

X = normal(12, 3)


def values(count, seed=0):
    return normal(count, seed=seed).tolist()


@pytest.mark.parametrize(("targets", "transform"), [(1, "LOGISTIC"), *((2, name) for name in TRANSFORMS)])
def test_linear_regressor(targets, transform):
    weights = {"coefficients": values(3 * targets), "intercepts": values(targets)}
    check_node("LinearRegressor", X, targets=targets, post_transform=transform, **weights)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize(("scores", "classes", "text"), [(1, 2, False), (2, 2, True), (3, 3, False)])
def test_linear_classifier(scores, classes, text, transform):
    weights = {"coefficients": values(3 * scores), "intercepts": values(scores)}
    check_node("LinearClassifier", X, 2, post_transform=transform, **weights, **labels(classes, text))


def test_a_lone_vector_is_a_batch_of_one():
    check_node("LinearRegressor", X[0], coefficients=values(3))


def test_the_gradient_of_a_linear_model_is_its_coefficients():
    model = onnx2jax.compile(one_node("LinearRegressor", {"x": X}, coefficients=values(3)))
    assert_close(jax.grad(lambda x: model(x).sum())(X)[0], normal(3))


def test_the_wrong_number_of_features_is_named():
    with pytest.raises(onnx2jax.InvalidInput, match="takes 4 features"):
        onnx2jax.compile(one_node("LinearRegressor", {"x": X}, coefficients=values(4)))(X)
