import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onnx2jax
from tests.networks import dense
from tests.support import assert_close, normal, reference

X = normal(8, 4)
TARGET = np.tanh(X @ normal(4, 2, seed=1))


@pytest.fixture
def nnx():
    """Flax lags behind JAX's releases. If it fails to import, that must not stop the collection of tests."""
    from flax import nnx

    return nnx


def error(y):
    return jnp.mean((y - TARGET) ** 2)


def test_a_model_is_a_field_of_a_flax_module(nnx):
    class Network(nnx.Module):
        def __init__(self, body):
            self.body = nnx.data(jax.tree.map(nnx.Param, body))

        def __call__(self, x):
            return self.body(x)

    @nnx.jit
    def step(network, optimiser):
        optimiser.update(network, nnx.grad(lambda network: error(network(X)))(network))

    network = Network(onnx2jax.compile(dense()))
    before, optimiser = error(network(X)), nnx.Optimizer(network, optax.adam(0.1), wrt=nnx.Param)
    for _ in range(50):
        step(network, optimiser)

    assert error(network(X)) < before / 2
    assert_close([network(X)], reference(network.body.to_onnx(), {"x": X}))


def test_a_model_is_a_frozen_field_of_a_flax_module(nnx):
    class Network(nnx.Module):
        def __init__(self, body):
            self.body, self.head = nnx.data(body), nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    network = Network(onnx2jax.compile(dense()))
    gradient = nnx.jit(nnx.grad(lambda network: error(network.head(network.body(X)))))(network)
    assert list(gradient) == ["head"]
