"""Each refusal comes before the work that it guards against, which would outlast any test run."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx2jax
from onnx2jax import limits
from tests.support import assert_close, graph, ints, normal

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def nested_ifs(depth):
    model = graph("y = Neg(x)", x="float[2]", c="bool")
    level = model.graph
    for index in range(depth):
        node = level.node[0]
        node.CopyFrom(helper.make_node("If", ["c"], list(node.output)))
        for name in ("else_branch", "then_branch"):
            level = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            level.node.append(helper.make_node("Neg", ["x"], [f"{name}{index}"]))
            level.output.add(name=f"{name}{index}")
    return model


def test_subgraphs_nest_up_to_the_limit():
    assert_close(onnx2jax.compile(nested_ifs(limits.SUBGRAPH_DEPTH))(normal(2), True), -normal(2))


@pytest.mark.parametrize("depth", [limits.SUBGRAPH_DEPTH + 1, 200])
def test_deeper_subgraphs_are_refused(depth):
    for source in (nested_ifs(depth), nested_ifs(depth).SerializeToString()):
        with pytest.raises(onnx2jax.Error, match="limit on subgraph nesting"):
            onnx2jax.compile(source)


def test_a_recursive_function_is_refused():
    functions = f"{LOCAL} f (a) => (b) {{ b = local.g(a) }} {LOCAL} g (a) => (b) {{ b = local.f(a) }}"
    with pytest.raises(onnx2jax.Unsupported, match=r"limit on function nesting.*recursive"):
        onnx2jax.compile(graph("y = local.f(x)", functions=functions, x="float[2]"))


def test_functions_that_multiply_are_refused_without_expanding_them():
    doubling = (
        f"{LOCAL} f{i} (a) => (b) {{ t = local.f{i + 1}(a) b = local.f{i + 1}(t) }}" for i in range(30)
    )
    functions = " ".join(doubling) + f"{LOCAL} f30 (a) => (b) {{ b = Neg(a) }}"
    with pytest.raises(onnx2jax.Unsupported, match="limit on nodes after function expansion: 3,221,225,471"):
        onnx2jax.compile(graph("y = local.f0(x)", functions=functions, x="float[2]"))


def test_graphs_that_multiply_through_attributes_are_refused_without_expanding_them():
    twice = "b () => (float p) { p = If<then_branch: graph = @g, else_branch: graph = @g>(c) }"
    doubling = (f"{LOCAL} f{i} <g> (c) => (y) {{ y = local.f{i + 1}<g = {twice}>(c) }}" for i in range(22))
    last = f"{LOCAL} f22 <g> (c) => (y) {{ y = If<then_branch: graph = @g, else_branch: graph = @g>(c) }}"
    body = "y = local.f0<g = b () => (float p) { p = Neg(x) }>(c)"
    with pytest.raises(onnx2jax.Unsupported, match=r"limit on nodes after function expansion: [\d,]{9,}"):
        onnx2jax.compile(graph(body, functions=" ".join([*doubling, last]), x="float", c="bool"))


def declared_without_data():
    model = graph("y = Add(x, w)", x="float[1]", w=normal(1))
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].dims[:] = [2**30]
    return model


def many_sparse_tensors():
    model = graph("y = Neg(x)", x="float[1]")
    for index in range(100):
        parts = onnx.numpy_helper.from_array(normal(1), f"s{index}"), onnx.numpy_helper.from_array(ints(0))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**25]))
    return model


def folded(size):
    body = "c = ConstantOfShape<value = int64[1] {1}>(s) n = ReduceMax(c) y = Reshape(x, n)"
    return graph(body, x="float[1]", s=ints(size))


@pytest.mark.parametrize(
    ("model", "says"),
    [
        (declared_without_data(), "'w' does not hold"),
        (many_sparse_tensors(), "limit on the items of sparse tensors"),
        (folded(2**30), "limit on the items of a constant folded"),
        (graph("y = Expand(x, s)", x="float[1]", s=ints(2**20, 2**20)), "limit on the items of one tensor"),
    ],
    ids=["declared", "sparse", "folded", "expanded"],
)
def test_a_small_file_that_declares_a_huge_tensor_allocates_nothing(model, says):
    compile = onnx2jax.compile
    tracemalloc.start()
    try:
        with pytest.raises(onnx2jax.Error, match=says):
            compile(model)(np.ones(1, np.float32))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
