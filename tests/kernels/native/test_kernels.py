"""Each build of the native kernels that this processor can run, against the portable form."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.core import Context, Settings
from onnx2jax.kernels.integer import span_with_zero
from onnx2jax.kernels.native import library
from tests.support import assert_close, attributes, declared, graph, normal, reference

# Around the widths of vectors, panels and strips.
WIDTHS = st.sampled_from([1, 3, 4, 7, 8, 15, 16, 17, 24, 33, 48, 64, 65, 80, 130])
ACTIVATIONS = st.sampled_from(
    [
        "Identity(t)",
        "Relu(t)",
        "LeakyRelu<alpha=0.3>(t)",
        "HardSwish(t)",
        "Gelu(t)",
        'Gelu<approximate="tanh">(t)',
        "Mul(t, gate)",
        "Clip(t, low, high)",
    ]
)
BOUNDS = {"low": np.float32(-0.5), "high": np.float32(1.5)}


def using(name):
    return mock.patch.dict(os.environ, {library.SWITCH: name})


def on_each_build(function, *args):
    """The results by the build's name, from one program."""

    def every(*args):
        results = {}
        for name in library.available():
            with using(name):
                results[name] = function(*args)
        return results

    return jax.device_get(jax.jit(every)(*args))


def assert_builds_agree(body, feeds, *, atol=2e-5, options=None, with_slopes=False, **stored):
    """With packed weights, and with traced ones, which a kernel reads as they lie."""
    proto = graph(body, **{name: declared(x) for name, x in feeds.items()}, **stored)
    params = onnx2jax.compile(proto).params

    def outcome(params, feeds):
        model = onnx2jax.compile(proto, **(options or {}))
        if not with_slopes:
            return [model(**feeds), model.apply(params, **feeds)]
        y, pull_back = jax.vjp(lambda params, feeds: model.apply(params, **feeds), params, feeds)
        return [y, *jax.tree.leaves(pull_back(normal(*y.shape) / y.size**0.5))]

    results = on_each_build(outcome, params, feeds)
    for name in results:
        assert_close(results[name], results[library.PORTABLE], atol=atol)


def with_nan(x):
    x = x.copy()
    x.flat[x.size // 3 : x.size // 3 + 1] = np.nan
    return x


@given(st.sampled_from([0, 1, 2, 5, 7, 13, 50]), WIDTHS, WIDTHS, ACTIVATIONS, st.booleans())
@example(200, 600, 290, "Gelu(t)", False)  # several blocks each way
@example(3, 70, 1100, "Relu(t)", False)
@example(2, 0, 16, "Relu(t)", False)
def test_dense_layers(rows, depth, columns, activation, has_nan):
    x = normal(2, rows, depth)
    feeds = {"x": with_nan(x) if has_nan else x, "z": normal(2, rows, columns)}
    body = f"p = MatMul(x, w) q = Add(p, b) t = Add(z, q) gate = Sigmoid(t) y = {activation}"
    weights = {"w": normal(depth, columns) / (depth or 1) ** 0.5, "b": normal(columns)}
    assert_builds_agree(body, feeds, **weights, **BOUNDS)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 7, 33), (2, 3, 33, 18)), ((3, 14, 70), (70, 65)), ((33,), (33, 20))]
)
def test_products_have_the_portable_derivatives(left, right):
    feeds = {"x": normal(*left), "w": normal(*right) / 8}
    assert_builds_agree("p = MatMul(x, w) y = Relu(p)", feeds, with_slopes=True)


@pytest.mark.parametrize("build", [name for name in library.available() if name != library.PORTABLE])
def test_a_long_sum_rounds_no_worse_than_in_blocks(build):
    """The portable form sums in XLA's order, which changes with the processor and the version."""
    x = np.full((2, 100_000), 0.1, np.float32)
    proto = graph("y = MatMul(x, w)", x=declared(x), w=np.ones((100_000, 4), np.float32))
    with using(build):
        np.testing.assert_allclose(onnx2jax.compile(proto)(x), 10_000, rtol=2e-5)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("btgi,gih->btgh", (2, 3, 4, 5), (4, 5, 6)),
        ("ijk,kmj->mi", (3, 4, 5), (5, 6, 4)),
        ("i,j->ji", (3,), (5,)),
        ("bi,bi->", (2, 3), (2, 3)),
        ("bij,bjk->bik", (1, 3, 4), (2, 4, 5)),  # XLA's, since it broadcasts
        ("ij,kl->ik", (3, 4), (5, 6)),
    ],
)
def test_einsums(equation, left, right):
    assert_builds_agree(f'y = Einsum<equation="{equation}">(x, w)', {"x": normal(*left)}, w=normal(*right))


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def by_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, dilations = by_axis(1, 3), by_axis(1, 2)
    group, depth, features = draw(
        st.tuples(st.sampled_from([1, 1, 2, 3]), WIDTHS, WIDTHS)
        | st.tuples(WIDTHS, st.just(1), st.integers(1, 2))
    )
    spans = [
        (size - 1) * gap + 1 + more for size, gap, more in zip(kernel, dilations, by_axis(0, 7), strict=True)
    ]
    window = attributes(group=group, strides=by_axis(1, 3), dilations=dilations, pads=by_axis(0, 2, 2 * rank))
    return window, (draw(st.integers(1, 2)), group * depth, *spans), (group * features, depth, *kernel)


def convolution_case(window, shape, filters, activation):
    body = (
        f"p = Conv{window}(x, w, b) r = Conv{window}(x, w) t = Add(p, r) gate = Sigmoid(t) y = {activation}"
    )
    weights = {"w": normal(*filters) / np.prod(filters[1:]) ** 0.5, "b": normal(filters[0]), **BOUNDS}
    return body, normal(*shape), {name: x.astype(np.float32) for name, x in weights.items()}


@given(convolutions(), ACTIVATIONS, st.booleans())
@example(("<pads=[1,1,1,1]>", (2, 80, 13, 15), (80, 80, 3, 3)), "Relu(t)", True)  # Winograd's
@example(("<pads=[0,2,1,0]>", (1, 33, 10, 9), (25, 33, 3, 3)), "Relu(t)", True)
@example(("<pads=[99,99]>", (1, 2, 40), (16, 2, 200)), "Relu(t)", False)  # more taps than a block has
@example(("<group=1030>", (1, 1030, 9), (1030, 1, 3)), "Relu(t)", False)
def test_convolutions(case, activation, has_nan):
    body, x, weights = convolution_case(*case, activation)
    assert_builds_agree(body, {"x": with_nan(x) if has_nan else x}, **weights)


@pytest.mark.parametrize(
    "case",
    [
        ("<pads=[1,1,1,1]>", (2, 32, 9, 8), (48, 32, 3, 3)),
        ("<strides=[2,3], pads=[0,2,1,0], dilations=[2,1]>", (2, 3, 12, 11), (17, 3, 3, 2)),
        ("<strides=[2,2]>", (1, 20, 6, 7), (16, 20, 1, 1)),
        ("<group=2, strides=[2], pads=[3,0]>", (2, 6, 9), (10, 3, 2)),
        ("<strides=[4], dilations=[2], pads=[7,1]>", (1, 4, 15), (6, 4, 5)),
        ("<strides=[5,4]>", (1, 4, 11, 9), (6, 4, 5, 4)),
        ("<group=5, pads=[1,1]>", (2, 5, 9), (5, 1, 3)),
        ("<pads=[1,2]>", (3, 70, 190), (9, 70, 3)),  # several blocks of taps, and of positions
        ("<group=2, pads=[1,0,1,0,1,1]>", (2, 34, 3, 4, 3), (14, 17, 2, 3, 2)),
    ],
)
def test_convolutions_have_the_portable_derivatives(case):
    body, x, weights = convolution_case(*case, "Gelu(t)")
    assert_builds_agree(body, {"x": x}, with_slopes=True, **weights)


@pytest.mark.parametrize("channels", [3, 40])
def test_maximum_pools(channels):
    body = "c = Conv(x, w) y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,2,1]>(c)"
    assert_builds_agree(body, {"x": with_nan(normal(2, 4, 7, 5))}, w=normal(channels, 4, 1, 1))


@pytest.mark.parametrize(("bits", "rows", "columns"), [(2, 1, 70), (4, 3, 130), (4, 20, 17), (8, 7, 64)])
def test_weights_of_a_few_bits(bits, rows, columns):
    depth, block = 560, 16
    codes = np.random.default_rng(0).integers(0, 256, (columns, depth // block, block * bits // 8), np.uint8)
    node = f"MatMulNBits{attributes(K=depth, N=columns, block_size=block, bits=bits)}"
    scales = normal(columns * depth // block) / 2**bits / 8
    assert_builds_agree(f"y = com.microsoft.{node}(x, w, s)", {"x": normal(rows, depth)}, w=codes, s=scales)


@pytest.mark.parametrize(("depth", "columns"), [(33, 20), (64, 130)])
def test_bfloat16_products(depth, columns):
    """The factors are rounded already, so that any precision gives the same sums."""
    x, w = (
        a.astype(jax.numpy.bfloat16).astype(np.float32) for a in (normal(9, depth), normal(depth, columns))
    )
    assert_builds_agree("y = MatMul(x, w)", {"x": x}, options={"precision": "bfloat16"}, w=w)


@given(WIDTHS, WIDTHS, WIDTHS)
@example(1, 5, 3)
@example(7, 64, 17)
@example(1, 1030, 200)
@example(13, 2100, 70)
def test_byte_products_are_exact(rows, depth, columns):
    rng = np.random.default_rng(depth)
    x, w = (
        rng.choice([0, 7, 255], (rows, depth)).astype(np.uint8),
        rng.choice([-128, 3, 127], (depth, columns)),
    )
    proto = graph("y = MatMulInteger(x, w, a)", x=declared(x), w=w.astype(np.int8), a=np.uint8(9))
    for y in on_each_build(lambda x: onnx2jax.compile(proto)(x), x).values():
        np.testing.assert_array_equal(y, (x.astype(int) - 9) @ w)


@pytest.mark.parametrize("size", [1, 17, 100])
def test_the_span_of_a_dynamic_quantiser(size):
    x = normal(size)
    cases = [x, abs(x), -abs(x), with_nan(x), np.append(x, np.float32(-np.inf))]
    context = Context(Settings(platform="cpu"))

    for spans in on_each_build(lambda cases: [span_with_zero(context, x) for x in cases], cases).values():
        np.testing.assert_array_equal(spans, [(x.min(initial=0), x.max(initial=0)) for x in cases])


@pytest.mark.parametrize(
    ("node", "gates", "batch", "units"),
    [
        ('LSTM<direction="bidirectional">', 4, 1, 5),
        ('LSTM<direction="bidirectional">', 4, 27, 32),
        ('GRU<direction="bidirectional">', 3, 7, 21),
        ('GRU<direction="bidirectional", linear_before_reset=1>', 3, 2, 70),
    ],
)
def test_recurrent_layers(node, gates, batch, units):
    x = normal(6, batch, 4)
    x[3, 0, 0] = np.nan
    feeds = {"x": x, "n": (np.arange(batch, dtype=np.int32) + 5) % 7, "h": normal(2, batch, units)}
    weights = {"w": normal(2, gates * units, 4), "r": normal(2, gates * units, units) / units**0.5}
    body = f"some = {node}(x, w, r, b, n, h) all = {node}(x, w, r) y = Concat<axis=0>(some, all)"
    assert_builds_agree(body, feeds, b=normal(2, 2 * gates * units), **weights)


@pytest.mark.parametrize(("depth", "columns"), [(70, 33), (20, 600)])
def test_a_gradient_passes_through_packed_weights(depth, columns):
    x, w = normal(9, depth), normal(depth, columns) / 8
    proto = graph("y = MatMul(x, w)", x=declared(x), w=w)
    slopes = on_each_build(lambda x: jax.grad(lambda x: (onnx2jax.compile(proto)(x) ** 2).sum() / 2)(x), x)
    assert_close(list(slopes.values()), [x @ w @ w.T] * len(slopes), atol=1e-4)


@pytest.mark.parametrize("size", [1, 5, 16, 37, 384])
def test_layer_normalisation(size):
    x = np.stack(
        [normal(size), 1e3 + normal(size).round(), np.full(size, 0.1, np.float32), with_nan(normal(size))]
    )
    assert_builds_agree(
        "y = LayerNormalization(x, g, b)", {"x": x}, atol=2e-4, g=normal(size), b=normal(size) / 2
    )


SPELLED_OUT = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) m = Add(s, bias) p = Softmax(m)"
ATTENTIONS = [
    f"{SPELLED_OUT} y = MatMul(p, v)",
    f"{SPELLED_OUT} n = IsNaN(p) z = Constant<value_float=0.0>() o = Where(n, z, p) y = MatMul(o, v)",
    "y = Attention<is_causal=1>(q, k, v, bias)",
]


@given(
    st.sampled_from(ATTENTIONS),
    st.sampled_from([4, 17, 70]),
    st.sampled_from([1, 7, 100, 200]),
    st.sampled_from([3, 16, 40]),
    st.sampled_from([(1, 1, False), (2, 1, True), (1, 2, True)]),
)
def test_attention(body, queries, keys, size, biased):
    batch, heads, by_query = biased
    bias = normal(batch, heads, queries if by_query else 1, keys)
    bias[..., : keys // 2] = -np.inf
    if by_query:
        bias[..., 1, :], bias[..., 2, -1], bias[..., 3, :] = -np.inf, np.nan, np.finfo(np.float32).min
    feeds = {"q": normal(2, 2, queries, size) / 4, "k": normal(2, 2, keys, size), "bias": bias}
    feeds["v"] = normal(2, 2, keys, size + 1)
    proto = graph(body, opset=23, **{name: declared(x) for name, x in feeds.items()})
    results = on_each_build(lambda feeds: onnx2jax.compile(proto)(**feeds), feeds)
    for name in results:
        assert_close(results[name], results[library.PORTABLE])


def test_attention_with_shared_keys_has_the_portable_derivatives():
    feeds = {"q": normal(2, 4, 70, 8), "k": normal(2, 2, 100, 8), "v": normal(2, 2, 100, 20)}
    feeds["bias"] = normal(70, 100)
    body = "y = Attention<is_causal=1>(q, k, v, bias)"
    assert_builds_agree(body, feeds, with_slopes=True, opset=23)


CURVES = {
    "Gelu(t)": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    'Gelu<approximate="tanh">(t)': lambda x: (
        x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    ),
    "Mul(t, gate)": lambda x: x / (1 + np.exp(-x)),
    "HardSwish(t)": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("activation", CURVES)
def test_fused_activations_are_accurate_over_the_whole_range(activation):
    extremes = [0, -0.0, 1e-30, 88, -88, -104, 1e12, -1e12, 3e38, np.inf, -np.inf, np.nan]
    z = np.concatenate([np.linspace(-12, 12, 2036), extremes]).astype(np.float32).reshape(-1, 16)
    body = f"p = MatMul(x, w) t = Add(p, z) gate = Sigmoid(t) y = {activation}"
    proto = graph(body, x="float[128,1]", z=declared(z), w=normal(1, 16))
    with np.errstate(all="ignore"):
        exact = CURVES[activation](z.astype(np.float64))
    for y in on_each_build(lambda z: onnx2jax.compile(proto)(0 * normal(128, 1), z), z).values():
        np.testing.assert_allclose(y, exact, rtol=1e-6, atol=1e-6)


def test_threads_share_the_kernels():
    body, x, weights = convolution_case("<pads=[1,1,1,1]>", (1, 32, 24, 24), (64, 32, 3, 3), "Relu(t)")
    proto = graph(body, x=declared(x), **weights)
    inputs = [x + shift for shift in range(8)]
    for name in library.available():
        with using(name), ThreadPoolExecutor(4) as pool:
            model = onnx2jax.compile(proto)
            for x, y in zip(inputs * 3, pool.map(model, inputs * 3), strict=True):
                np.testing.assert_array_equal(y, model(x))
        assert_close([y], reference(proto, {"x": x}), atol=1e-4)
