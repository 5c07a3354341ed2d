import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import packed_weights, program_of
from tests.support import assert_close, graph, normal, reference

W, X = normal(3), normal(3, seed=1)
FAILING = {
    "index": "g = Gather(w, far) b = Add(x, g)",
    "chain": "g = Gather(w, far) n = Neg(g) b = Add(x, n)",
    "output": "b = Gather(w, far)",
    "packer": "b = Conv(x, w)",
}


def with_else_branch(nodes):
    body = f"""y = If(c) <then_branch = yes () => (float[3] a) {{ a = Mul(x, w) }},
        else_branch = no () => (float[3] b) {{ {nodes} }}>"""
    return onnx2jax.compile(graph(body, x="float[3]", c="bool", w=W, far=np.int64(7)))


@pytest.mark.parametrize("nodes", FAILING.values(), ids=FAILING)
def test_work_on_weights_fails_only_in_a_branch_that_runs(nodes):
    model = with_else_branch(nodes)
    assert_close(model(X, True), X * W)
    assert_close(jax.jit(jax.grad(lambda m: m(X, True).sum()))(model).params["w"], X)
    with pytest.raises(onnx2jax.Error, match=r"^node '[gb]' .*(out of range|does not fit)"):
        model(X, False)


def test_text_is_not_packed_with_its_stored_indices():
    proto = graph("y = Gather(words, at)", words=np.array(["no", "yes"], object), at=np.arange(2000) % 2)
    assert onnx2jax.compile(proto)().tolist() == ["no", "yes"] * 1000


@pytest.mark.parametrize("devices", [1, 2], ids=["in NumPy", "under jit"])
def test_a_weight_that_needs_no_packing_is_held_once(devices):
    body = "c = Conv(x, k) m = MatMul(c, w) f = Flatten(m) y = Gemm<transB=1>(f, g, b)"
    proto = graph(body, x="float[1,2,4]", k=normal(2, 2, 1), w=normal(4, 3), g=normal(3, 6), b=normal(3))
    place = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "all"), jax.P())
    model = jax.device_put(onnx2jax.compile(proto, platform="cuda"), place)
    packed = packed_weights(model, program_of(model).lowered())

    assert set(map(id, jax.tree.leaves(packed))) == set(map(id, model.params.values()))
    assert_close([model(normal(1, 2, 4))], reference(proto, {"x": normal(1, 2, 4)}))
