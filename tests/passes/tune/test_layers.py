import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import program_of
from onnx2jax.runtime import program
from tests.passes.tune.spellings import ATTENTION, GELU, LAYER_NORM, STORED, spelled
from tests.support import assert_close, assert_matches, graph, normal, reference

LAYERS = {"DotProductAttention": ATTENTION, "Gelu": GELU, "LayerNormalization": LAYER_NORM}
SPELLINGS = [
    pytest.param(name, body, id=f"{name} {how}") for name in LAYERS for how, body in LAYERS[name].items()
]


def recovered(model):
    return [
        node.op.name for node in program_of(model).lowered().stages.graph.walk() if node.op.name in LAYERS
    ]


def slopes(model, feeds):
    return jax.tree.leaves(jax.grad(lambda m, xs: (m.run(xs)["y"] ** 2).sum(), (0, 1))(model, feeds))


@pytest.mark.parametrize(("name", "body"), SPELLINGS)
def test_a_recovered_layer_keeps_its_values_and_derivatives(name, body, monkeypatch):
    proto, feeds = spelled(body)
    model = assert_matches(proto, feeds)
    assert recovered(model) == [name]

    monkeypatch.setattr(program, "TUNE", ())
    assert_close(slopes(model, feeds), slopes(onnx2jax.compile(proto), feeds), atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    ["u = MatMul(k, w)", "c, s, o = DynamicQuantizeLinear(k) i = MatMulInteger(c, codes) u = Cast<to=1>(i)"],
)
@pytest.mark.parametrize(
    ("step", "layers"),
    [("z = Floor(y)", []), ("q, size, at = DynamicQuantizeLinear(y) z = Neg(size)", ["Gelu"])],
)
def test_a_layer_stays_spelled_out_before_steps_that_are_fixed(layer, step, layers):
    body = f"{layer} x = Sin(u) {GELU['dynamo']} {step}"
    proto = graph(body, "z", k="float[3,4]", w=normal(4, 4), codes=np.eye(4, dtype=np.int8), **STORED)

    assert recovered(assert_matches(proto, {"k": normal(3, 4)})) == layers


def test_attention_is_recovered_at_an_old_opset():
    assert recovered(assert_matches(*spelled(ATTENTION["counted from the front"], opset=11)))


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (ATTENTION["eager"], "y, w"),
        (ATTENTION["eager"].replace("axis=-1", "axis=2"), "y"),
        (GELU["dynamo"].replace("root2", "two"), "y"),
        (GELU["dynamo"].replace("Mul(x, m)", "Mul(k, m)"), "y"),
        (LAYER_NORM["without"].replace("(p, last)", "(p, first)"), "y"),
        (LAYER_NORM["without"].replace("Sub(x, m)", "Sub(k, m)"), "y"),
        (LAYER_NORM["without"], "y, d"),
    ],
)
def test_what_only_resembles_a_layer_is_left_alone(body, outputs):
    assert recovered(assert_matches(*spelled(body, outputs))) == []


def test_a_layer_is_recovered_inside_a_branch():
    body = f"""s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) out = If(c) <
        then_branch = yes () => (float[2,3,5,4] y) {{ {GELU["dynamo"]} }},
        else_branch = no () => (float[2,3,5,4] z) {{ z = Neg(x) }}>"""
    assert recovered(assert_matches(*spelled(body, "out"))) == ["Gelu"]


@pytest.mark.parametrize("count", [1, 3, 5])
@pytest.mark.parametrize("spelling", ["eager", "TorchScript"])
def test_recovered_attention_follows_padded_queries_and_keys(spelling, count):
    cut = " ".join(f"{name}1 = Compress<axis=2>({name}, keep)" for name in "xkv")
    body = ATTENTION[spelling].replace("(x,", "(x1,").replace("(k)", "(k1)").replace(", v)", ", v1)")
    proto, feeds = spelled(f"{cut} {body}".replace("bias", "one").replace("mask", "one"), keep="bool[5]")
    feeds["keep"] = np.arange(5) < count
    model = onnx2jax.compile(proto, bounds={f"{name}1": 5 for name in "xkv"})

    assert recovered(model) == ["DotProductAttention"]
    assert_close([jax.jit(model.run)(feeds)["y"].trim()], reference(proto, feeds))
