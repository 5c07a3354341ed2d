"""The CPU's variants against the portable forms, which any other platform gets."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.core import Context, Settings
from onnx2jax.kernels.attention import Scoring, attend
from onnx2jax.kernels.cpu import attention
from onnx2jax.kernels.native import library
from tests.support import assert_close, attributes, declared, graph, normal, reference

NIBBLES = (np.abs(normal(1024, 64, 8)) * 60).astype(np.uint8)
LAYERS = {
    "dense by columns": ("Gemm(x, w, b)", (3, 512), {"w": normal(512, 256) / 16, "b": normal(256)}),
    "activation": (
        'com.microsoft.FusedGemm<activation="Tanh">(x, w, b)',
        (3, 8),
        {"w": normal(8, 4), "b": normal(4)},
    ),
    "depthwise": ("Conv<group=4, pads=[1,1]>(x, w, b)", (2, 4, 9), {"w": normal(4, 1, 3), "b": normal(4)}),
    "patches": ("Conv<strides=[2,1]>(x, w)", (1, 3, 6, 5), {"w": normal(4, 3, 3, 2)}),
    "grouped patches": ("Conv<group=2>(x, w)", (2, 4, 7), {"w": normal(6, 2, 3)}),
    "many taps": ("Conv<group=2, dilations=[2], pads=[9,4]>(x, w)", (1, 2, 140), {"w": normal(4, 1, 70)}),
    "narrow groups": ("Conv<group=4, strides=[1,2]>(x, w)", (2, 8, 9, 12), {"w": normal(12, 2, 2, 3)}),
    "wide groups": (
        "Conv<group=2, strides=[2], pads=[3,0]>(x, w)",
        (2, 18, 300),
        {"w": normal(16, 9, 3) / 4},
    ),
    "one feature": ("Conv<pads=[1,0,3,1], dilations=[2,1]>(x, w)", (1, 9, 10, 9), {"w": normal(1, 9, 2, 3)}),
    "three axes": ("Conv<strides=[2,1,1]>(x, w)", (1, 8, 7, 6, 6), {"w": normal(9, 8, 3, 2, 2) / 8}),
    "phases": (
        "ConvTranspose<strides=[3], pads=[1,2]>(x, w, b)",
        (2, 3, 5),
        {"w": normal(3, 2, 5), "b": normal(2)},
    ),
    "taps": ("AveragePool<kernel_shape=[3], pads=[1,0]>(x)", (2, 3, 7), {}),
    "blocks in pieces": (
        "com.microsoft.MatMulNBits<K=1024, N=1024, block_size=16>(x, w, s)",
        (2, 1024),
        {"w": NIBBLES, "s": normal(1024 * 64) / 128},
    ),
}


@pytest.fixture(autouse=True, scope="module")
def _without_native_kernels():
    with mock.patch.dict("os.environ", {library.SWITCH: library.PORTABLE}):
        yield


def layer(name):
    node, shape, stored = LAYERS[name]
    x = normal(*shape)
    return graph(f"y = {node}", x=declared(x), **stored), x


def loss(model, x):
    y = model(x)
    return (y * normal(*y.shape[1:])).sum()


def squares(model, x):
    return (model(x) ** 2).sum() / 100


def values_and_slopes(model, x):
    return model(x), jax.grad(loss, (0, 1))(model, x)


def assert_like_portable(function, proto, x):
    got, want = (
        jax.tree.leaves(jax.jit(function)(onnx2jax.compile(proto, platform=platform), x))
        for platform in ("cpu", "tpu")
    )
    peaks = [np.abs(y).max() or 1 for y in want]
    assert_close(*([y / peak for y, peak in zip(ys, peaks, strict=True)] for ys in (got, want)), atol=2e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_variant_has_the_values_and_derivatives_of_the_portable_form(name):
    proto, x = layer(name)
    assert_close(*(onnx2jax.compile(proto, platform=platform)(x) for platform in ("cpu", "tpu")), atol=2e-5)
    assert_like_portable(jax.grad(loss, (0, 1)), proto, x)


@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_a_convolution_of_any_geometry_has_the_gradients_of_the_portable_form(data):
    def some(low, high, count):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    rank, group = some(1, 3, 2)
    channels, features = (data.draw(st.sampled_from([1, 2, 9])) for _ in range(2))
    kernel, strides, dilations = some(1, 3, rank), some(1, 3, rank), some(1, 2, rank)
    least = [260, 9, 5][rank - 1]  # smaller maps are unfolded
    by_axis = zip(kernel, strides, dilations, some(0, 2, rank), strict=True)
    x = normal(1, group * channels, *(least * step + (n - 1) * gap + more for n, step, gap, more in by_axis))
    options = attributes(group=group, strides=strides, dilations=dilations, pads=some(0, 4, 2 * rank))
    proto = graph(f"y = Conv{options}(x, w)", x=declared(x), w=normal(group * features, channels, *kernel))
    assert_like_portable(values_and_slopes, proto, x)


def second_order(model, x):
    slopes = jax.grad(squares, (0, 1))
    return jax.jvp(slopes, (model, x), (model, x[::-1]))[1]


def by_example(model, x):
    return jax.vmap(jax.grad(loss, (0, 1)), (None, 0))(model, np.float32([1, -2]).reshape(2, 1, 1, 1) * x)


@pytest.mark.parametrize("function", [second_order, by_example])
def test_the_gradients_of_a_convolution_can_be_transformed_again(function):
    proto = graph("y = Conv<strides=[2]>(x, w)", x="float[2,2,300]", w=normal(3, 2, 3))
    assert_like_portable(function, proto, normal(2, 2, 300))


LOOPS = graph(
    "c = Conv<group=2, strides=[2]>(x, w) y = Conv<group=16>(c, d)",
    x="float[N,18,T]",
    w=normal(16, 9, 3) / 4,
    d=normal(16, 1, 66) / 8,
)


def test_loops_and_their_gradients_follow_meshes_and_symbolic_sizes():
    model, x = onnx2jax.compile(LOOPS), normal(2, 18, 600)
    mesh, slopes = jax.make_mesh((2,), ("data",)), jax.grad(squares, (0, 1))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    by_shard = jax.shard_map(
        jax.grad(lambda model, x: jax.lax.psum(squares(model, x), "data"), (0, 1)),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=(jax.P(), jax.P("data")),
    )
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 18, t + 200"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jax.tree.leaves(slopes(model, x))))(any_size)
    on_mesh = jax.jit(slopes).lower(model, split).compile()
    want = jax.tree.leaves(jax.jit(slopes)(onnx2jax.compile(LOOPS, platform="tpu"), x))

    assert "all-gather" not in on_mesh.as_text()
    for got in (on_mesh(model, split), jax.jit(by_shard)(model, split), exported.call(x)):
        assert_close(jax.tree.leaves(got), want, atol=1e-4)


def test_gradients_by_example_stay_split_across_a_mesh():
    proto, x = graph("y = Conv<group=2>(x, w)", x="float[1,2,9]", w=normal(2, 1, 3)), normal(2, 2, 9)
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    model, split = onnx2jax.compile(proto), jax.device_put(x[:, None], jax.NamedSharding(mesh, jax.P("data")))
    slopes = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))

    on_mesh = slopes.lower(model, split).compile()

    assert "all-gather" not in on_mesh.as_text()
    assert_close(*map(jax.tree.leaves, (on_mesh(model, split), slopes(model, x[:, None]))))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_picture_that_is_split_by_columns_is_not_gathered(kind):
    proto, x = graph("y = Conv(x, w)", x="float[2,4,6,6]", w=normal(8, 4, 1, 1)), normal(2, 4, 6, 6)
    mesh = jax.make_mesh((2,), ("columns",), axis_types=(kind,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, None, None, "columns")))

    on_mesh = jax.jit(onnx2jax.compile(proto)).lower(split).compile()

    assert "all-gather" not in on_mesh.as_text()
    assert_close([on_mesh(split)], reference(proto, {"x": x}))


@pytest.mark.parametrize(
    ("node", "shared_heads", "mask"),
    [
        ("Attention<is_causal=1>(x, k, v)", 2, None),
        ("Attention<softcap=2.0>(x, k, v, mask)", 4, normal(2, 1, 1, 6)),
        ("Attention(x, k, v, mask)", 1, normal(4, 7, 6) > 0.5),
    ],
)
def test_attention_in_pieces_is_that_in_one_go(node, shared_heads, mask):
    x, shape = normal(2, 4, 7, 3), (2, shared_heads, 6, 3)
    stored = {"k": normal(*shape), "v": normal(*shape, seed=1)} | ({} if mask is None else {"mask": mask})
    proto = graph(f"y = {node}", x=declared(x), opset=23, **stored)
    with mock.patch.multiple(attention, _MOST_SCORES=0, _PIECE=20, _FEWEST_QUERIES=2):
        assert "scan" in str(jax.make_jaxpr(onnx2jax.compile(proto))(x))
        assert_like_portable(values_and_slopes, proto, x)


def test_one_query_broadcasts_against_the_rows_of_a_bias():
    operands = (
        Context(Settings(platform="cpu")),
        *map(jnp.asarray, (normal(1, 3), normal(3, 30), normal(30, 3))),
    )
    scoring = Scoring(scale=1.0, bias=normal(4, 30))
    with mock.patch.object(attention, "_PIECE", 20):
        assert_close(attention.in_pieces(*operands, scoring), attend.portable(*operands, scoring))


def test_a_narrow_convolution_exports_with_no_constraint_on_its_length():
    model, x = onnx2jax.compile(graph("y = Conv(x, w)", x="float[1,2,T]", w=normal(4, 2, 3))), normal(1, 2, 9)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2, t"), np.float32)
    assert_close(jax.export.export(jax.jit(lambda x: model(x)))(any_length).call(x), model(x))
