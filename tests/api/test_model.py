import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.runtime.packer import Packer
from tests.networks import IMAGE, conv_net, dense
from tests.support import assert_close, graph, normal, reference

X = normal(3, 4)


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], Packer.__call__
    monkeypatch.setattr(
        Packer, "__call__", lambda *args, **options: calls.append(1) or pack(*args, **options)
    )
    return calls


@pytest.fixture
def traces():
    """Counts how often the operator `local.Count` is traced."""
    seen = []
    onnx2jax.register_op("Count", domain="local")(lambda x: seen.append(1) or x)
    return seen


def halved(model):
    return {name: x / 2 for name, x in model.params.items()}


def test_signature_and_metadata_are_the_files():
    proto = dense()
    onnx.helper.set_model_props(proto, {"author": "someone"})
    model = onnx2jax.compile(proto)

    assert (model.inputs["x"].dtype, model.inputs["x"].shape) == (np.float32, ("batch", 4))
    assert model.outputs["y"].shape == ("batch", 2)
    assert model.metadata == {"author": "someone"}


def test_printing_shows_the_signature_and_parameter_count():
    text = str(onnx2jax.compile(dense()))
    assert "10 parameters" in text and "x: float32[batch, 4]" in text and "y: float32[batch, 2]" in text


def test_printing_escapes_control_characters():
    proto = dense()
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "x\x1b[2J"
    assert "\x1b" not in repr(onnx2jax.compile(proto))


@pytest.mark.parametrize("option", [{"platform": "gpu"}, {"precision": "half"}])
def test_an_unknown_option_lists_the_choices(option):
    with pytest.raises(onnx2jax.InvalidInput, match="must be one of"):
        onnx2jax.compile(dense(), **option)


def test_run_keeps_the_graphs_output_order_under_jit():
    model = onnx2jax.compile(graph("z = Neg(x) a = Abs(x)", "z, a", x="float[3,4]"))
    assert list(model.run({"x": X})) == list(jax.jit(model.run)({"x": X})) == ["z", "a"]


def test_cutting_the_graph_keeps_only_the_params_in_between():
    model = onnx2jax.compile(dense(), inputs="t", outputs="y")
    assert (list(model.inputs), list(model.params)) == (["t"], ["b"])
    assert_close(model(normal(3, 2)), np.tanh(normal(3, 2) + normal(2)))


def test_random_operators_are_pure_and_follow_the_key():
    model = onnx2jax.compile(graph("y = RandomNormalLike(x)", x="float[3,4]"))
    first, second = (model(X, rng=jax.random.key(seed)) for seed in (1, 2))

    assert_close(model(X), model(X))
    assert not np.allclose(first, second)
    assert_close(model.run({"x": X}, rng=jax.random.PRNGKey(1))["y"], first)
    assert_close(model.apply({}, X, rng=jax.random.key(2)), second)
    for wrong in (7, jax.random.split(jax.random.key(0))):
        with pytest.raises(onnx2jax.InvalidInput, match="one JAX random key"):
            model(X, rng=wrong)


def test_inputs_may_be_named_like_the_methods_parameters():
    proto = graph("y = Sum(rng, self, params)", rng="float[3,4]", self="float[3,4]", params="float[3,4]")
    assert_close(onnx2jax.compile(proto).apply({}, rng=X, self=X, params=X), 3 * X)


def test_a_registered_operator_takes_attributes_and_is_differentiable():
    @onnx2jax.register_op("Scaled", domain="local")
    def scaled(x, *, by=1.0):
        return by * x, -x

    model = onnx2jax.compile(graph("y, z = local.Scaled<by=3.0>(x)", "y, z", x="float[3,4]"))

    assert_close(list(model(X)), [3 * X, -X])
    assert_close(jax.grad(lambda x: model(x)["y"].sum())(X), np.full_like(X, 3))


def test_no_rewrite_takes_a_registered_operator_for_the_built_in_one():
    onnx2jax.register_op("MatMul")(lambda a, b: a * b)
    w, v = normal(3, 4, seed=1), normal(3, 4, seed=2)
    body = "a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b)"

    assert_close(onnx2jax.compile(graph(body, x="float[3,4]", w=w, v=v))(X), X * w + X * v)


def test_the_leaves_are_the_params_in_onnx_layout():
    proto = conv_net()
    model = onnx2jax.compile(proto)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}

    assert [path[0].key for path, _ in jax.tree.leaves_with_path(model)] == list(model.params) == list(stored)
    assert_close(jax.tree.leaves(model), list(stored.values()))


def test_new_weights_never_meet_an_old_packed_copy():
    model = onnx2jax.compile(conv_net())
    before = model(IMAGE)
    (want,) = reference(model.with_params(halved(model)).to_onnx(), {"x": IMAGE})

    assert not np.allclose(before, want)
    assert_close(model.with_params(halved(model))(IMAGE), want)
    assert_close(model.apply(halved(model), IMAGE), want)
    assert_close(jax.tree.map(lambda x: x / 2, model)(IMAGE), want)
    assert_close(jax.jit(model.apply)(halved(model), IMAGE), want)
    assert_close(model.apply(model.params, IMAGE), before)


def test_new_weights_do_not_trace_again(traces):
    model = onnx2jax.compile(graph("t = MatMul(x, w) y = local.Count(t)", x="float[3,4]", w=normal(4, 2)))
    model(X)
    model.with_params(halved(model))(X)
    model.apply({"w": np.ones((4, 2))}, jnp.asarray(X))
    assert len(traces) == 1


def test_weights_are_packed_once(packings):
    model = onnx2jax.compile(conv_net())
    params = halved(model)
    for _ in range(3):
        model(IMAGE), model.apply(model.params, IMAGE), model.apply(params, IMAGE)
    assert len(packings) == 2


def test_models_that_are_dropped_free_their_weights():
    def live():
        gc.collect()
        return len(jax.live_arrays())

    original = model = onnx2jax.compile(conv_net())
    counts = []
    for _ in range(4):
        model = model.with_params(halved(model))
        original.apply(model.params, IMAGE), model(IMAGE)
        counts.append(live())
    assert counts[-1] == counts[1]


def test_wrong_params_are_all_listed():
    model = onnx2jax.compile(conv_net())
    params = model.params | {"extra": X, "mean": normal(7), "var": None, "scale": np.ones(4, int)}
    del params["kernel"]
    listing = r"missing: 'kernel'.*unknown: 'extra'.*floats: 'scale', 'var'.*mean: \[7\], expected \[4\]"
    with pytest.raises(onnx2jax.InvalidInput, match=listing):
        model.with_params(params)
    with pytest.raises(onnx2jax.InvalidInput, match="dict by name"):
        model.apply(IMAGE)


def test_leaves_that_tree_map_spoiled_are_refused_when_used():
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), onnx2jax.compile(dense()))
    with pytest.raises(onnx2jax.InvalidInput, match="wrong shape"):
        stacked(X)


def test_params_are_cast_to_the_files_type():
    model = onnx2jax.compile(dense())
    other = model.with_params({"w": np.ones((4, 2)), "b": jnp.ones(2, jnp.bfloat16)})
    assert {x.dtype for x in other.params.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None])[0]])
def test_a_first_call_under_a_transformation_leaks_no_tracer(transform):
    model = onnx2jax.compile(conv_net())
    with jax.checking_leaks():
        first = transform(model)(IMAGE)
    assert_close([first, model(IMAGE)], 2 * reference(conv_net(), {"x": IMAGE}))


def test_writing_to_an_array_after_with_params_changes_nothing():
    model, w = onnx2jax.compile(dense()), np.ones((4, 2), np.float32)
    other = model.with_params(model.params | {"w": w})
    w[:] = 0
    assert_close(other(X), np.tanh(X @ np.ones((4, 2), np.float32) + normal(2)))


def test_writable_leaves_are_read_on_every_call():
    model = jax.tree.map(np.array, onnx2jax.compile(dense()))
    model(X)
    model.params["w"][:] = 0
    assert_close(model(X), np.tanh(np.tile(normal(2), (3, 1))))


def test_donating_a_model_leaves_its_file_alone(tmp_path):
    proto, path = graph("y = MatMul(x, w)", x="float[3,4]", w=normal(4, 512)), tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights")
    model = onnx2jax.compile(path)
    model(X)
    double = jax.jit(lambda m: jax.tree.map(lambda x: 2 * x, m), donate_argnums=0)

    assert_close(double(double(model))(X), 4 * X @ normal(4, 512))
    assert (tmp_path / "weights").read_bytes() == normal(4, 512).tobytes()


def test_threads_share_a_model_from_its_first_call():
    model = onnx2jax.compile(dense())
    batches = [normal(1 + seed % 3, 4, seed=seed) for seed in range(24)]

    def call(x):
        return model(x) if len(x) == 1 else model.apply({"w": normal(4, 2), "b": jnp.asarray(x[0, :2])}, x)

    with ThreadPoolExecutor(6) as pool:
        for x, y in zip(batches, pool.map(call, batches), strict=True):
            assert_close(y, np.tanh(x @ normal(4, 2) + (normal(2) if len(x) == 1 else x[0, :2])))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_the_same_tree_and_answers(duplicate):
    model = onnx2jax.compile(dense())
    want = model(X)
    assert jax.tree.structure(duplicate(model)) == jax.tree.structure(model)
    assert_close(duplicate(model)(X), want)


def test_a_model_runs_where_its_params_are():
    model, second = onnx2jax.compile(conv_net()), jax.devices()[-1]
    y = jax.device_put(model, second)(IMAGE)
    assert y.devices() == {second}
    assert_close(y, model(IMAGE))
