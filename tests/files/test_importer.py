import numpy as np
import onnx
import pytest
from onnx import helper

import onnx2jax
from tests.files.test_reading import W, X, Y, good
from tests.support import assert_close, assert_matches, graph, ints, normal

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
declare = helper.make_tensor_value_info

UNTIDY = {
    "unsorted": lambda m: m.graph.node.reverse(),
    "stale annotation": lambda m: m.graph.value_info.append(declare("t", 7, [7, 9])),
    "initializer as input": lambda m: m.graph.input.insert(0, declare("w", 1, [4, 4])),
    "dimension -1": lambda m: m.graph.input[0].CopyFrom(declare("x", 1, [-1, 4])),
    "domain spelled out": lambda m: [
        setattr(x, "domain", "ai.onnx") for x in (*m.opset_import, *m.graph.node)
    ],
    "unused future domain": lambda m: m.opset_import.add(domain="ai.onnx.ml", version=99),
    "dead unknown node": lambda m: m.graph.node.append(helper.make_node("Frob", ["x"], ["z"], domain="acme")),
    "typed data": lambda m: m.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, [4, 4], W.ravel())),
}
BROKEN = {
    "cycle": lambda m: m.graph.node[0].input.__setitem__(0, "y"),
    "'ghost', which nothing defines": lambda m: m.graph.node[0].input.__setitem__(1, "ghost"),
    "nothing produces the output 'z'": lambda m: setattr(m.graph.output[0], "name", "z"),
    "'t' is defined twice": lambda m: m.graph.node.append(helper.make_node("Neg", ["x"], ["t"])),
    "no outputs": lambda m: m.graph.ClearField("output"),
    "opset 99.*Upgrade": lambda m: setattr(m.opset_import[0], "version", 99),
    "opset 0.*from opset 1 on": lambda m: setattr(m.opset_import[0], "version", 0),
    "'w' does not hold": lambda m: setattr(m.graph.initializer[0], "raw_data", bytes(60)),
    "negative": lambda m: m.graph.initializer[0].dims.__setitem__(slice(None), [-4, -4]),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_graphs_run(name):
    UNTIDY[name](model := good())
    assert_close(onnx2jax.compile(model)(X), Y)


@pytest.mark.parametrize("says", BROKEN)
def test_broken_graphs_are_refused(says):
    BROKEN[says](model := good())
    with pytest.raises(onnx2jax.Error, match=says):
        onnx2jax.compile(model)


@pytest.mark.parametrize("name", ["in/put:0", "0", "rng", "self", "a b\n", "模型", "x#2"])
def test_odd_names(name):
    model = good()
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    assert_close(onnx2jax.compile(model).run({name: X})["y"], Y)


def test_names_that_are_not_utf8():
    content = graph("zzz = Neg(x) y = Abs(zzz)", x="float[2,4]").SerializeToString()
    assert_close(onnx2jax.compile(content.replace(b"zzz", b"\xe9\xff\xfe"))(X), abs(X))


def test_an_attribute_of_the_wrong_type_is_named():
    with pytest.raises(onnx2jax.InvalidModel, match=r"\(Softmax\): attribute 'axis' must be of type INT"):
        onnx2jax.compile(graph('y = Softmax<axis="1">(x)', x="float[2]"))


def test_a_node_waits_for_what_its_subgraph_captures():
    branches = (
        "then_branch = a () => (float[2] p) { p = Neg(t) }, else_branch = b () => (float[2] p) { p = Abs(t) }"
    )
    model = graph(f"y = If<{branches}>(c) t = Exp(x)", x="float[2]", c="bool")
    assert_close(onnx2jax.compile(model)(normal(2), True), -np.exp(normal(2)))


def test_a_long_reversed_chain_needs_no_recursion():
    model = graph(
        " ".join(f"v{i + 1} = Identity(v{i})" for i in reversed(range(3000))), "v3000", v0="float[2,4]"
    )
    assert_close(onnx2jax.compile(model)(X), X)


def test_functions_take_attributes_defaults_and_omitted_inputs():
    functions = f"""
        {LOCAL} outer <slope> (a) => (b) {{ t = local.inner<alpha: float = @slope>(a) b = Neg(t) }}
        {LOCAL} inner <alpha: float = 0.5> (a, low) => (b) {{
            t = LeakyRelu<alpha: float = @alpha>(a) b = Clip(t, low) }}"""
    model = graph("t = local.outer<slope=0.1>(x) y = local.inner(t)", functions=functions, x="float[2,4]")
    inner = -np.where(X < 0, 0.1 * X, X)
    assert_close(onnx2jax.compile(model)(X), np.where(inner < 0, 0.5 * inner, inner))


def test_a_graph_passed_to_a_function_reads_the_callers_names():
    function = (
        f"{LOCAL} pick <g> (x) => (y) {{ y = If<then_branch: graph = @g, else_branch: graph = @g>(x) }}"
    )
    body = "y = local.pick<g = b () => (float[2,4] p) { p = Neg(x) }>(c)"
    assert_close(onnx2jax.compile(graph(body, functions=function, x="float[2,4]", c="bool"))(X, False), -X)


@pytest.mark.parametrize("indices", [ints(1, 6), ints([0, 1], [1, 2])])
def test_sparse_tensors(indices):
    parts = onnx.numpy_helper.from_array(normal(2), "s"), onnx.numpy_helper.from_array(indices)
    model = graph("y = Add(x, s)", x="float[2,4]")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 4]))
    assert_matches(model, {"x": X})


def test_every_form_of_constant():
    body = """a = Constant<value_float=1.5>() b = Constant<value_floats=[1.0, 2.0]>()
        c = Constant<value_int=3>() d = Constant<value_ints=[4, 5]>()
        e = Constant<value_string="é">() f = Constant<value_strings=["a", "b"]>()"""
    assert_matches(graph(body, "a, b, c, d, e, f"), {})


def test_a_loop_body_gets_its_counter_in_the_rank_that_it_declares():
    body = """y = Loop<body = g (int64[1] i, bool c, int64[?] v) => (bool k, int64[?] u) {
        k = Identity(c) u = Concat<axis=0>(v, i) }>(n, , x)"""
    assert_matches(graph(body, x="int64[1]", n=np.array(3)), {"x": ints(7)})
