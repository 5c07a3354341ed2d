"""Gradients through quantised tensors, and whole models from ONNX Runtime's quantiser."""

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnx2jax
from tests.ops.quantised.support import codes
from tests.support import assert_close, assert_matches, check, graph, ints, normal

SCALE = {"s": np.float32(0.1), "z": np.int8(3)}
X = normal(2, 4)


def gradient(model, x=X):
    return np.asarray(jax.grad(lambda x: (model(x) * normal(*model(x).shape)).sum())(x))


def between_quantisers(body, **values):
    text = f"q = QuantizeLinear(x, s, z) {body} y = DequantizeLinear(r, s, z)"
    return graph(text, x="float[2,4]", **SCALE, **values)


def test_the_slope_is_one_in_range_and_zero_where_codes_saturate():
    model = onnx2jax.compile(between_quantisers("r = Identity(q)"))
    x = np.float32([[0, 0.04, -13.1, 12.4], [-14, 13, 100, 1]])
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.float32([[1, 1, 1, 1], [0, 0, 0, 1]]))


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(q) a, r = Split<num_outputs=2>(t)",
        "p = Pad(q, pads) r = Concat<axis=0>(p, p)",
    ],
)
def test_gradients_follow_codes_that_are_moved(body):
    quantised = assert_matches(between_quantisers(body, pads=ints(0, 1, 0, 1)), {"x": X})
    plain = onnx2jax.compile(graph(f"q = Identity(x) {body}", "r", x="float[2,4]", pads=ints(0, 1, 0, 1)))
    assert_close(gradient(quantised), gradient(plain))


def test_gradients_follow_integer_arithmetic():
    body = "q = QuantizeLinear(x, s, z) i = Cast<to=6>(q) d = Sub(i, three) f = Cast<to=1>(d) y = Mul(f, s)"
    model = assert_matches(graph(body, x="float[2,4]", three=np.int32(3), **SCALE), {"x": X})
    assert_close(gradient(model), normal(2, 4))


def test_gradients_reach_quantised_float_weights():
    body = "q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) y = Mul(x, d)"
    model = onnx2jax.compile(graph(body, x="float[2,4]", w=normal(2, 4, seed=1), **SCALE))
    assert_close(jax.grad(lambda m: m(X).sum())(model).params["w"], X)


@pytest.mark.parametrize(
    "body",
    [
        "r = BitwiseAnd(q, q)",
        "t = ReduceSum<keepdims=0>(x) c = Less(t, s) r = If(c) <then_branch = a () => (int8[2,4] u) "
        "{ u = Identity(q) }, else_branch = b () => (int8[2,4] v) { v = Neg(q) }>",
    ],
)
def test_a_gradient_that_cannot_follow_is_an_error(body):
    model = assert_matches(between_quantisers(body), {"x": X})
    with pytest.raises(onnx2jax.Unsupported, match="no gradient can follow"):
        gradient(model)


def test_gradients_follow_codes_into_a_loop():
    inner = "d = DequantizeLinear(q, s, z) new = Add(old, d) on = Identity(c)"
    ports = "(int64 i, bool c, float[2,4] old) => (bool on, float[2,4] new)"
    loop = f"Loop(n, yes, x) <body = b {ports} {{ {inner} }}>"
    values = {"n": np.int64(3), "yes": np.bool_(True)}
    model = graph(f"q = QuantizeLinear(x, s, z) y = {loop}", x="float[2,4]", **values, **SCALE)
    assert_close(gradient(assert_matches(model, {"x": X})), 4 * normal(2, 4))


def test_codes_that_are_outputs_stay_integers():
    body = "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w) y = Cast<to=1>(i)"
    assert_matches(graph(body, "y, q, i", x="float[2,4]", w=np.full((4, 3), 200, np.uint8)), {"x": X})


@pytest.mark.parametrize(
    "product", ["p = DequantizeLinear(a, s)", "f = Cast<to=1>(a) p = Mul(f, s)"], ids=["dequantised", "Mul"]
)
def test_products_are_rounded_before_the_sum_that_is_quantised(product):
    """Half of these sums are ties, which a fused multiply-add would decide differently."""
    body = f"{product} r = DequantizeLinear(b, s) t = Add(p, r) y = QuantizeLinear(t, twice)"
    feeds = {"a": codes(np.uint8, 500), "b": codes(np.uint8, 500, seed=1)}
    check(body, feeds, s=np.float32(0.1), twice=np.float32(0.2))


NETWORK = """
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = Relu(a)  c = Conv<group=4, pads=[1,1,1,1]>(b, w2)  d = Add(b, c)
    e = AveragePool<kernel_shape=[2,2], strides=[2,2]>(d)  f = Sigmoid(e)  g = Concat<axis=1>(e, f)
    h = Reshape(g, shape)  i = MatMul(h, w3)  y = Gemm<transB=1>(i, w4, b4)
"""
IMAGES = [normal(2, 3, 4, 4, seed=seed) for seed in range(4)]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter({"x": 1.2 * x} for x in IMAGES)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 1, 3, 3), "w3": (32, 6), "w4": (3, 6), "b4": (3,)}
    weights = {name: normal(*shape) / 4 for name, shape in shapes.items()}
    path = tmp_path_factory.mktemp("network") / "float.onnx"
    onnx.save(graph(NETWORK, "float[2,3] y", x="float[2,3,4,4]", shape=ints(2, -1), **weights), path)
    return path, gradient(onnx2jax.compile(path), IMAGES[0])


@pytest.mark.parametrize(
    ("form", "kind", "per_channel"),
    [
        ("QDQ", "QInt8", True),
        ("QOperator", "QInt8", True),
        ("QOperator", "QUInt8", False),
        ("dynamic", "QUInt8", False),
    ],
)
def test_quantised_networks_match_and_keep_their_gradients(network, tmp_path, form, kind, per_channel):
    (source, want), target, kind = network, tmp_path / "quantised.onnx", quantization.QuantType[kind]
    # Without VNNI, ONNX Runtime saturates on int8 weights of more than 7 bits.
    options = {"weight_type": kind, "per_channel": per_channel, "reduce_range": per_channel}
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, **options)
    else:
        form = quantization.QuantFormat[form]
        quantization.quantize_static(source, target, Calibration(), form, activation_type=kind, **options)
    got = gradient(assert_matches(target, {"x": IMAGES[0]}), IMAGES[0])
    assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want)
