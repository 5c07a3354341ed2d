"""`Model.nodes`, on names as each exporter writes them."""

import pytest

import onnx2jax
from tests.support import graph, normal


def module_of(name, scopes=None, weight="w"):
    proto = graph("y = Mul(x, w)", x="float[2]", w=normal(2))
    node = proto.graph.node[0]
    node.name, node.input[1], proto.graph.initializer[0].name = name, weight, weight
    if scopes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    return onnx2jax.compile(proto).nodes()[0].module


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/encoder/layer.0/attention/self/query/MatMul", "encoder.layer.0.attention.self.query"),
        ("/layer1/layer1.0/downsample/downsample.1/Conv", "layer1.0.downsample.1"),
        ("/model/model/layers.0/layers.0.1/Add_1", "model.model.layers.0.1"),
        ("/Concat", ""),
        ("StatefulPartitionedCall/model/dense_1/Tensordot/MatMul", "model.dense_1"),
        ("sequential/norm/batchnorm/mul_1", "sequential.norm"),
        ("model/conv2d/Relu;model/conv2d/BiasAdd", "model.conv2d"),
    ],
)
def test_the_module_follows_from_the_name(name, module):
    assert module_of(name) == module


def test_the_module_follows_from_dynamos_scopes_or_from_a_weight():
    assert module_of("node_mul", ["", "block", "block.norm", "mul"]) == "block.norm"
    assert module_of("node_mul", ["", "mul"]) == ""
    assert module_of("node_mul", ["_empty_nn_module_stack_from_metadata_hook", "sym_size"]) == ""
    assert module_of("node_Mul_3", weight="layer1.0.conv1.weight") == "layer1.0.conv1"


def test_a_keras_node_with_no_scopes_has_those_of_its_tensors():
    assert module_of("stft-real", weight="time2freq/stft-real/kernel:0") == "time2freq.stft-real"
    proto = graph("r = Relu(x) y = Neg(r)", x="float[2]")
    relu, neg = proto.graph.node
    relu.name, relu.output[0], neg.input[0] = "Relu6", *["model/conv2d/Relu:0"] * 2
    assert [node.module for node in onnx2jax.compile(proto).nodes()] == ["model.conv2d", ""]


def test_a_glob_and_an_operator_choose_among_the_files_nodes():
    body = '["/a/b/Relu"] r = Relu(x) ["/a/c/Neg"] n = Neg(r) ["odd[0]"] o = Relu(n) y = Identity(o)'
    model = onnx2jax.compile(graph(body, x="float[2]"))

    def found(*args, **options):
        return "".join(node.outputs[0] for node in model.nodes(*args, **options))

    assert [found(), found("a.*"), found("*/Neg"), found("odd[0]"), found("a")] == [
        "rnoy",
        "rn",
        "n",
        "o",
        "",
    ]
    assert [found(op="Relu"), found("a.*", "Relu"), found(op=["Neg", "Identity"])] == ["ro", "r", "ny"]
    with pytest.raises(onnx2jax.InvalidInput, match="glob"):
        model.nodes(None)
