import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal, reference

BODY = """a = MatMul(x, w) l, r = Split<axis=1, num_outputs=2>(a) f = local.Scaled(l)
    b = If<then_branch = t () => (float[2,2] p) { p = Add(f, r) },
        else_branch = e () => (float[2,2] q) { q = Neg(f) }>(c)
    big = Resize(b, , scales) y = MatMul(big, v)"""
SCALED = """<domain: "local", opset_import: ["": 21]>
    Scaled (s) => (t) { k = Constant<value=float[2] {0.371, 1.913}>() t = Mul(s, k) }"""


def network():
    stored = {"w": normal(4, 4), "v": normal(4, 3), "scales": np.float32([1, 2]), "c": np.array(True)}
    return graph(BODY, "float[2,3] y", functions=SCALED, x="float[2,4]", **stored)


@pytest.mark.parametrize(
    ("inputs", "outputs", "kept"),
    [
        (None, "a", {"w"}),
        (None, ["big", "l"], {"w", "c", "scales"}),
        ("b", None, {"v", "scales"}),
        ("r", "b", {"w", "c"}),
        ("w", "f", set()),
        (None, None, {"w", "v", "c", "scales"}),
    ],
)
def test_a_cut_is_saved_as_a_valid_file_with_the_whole_models_params(inputs, outputs, kept, tmp_path):
    whole = jax.tree.map(lambda w: 2 * w, onnx2jax.compile(network()))
    model = onnx2jax.compile(network(), inputs=inputs, outputs=outputs).with_params(whole.params)
    model.save(tmp_path / "cut.onnx", cut=True)
    proto = onnx.load(tmp_path / "cut.onnx")
    feeds = {name: normal(*spec.shape) for name, spec in model.inputs.items()}

    onnx.checker.check_model(proto, full_check=True)
    assert {tensor.name for tensor in proto.graph.initializer} == kept
    assert [value.name for value in proto.graph.input] == list(feeds)
    assert len(proto.functions) == any(node.domain for node in proto.graph.node)
    assert_close(list(model.run(feeds).values()), reference(proto, feeds))
    assert len(model.to_onnx().graph.node) == len(network().graph.node)


def test_a_name_of_no_tensor_is_still_refused():
    model = onnx2jax.compile(network(), outputs="a")
    with pytest.raises(onnx2jax.InvalidInput, match="unknown: 'u'"):
        model.with_params(model.params | {"u": normal(2)})


def test_a_type_that_onnx_cannot_infer_is_traced():
    proto = graph("h = com.microsoft.Gelu(x) y = Neg(h)", "float[n,4] y", x="float[n,4]")
    tail = onnx2jax.compile(proto, inputs="h").to_onnx(cut=True)
    onnx.checker.check_model(tail)
    assert_close(reference(tail, {"h": normal(3, 4)}), [-normal(3, 4)])


def test_an_input_of_unknown_type_is_refused():
    model = onnx2jax.compile(graph("h = local.Nothing(x) y = Neg(h)", x="float[2]"), inputs="h")
    with pytest.raises(onnx2jax.Unsupported, match="type of its input 'h'"):
        model.to_onnx(cut=True)
