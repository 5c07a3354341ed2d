import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import FLOATS, seeded
from tests.support import assert_close, check, graph, normal

_PARAMETERS = {
    "Celu": ["alpha"],
    "Elu": ["alpha"],
    "Gelu": [],
    "HardSigmoid": ["alpha", "beta"],
    "HardSwish": [],
    "LeakyRelu": ["alpha"],
    "Mish": [],
    "Relu": [],
    "Selu": ["alpha", "gamma"],
    "Shrink": ["bias", "lambd"],
    "Sigmoid": [],
    "Softplus": [],
    "Softsign": [],
    "ThresholdedRelu": ["alpha"],
}


@seeded
def test_activations_at_special_values(draw):
    kind = draw.choice(list(_PARAMETERS))
    attributes = {name: draw.sometimes(draw.uniform(0.1, 2)) for name in _PARAMETERS[kind]}
    draw.agrees(kind, draw.tensor([4, 6], "float32" if kind == "Celu" else FLOATS, special=0.7), **attributes)


@seeded
def test_prelu_broadcasts_its_slope(draw):
    x = draw.tensor(draw.shape(), FLOATS, special=0.3)
    draw.agrees("PRelu", x, draw.tensor(draw.broadcast_from(x.shape), x.dtype))


@seeded
def test_softmax_family_before_and_after_opset_13(draw):
    x = draw.tensor(draw.shape(2), FLOATS)
    kind = draw.one_of("Softmax", "LogSoftmax", "Hardmax")
    draw.agrees(kind, x, axis=draw.sometimes(draw.axis(x.ndim), 0.8), opset=draw.one_of(11, 13))


def test_defaults_are_the_specifications():
    check("a = Gelu(x) b = HardSigmoid(x) c = Selu(x) d = LeakyRelu(x)", {"x": 2 * normal(20)}, "a, b, c, d")


def test_exponentials_stay_finite_for_huge_scores():
    body = "a = Softmax(x) b = LogSoftmax(x) c = Softplus(x) d = Mish(x) e = ReduceLogSumExp(x)"
    check(body, {"x": np.float32([-300, 0.5, 300])}, "a, b, c, d, e")


def test_log_softmax_keeps_the_loss_of_a_confident_score():
    y = onnx2jax.compile(graph("y = LogSoftmax(x)", x="float[2]"))([25.0, 0.0])
    assert_close(y, np.float32([-np.exp(-25), -25]), atol=0)


@pytest.mark.parametrize("x", [[9.0, 0.0, -1.0], [2.0, 2.0, 1.5]], ids=["confident", "tied"])
def test_log_softmax_has_the_gradient_of_jaxs(x):
    model, x = onnx2jax.compile(graph("y = LogSoftmax(x)", x="float[3]")), np.float32(x)
    assert_close(jax.jit(jax.jacrev(model))(x), jax.jit(jax.jacrev(jax.nn.log_softmax))(x))


def test_tanh_gelu_is_accurate_in_its_tail():
    x = np.array([-6.0, -4.0, -1.0, 3.0])
    want = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    y = onnx2jax.compile(graph('y = Gelu<approximate="tanh">(x)', x="float[4]"))(x)
    assert_close(y, want.astype(np.float32), atol=0)
