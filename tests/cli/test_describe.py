import json

from tests.support import graph, ints, normal


def described(cli, model, options=""):
    return json.loads(cli(f"inspect m.onnx --json {options}", model).stdout)


def test_signature_weights_and_operators(cli):
    model = graph("t = MatMul(x, w) u = Relu(t) y = Relu(u)", "float[B,2] y", x="float[B,4]", w=normal(4, 2))
    data = described(cli, model)
    assert data["inputs"]["x"]["shape"] == ["B", 4]
    assert (data["parameters"], data["weights"]["float32"]["bytes"]) == (8, 32)
    assert data["operators"] == {"Relu": 2, "MatMul": 1}
    assert "y  float32[B, 2]" in cli("inspect m.onnx").stdout


def test_a_model_that_cannot_run_is_still_described(cli):
    model = graph("t = local.Frob(x) y = Relu(t)", x="float[2]")
    assert described(cli, model)["unsupported"] == {"local.Frob": 1}
    assert "It cannot run" in cli("inspect m.onnx").stdout


def test_what_must_be_static(cli):
    body = "r = Reshape(x, s) n = Shape(x) t = Slice(r, zero, n) e = Exp(t) y = NonZero(e)"
    static = described(cli, graph(body, x="float[4]", s="int64[1]", zero=ints(0)))["static"]
    assert (static["inputs"], static["value_dependent_shapes"]) == (["s"], ["node 'y' (NonZero)"])


def test_names_cannot_act_on_the_terminal(cli):
    model = graph("y = Neg(x)", x="float[2]")
    model.producer_name = model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2J\n."
    assert cli("inspect m.onnx", model).stdout.count(r"\x1b[2J\n") == 2


def test_whether_it_streams(cli):
    model = graph("y = Conv<pads=[0,3], strides=[3]>(x, w)", x="float[1,2,T]", w=normal(1, 2, 6))
    facts = described(cli, model, "--axis T")["stream"]
    assert (facts["inputs"]["x"]["size"], facts["outputs"]["y"]) == (3, {"axis": 2, "size": 1, "delay": 1})
    softmax = graph("y = Softmax(x)", x="float[1,T]")
    assert "does not stream: node 'y' (Softmax)" in cli("inspect m.onnx --axis x=1", softmax).stdout


def test_nodes_are_listed_by_pattern_even_if_the_model_cannot_run(cli):
    body = '["/block/dense/MatMul"] t = MatMul(x, w) y = local.Frob(t)'
    model = graph(body, x="float[1,4]", w=normal(4, 2))
    node = {"name": "/block/dense/MatMul", "op": "MatMul", "module": "block.dense"}
    assert described(cli, model, "--nodes *.dense")["nodes"] == [
        node | {"inputs": ["x", "w"], "outputs": ["t"]}
    ]
    assert "w [4, 2]" in cli("inspect m.onnx --nodes *.dense").stdout
    assert "Did you mean 'block.dense'" in cli("inspect m.onnx --nodes dense").stdout
