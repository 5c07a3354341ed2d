import re

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.files import fingerprint
from tests.support import assert_close, graph, ints, normal

X = normal(2, 4)


def network(slope=0.1, branch="Neg", called="Abs", **changed):
    body = f"""a = MatMul(x, w) b = Mul(a, k) c = Gather<axis=1>(b, order) h = LeakyRelu<alpha={slope}>(c)
        d = If<then_branch = t () => (r) {{ r = {branch}(h) }},
            else_branch = e () => (s) {{ s = Exp(h) }}>(flag)
        e = local.F(d) y = MatMul(e, v)"""
    function = f'<domain: "local", opset_import: ["": 21]> F (p) => (q) {{ q = {called}(p) }}'
    stored = {"w": normal(4, 4), "v": normal(4, 2), "k": np.float32(2), "order": ints(3, 2, 1, 0)}
    return graph(body, functions=function, x="float[n,4]", flag=np.array(True), **stored | changed)


def structure(source, **options):
    return jax.tree.structure(onnx2jax.compile(source, **options))


def test_other_params_make_an_equal_pytree_that_shares_a_program():
    first, second = onnx2jax.compile(network()), onnx2jax.compile(network(w=normal(4, 4, seed=1)))
    run = jax.jit(lambda model: (model(X), model))
    run(first)
    y, returned = run(second)

    assert run._cache_size() == 1
    assert_close(y, second(X))
    assert returned.to_onnx() == second.to_onnx()


@pytest.mark.parametrize(
    "change",
    [{"slope": 0.2}, {"branch": "Sin"}, {"called": "Cos"}, {"k": np.float32(3)}, {"order": ints(0, 1, 2, 3)}],
)
def test_all_that_is_no_leaf_counts(change):
    assert structure(network(**change)) != structure(network())


@pytest.mark.parametrize("options", [{"params": ["w"]}, {"outputs": "h"}])
def test_frozen_and_unread_weights_count(options):
    assert structure(network(v=normal(4, 2, seed=1)), **options) != structure(network(), **options)


def test_the_error_of_a_mismatch_shows_which_part_differs():
    models = [onnx2jax.compile(network(v=normal(4, 2, seed=seed)), params=["w"]) for seed in (0, 1)]
    with pytest.raises(ValueError, match="fixed tensors") as error:
        jax.tree.map(np.add, *models)
    graphs, tensors = zip(*re.findall(r"graph (\w+), fixed tensors (\w+)", str(error.value)), strict=True)
    assert (len(set(graphs)), len(set(tensors))) == (1, 2)


def test_metadata_counts():
    described = network()
    described.metadata_props.add(key="rate", value="8000")
    assert structure(described) != structure(network())


@pytest.mark.parametrize(
    "options",
    [
        {"check": True},
        {"precision": "bfloat16"},
        {"platform": "tpu"},
        {"buckets": {"n": [8]}},
        {"params": ["v"]},
    ],
)
def test_options_count(options):
    assert structure(network(), **options) == structure(network(), **options) != structure(network())


def test_storage_does_not_count_and_only_a_comparison_reads_it(tmp_path, monkeypatch):
    onnx.save(network(), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "hashlib", None)
        external = onnx2jax.compile(tmp_path / "a.onnx", params=["w"])
        hash(jax.tree.structure(external))
        jax.jit(lambda model: jax.tree.map(lambda a, b: a + b, model, model))(external)
    external.save(tmp_path / "b.onnx")
    assert jax.tree.structure(external) == structure(tmp_path / "b.onnx", params=["w"])
    assert jax.tree.structure(external) == structure(network(), params=["w"])


def test_an_operator_that_is_registered_again_counts():
    proto, run = graph("y = local.Again(x)", x="float[2,4]"), jax.jit(lambda model: model(X))
    for factor in (2, 3):
        onnx2jax.register_op("Again", "local")(lambda x, *, factor=factor: factor * x)
        assert_close(run(onnx2jax.compile(proto)), factor * X)
        assert structure(proto) == structure(proto)
