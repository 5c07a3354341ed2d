import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onnx2jax
from tests.networks import IMAGE, NETWORKS, conv_net, dense
from tests.support import assert_close, graph, normal, reference

X = normal(8, 4)
TARGET = np.tanh(X @ normal(4, 2, seed=1))


def error(y):
    return jnp.mean((y - TARGET) ** 2)


@pytest.mark.parametrize("name", NETWORKS)
def test_derivatives_to_packed_weights_are_onnx_runtimes_slopes(name):
    build, x = NETWORKS[name]
    model = onnx2jax.compile(build())
    direction = jax.tree.map(lambda w: jnp.asarray(normal(*w.shape, seed=9)), model)

    def moved(step):
        return jax.tree.map(lambda w, d: w + step * d, model, direction)

    def loss(step):
        return jnp.sin(moved(step)(x)).sum()

    def measured(step):
        return np.sin(reference(moved(step).to_onnx(), {"x": x})[0]).sum(dtype=float)

    h, derivatives = 4e-3, (jax.jacfwd(loss), jax.grad(loss), jax.grad(jax.grad(loss)))
    forward, reverse, second = jax.jit(lambda step: [f(step) for f in derivatives])(0.0)
    np.testing.assert_allclose([forward, reverse], (measured(h) - measured(-h)) / (2 * h), rtol=2e-2)
    np.testing.assert_allclose(second, (measured(h) - 2 * measured(0) + measured(-h)) / h**2, rtol=5e-2)


def test_vmap_batches_a_file_fixed_at_batch_one():
    got = jax.vmap(onnx2jax.compile(conv_net(batch=1)))(IMAGE[:, None])
    assert_close([got[:, 0]], reference(conv_net(), {"x": IMAGE}))


@pytest.mark.parametrize("name", NETWORKS)
def test_vmap_over_weights_runs_an_ensemble(name):
    build, x = NETWORKS[name]
    model = onnx2jax.compile(build())
    members = [model, jax.tree.map(lambda w: w / 2, model)]
    got = jax.vmap(lambda member: member(x))(jax.tree.map(lambda *ws: np.stack(ws), *members))
    assert_close(list(got), [reference(member.to_onnx(), {"x": x})[0] for member in members])


def test_vmap_over_one_weight_leaves_the_others_shared():
    model, means = onnx2jax.compile(conv_net()), normal(2, 4)
    got = jax.vmap(lambda mean: model.apply(model.params | {"mean": mean}, IMAGE))(means)
    assert_close(list(got), [model.apply(model.params | {"mean": mean}, IMAGE) for mean in means])


def test_checkpoint_keeps_the_gradient():
    model = onnx2jax.compile(dense())

    def loss(model):
        return error(model(X))

    plain, saved = (jax.tree.leaves(jax.grad(f)(model)) for f in (loss, jax.checkpoint(loss)))
    assert_close(saved, plain)


def test_eval_shape_takes_abstract_inputs_and_weights():
    model, x = onnx2jax.compile(conv_net()), jax.ShapeDtypeStruct((10**6, 2, 6, 6), np.float32)
    abstract = jax.eval_shape(lambda: model)
    for y in (jax.eval_shape(model, x), jax.eval_shape(lambda m, x: m(x), abstract, x)):
        assert (y.shape, y.dtype) == ((10**6, 2), np.float32)


def test_a_model_can_be_the_state_of_a_scan():
    def step(model, _):
        loss, gradient = jax.value_and_grad(lambda m: error(m(X)))(model)
        return jax.tree.map(lambda w, g: w - 0.5 * g, model, gradient), loss

    _, losses = jax.lax.scan(step, onnx2jax.compile(dense()), length=200)
    assert losses[-1] < losses[0] / 4


def test_a_callers_strict_options_do_not_reach_the_operators():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(lambda m, x: m(x))(onnx2jax.compile(conv_net()), IMAGE)
    assert_close([got], reference(conv_net(), {"x": IMAGE}))


def test_optax_trains_a_model_and_freezes_by_name():
    model = original = onnx2jax.compile(dense())
    frozen = jax.tree.map_with_path(lambda path, _: path[0].key == "b", model)
    # optax would call a mask that is callable, as a Model is.
    optimiser = optax.chain(optax.adamw(0.1), optax.masked(optax.set_to_zero(), lambda _: frozen))

    @jax.jit
    def step(model, state):
        updates, state = optimiser.update(jax.grad(lambda m: error(m(X)))(model), state, model)
        return optax.apply_updates(model, updates), state

    state = optimiser.init(model)
    for _ in range(50):
        model, state = step(model, state)

    assert error(model(X)) < error(original(X)) / 2
    np.testing.assert_array_equal(model.params["b"], original.params["b"])
    assert_close([model(X)], reference(model.to_onnx(), {"x": X}))


def test_a_model_is_a_field_of_an_equinox_module(tmp_path):
    class Network(eqx.Module):
        body: onnx2jax.Model
        gain: jax.Array

        def __call__(self, x):
            return self.gain * self.body(x)

    @eqx.filter_jit
    def step(network):
        gradient = eqx.filter_grad(lambda network: error(network(X)))(network)
        return eqx.apply_updates(network, jax.tree.map(lambda g: -0.5 * g, gradient))

    network = original = Network(onnx2jax.compile(dense()), jnp.ones(()))
    for _ in range(50):
        network = step(network)
    eqx.tree_serialise_leaves(tmp_path / "network.eqx", network)

    assert error(network(X)) < error(original(X)) / 2 and "Model" in repr(network)
    assert not np.allclose(network.body.params["w"], original.body.params["w"])
    assert_close(eqx.tree_deserialise_leaves(tmp_path / "network.eqx", original)(X), network(X))


@pytest.mark.filterwarnings("ignore::onnx2jax.PrecisionWarning")
@pytest.mark.parametrize(("kind", "shape"), [("Mul", (3,)), ("MatMul", (3, 3))])
def test_float64_arrays_outlive_x64(kind, shape):
    proto = graph(f"y = {kind}(x, w)", x="double[1,3]", w=normal(*shape).astype(float))
    with jax.enable_x64(True):
        model, x = onnx2jax.compile(proto), jnp.asarray(normal(1, 3), float)
        want = jax.device_get(jax.grad(lambda m, x: m(x).sum(), (0, 1))(model, x))
    narrow = normal(1, 3)

    assert_close([model(x)], reference(proto, {"x": np.asarray(x)}), rtol=1e-12, atol=0)
    np.testing.assert_allclose(jax.grad(lambda x: model(x).sum())(narrow), want[1], 1e-5)
    slopes = jax.jit(jax.grad(lambda m: m(narrow).sum()))(model)
    np.testing.assert_allclose(slopes.params["w"], want[0].params["w"], 1e-5)
