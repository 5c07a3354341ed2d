"""`g` is `x[x[:, 0] > 0]`, padded to a bound; `h` is the same with another mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from tests.support import INT64_MAX, INT64_MIN, assert_close, graph, ints, normal, reference

SELECT = """
    first = Gather<axis=1>(x, i0) mask = Greater(first, f0) n = NonZero(mask)
    at = Transpose(n) g = GatherND(x, at)
    second = Gather<axis=1>(x, i1) other = Greater(second, f0) h = Compress<axis=0>(x, other)
    flat = Squeeze(n, zero) count = Shape<end=1>(g)
"""
CONSTANTS = {
    "i0": np.int64(0),
    "i1": np.int64(1),
    "f0": np.float32(0),
    "f2": np.float32(2),
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "three": ints(3),
    "last": ints(-1),
    "back2": ints(-2),
    "end": ints(INT64_MAX),
    "front": ints(INT64_MIN),
    "pads": ints(1, 0, 2, 1),
    "by3": ints(3, -1),
    "w": normal(3, 3),
    "b": normal(3),
    "kernel": normal(3, 3, 3),
    "both": ints(1, 2),
}
# Each keeps the form [rows, 3], and reads `@` and defines `#`.
STEPS = [
    "# = Mul(@, b)",
    "#a = Abs(@) #b = Add(#a, f2) #c = Log(#b) # = Div(b, #c)",
    "#a = Mul(@, @) #b = Log(#a) # = Tanh(#b)",
    "#a = Less(@, f0) # = Where(#a, b, @)",
    "# = Clip(@, f0, f2)",
    "# = Softmax<axis=0>(@)",
    "# = LogSoftmax<axis=0>(@)",
    "# = CumSum<reverse=1>(@, i0)",
    "# = MatMul(@, w)",
    "# = Gemm(@, w, b)",
    "#a = Transpose(@) #b = MatMul(@, #a) # = MatMul(#b, @)",
    "# = LayerNormalization(@, b, b)",
    "#a = ReduceMean(@, zero) # = Sub(@, #a)",
    "# = Concat<axis=0>(@, w, h)",
    "# = Concat<axis=0>(w, @)",
    "# = Slice(@, last, front, zero, last)",
    "#a = Concat<axis=0>(@, w) # = Slice(#a, one, last, zero, two)",
    "#a = Pad(@, pads, f2) # = Slice(#a, one, end, one)",
    "#a = Reshape(@, by3) # = Transpose(#a)",
    "#a = Flatten<axis=0>(@) #s = Shape(@) # = Reshape(#a, #s)",
    "#s = Shape(@) #a = Expand(b, #s) #c = ConstantOfShape(#s) # = Sum(@, #a, #c)",
    "#s = Shape<end=1>(@) #k = Min(#s, two) #, #i = TopK<axis=0>(@, #k)",
    "#s = Shape(@) #k = Gather(#s, i0) #r = Range(i0, #k, i1) #n = Sub(last, #r) # = Gather(@, #n)",
    "#a = Transpose(@) #b = Unsqueeze(#a, zero) #c = Conv<pads=[1,2], strides=[2]>(#b, kernel, b) "
    "#d = Squeeze(#c, zero) # = Transpose(#d)",
    "#a = Transpose(@) #b = Unsqueeze(#a, zero) #c = ConvTranspose<pads=[1,0], strides=[2]>(#b, kernel) "
    "#d = Squeeze(#c, zero) # = Transpose(#d)",
]
ENDINGS = [
    *(
        f"y = Reduce{kind}(g, zero)"
        for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp")
    ),
    "y = ArgMax<select_last_index=1>(g)",
    "y = ArgMin<axis=1, keepdims=0>(g)",
    "y = Size(g)",
    "s = Size(g) f = Cast<to=1>(s) y = Range(f0, f, f2)",
    "s = Shape(g) y = Cast<to=1>(s)",
    "y = Gather(g, last)",
    "y = Gather(x, flat)",
    "y = Slice(g, back2, end)",
    "y = Slice(x, one, count)",
    "y = Tile(g, both)",
    "y, z = Split<axis=1>(g, both)",
    "y = ScatterND(x, at, g)",
    'y = ScatterND<reduction="add">(x, at, g)',
    's = Shape(g) e = Expand(at, s) y = ScatterElements<reduction="mul">(x, e, g)',
    "k = ArgMax<axis=1>(g) y = GatherElements<axis=1>(g, k)",
    "k = Add(flat, one) y = Div(flat, k)",
    "p = Greater(g, f0) y = NonZero(p)",
    "c = Gather<axis=1>(g, i1) p = Less(c, f0) y = Compress<axis=0>(g, p)",
    "v, y = TopK<axis=0, largest=0>(g, one)",
]


def inputs(kept, others=2):
    x = np.abs(normal(6, 3, seed=kept)) + 0.1
    x[: 6 - kept, 0] *= -1
    x[others:, 1] *= -1
    x[0, 2] = 0  # where padding is likeliest to point, and the log is infinite
    return x


def build(body):
    proto = graph(SELECT + body, x="float[6,3]", **CONSTANTS)
    selects_again = "y = NonZero" in body or "y = Compress" in body
    bounds = {"n": 5, "h": 5} if " h)" in body else {"n": 5, "y": 16} if selects_again else {"n": 5}
    return proto, onnx2jax.compile(proto, bounds=bounds)


def chained(steps):
    names = ["g", *(f"t{index}" for index in range(1, len(steps))), "y"]
    return " ".join(
        step.replace("@", a).replace("#", b) for step, a, b in zip(steps, names, names[1:], strict=False)
    )


def assert_padding_is_invisible(body, counts=(1, 3, 5)):
    proto, model = build(body)
    jitted = jax.jit(model)
    for x in map(inputs, counts):
        y = jitted(x)
        y = (
            np.asarray(y.array)[tuple(slice(int(n)) for n in y.shape)]
            if isinstance(y, onnx2jax.Padded)
            else y
        )
        assert_close([y], reference(proto, {"x": x}), atol=1e-4)


def assert_gradient_is_that_of_the_trimmed_graph(body):
    proto, bounded = build(body)

    def loss(model, x):
        y = model(x)
        return jnp.sin(y.array if isinstance(y, onnx2jax.Padded) else y).sum()

    got = jax.jit(jax.grad(loss, (0, 1)))(bounded, inputs(3))
    want = jax.grad(loss, (0, 1))(onnx2jax.compile(proto), inputs(3))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("body", [*(chained([step]) for step in STEPS), *ENDINGS])
def test_padding_never_changes_an_answer(body):
    assert_padding_is_invisible(body)


@settings(max_examples=max(settings().max_examples // 6, 1))
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=4))
def test_true_sizes_travel_through_chains_of_operators(steps):
    assert_padding_is_invisible(chained(steps))


@pytest.mark.parametrize("steps", [(2, 1), (5, 10, 12), (13, 23)])
def test_padding_stays_out_of_gradients(steps):
    assert_gradient_is_that_of_the_trimmed_graph(chained([STEPS[index] for index in steps]))


def test_nothing_selected_gives_empty_results_and_identities():
    assert_padding_is_invisible("s = Softmax<axis=0>(g) t = ReduceSum(s, zero) y = Concat<axis=0>(s, t)", [0])


def test_sizes_that_differ_broadcast_or_raise():
    proto, model = build("y = Add(g, h)")
    for x in (inputs(3, 3), inputs(3, 1), inputs(1, 4)):
        assert_close([model(x).trim()], reference(proto, {"x": x}))
    with pytest.raises(onnx2jax.InvalidInput, match=r"\(Add\).*do not broadcast"):
        model(inputs(3, 2))


@pytest.mark.parametrize("body", ["y = Squeeze(g)", "y = Det(g)"])
def test_an_operator_with_no_rule_works_in_a_plain_call_and_is_refused_under_jit(body):
    proto, model = build(body)
    assert_close([model(inputs(3))], reference(proto, {"x": inputs(3)}))
    with pytest.raises(onnx2jax.NotStatic, match="padded"):
        jax.jit(model)(inputs(3))


def test_exceeding_a_bound_raises_without_logging(caplog):
    model = build("y = Relu(g)")[1]
    with pytest.raises(onnx2jax.InvalidInput, match=r"NonZero.*bound of 5"):
        model(inputs(6))
    with pytest.raises(Exception, match="bound of 5"):
        jax.block_until_ready(jax.jit(lambda x: model(x).array)(inputs(6)))
    assert not [record for record in caplog.records if record.exc_info]


def test_vmap_gives_each_item_its_own_size():
    y = jax.vmap(build("y = Exp(g)")[1])(np.stack([inputs(1), inputs(4)]))

    assert y.array.shape == (2, 5, 3)
    assert y.shape[0].tolist() == [1, 4]
    assert (np.asarray(y.array)[0, 1:] == 0).all()
    with pytest.raises(onnx2jax.NotStatic, match="trim"):
        y.trim()


def test_a_detector_head_filters_suppresses_and_gathers():
    body = """
        good = Greater(scores, low) n = NonZero(good) kept = Squeeze(n, zero)
        b = Gather(boxes, kept) s = Gather(scores, kept) b3 = Unsqueeze(b, zero) s3 = Unsqueeze(s, front)
        rows = NonMaxSuppression(b3, s3, most, iou) chosen = Gather<axis=1>(rows, two) y = Gather(b, chosen)
    """
    constants = {"low": np.float32(-0.5), "zero": ints(0), "front": ints(0, 1), "two": np.int64(2)}
    proto = graph(
        body, boxes="float[20,4]", scores="float[20]", most=ints(9), iou=np.float32([0.1]), **constants
    )
    feeds = {"boxes": normal(20, 4), "scores": normal(20)}
    y = jax.jit(onnx2jax.compile(proto, bounds={"n": 18, "rows": 9}))(**feeds)
    assert_close([y.trim()], reference(proto, feeds))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_integer_mean_does_not_overflow_along_a_padded_axis(sign):
    proto = graph("kept = Compress(t, keep) y = ReduceMean(kept)", t="int64[3]", keep="bool[3]")
    feeds = {"t": sign * ints(1_700_000_000, 1_700_000_011, 5), "keep": np.array([True, True, False])}
    assert_close([jax.jit(onnx2jax.compile(proto, bounds={"kept": 3}))(**feeds)], reference(proto, feeds))


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(g) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, g)",
        "s = MatMul(g, q) d = Div(s, f2) a = Add(d, s0) p = Softmax(a) y = MatMul(p, g)",
        "s = MatMul(g, w) p = Softmax(s) y = MatMul(p, b)",
    ],
)
def test_attention_with_a_vector_follows_a_padded_axis(body):
    extra = "q = ReduceMean<keepdims=0>(x, zero) s0 = ReduceMax<keepdims=0>(x)"
    proto, x = graph(f"{SELECT} {extra} {body}", x="float[8,3]", **CONSTANTS), normal(8, 3)
    y = jax.jit(onnx2jax.compile(proto, bounds={"n": 8}))(x)
    assert_close([y.trim() if isinstance(y, onnx2jax.Padded) else y], reference(proto, {"x": x}))
