import copy
import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, ints, normal, reference

X = normal(3)


@pytest.fixture(scope="module")
def model():
    return onnx2jax.compile(graph("z = Neg(x) a = Abs(x)", "z, a", x="float[3]"))


def test_outputs_unpack_and_index_by_position_or_name(model):
    z, a = outputs = model(X)
    assert isinstance(outputs, onnx2jax.Outputs) and isinstance(outputs, tuple)
    assert outputs["z"] is outputs[0] is z and outputs["a"] is outputs[-1] is dict(outputs)["a"] is a
    with pytest.raises(KeyError, match="there are 'z', 'a'"):
        outputs["y"]


@pytest.mark.parametrize(
    "through",
    [jax.jit(lambda y: y), jax.device_get, copy.deepcopy, lambda y: pickle.loads(pickle.dumps(y))],
)
def test_outputs_keep_their_names_and_order(model, through):
    outputs = through(model(X))
    assert_close([outputs["z"], outputs[1]], [-X, abs(X)])


def test_outputs_survive_a_serialised_export(model):
    exported = jax.export.deserialize(jax.export.export(jax.jit(model))(X).serialize())
    assert_close(exported.call(X)["z"], -X)


def test_an_output_that_is_a_weight_has_a_gradient():
    model = onnx2jax.compile(graph("y = Neg(x)", "y, w", x="float[3]", w=normal(2)))
    gradient = jax.grad(lambda m: (m(X)["w"] ** 2).sum())(model)
    assert_close(gradient.params["w"], 2 * normal(2))


def test_a_folded_output_past_32_bits_is_exact_in_a_plain_call():
    proto = graph("s = Shape(x) y = Add(s, k)", x="float[N]", k=ints(2**31 - 4))
    model = onnx2jax.compile(proto)

    for length, dtype in [(3, np.int32), (5, np.int64), (5, np.int64), (6, np.int64)]:
        y = model(normal(length))
        assert (y.dtype, y.tolist()) == (dtype, reference(proto, {"x": normal(length)})[0].tolist())
