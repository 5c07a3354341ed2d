import jax
import numpy as np
import pytest

from tests.ops.ml.nodes import check_node, labels
from tests.support import assert_close, normal

X = normal(16, 3)


def values(count, seed=0):
    return normal(count, seed=seed).tolist()


def machine(classes, kernel="RBF", calibrated=False):
    sizes, pairs = [2, 1, 3, 2][:classes], classes * (classes - 1) // 2
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "vectors_per_class": sizes,
        "support_vectors": values(3 * sum(sizes)),
        "coefficients": values((classes - 1) * sum(sizes), 1),
        "rho": (normal(pairs) / 10).tolist(),
        "prob_a": values(pairs, 2) if calibrated else None,
        "prob_b": values(pairs, 3) if calibrated else None,
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_kernels(kernel):
    support = {"n_supports": 4, "support_vectors": values(12), "coefficients": values(4), "rho": [0.2]}
    check_node("SVMRegressor", X, kernel_type=kernel, kernel_params=[0.3, 0.5, 3.0], **support)


@pytest.mark.parametrize("options", [{}, {"one_class": 1}, {"post_transform": "LOGISTIC"}], ids=str)
def test_regressor_with_no_support_vectors(options):
    check_node("SVMRegressor", X, coefficients=values(3), rho=[0.2], kernel_params=[0.0] * 3, **options)


@pytest.mark.parametrize(
    ("classes", "calibrated", "transform"),
    [(2, False, "NONE"), (2, False, "LOGISTIC"), (2, True, "NONE"), (4, False, "SOFTMAX"), (4, True, "NONE")],
)
def test_classifier(classes, calibrated, transform):
    attributes = machine(classes, calibrated=calibrated) | labels(classes, text=False)
    check_node("SVMClassifier", X, 2, post_transform=transform, **attributes)


@pytest.mark.parametrize(("classes", "positive"), [(2, False), (2, True), (3, False)])
def test_classifier_with_no_support_vectors(classes, positive):
    weights = normal(3 * classes)
    attributes = {"coefficients": (abs(weights) if positive else weights).tolist(), "rho": [0.1]}
    check_node("SVMClassifier", X, 2, kernel_params=[0.0] * 3, **attributes, **labels(classes, text=False))


def test_probabilities_trace_and_differentiate():
    model = check_node("SVMClassifier", X, 2, **machine(3, calibrated=True), **labels(3, text=False))
    assert_close(list(jax.jit(model)(X)), list(model(X)))
    gradient = jax.grad(lambda x: model(x)[1][:, 0].sum())(X)
    assert np.isfinite(gradient).all() and gradient.any()


def test_distances_are_exact_far_from_the_origin():
    support = {"n_supports": 2, "support_vectors": (normal(6) + 1000).tolist(), "coefficients": [1.0, 2.0]}
    check_node(
        "SVMRegressor", X + 1000, kernel_type="RBF", kernel_params=[0.5, 0.0, 0.0], rho=[0.0], **support
    )
