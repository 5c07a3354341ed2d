"""`Model.tap`. The oracle runs the graph with a tensor as an output, or with a node where the patch is."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import InvalidInput, Padded
from onnx2jax.api.model import program_of
from tests.runtime.test_buckets import compiled  # noqa: F401
from tests.support import assert_close, graph, ints, normal, reference

X, W, V = normal(3, 4), normal(4, 5), normal(5, 2)
DENSE = graph("a = MatMul(x, w) h = Tanh(a) y = MatMul(h, v)", x="float[N,4]", w=W, v=V)
FLOATS = {"half": np.float32(0.5), "s": np.float32(0.05), "z": np.uint8(128)}
MIXED = graph(
    """c = Conv(x, k) n = BatchNormalization(c, g, b, b, g) i = Identity(n) d, mask = Dropout(i)
    size = Shape(d) r = Reshape(d, size) q = MatMul(r, wq) p = MatMul(r, wp) dead = Mul(p, unused)
    codes = QuantizeLinear(q, s, z) e = DequantizeLinear(codes, s, z) w = DequantizeLinear(stored, s)
    m = MatMul(e, w) y = If(flag) <
        then_branch = t () => (u) { u = Add(m, p) }, else_branch = f () => (o) { o = Mul(m, half) }
    >""",
    x="float[1,2,4]",
    flag="bool",
    k=normal(2, 2, 1),
    g=np.abs(normal(2)) + 1,
    b=normal(2, seed=1),
    wq=normal(4, 4),
    wp=normal(4, 4, seed=1),
    unused=normal(4),
    stored=(20 * normal(4, 4)).astype(np.int8),
    **FLOATS,
)
FEEDS = {"x": normal(1, 2, 4), "flag": np.array(True)}


def exposing(proto, names, feeds):
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return reference(proto, feeds)


def with_node(proto, name, op):
    """The graph in which all readers of a tensor read `op` of it."""
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    levels = [proto.graph, *(a.g for node in proto.graph.node for a in node.attribute if a.HasField("g"))]
    for node in (node for level in levels for node in level.node):
        node.input[:] = ["patched" if x == name else x for x in node.input]
    proto.graph.output[0].name = "patched" if name == "y" else "y"
    place = next((i + 1 for i, node in enumerate(proto.graph.node) if name in node.output), 0)
    proto.graph.node.insert(place, onnx.helper.make_node(op, [name], ["patched"]))
    return proto


def test_every_tensor_can_be_read():
    model = onnx2jax.compile(MIXED)
    names = [name for node in model.nodes() for name in node.outputs if name != "y"] + ["k", "half", "stored"]
    for run in (model.tap, jax.jit(model.tap, static_argnums=1)):
        y, seen = run(FEEDS, (*names, "x", "y"))
        want = exposing(MIXED, names, FEEDS)
        assert_close([y, *(seen[name] for name in names)], want)
        assert_close([seen["x"], seen["y"]], [FEEDS["x"], want[0]])


@pytest.mark.parametrize("name", ["x", "k", "b", "c", "i", "d", "p", "e", "stored", "w", "dead", "y"])
def test_a_patch_reaches_all_readers(name):
    y, _ = onnx2jax.compile(MIXED).tap(FEEDS, patch={name: lambda value, seen: -value})
    assert_close([y], reference(with_node(MIXED, name, "Neg"), FEEDS))


def test_a_patched_shape_stays_known_under_jit():
    body = "s = Shape(x) t = Concat<axis=0>(s, one) y = Reshape(x, t)"
    model = onnx2jax.compile(graph(body, x="float[3,4]", one=ints(1)))

    def run(x):
        return model.tap({"x": x}, patch={"s": lambda s, seen: jnp.flip(s)})[0]

    assert_close([run(X), jax.jit(run)(X)], [X.reshape(4, 3, 1)] * 2)


def test_a_patched_condition_chooses_between_shapes_under_jit():
    body = """c = Equal(n, one) y = If(c) <
        then_branch = t () => (u) { u = Neg(x) }, else_branch = f () => (o) { o = Transpose(x) }>"""
    model = onnx2jax.compile(graph(body, x="float[3,4]", n="int64", one=np.int64(1)))
    y, _ = jax.jit(lambda x: model.tap({"x": x, "n": 1}, patch={"c": lambda c, seen: ~c}))(X)
    assert_close(y, X.T)


def test_seen_holds_what_came_before_and_ends_with_patched_values():
    calls = []

    def doubled(value, seen):
        calls.append({name: np.asarray(x) for name, x in seen.items()})
        return 2 * value

    model = onnx2jax.compile(DENSE)
    _, seen = model.tap({"x": X}, read=["y", "h", "a", "x"], patch={"h": doubled, "a": doubled})
    assert list(map(list, calls)) == [["x", "a"], ["x", "a", "h"]] and list(seen) == ["x", "a", "h", "y"]
    assert_close([calls[0]["a"], calls[1]["a"], seen["h"]], [X @ W, 2 * X @ W, 2 * np.tanh(2 * X @ W)])
    with pytest.raises(KeyError, match="comes after this patch"):
        model.tap({"x": X}, read="h", patch={"a": lambda a, seen: seen["h"]})


def test_closures_are_never_stale_and_compile_nothing(compiled):  # noqa: F811
    model, state = onnx2jax.compile(DENSE), {}
    for gain in (1.0, 2.0, 3.0):
        state["gain"], before = gain, len(compiled)
        y, _ = model.tap({"x": X}, read=["a"], patch={"h": lambda h, seen: h * state["gain"]})
        assert_close(y, gain * np.tanh(X @ W) @ V)
        assert gain == 1 or len(compiled) == before


def test_no_function_is_kept_and_no_weight_is_packed_twice():
    model = onnx2jax.compile(DENSE)
    function = lambda h, seen: h  # noqa: E731
    gone = weakref.ref(function)
    model.tap({"x": X}, patch={"h": function})
    del function
    gc.collect()
    (program,) = program_of(model).taps.newest_first()
    assert gone() is None and list(program.packed[model].values()) == [{}]


def test_an_adapter_under_jit_grad_and_vmap():
    model = onnx2jax.compile(DENSE)

    def ours(up, model):
        return model.tap({"x": X}, ["x"], {"a": lambda a, seen: a + seen["x"] @ up})[0].sum()

    def theirs(up, w):
        return (jnp.tanh(X @ (w + up)) @ V).sum()

    ups = normal(2, 4, 5)
    with jax.checking_leaks():
        by_up, by_model = jax.jit(jax.vmap(jax.grad(ours, (0, 1)), (0, None)))(ups, model)
    want = jax.vmap(jax.grad(theirs, (0, 1)), (0, None))(ups, W)
    assert_close([by_up, by_model.params["w"], jax.grad(ours)(ups[0], model)], [*want, want[0][0]])


def test_gradients_pass_through_the_codes_that_a_patch_leaves_alone():
    body = "codes = QuantizeLinear(x, s, z) d = DequantizeLinear(codes, s, z) y = Mul(d, half)"
    model, kept = onnx2jax.compile(graph(body, x="float[3,4]", **FLOATS)), np.arange(4) < 3

    def run(x, name, zero):
        return model.tap({"x": x}, ["codes"], {name: lambda value, seen: jnp.where(kept, value, zero)})[0]

    for name, zero in (("codes", 128), ("d", 0)):
        slope = jax.grad(lambda x, name=name, zero=zero: run(x, name, zero).sum())
        assert_close(run(X, name, zero), model(X) * kept)
        assert_close([slope(X), jax.jit(slope)(X)], [np.full_like(X, 0.5) * kept] * 2)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("c = Greater(x, zero) a = Log(x) b = Mul(a, w) y = Where(c, b, zero)", [[0, -1, 2]]),
        ("a = Log(x) b = Mul(a, w) y = Max(b, zero)", [[0, 3, 2]]),
        ("a = Softmax(x) b = Mul(a, w) c = IsNaN(b) y = Where(c, zero, b)", [[-np.inf] * 3, [0, 1, 2]]),
    ],
)
def test_a_patch_in_an_unselected_arm_keeps_nan_out_of_the_gradient(body, x):
    model = onnx2jax.compile(graph(body, x="float[N,3]", zero=np.float32(0), w=np.float32([1, 2, 4])))
    want = jax.grad(lambda x: model(x).sum())(np.float32(x))
    patch = {"a": lambda a, seen: 3 * a, "b": lambda b, seen: 2 * b}
    slope = jax.jit(jax.grad(lambda x: model.tap({"x": x}, ["a"], patch)[0].sum()))(np.float32(x))
    assert np.isfinite(slope).all()
    assert_close(slope, 6 * want)


LAYERS = graph(
    "c = Conv(x, k) s = Add(c, x) r = Relu(s) p = MatMul(r, w) b = Add(p, bias) t = Add(b, r) y = Relu(t)",
    x="float[1,16,16]",
    k=normal(16, 16, 1),
    w=normal(16, 16),
    bias=normal(16),
)


@pytest.mark.parametrize(("read", "patched"), [("c", "b"), ("p", "s"), ("t", "p")])
def test_tensors_inside_a_fused_layer(read, patched):
    feeds = {"x": normal(1, 16, 16)}
    y, seen = onnx2jax.compile(LAYERS).tap(feeds, [read], {patched: lambda value, seen: -value})
    assert_close([y, seen[read]], exposing(with_node(LAYERS, patched, "Neg"), [read], feeds), atol=1e-4)


def test_an_equal_model_shares_the_trace_and_not_the_weights():
    model = onnx2jax.compile(DENSE, params="learnt")
    run = jax.jit(lambda model: model.tap({"x": X}, ["w"], {"h": lambda h, seen: -h}))
    run(model)
    y, seen = run(pickle.loads(pickle.dumps(model.with_params({"w": 2 * W, "v": V}))))
    assert run._cache_size() == 1
    assert_close([y, seen["w"]], [-np.tanh(2 * X @ W) @ V, 2 * W])


def centred(h, seen):
    return h - h.mean(0)


def test_buckets_never_show():
    model = onnx2jax.compile(DENSE)
    for rows in (9, 10, 11):
        x = normal(rows, 4)
        y, seen = model.tap({"x": x}, ["a"], {"h": centred})
        assert_close([y, seen["a"]], [centred(np.tanh(x @ W), {}) @ V, x @ W])


def test_padded_inputs():
    body = "size = Shape(x) h = Tanh(x) r = Reshape(h, size) y = Add(r, x)"
    model, padded = onnx2jax.compile(graph(body, x="float[N,4]")), Padded(normal(5, 4), (3, 4))
    x = normal(5, 4)[:3]
    want = centred(np.tanh(x), {}) + x

    def masked(h, seen):
        return h.array - h.array.sum(0) / h.shape[0]

    def run(x, function):
        return model.tap({"x": x}, ["h"], {"h": function})

    for y, seen in (run(padded, centred), jax.jit(run, static_argnums=1)(padded, masked)):
        assert_close([np.asarray(y), np.asarray(seen["h"])], [want, want - x])
    with jax.checking_leaks():
        slope = jax.jit(jax.grad(lambda gain: run(padded, lambda h, _: gain * h.array)[0].array.sum()))(1.0)
    assert_close(slope, np.tanh(x).sum())
    with pytest.raises(AttributeError, match="since a true size is traced"):
        jax.jit(run, static_argnums=1)(padded, centred)


def test_sizes_that_depend_on_values_and_text():
    body = "m = Greater(x, half) kept = Compress(x, m) y = Neg(kept) words = StringConcat(t, t)"
    model = onnx2jax.compile(graph(body, "y, words", x="float[12]", t="string[1]", **FLOATS))
    patch = {"kept": centred, "t": lambda t, seen: [t[0].upper()]}
    y, seen = model.tap({"x": X.ravel(), "t": ["a"]}, ["kept"], patch)
    assert_close([y["y"], seen["kept"]], [-centred(X[X > 0.5], {}), centred(X[X > 0.5], {})])
    assert y["words"].tolist() == ["AA"]


def test_reading_a_mask_changes_no_draw_and_a_patch_can_switch_dropout_on():
    def dropout(training):
        body = "y, mask = Dropout(x, half, training)"
        return onnx2jax.compile(graph(body, x="float[3,4]", training=np.array(training), **FLOATS))

    key = jax.random.key(3)
    y, seen = dropout(True).tap({"x": X}, ["mask"], rng=key)
    switched, _ = dropout(False).tap({"x": X}, patch={"training": lambda _, seen: True}, rng=key)
    assert_close([y, switched, 2 * X * seen["mask"]], [dropout(True)(X, rng=key)] * 3)


def test_a_cut_model_reaches_whatever_its_inputs_give():
    h = np.tanh(X @ W)
    _, seen = onnx2jax.compile(DENSE, outputs="a").tap({"x": X}, ["y"])
    head = onnx2jax.compile(DENSE, inputs="h")
    y, _ = head.tap({"h": h}, patch={"h": centred})
    assert_close([seen["y"], y], [h @ V, centred(h, {}) @ V])
    with pytest.raises(InvalidInput, match="'a' cannot be tapped without the input 'x'"):
        head.tap({"h": h}, ["a"])


def test_the_input_of_a_cut_comes_before_every_result():
    model = onnx2jax.compile(graph("a = Neg(x) b = Exp(x) y = Add(a, b)", x="float[3,4]"), inputs="b")
    y, seen = model.tap({"x": X, "b": X}, ["a", "b"], {"b": lambda b, seen: 3 * b})
    assert list(seen) == ["b", "a"]
    assert_close(y, 2 * X)


def test_a_patch_keeps_64_bits_and_the_callers_setting():
    model = onnx2jax.compile(graph("d = Mul(x, x) y = Add(d, x)", x="double[1]"))

    def nudged(d, seen):
        assert not jax.enable_x64.value
        return d + 1e-12

    assert model.tap({"x": np.ones(1)}, patch={"d": nudged})[0] == 2 + 1e-12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch": {"h": lambda h, seen: h[0]}}, r"'h' must return float32\[3,5\].* not float32\[5\]"),
        ({"patch": {"h": lambda h, seen: h > 0}}, r"not bool\[3,5\]"),
        ({"patch": {"h": lambda h, seen: None}}, "not NoneType"),
        ({"patch": {"h": X}}, r"functions of \(value, seen\)"),
        ({"read": ["hh"]}, "read= names 'hh'.* Nearest to 'hh': 'h'"),
        ({"read": [3]}, "names of tensors, not int"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        onnx2jax.compile(DENSE).tap({"x": X}, **options)


def test_an_exception_of_a_patch_stays_its_own():
    with pytest.raises(ZeroDivisionError):
        onnx2jax.compile(DENSE).tap({"x": X}, patch={"h": lambda h, seen: 1 / 0})


def test_taps_follow_the_precision_and_the_choice_of_params():
    proto = graph(
        "c = Cast<to=1>(x) a = MatMul(c, w) dead = Mul(a, half) y = MatMul(a, v)",
        x="float[3,4]",
        w=W,
        v=V,
        **FLOATS,
    )
    with jax.enable_x64(True):
        model, x = onnx2jax.compile(proto, precision="float64", params=["v"]), X.astype(float)
        y, seen = model.tap({"x": x}, ["dead"], {"w": lambda w, seen: w + 1e-9})
        a = x @ (W.astype(float) + 1e-9)
        assert_close([y, seen["dead"]], [a @ V, a / 2], rtol=1e-13, atol=1e-13)
