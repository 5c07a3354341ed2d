import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal

GRADIENT = "ai.onnx.preview.training.Gradient"


def test_gradient_is_taken_at_the_values_that_the_node_is_given():
    body = f"""p = Mul(a, w) c = Mul(p, b) y = {GRADIENT}<xs=["a"], zs=["b"], y="c">(a, other)"""
    w, a, b, other = normal(4, 3)
    model = onnx2jax.compile(graph(body, "y, c", a="float[3]", b="float[3]", other="float[3]", w=w))
    assert_close(list(model(a, b, other)), [w * other, a * w * b])


def test_gradient_starts_at_inner_tensors_and_nests():
    body = f"""h = Add(x, x) c = Sin(h)
        first = {GRADIENT}<xs=["h"], y="c">(h) second = {GRADIENT}<xs=["x"], y="first">(x)"""
    x = normal(3)
    model = onnx2jax.compile(graph(body, "first, second", x="float[3]"))
    assert_close(list(model(x)), [np.cos(2 * x), -2 * np.sin(2 * x)])


def test_gradient_of_an_unknown_tensor_is_refused():
    with pytest.raises(onnx2jax.InvalidModel, match="no tensor 'missing'"):
        onnx2jax.compile(graph(f'y = {GRADIENT}<xs=["x"], y="missing">(x)', x="float[3]"))


@pytest.mark.parametrize("outputs", ["y", "y, mask"])
def test_a_dropout_at_inference_leaves_no_randomness_in_the_program(outputs):
    stored = {"ratio": np.float32(0.5), "training": False}
    model = onnx2jax.compile(graph("y, mask = Dropout(x, ratio, training)", outputs, x="float[3]", **stored))
    assert "random" not in str(jax.make_jaxpr(model)(normal(3)))


def chained(step, count):
    """Each step has the gradient of the one before it."""
    slope = "g{j} = " + GRADIENT + '<xs=["x"], y="t{i}">(x) '
    steps = " ".join((slope + step).format(i=i, j=i + 1) for i in range(count))
    return graph(f"t0 = Sin(x) {steps}", f"t{count}", x="float[3]")


def test_a_fourth_derivative():
    assert_close(onnx2jax.compile(chained("t{j} = Identity(g{j})", 4))(normal(3)), np.sin(normal(3)))


@pytest.mark.parametrize(
    ("step", "count", "says"),
    [
        ("t{j} = Add(t{i}, g{j})", 40, "differentiate one another"),
        ("t{j} = Sin(t{i})", 500, "nodes that Gradient"),
    ],
)
def test_gradient_nodes_that_multiply_are_refused(step, count, says):
    with pytest.raises(onnx2jax.Unsupported, match=f"past the limit on .*{says}"):
        onnx2jax.compile(chained(step, count))


def test_a_gradient_is_that_of_the_numbers_that_were_drawn():
    body = 'n = RandomNormalLike(x) y = Mul(x, n) g = ai.onnx.preview.training.Gradient<xs=["x"], y="y">(x)'
    y, slope = onnx2jax.compile(graph(body, "y, g", x="float[5]"))(np.ones(5, np.float32))
    assert_close(slope, y)
