"""Where the native kernels run, where they give way to the portable form, and what they refuse."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.kernels.native import library
from tests.kernels.native.test_kernels import using
from tests.support import assert_close, declared, graph, normal, reference

BUILDS = [name for name in library.available() if name != library.PORTABLE]
NETWORK = graph(
    """c = Conv<pads=[1,1]>(x, k, b) r = Relu(c) d = Conv<group=8, pads=[1,1]>(r, depthwise)
    m = MaxPool<kernel_shape=[2]>(d) n = LayerNormalization(m, gain) t = Transpose<perm=[0,2,1]>(n)
    s = MatMul(n, t) p = Softmax(s) a = MatMul(p, n) e = MatMul(a, w) y = Gelu(e)""",
    x="float[N,3,9]",
    k=normal(8, 3, 3),
    b=normal(8),
    depthwise=normal(8, 1, 3),
    gain=normal(8) / 2,
    w=normal(8, 5),
)
X = normal(4, 3, 9)


def kernels_in(lowered):
    return lowered.as_text().count("custom_call @onnx2jax_")


@pytest.mark.parametrize("name", library.available())
def test_jit_and_vmap_use_the_chosen_kernels(name):
    with using(name):
        model = onnx2jax.compile(NETWORK, platform="cpu")
        for function, x in ((model, X), (jax.vmap(model), X.reshape(2, 2, 3, 9))):
            lowered = jax.jit(function).lower(x)
            assert lowered.as_text().count(f"custom_call @onnx2jax_{name}_") == (6 if name in BUILDS else 0)
            assert_close([lowered.compile()(x).reshape(4, 8, 5)], reference(NETWORK, {"x": X}), atol=1e-4)


def test_exports_meshes_and_other_devices_get_the_portable_form():
    model, want = onnx2jax.compile(NETWORK, platform="cpu"), reference(NETWORK, {"x": X})
    exported = jax.export.export(jax.jit(model))(X)
    assert "onnx2jax_" not in exported.mlir_module().replace("onnx2jax_kernel", "")
    assert_close([exported.call(X)], want, atol=1e-4)

    assert not kernels_in(jax.jit(model).trace(X).lower(lowering_platforms=("cuda",)))

    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    split = jax.jit(model, in_shardings=jax.NamedSharding(mesh, jax.P("batch"))).lower(X)
    assert not kernels_in(split)
    assert_close([split.compile()(X)], want, atol=1e-4)


def test_a_batch_of_models_and_second_derivatives_are_the_portable_ones():
    def outcome():
        model = onnx2jax.compile(NETWORK)
        ensemble = jax.tree.map(lambda w: jax.numpy.stack([w, w / 2]), model)
        slope = jax.grad(lambda model: (model(X[:1]) ** 2).mean())
        curvature = jax.jvp(slope, (model,), (model,))[1]
        return [jax.vmap(lambda model: model(X[:1]))(ensemble), *jax.tree.leaves(curvature)]

    with using(library.PORTABLE):
        want = outcome()
    assert_close(outcome(), want, rtol=1e-3, atol=1e-4)


def test_a_linear_model_can_be_transposed_through_a_fused_residual():
    x, w, slope = normal(4, 4), normal(4, 4, seed=1), normal(4, 4, seed=2)
    model = onnx2jax.compile(graph("p = MatMul(x, w) y = Add(p, z)", x="float[4,4]", z="float[4,4]", w=w))
    assert_close(list(jax.linear_transpose(model, x, x)(slope)), [slope @ w.T, slope])
    assert_close(list(jax.linear_transpose(lambda z: model(0 * x, z), x)(slope)), [slope])


@pytest.mark.parametrize(
    ("body", "x", "lengths"),
    [
        ("y = GRU(x, w, w, , n)", normal(5, 1, 2), np.int32([1, 2, 3])),
        ("y = Attention(x, x, x, , , , n)", normal(2, 1, 4, 2), np.int64([1, 2, 3])),
    ],
)
def test_lengths_for_another_batch_are_refused_before_a_kernel_sees_them(body, x, lengths):
    proto = graph(body, opset=24, x=declared(x), n=declared(lengths), w=normal(1, 6, 2))
    with pytest.raises(onnx2jax.InvalidInput, match="node 'y'"):
        onnx2jax.compile(proto)(x, lengths)


@pytest.mark.parametrize(
    ("name", "error"), [("sse", onnx2jax.InvalidInput), ("absent", onnx2jax.Unsupported)]
)
def test_a_choice_that_cannot_be_met_is_an_error(name, error):
    absent = next(name for name in library.INSTRUCTION_SETS if name not in BUILDS)
    with using(absent if name == "absent" else name), pytest.raises(error, match=library.SWITCH):
        onnx2jax.compile(NETWORK, platform="cpu")(X)


FINISH = {"curve": np.int64(0), "alpha": np.float32(0), "beta": np.float32(0)}
WINDOW = {"window": np.array([1, 1, 3, *[1] * 6, 0, 0, 0], np.int64)}
BY_ROWS = {"layout": np.int64(0)}
CALLS = {
    "product": ([(1, 2, 3), (1, 3, 4), (4,), (1, 2, 4), (1, 2, 4)], FINISH | BY_ROWS | {"transposed": False}),
    "convolution": (
        [(2, 1, 1, 5, 2), (1, 6, 4), (4,), (0,), (2, 1, 1, 3, 4)],
        FINISH | WINDOW | BY_ROWS | {"groups": np.int64(1)},
    ),
    "filter_gradient": ([(2, 1, 1, 5, 2), (1, 2, 1, 1, 3, 4), (6, 4)], WINDOW),
    "channelwise": ([(2, 1, 1, 5, 2), (3, 2), (2,), (0,), (2, 1, 1, 3, 2)], FINISH | WINDOW),
    "blockwise": ([(2, 32), (2, 8, 5), (2, 5), (2, 5), (2, 5)], {"bits": np.int64(4)}),
    "normalisation": ([(2, 3), (3,), (3,), (2, 3)], {"epsilon": np.float32(1)}),
    "attention": (
        [(1, 4, 2, 3), (1, 5, 2, 3), (1, 5, 2, 6), (1, 1, 4, 5), (1, 2, 1, 5), (1, 4, 2, 6)],
        {"scale": np.float32(1), "zero_rows": np.int64(0)},
    ),
    "recurrence": (
        [(3, 2, 8), (1, 2, 8), (8,), (3, 2), (2, 2, 2), (5, 2, 2)],
        BY_ROWS | {"kind": np.int64(0), "reversed": False},
    ),
}


@pytest.mark.parametrize("entry", CALLS)
def test_kernels_check_their_shapes(entry):
    def call(build, shapes):
        *operands, y = (np.ones(shape, np.float32) for shape in shapes)
        if entry == "blockwise":
            operands[1] = operands[1].astype(np.uint8)
        kernel = jax.ffi.ffi_call(library.opened(build).target(entry), jax.ShapeDtypeStruct(y.shape, y.dtype))
        return np.asarray(kernel(*operands, **attributes))

    shapes, attributes = CALLS[entry]
    for build in BUILDS[:1]:
        assert np.isfinite(call(build, shapes)).all()
        for place, (*leading, last) in enumerate(shapes):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="native kernel"):
                call(build, [*shapes[:place], (*leading, last + 1), *shapes[place + 1 :]])
