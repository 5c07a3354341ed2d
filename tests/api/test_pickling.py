import copy
import io
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cloudpickle
import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal

X = normal(2, 64)


def network():
    body = "a = MatMul(x, w) b = Mul(a, k) h = Add(b, bias) y = Tanh(h)"
    return graph(body, x="float[n,64]", w=normal(64, 64), k=np.float32(2), bias=normal(64))


@pytest.mark.parametrize(
    "options", [{}, {"params": ["k"], "outputs": "h", "buckets": {"n": [4]}}, {"params": "learnt"}]
)
def test_a_pickle_has_the_options_and_each_weight_once_and_needs_no_file(options, tmp_path):
    onnx.save(network(), tmp_path / "a.onnx", save_as_external_data=True, location="weights")
    model = jax.tree.map(lambda w: w / 3, onnx2jax.compile(tmp_path / "a.onnx", **options))
    content = cloudpickle.dumps(model)
    (tmp_path / "weights").unlink()
    again = pickle.loads(content)

    assert len(content) < 1.2 * normal(64, 64).nbytes
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert again.to_onnx() == model.to_onnx()
    assert_close(again(X), model(X))


def test_a_pickle_names_one_function_of_ours_and_nothing_of_jax():
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(onnx2jax.compile(network())))).load()
    assert {pair for pair in named if not pair[0].startswith("numpy")} == {("onnx2jax", "_unpickle")}


def test_leaves_need_not_be_weights():
    model = onnx2jax.compile(network())
    assert pickle.loads(pickle.dumps(jax.tree.map(lambda w: w.ndim > 1, model))).params == {
        "w": True,
        "bias": False,
    }
    stacked = pickle.loads(pickle.dumps(jax.tree.map(lambda w: np.stack([w, -w]), model)))
    assert_close(jax.vmap(lambda m: m(X))(stacked)[0], model(X))


@pytest.mark.parametrize("platform", [None, "cpu"])
def test_it_takes_the_platform_of_the_machine_that_loads_it_unless_one_was_given(platform, monkeypatch):
    content = pickle.dumps(onnx2jax.compile(network(), platform=platform))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    there = onnx2jax.compile(network(), platform=platform)
    assert jax.tree.structure(pickle.loads(content)) == jax.tree.structure(there)


@pytest.mark.parametrize("make", [partial(onnx2jax.pulsify, axis="T", size=2), onnx2jax.stateful])
def test_a_stream_and_a_cell_are_copied_but_not_pickled(make):
    body, outputs = "h_out = Neg(h) y = Relu(x)", "float[T] y, float[4] h_out"
    made = make(onnx2jax.compile(graph(body, outputs, x="float[T]", h="float[4]")))
    assert repr(copy.deepcopy(made)) == repr(made)
    with pytest.raises(onnx2jax.Unsupported, match="Pickle the Model"):
        pickle.dumps(made)


def test_a_newer_format_is_refused():
    load, (version, content) = onnx2jax.compile(network()).__reduce__()
    with pytest.raises(onnx2jax.Unsupported, match="Upgrade onnx2jax"):
        load(version + 1, content)


def test_a_spawned_process_runs_it():
    model = onnx2jax.compile(network())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(operator.call, model, X).result(), model(X))
