"""Sums and activations that are fused into the layer before them."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import program_of
from tests.support import assert_close, assert_matches, declared, graph, normal, reference

NUMBERS = {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
STORED = {"w": normal(6, 5), "turned": normal(5, 6), "k": normal(5, 4, 1), "b": normal(5), **NUMBERS}
FINISHES = {
    "swish": "s = Sigmoid(t) y = Mul(s, t)",
    "gated hard swish": "s = HardSigmoid<alpha=0.16666667>(t) y = Mul(t, s)",
    "spelled hard swish": "u = Add(t, three) c = Clip(u, zero, six) m = Mul(t, c) y = Div(m, six)",
    "open clip": "y = Clip(t, zero)",
    "relu": "y = Relu(t)",
}
LAYERS = {
    "dense": ("p = MatMul(x, w) q = Add(b, p)", (2, 4, 6), (2, 4, 5)),
    "gemm": ("q = Gemm<transB=1>(x, turned, b)", (3, 6), (3, 5)),
    "conv": ("q = Conv(x, k, b)", (2, 4, 6), (2, 5, 6)),
}


def finished(layer, finish, z=None):
    body, shape, residual = LAYERS[layer]
    feeds = {"x": normal(*shape), "z": normal(*(residual if z is None else z))}
    inputs = {name: declared(x) for name, x in feeds.items()}
    return graph(f"{body} t = Add(z, q) {FINISHES[finish]} last = Neg(y)", "last", **inputs, **STORED), feeds


@pytest.mark.parametrize(("layer", "finish"), list(zip([*LAYERS, *LAYERS], FINISHES, strict=False)))
def test_a_layer_and_its_finish_become_one_node(layer, finish):
    model = assert_matches(*finished(layer, finish))
    assert len(program_of(model).lowered().stages.graph.nodes) == 2  # and the negation


def test_a_folded_batch_norm_does_not_part_a_convolution_from_its_finish():
    body = "c = Conv(x, k) n = BatchNormalization(c, b, b, b, v) t = Add(n, z) y = Relu(t)"
    proto = graph(body, x="float[2,4,6]", z="float[2,5,6]", v=1 + normal(5) ** 2, **STORED)

    model = assert_matches(proto, {"x": normal(2, 4, 6), "z": normal(2, 5, 6)})

    assert len(program_of(model).lowered().stages.graph.nodes) == 1


@pytest.mark.parametrize("layer", ["dense", "conv"])
@pytest.mark.parametrize("z", [(), (1, 1), (2, 1, 1), (3, 1, 1, 1)])
def test_the_addend_broadcasts_as_in_any_sum(layer, z):
    assert_matches(*finished(layer, "relu", z))


@pytest.mark.parametrize(
    ("layer", "x", "z"),
    [
        ("Conv(x, k)", "1,4,T", "1,5,T"),
        ("Conv(x, k)", "1,4,1", "1,5,T"),
        ("Conv(x, k)", "1,4,T", "T,1,1,1"),
        ("Conv(x, k)", "T,4,3", "T,1,1"),
        ("Conv(x, k)", "1,4,T", "T"),
        ("MatMul(x, w)", "T,6", "T,1,5"),
        ("MatMul(x, w)", "6", "T,5"),
        ("MatMul(x, w)", "1,6", "T,1"),
    ],
)
def test_padding_follows_a_fused_sum_however_it_broadcasts(layer, x, z):
    proto = graph(f"p = {layer} t = Add(p, z) y = Relu(t)", x=f"float[{x}]", z=f"float[{z}]", **STORED)
    feeds, padded = {}, {}
    for name, sizes in (("x", x.split(",")), ("z", z.split(","))):
        shape = [3 if size == "T" else int(size) for size in sizes]
        feeds[name] = normal(*shape)
        whole = np.pad(
            feeds[name], [(0, int(size == "T")) for size in sizes], "constant", constant_values=np.nan
        )
        padded[name] = onnx2jax.Padded(whole, shape) if "T" in sizes else whole
    y = jax.jit(onnx2jax.compile(proto))(**padded)
    assert_close([y.trim()], reference(proto, feeds))


def test_a_result_that_others_read_is_computed_once():
    proto = graph("p = MatMul(x, w) y = Relu(p)", "y, p", x="float[2,6]", **STORED)
    model = assert_matches(proto, {"x": normal(2, 6)})
    assert [node.op.name for node in program_of(model).lowered().stages.graph.nodes] == ["MatMul", "Relu"]


def test_an_error_names_the_operator_of_the_file():
    proto = graph('["layer"] p = MatMul(x, w) y = Relu(p)', x="float[N,M]", **STORED)
    with pytest.raises(onnx2jax.InvalidInput, match=r"'layer' \(MatMul\)"):
        onnx2jax.compile(proto)(normal(2, 7))


@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Conv(x, k)"])
def test_an_addend_of_another_type_is_refused(layer):
    proto = graph(f"p = {layer} y = Add(p, z)", x="float[1,4,6]", z="int32[1]", **STORED)
    with pytest.raises(onnx2jax.InvalidModel, match="one type"):
        onnx2jax.compile(proto)(normal(1, 4, 6), np.int32([1]))
