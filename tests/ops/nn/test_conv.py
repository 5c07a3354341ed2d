import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.support import assert_close, attributes, check, declared, graph, normal, reference

AUTO_PADS = ["SAME_UPPER", "SAME_LOWER", "VALID"]


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    auto_pad = draw(st.sampled_from([None, None, None, *AUTO_PADS]))
    kernel = per_axis(1, 4 if rank < 3 else 2)
    options = {
        "group": draw(st.integers(1, 3)),
        "strides": per_axis(1, 3),
        "dilations": [1] * rank if auto_pad else per_axis(1, 3),
        "pads": None if auto_pad else per_axis(0, 2, 2 * rank),
        "auto_pad": auto_pad,
    }
    sizes = [(k - 1) * d + n for k, d, n in zip(kernel, options["dilations"], per_axis(5, 9), strict=True)]
    inputs, outputs = (options["group"] * n for n in per_axis(1, 3, 2))
    return normal(draw(st.integers(1, 2)), inputs, *sizes), outputs, kernel, options


def run_both_ways(node, x, w, b):
    """With packed weights on the CPU's path, and with weights as inputs on XLA's."""
    check(node, {"x": x}, w=w, b=b, atol=1e-4)
    check(node, {"x": x, "w": w, "b": b}, options={"platform": "cuda"}, atol=1e-4)


@given(geometries())
def test_conv_matches(geometry):
    x, outputs, kernel, options = geometry
    w = normal(outputs, x.shape[1] // options["group"], *kernel)
    run_both_ways(f"y = Conv{attributes(**options)}(x, w, b)", x, w, normal(outputs))


@given(geometries(), st.sampled_from(["plain", "output_padding", "output_shape"]), st.integers(0, 3))
def test_conv_transpose_matches(geometry, form, amount):
    x, outputs, kernel, options = geometry
    if form == "output_padding":
        options["output_padding"] = [amount % stride for stride in options["strides"]]
    if form == "output_shape":
        layout = zip(x.shape[2:], options["strides"], kernel, options["dilations"], strict=True)
        options |= {
            "pads": None,
            "output_shape": [(n - 1) * s + (k - 1) * d + 1 - amount for n, s, k, d in layout],
        }
    w = normal(x.shape[1], outputs // options["group"], *kernel)
    run_both_ways(f"y = ConvTranspose{attributes(**options)}(x, w, b)", x, w, normal(outputs))


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        pytest.param((2, 64, 35, 33), (64, 64, 3, 3), {"pads": [1, 0, 2, 1]}, id="wide"),
        pytest.param((1, 256, 6, 6), (256, 256, 3, 3), {"pads": [1, 1, 1, 1]}, id="deep_few_rows"),
        pytest.param((2, 256, 14, 13), (256, 256, 3, 3), {"strides": [2, 1]}, id="deep_many_rows"),
        pytest.param((1, 256, 34, 34), (256, 256, 2, 2), {}, id="deep_large_map"),
        pytest.param((1, 512, 7, 7), (256, 512, 1, 1), {"strides": [2, 2]}, id="large_pointwise"),
        pytest.param((1, 8, 20, 20), (8, 1, 5, 5), {"group": 8}, id="depthwise"),
        pytest.param((1, 4, 300), (4, 1, 131), {"group": 4}, id="long_depthwise"),
        pytest.param((1, 16, 20, 20), (24, 4, 3, 3), {"group": 4}, id="grouped"),
        pytest.param((1, 1, 400), (8, 1, 10), {"strides": [5]}, id="one_input_channel"),
    ],
)
def test_each_tuned_form_keeps_values_and_gradients(shape, kernel, options):
    x, node = normal(*shape), f"y = Conv{attributes(**options)}(x, w)"
    w = normal(*kernel) / np.float32(np.prod(kernel[1:]) ** 0.5)
    tuned = check(node, {"x": x}, w=w)
    plain = onnx2jax.compile(graph(node, x=declared(x), w=w), platform="cuda")
    slopes = jax.jit(jax.grad(lambda model, x: jax.numpy.sin(model(x)).sum(), (0, 1)))

    assert_close(jax.tree.leaves(slopes(tuned, x)), jax.tree.leaves(slopes(plain, x)), atol=1e-3)
    assert_close(jax.grad(lambda x: tuned(x).sum())(x), jax.grad(lambda x: plain(x).sum())(x), atol=1e-4)


def test_a_wide_convolution_keeps_nan_where_it_belongs():
    x = normal(1, 64, 48, 48)
    x[0, 3, 20, 21] = np.nan
    check("y = Conv<pads=[1,1,1,1]>(x, w)", {"x": x}, w=normal(64, 64, 3, 3) / 24)


def test_float16_is_summed_in_float32():
    x, w = np.ones((1, 3000, 4), np.float16), np.ones((2, 3000, 3), np.float16)
    check("y = Conv(x, w)", {"x": x}, w=w)


def test_an_empty_batch_gives_an_empty_result():
    check("c = Conv(x, w) y = ConvTranspose<strides=[2]>(c, w)", {"x": normal(0, 2, 5)}, w=normal(2, 2, 3))


@pytest.mark.parametrize(
    ("shape", "says"), [((1, 3, 8), "2 channels"), ((1, 2, 2), "smaller than the window")]
)
def test_a_misfit_names_the_node_and_its_inputs(shape, says):
    model = onnx2jax.compile(graph("[first] y = Conv(x, w)", x="float[N,C,T]", w=normal(4, 2, 3)))
    with pytest.raises(onnx2jax.InvalidInput, match=rf"'first' \(Conv\).*float32\[1,.*{says}"):
        model(normal(*shape))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "node", ['Conv<auto_pad="SAME_UPPER", strides=[2]>', "ConvTranspose<output_shape=[22], strides=[2]>"]
)
def test_padding_that_depends_on_a_symbolic_length_exports(node, platform):
    proto, x = graph(f"y = {node}(x, w)", x="float[1,2,T]", w=normal(2, 2, 3)), normal(1, 2, 11)
    model = onnx2jax.compile(proto, platform=platform)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2, t + 8"), np.float32)

    exported = jax.export.export(jax.jit(lambda x: model(x)))(any_length)

    assert_close([exported.call(x)], reference(proto, {"x": x}))
