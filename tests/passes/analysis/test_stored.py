import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_matches, graph, ints, normal

X = normal(1, 1, 4, 4)
CAUSAL = np.tri(4, dtype=np.float32)


def floats(*values):
    return np.array(values, np.float32)


def params_of(body, **tensors):
    return set(assert_matches(graph(body, x="float[1,1,4,4]", **tensors), {"x": X}).params)


@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("y = Add(x, w)", normal(4)),
        ("y = Add(x, w)", np.zeros(4, np.float32)),
        ("y = Mul(x, w)", np.ones((4, 4), np.float32)),
        ("y = Mul(x, w)", floats(0.2014869)),
        ("y = MatMul(x, w)", CAUSAL),
        ("y = Conv(x, w)", np.ones((1, 1, 1, 1), np.float32)),
        ("y = PRelu(x, w)", floats(0.25)),
        ("s = Shape(w) t = Reshape(x, s) y = Add(t, w)", normal(16)),
    ],
)
def test_a_weight_is_a_param(body, w):
    assert params_of(body, w=w) == {"w"}


def test_the_bias_of_a_single_output_is_a_param_even_at_zero():
    assert params_of("t = MatMul(x, w) y = Add(t, b)", w=normal(4, 1), b=floats(0)) == {"w", "b"}


def test_a_weight_in_a_constant_node_is_a_param():
    assert params_of("w = Constant<value = float[4] {1, 2, 3, 4}>() y = Mul(x, w)") == {"w"}


@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("y = Mul(x, w)", np.float32(0.70710678)),
        ("y = Mul(x, w)", floats(0.5)),
        ("y = Add(x, w)", floats(1).reshape(1, 1, 1)),
        ("y = Add(x, w)", floats(2**-24)),
        ("y = Pow(x, w)", floats(2)),
        ("y = Div(x, w)", floats(1.4142135)),
        ("y = Resize(x, , w)", floats(1, 1, 2, 2)),
        ("y = Reshape(x, w)", ints(2, 8)),
        ("s = Cast<to=7>(w) y = Reshape(x, s)", floats(2, 8)),
        ("y = Neg(x)", normal(4)),
    ],
)
def test_literals_epsilons_and_shapes_are_not_params(body, w):
    assert params_of(body, w=w) == set()


@pytest.mark.parametrize(
    "mask",
    [
        np.where(CAUSAL, 0, -np.inf),
        np.where(CAUSAL, normal(4, 4), np.finfo(np.float32).min),
        np.where(CAUSAL, 0, -1e4),
        CAUSAL[None, None],
        1 - CAUSAL,
    ],
)
def test_a_mask_is_not_a_param(mask):
    assert params_of("t = Add(x, w) y = Softmax(t)", w=mask.astype(np.float32)) == set()


def test_a_large_mask_stays_out_of_the_program():
    mask = np.where(np.tri(128), 0, -np.inf).astype(np.float32)
    model = onnx2jax.compile(graph("y = Add(x, mask)", x="float[128,128]", mask=mask))
    (call,) = jax.make_jaxpr(model)(mask).eqns
    assert not model.params and len(call.invars) == 2
