import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.support import INT64_MAX, assert_close, assert_matches, graph, ints, normal, reference

KEEP, STOP = "k = Identity(c)", "t = ReduceSum<keepdims=0>(u) k = Less(t, limit)"
CONSTANTS = {
    "yes": np.array(True),
    "no": np.array(False),
    "limit": np.float32(40),
    "zero": ints(0),
    "one": ints(1),
}
X = np.float32([1, 2])


def loop(step="u = Add(v, v)", keep=KEEP, *, inputs="m, yes, x", rows=False, before="", opset=21, **values):
    """`y` is the last `u`, and with `rows`, `ys` stacks each `s`."""
    step += " s = Neg(u)" if rows and "s =" not in step else ""
    body = f"g (int64 i, bool c, v) => (bool k, u{', s' if rows else ''}) {{ {step} {keep} }}"
    outputs = "y, ys" if rows else "y"
    values = CONSTANTS | {"x": "float[N]", "m": np.int64(10)} | values
    return graph(
        f"{before} [walk] {outputs} = Loop({inputs}) <body = {body}>", outputs, opset=opset, **values
    )


def program(proto, *inputs, **options):
    return str(jax.make_jaxpr(onnx2jax.compile(proto, **options))(*inputs))


@pytest.mark.parametrize("inputs", ["m, yes, x", '"", yes, x', 'm, "", x', '"", "", x', "endless, yes, x"])
def test_the_bodys_condition_ends_the_loop_whatever_the_node_is_given(inputs):
    y, ys = onnx2jax.compile(loop(keep=STOP, inputs=inputs, rows=True, endless=np.int64(INT64_MAX)))(X)
    assert_close([y, ys], [X * 16, -X * np.float32([[2], [4], [8], [16]])])


@pytest.mark.parametrize(("trips", "go"), [(0, True), (-3, True), (5, False)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_zero_trips_give_the_initial_state_and_no_rows(trips, go, wrap):
    y, ys = wrap(onnx2jax.compile(loop(rows=True, m=np.int64(trips), yes=np.array(go))))(X)
    assert_close([y, ys], [X, np.zeros((0, 2), np.float32)])


def test_a_body_that_never_runs_need_not_fit():
    proto = loop(
        "u = Reshape(v, one)",
        before="r = MatMul(x, x) go = Less(r, limit)",
        inputs="m, go, x",
    )
    assert_close(onnx2jax.compile(proto)(X * 100), X * 100)
    with pytest.raises(onnx2jax.InvalidInput, match="Reshape"):
        onnx2jax.compile(proto)(X)


@pytest.mark.parametrize("keep", [KEEP, STOP])
def test_the_program_does_not_grow_with_the_trips(keep):
    few, many = (program(loop("u = Sin(v)", keep, m=np.int64(trips)), X) for trips in (10, 10_000))
    assert few.count(" = ") == many.count(" = ") < 40
    assert ("while" if keep is STOP else "scan") in many


WINDOW = "a = Unsqueeze(i, zero) e = Add(a, one) w = Slice(x, a, e) s = Squeeze(w, zero) u = Add(v, s)"
BY_LENGTH = {"before": "d = Shape(x) n = Squeeze(d)", "inputs": "n, yes, limit", "rows": True}


@pytest.mark.parametrize("length", [0, 2000])
def test_a_window_that_the_counter_moves_is_scanned(length):
    x = normal(length)
    y, ys = jax.jit(onnx2jax.compile(loop(WINDOW, **BY_LENGTH)))(x)
    assert_close([y, ys], [40 + x.sum(), x], atol=1e-3)


def test_a_symbolic_length_can_count_the_trips():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    model = onnx2jax.compile(loop(WINDOW, **BY_LENGTH))
    exported = jax.export.export(jax.jit(lambda x: model(x)[0]))(spec)
    assert_close(exported.call(X), np.float32(43))


def test_a_window_that_runs_off_the_end_is_shortened_and_not_shifted():
    step = "a = Unsqueeze(i, zero) e = Add(a, two) w = Slice(x, a, e) t = ReduceSum(w) u = Add(v, t)"
    assert_matches(loop(step, m=np.int64(4), two=ints(2)), {"x": normal(3)})


@pytest.mark.parametrize("keep", [KEEP, STOP])
def test_a_state_may_change_its_shape(keep):
    assert_matches(loop("u = Concat<axis=0>(v, x, x, x)", keep, m=np.int64(6)), {"x": X})


def test_a_body_may_have_value_dependent_shapes():
    step = "p = Greater(v, limit) big = Compress(v, p) s = ReduceSum<keepdims=0>(big) u = Add(v, v)"
    assert_matches(loop(step, rows=True, m=np.int64(7)), {"x": X})


def test_a_computed_shape_that_the_body_captures_leaves_the_loop_compiled():
    before = "r = MatMul(x, x) top = Sqrt(r) n = Cast<to=7>(top)"
    step = "size = Unsqueeze(n, zero) e = Expand(limit, size) t = ReduceSum(e) u = Add(v, t)"
    model = onnx2jax.compile(loop(step, before=before, m=np.int64(100_000), limit=np.float32(0.5)))
    assert_close(model(X), X + 100_000)


def test_a_traced_trip_count_needs_a_bound_only_for_scan_outputs():
    assert_close(jax.jit(onnx2jax.compile(loop(m="int64")))(X, 3), X * 8)
    with pytest.raises(onnx2jax.NotStatic, match=r"bounds=\{'walk': n\}"):
        jax.jit(onnx2jax.compile(loop(m="int64", rows=True)))(X, 3)
    ys = jax.jit(onnx2jax.compile(loop(m="int64", rows=True), bounds={"m": 4}))(X, 3)["ys"]
    assert_close(ys.trim(), -X * np.float32([[2], [4], [8]]))


def test_more_trips_than_the_bound_raise():
    model = onnx2jax.compile(loop(keep=STOP, inputs='"", yes, x'), bounds={"walk": 4})
    assert_close(model(X), X * 16)
    with pytest.raises(onnx2jax.InvalidInput, match=r"'walk'.*more than the 4 trips"):
        model(X / 2)


def test_an_early_exit_has_every_kind_of_derivative():
    # A trip after the exit would take the root of a negative number.
    model = onnx2jax.compile(loop("d = Sub(limit, v) r = Sqrt(d) u = Mul(v, r)", STOP))

    def unrolled(x):
        for _ in range(2):
            x = x * jnp.sqrt(40 - x)
        return x

    for derive in (jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert_close(jax.jit(derive(model))(X), derive(unrolled)(X), rtol=1e-3)


def test_vmap_lets_each_item_exit_in_its_own_time():
    model, batch = onnx2jax.compile(loop(keep=STOP)), np.stack([X, X * 8])
    assert_close(jax.vmap(model)(batch), np.stack([X * 16, X * 16]))
    assert_close(jax.vmap(jax.grad(lambda x: model(x).sum()))(batch), np.float32([[16, 16], [2, 2]]))


def test_an_unbounded_loop_has_a_reverse_gradient_only_with_a_bound():
    proto = loop(keep=STOP, inputs='"", yes, x')
    assert_close(jax.jacfwd(onnx2jax.compile(proto))(X), np.float32(16 * np.eye(2)))
    with pytest.raises(onnx2jax.NotStatic, match="bounds="):
        jax.jacrev(onnx2jax.compile(proto))(X)
    assert_close(jax.jacrev(onnx2jax.compile(proto, bounds={"y": 9}))(X), np.float32(16 * np.eye(2)))


@pytest.mark.parametrize("inputs", ["m, yes, x", '"", yes, x'])
def test_gradients_pass_through_rows_of_unknown_number(inputs):
    model = onnx2jax.compile(loop(keep=STOP, inputs=inputs, rows=True))
    assert_close(jax.grad(lambda x: model(x)["ys"].sum())(X), np.float32([-30, -30]))


def test_a_sequence_may_grow_until_a_computed_exit():
    body = """g (int64 i, bool c, float[2] v, seq(float[2]) q) => (bool k, float[2] u, seq(float[2]) r)
        { u = Add(v, v) r = SequenceInsert(q, u) t = ReduceSum<keepdims=0>(u) k = Less(t, limit) }"""
    nodes = (
        f'e = SequenceEmpty() z, s = Loop("", yes, x, e) <body = {body}> y = ConcatFromSequence<axis=0>(s)'
    )
    proto = graph(nodes, x="float[2]", **CONSTANTS)
    assert_close([onnx2jax.compile(proto)(X)], reference(proto, {"x": X}))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (loop(inputs="m, x, x"), "single boolean"),
        (loop(keep="k = Less(u, limit)", m="int64"), "single boolean"),
        (loop(keep="k = ReduceSum<keepdims=0>(u)"), "single boolean"),
        (loop(inputs="limit, yes, x"), "single integer"),
        (loop(inputs="m, yes, x, x"), "3 inputs and 2 outputs, but needs 4 and 3"),
        (loop("u = Concat<axis=0>(v, v)", rows=True), r"differs in shape or type.*\[4\], then float32\[8\]"),
        (loop("s = Identity(v) u = Cast<to=6>(v)", rows=True), r"float32\[2\], then int32\[2\]"),
    ],
)
def test_a_malformed_loop_is_named_with_the_cause(proto, cause, wrap):
    with pytest.raises(onnx2jax.InvalidModel, match=f"'walk'.*{cause}"):
        wrap(onnx2jax.compile(proto))(*(X, 3)[: len(proto.graph.input)])


def test_a_finished_item_of_a_vmap_fails_no_check():
    step = "j = Cast<to=7>(v) w = Gather(table, j) u = Add(v, w)"
    model = onnx2jax.compile(loop(step, STOP, table=np.arange(24, dtype=np.float32)), check=True)
    assert_close(jax.vmap(model)(np.stack([X, X * 8])), np.stack([X * 16, X * 16]))


@pytest.mark.parametrize(("trips", "wrap"), [(300, lambda f: f), (34, jax.jit)])
def test_a_long_loop_that_appends_runs_from_the_host(trips, wrap):
    body = """g (int64 i, bool c, float[2] v, seq(float[2]) q) => (bool k, float[2] u, seq(float[2]) r)
        { u = Sin(v) r = SequenceInsert(q, u) k = Less(i, m) }"""
    nodes = f"e = SequenceEmpty() z, s = Loop(m, yes, x, e) <body = {body}> y = ConcatFromSequence<axis=0>(s)"
    proto = graph(nodes, x="float[2]", m=np.int64(trips), **CONSTANTS)
    assert_close([wrap(onnx2jax.compile(proto))(X)], reference(proto, {"x": X}))


@pytest.mark.parametrize(
    ("row", "step"),
    [
        ("float[3]", "s = Gather(x, first)"),
        ("int32[K]", "r = Gather(x, first) p = Cast<to=9>(r) u = Compress(r, p) s = Cast<to=6>(u)"),
        ("float[1,3]", "a = Unsqueeze(i, zero) e = Add(a, one) s = Slice(x, a, e)"),
        ("int64[2,3]", "s = NonZero(x)"),
        ("float[?,?]", "a = Unsqueeze(i, zero) e = Add(a, one) s = Slice(x, a, e)"),
    ],
    ids=["no fit", "type", "other size", "host", "past the end"],
)
@pytest.mark.parametrize(
    ("inputs", "wrap"), [("first, yes", jax.jit), ("n, yes", None), ("counted, yes", None), ('"", go', None)]
)
def test_zero_trips_give_the_rows_that_the_body_declares(row, step, inputs, wrap):
    nodes = f"""r0 = Relu(x) total = ReduceSum<keepdims=0>(r0) counted = Cast<to=7>(total)
        go = Cast<to=9>(total)
        y = Loop({inputs}) <body = g (int64 i, bool c) => (bool k, {row} s) {{ k = Identity(c) {step} }}>"""
    proto = graph(nodes, x="float[N,3]", n="int64", first=np.int64(0), **CONSTANTS)
    feeds = {"x": normal(0, 3), "n": np.array(0)}
    run = onnx2jax.compile(proto).run
    assert_close([(wrap(run) if wrap else run)(feeds)["y"]], reference(proto, feeds))
