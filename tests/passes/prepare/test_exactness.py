import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, graph, ints, normal

pytestmark = pytest.mark.optimised

MULTIPLES = np.float32([41, 82, 164, 328]).reshape(1, 1, 4)
CONSTANTS = {"n": np.float32(41), "one": np.float32(1), "k": ints(4), "last": ints(-1)}


@pytest.mark.parametrize(
    "between",
    [
        "r = Relu(q)",
        "r = LeakyRelu(q)",
        "r = MaxPool<kernel_shape=[1]>(q)",
        "r = GlobalMaxPool(q)",
        "r, i = TopK(q, k)",
        'r = Resize<mode="nearest">(q, , twice)',
    ],
)
@pytest.mark.parametrize("step", ["y = Floor(r)", "y = Cast<to=7>(r)", "y = GreaterOrEqual(r, one)"])
def test_a_quotient_stays_whole_behind_other_operators(between, step):
    body = f"q = Div(x, n) {between} {step}"
    check(body, {"x": MULTIPLES}, twice=np.float32([1, 1, 2]), **CONSTANTS)


@pytest.mark.parametrize(
    "mean",
    [
        "ReduceMean(x, last)",
        "GlobalAveragePool(x)",
        "AveragePool<kernel_shape=[41]>(x)",
        f"Mean({', '.join(['x'] * 41)})",
    ],
    ids=lambda text: text[:10],
)
@pytest.mark.parametrize("reader", ["m = {} y = Floor(m)", "y = {}"])
def test_41_ones_average_to_one(mean, reader):
    model = onnx2jax.compile(graph(reader.format(mean), x="float[2,3,41]", **CONSTANTS))
    assert (np.asarray(model(np.ones((2, 3, 41), np.float32))) == 1).all()


def test_41_ones_average_to_one_along_a_padded_axis():
    proto = graph("c = Compress(x, keep) m = ReduceMean(c) y = Floor(m)", x="float[50]", keep="bool[50]")
    model = onnx2jax.compile(proto, bounds={"c": 50})
    assert jax.jit(model)(np.ones(50, np.float32), np.arange(50) < 41) == 1


@pytest.mark.parametrize(
    "body",
    ["p = Mul(x, x) s = Sub(p, p2) y = Sign(s)", "a = Add(x, big) s = Sub(a, big) y = Equal(s, x)"],
    ids=["fused multiply-add", "joined constants"],
)
def test_each_operator_rounds_before_a_step(body):
    x = normal(64)
    check(body, {"x": x, "p2": x * x}, big=np.float32(2**23))


def test_a_negative_zero_keeps_its_sign():
    check("p = Mul(x, n) q = Div(one, p) y = Sign(q)", {"x": np.float32([-0.0, 0.0])}, **CONSTANTS)


def test_exact_arithmetic_has_the_ordinary_derivative():
    body = "p = Mul(x, x) q = Div(p, n) c = Greater(q, one) y = Where(c, q, p)"
    model, x = onnx2jax.compile(graph(body, x="float[2]", **CONSTANTS)), np.float32([3, 41])
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.float32([6, 2]))


@pytest.mark.parametrize("body", ["q = Div(x, n) y = Floor(q)", "m = ReduceMean(x, last) y = Floor(m)"])
def test_a_quotient_stays_whole_under_vmap(body):
    model = onnx2jax.compile(graph(body, x="float[3,41]", **CONSTANTS))
    rows = np.full((2, 3, 41), 41, np.float32)
    assert np.unique(jax.vmap(model)(rows)).tolist() == [1 if "Div" in body else 41]


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization<epsilon=1e-12>(x, gain)",
        "y = InstanceNormalization(x, one, zero)",
        "m = ReduceMean(x, last) y = Sub(x, m)",
    ],
)
def test_equal_items_do_not_deviate_from_their_mean(body):
    stored = {"gain": np.ones(41, "f4"), "one": np.ones(1, "f4"), "zero": np.zeros(1, "f4"), "last": ints(-1)}
    assert not onnx2jax.compile(graph(body, x="float[2,1,41]", **stored))(np.ones((2, 1, 41), "f4")).any()


@pytest.mark.parametrize(
    "shift",
    [
        "q = Cast<to=1>(p) d = Sub(s, q)",
        "q = Neg(p) d = Add(s, q)",
        "i = IsInf(p) q = Where(i, zero, p) d = Sub(s, q)",
    ],
)
def test_a_spelled_out_softmax_is_finite_in_a_masked_row(shift):
    body = f"""a = Add(x, mask) s = Div(a, three) p = ReduceMax(s, last) {shift}
        e = Exp(d) total = ReduceSum(e, last) y = Div(e, total)"""
    mask = np.zeros((4, 64), np.float32)
    mask[1] = np.finfo(np.float32).min
    check(body, {"x": normal(4, 64), "mask": mask}, three=np.float32(3), zero=np.float32(0), last=ints(-1))


@pytest.mark.parametrize(
    "body",
    [
        "q = Div(x, both) y = ArgMax<axis=1>(q)",
        "q = Div(x, both) top, y = TopK(q, one)",
        "q = Div(x, both) p = Mul(q, tenths) s = ReduceSum(p, one) y = Sign(s)",
    ],
)
def test_ties_stay_ties(body):
    both = np.float32([41, 3])
    feeds = {"x": np.arange(1, 2001, dtype="f4")[:, None] * both, "tenths": np.tile([0.1, -0.1], (2000, 1))}
    check(body, {name: x.astype(np.float32) for name, x in feeds.items()}, both=both, one=ints(1))


@pytest.mark.parametrize(
    "quantiser",
    ["y, scale, zero = DynamicQuantizeLinear(c)", "y = com.microsoft.DynamicQuantizeMatMul(c, eye, one)"],
)
def test_scaled_pixels_get_the_dynamic_codes_of_onnx_runtime(quantiser):
    pixels = np.arange(256, dtype=np.float32).reshape(16, 16)
    stored = {"half": np.float32(127.5), "one": np.float32(1), "eye": np.eye(16, dtype=np.int8)}
    check(f"q = Div(x, half) c = Sub(q, one) {quantiser}", {"x": pixels}, **stored)
