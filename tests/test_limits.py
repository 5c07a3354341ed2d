"""Each refusal comes before the work that it guards against, which would outlast any test run."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx2jax
from onnx2jax import limits
from onnx2jax.ops.control.nest import History
from tests.support import assert_close, assert_matches, graph, ints, normal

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


@contextlib.contextmanager
def in_bytes(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def repeated(step, count):
    return " ".join(step.format(i=i, j=i + 1) for i in range(count)) + f" large = Identity(t{count})"


def shaped_by(body, **stored):
    tail = "top = ReduceMax<keepdims=0>(large) n = Cast<to=7>(top) s = Mul(n, one) y = Reshape(x, s)"
    return graph(f"{body} {tail}", x="float[1]", one=ints(1), **stored)


def giving(body, **stored):
    return graph(f"{body} y = Neg(x)", "y, large", x="float[1]", **stored)


BYTE, WORD, ROW = np.uint8([1]), np.array(["word"], object), np.ones((1, 4096), np.uint8)
DOUBLED = repeated("t{j} = Concat<axis=0>(t{i}, t{i})", 24)
SPREAD = {"w": normal(1, 1, 2, 2), "k": normal(1, 1, 1, 1)}
GROWING = {
    "Concat": shaped_by(DOUBLED, t0=BYTE),
    "copies": shaped_by(repeated("n{j} = Abs(t{i}) t{j} = Concat<axis=0>(t{i}, n{j})", 24), t0=BYTE),
    "sequences": shaped_by(
        repeated("s{j} = SequenceConstruct(t{i}, t{i}) t{j} = ConcatFromSequence<axis=0>(s{j})", 24), t0=BYTE
    ),
    "Gather": shaped_by("large = Gather(a, i)", a=ROW, i=np.zeros(4096, np.int32)),
    "GatherND": shaped_by("large = GatherND(a, i)", a=ROW, i=np.zeros((4096, 1), np.int64)),
    "Einsum": shaped_by('large = Einsum<equation="i,j,k->ijk">(a, a, a)', a=normal(200)),
    "Resize": shaped_by('large = Resize(a, "", "", s0)', a=normal(1, 1), s0=ints(2048, 2048)),
    "NonZero": shaped_by("e = Expand(a, s0) large = NonZero(e)", a=BYTE, s0=ints(*[2] * 19)),
    "empty": shaped_by("e = Expand(a, s0) large = ReduceSum(e, one)", a=normal(1), s0=ints(2**24, 0)),
    "packed Concat": giving(DOUBLED, t0=normal(2)),
    "packed Gather": giving(
        "rows = Gather(w, i) large = Mul(rows, x)", w=normal(1, 4096), i=np.zeros(4096, np.int32)
    ),
    "packed kernel": giving("large = ConvTranspose<strides=[2048,2048]>(w, k)", **SPREAD),
    "text Concat": giving(DOUBLED, t0=WORD),
    "text Tile": giving("large = Tile(t, n)", t=WORD * 100, n=ints(2**16)),
    "StringConcat": giving(repeated("t{j} = StringConcat(t{i}, t{i})", 24), t0=WORD),
}


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_ELEMENTS", 2**20)
    monkeypatch.setattr(limits, "FOLDED_BYTES", 2**24)


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("name", GROWING)
def test_no_operator_grows_a_constant_past_the_limit(name):
    model = onnx2jax.compile(GROWING[name])
    with in_bytes(2**24), pytest.raises(onnx2jax.Unsupported, match="limit on the items of a constant"):
        model(normal(1))


@pytest.mark.usefixtures("low_limits")
def test_constants_are_limited_together_and_for_each_model():
    def copies(count):
        body = "t0 = Expand(a, s0) " + repeated("t{j} = Abs(t{i})", count)
        return onnx2jax.compile(shaped_by(body, a=BYTE, s0=ints(2**20)))

    with pytest.raises(
        onnx2jax.Unsupported, match="limit on the bytes of all constants"
    ) as _keeps_them_alive:
        copies(20)(normal(1))
    assert_close(copies(10)(normal(1)), normal(1))


@pytest.mark.usefixtures("low_limits")
def test_weights_may_be_joined_and_gathered_past_the_limit():
    body = "w = Concat<axis=0>(a, b) g = Gather(w, i) y = MatMul(g, x)"
    stored = {"a": normal(2**15, 32), "b": normal(2**15, 32, seed=1), "i": np.arange(2**18) % 2**16}
    assert_matches(graph(body, x="float[32]", **stored), {"x": normal(32)})


def test_a_large_gather_of_small_constants_keeps_64_bits():
    stored = {"a": 2**40 + np.arange(200).reshape(2, 100), "i": np.arange(1000) % 2}
    assert_matches(graph("g = Gather(a, i) y = Add(g, x)", x="int64[1]", **stored), {"x": ints(1)})


def test_a_sequence_of_very_many_parts_is_refused():
    model = graph("e = Expand(x, s) y = SplitToSequence(e)", x="float[1]", s=ints(2**30))
    with pytest.raises(onnx2jax.Unsupported, match="limit on the parts"):
        onnx2jax.compile(model)(normal(1))


def test_onnx_is_not_asked_to_follow_the_values_of_huge_vectors(monkeypatch):
    infer = onnx.shape_inference.infer_shapes
    monkeypatch.setattr(onnx.shape_inference, "infer_shapes", lambda proto: infer(proto))  # no data_prop
    model = onnx2jax.compile(giving(f"t0 = Shape(x) {DOUBLED}"), outputs=["t1"])
    assert model.outputs["t1"].shape == (2,)


def called_often(innermost, depth=9):
    calls = (f"{LOCAL} f{i + 1} (a) => (b) {{ m = local.f{i}(a) b = local.f{i}(m) }}" for i in range(depth))
    functions = f"{LOCAL} f0 (a) => (b) {{ {innermost} }} " + " ".join(calls)
    return graph(f"y = local.f{depth}(x)", functions=functions, x="float[2]")


LONG, MANY = "n" * 50_000, ", ".join(["1000"] * 10_000)


@pytest.mark.parametrize(
    "innermost",
    [
        f"[{LONG}] b = Sin(a)",
        f"{LONG} = Sin(a) b = Sin({LONG})",
        f"c = Constant<value_ints=[{MANY}]>() b = Sin(a)",
        f'c = Constant<value = string[1] {{"{LONG}"}}>() b = Sin(a)',
        f"c = Transpose<perm=[{MANY}]>(a) b = Sin(a)",
    ],
    ids=["node", "tensor", "numbers", "text", "attribute"],
)
def test_inlining_copies_nothing_large(innermost):
    proto, compile = called_often(innermost), onnx2jax.compile
    proto.graph.node[0].name = LONG
    with in_bytes(2**23):
        compile(proto)


def test_a_weight_inside_a_function_keeps_its_name_unless_that_is_huge():
    def names(length):
        proto = called_often("w = Constant<value = float[2] {0.3, 0.7}>() b = Mul(a, w)", depth=1)
        proto.graph.node[0].name = "n" * length
        return list(onnx2jax.compile(proto).params)

    assert names(1000) == ["n" * 1000 + "/m/w"]
    assert len(names(5000)[0]) < 100


def test_large_attributes_count_with_each_call():
    with pytest.raises(onnx2jax.Unsupported, match="limit on the bytes of names and attributes"):
        onnx2jax.compile(called_often(f'c = Constant<value_string="{LONG * 10}">() b = Sin(a)', depth=12))


def nested_loops(innermost, depth, trips):
    body = innermost
    for i in range(depth):
        body = f"""o{i + 1} = Loop(trips, "", s{i + 1}) <body = g (int64 i{i}, bool c{i}, float[?] s{i})
            => (bool k{i}, float[?] o{i}) {{ k{i} = Identity(c{i}) {body} }}>"""
    stored = {"trips": np.int64(trips), "zero": ints(0), "one": ints(1)}
    return graph(f"s{depth} = Identity(x) {body}", f"o{depth}", x="float[N]", **stored)


LONGER = "h = Slice(s0, zero, one) o0 = Concat<axis=0>(s0, h)"


@pytest.mark.parametrize("innermost", [LONGER, "k = Cast<to=9>(s0) o0 = Compress(s0, k)"])
def test_nested_loops_are_not_traced_twice_at_every_level(innermost, monkeypatch):
    traces, count = [], History.count_trace
    monkeypatch.setattr(History, "count_trace", lambda self: traces.append(count(self)))
    assert_matches(nested_loops(innermost, depth=12, trips=1), {"x": np.float32([1, 0])})
    assert len(traces) < 2**11


def test_unrolling_that_multiplies_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "NESTED_TRACES", 64)
    assert_matches(nested_loops(LONGER, depth=2, trips=5), {"x": normal(2)})
    with pytest.raises(onnx2jax.Unsupported, match="limit on traces of one body"):
        onnx2jax.compile(nested_loops(LONGER, depth=16, trips=2))(normal(2))
    with pytest.raises(onnx2jax.Error, match="limit on traces of one body"):
        onnx2jax.pulsify(onnx2jax.compile(nested_loops("o0 = Sin(s0)", depth=16, trips=2)), axis="N", size=4)
