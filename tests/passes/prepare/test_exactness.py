import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, graph, ints, normal

MULTIPLES = np.float32([41, 82, 164, 328]).reshape(1, 1, 4)
CONSTANTS = {"n": np.float32(41), "one": np.float32(1), "k": ints(4), "last": ints(-1)}


@pytest.mark.parametrize(
    "between",
    [
        "r = Relu(q)",
        "r = LeakyRelu(q)",
        "r = MaxPool<kernel_shape=[1]>(q)",
        "r = GlobalMaxPool(q)",
        "r, i = TopK(q, k)",
        'r = Resize<mode="nearest">(q, , twice)',
    ],
)
@pytest.mark.parametrize("step", ["y = Floor(r)", "y = Cast<to=7>(r)", "y = GreaterOrEqual(r, one)"])
def test_a_quotient_stays_whole_behind_other_operators(between, step):
    body = f"q = Div(x, n) {between} {step}"
    check(body, {"x": MULTIPLES}, twice=np.float32([1, 1, 2]), **CONSTANTS)


@pytest.mark.parametrize(
    "mean",
    [
        "ReduceMean(x, last)",
        "GlobalAveragePool(x)",
        "AveragePool<kernel_shape=[41]>(x)",
        f"Mean({', '.join(['x'] * 41)})",
    ],
    ids=lambda text: text[:10],
)
@pytest.mark.parametrize("reader", ["m = {} y = Floor(m)", "y = {}"])
def test_41_ones_average_to_one(mean, reader):
    model = onnx2jax.compile(graph(reader.format(mean), x="float[2,3,41]", **CONSTANTS))
    assert (np.asarray(model(np.ones((2, 3, 41), np.float32))) == 1).all()


def test_41_ones_average_to_one_along_a_padded_axis():
    proto = graph("c = Compress(x, keep) m = ReduceMean(c) y = Floor(m)", x="float[50]", keep="bool[50]")
    model = onnx2jax.compile(proto, bounds={"c": 50})
    assert jax.jit(model)(np.ones(50, np.float32), np.arange(50) < 41) == 1


@pytest.mark.parametrize(
    "body",
    ["p = Mul(x, x) s = Sub(p, p2) y = Sign(s)", "a = Add(x, big) s = Sub(a, big) y = Equal(s, x)"],
    ids=["fused multiply-add", "joined constants"],
)
def test_each_operator_rounds_before_a_step(body):
    x = normal(64)
    check(body, {"x": x, "p2": x * x}, big=np.float32(2**23))


def test_a_negative_zero_keeps_its_sign():
    check("p = Mul(x, n) q = Div(one, p) y = Sign(q)", {"x": np.float32([-0.0, 0.0])}, **CONSTANTS)


def test_exact_arithmetic_has_the_ordinary_derivative():
    body = "p = Mul(x, x) q = Div(p, n) c = Greater(q, one) y = Where(c, q, p)"
    model, x = onnx2jax.compile(graph(body, x="float[2]", **CONSTANTS)), np.float32([3, 41])
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.float32([6, 2]))
