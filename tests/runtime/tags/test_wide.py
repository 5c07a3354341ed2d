"""The rule for 64 bits while x64 is off. Any warning that a test does not expect fails it."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.support import INT64_MAX, assert_close, graph, ints, normal, reference

CONSTANTS = {
    "k": np.int64(1103515245),
    "m": np.int64(1000003),
    "huge": np.int64(2**40),
    "top": np.int64(INT64_MAX),
}
CONSTANTS |= {
    "i0": np.int64(0),
    "i1": np.int64(1),
    "i3": np.int64(3),
    "i40": np.int64(40),
    "n": np.int64(5000),
}
CONSTANTS |= {"one": ints(1), "end": ints(INT64_MAX), "yes": np.array(True), "table": normal(9, 2)}
CONSTANTS |= {
    "f": np.float32(1e9),
    "shift": np.uint64(33),
    "um": np.uint64(1009),
    "hashes": ints(2**40, 3, -(2**50)),
}
IDS = ints(3, 50256, 2_000_000_000, 1_999_999_999)
DOUBLING = "g (int64 i, bool c, int64[4] v) => (bool d, int64[4] u) { u = Add(v, v) d = Identity(c) }"


def build(body):
    return graph(body, x="int64[4]", **CONSTANTS)


EXACT_EVERYWHERE = [
    "p = Mul(x, k) y = Mod(p, m)",
    "p = CumSum(x, i0) y = Mod(p, m)",
    "p = ReduceSum(x) y = Cast<to=1>(p)",
    "y = ReduceMean(x)",
    "p = Mul(x, x) y = ArgMax(p)",
    "p = Mul(x, x) q = Slice(p, one, end) r = Gather(q, one) y = Mod(r, m)",
    "p = Add(x, huge) y = Greater(p, huge)",
    "p = Cast<to=1>(x) q = Mul(p, f) r = Cast<to=7>(q) y = Greater(r, huge)",
    'u = Cast<to=13>(x) p = BitShift<direction="LEFT">(u, shift) y = Mod(p, um)',
    "j = Mod(x, i3) p = Gather(hashes, j) y = Mod(p, m)",
    "p = Mul(x, k) q = CastLike(p, x) y = Mod(q, m)",
    "r = Range(i0, n, i1) p = Mul(r, k) y = Mod(p, m)",
    "y = Min(x, huge)",
    "y = Clip(x, i0, top)",
]
LARGE_RESULTS = [
    "y = Mul(x, k)",
    "y = Add(x, huge)",
    "y = MatMul(x, x)",
    "p = Sub(i0, x) y = Cast<to=13>(p)",
    "p = Mul(x, k) s = SequenceConstruct(p, x) y = ConcatFromSequence<axis=0>(s)",
    "r = Range(i0, n, i1) y = Mul(r, k)",
    "y = Mul(k, k)",
    f"y = Loop(i3, yes, x) <body = {DOUBLING}>",
    "d = Cast<to=11>(x) e = Mul(d, d) y = Sqrt(e)",
]


@pytest.mark.parametrize("body", EXACT_EVERYWHERE)
def test_a_small_result_of_wide_arithmetic_is_exact_under_any_transformation(body):
    proto = build(body)
    model, (want,) = onnx2jax.compile(proto), reference(proto, {"x": IDS})
    for got in (model(IDS), jax.jit(jax.vmap(model))(IDS[None])[0]):
        assert_close(got, want)
        assert got.dtype.itemsize <= 4


@pytest.mark.parametrize("body", LARGE_RESULTS)
def test_a_large_result_is_exact_in_a_plain_call_and_warns_under_jit(body):
    proto = build(body)
    assert_close([onnx2jax.compile(proto)(IDS)], reference(proto, {"x": IDS}))
    with pytest.warns(onnx2jax.PrecisionWarning, match="jax_enable_x64"):
        jax.eval_shape(onnx2jax.compile(proto), IDS)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "body",
    [
        "e = Equal(x, i1) keep = Not(e) b = Cast<to=7>(keep) c = CumSum(b, i0) p = Mul(c, b) y = Add(p, i1)",
        "c = CumSum(x, i0) p = Mul(c, x) q = Min(p, i3) y = Gather(table, q)",
        "y = ReduceSum(x)",
        "d = Sub(i1, x) p = Mul(d, x) y = Cast<to=1>(p)",
        "p = Mul(x, i3) q = Add(p, i40) r = Sub(q, i1) y = Div(r, i40)",
        "d = Div(x, i3) y = Add(d, i1)",
        "y = Slice(x, one, end)",
    ],
)
def test_ids_masks_and_lengths_give_32_bits_without_a_warning(body):
    proto, x = build(body), ints(2, 0, 1, 1)
    for got in (onnx2jax.compile(proto)(x), jax.jit(onnx2jax.compile(proto))(x)):
        assert_close([got], reference(proto, {"x": x}))
        assert got.dtype.itemsize == 4


def test_a_sum_that_outgrows_32_bits_under_jit_saturates_and_never_wraps():
    assert jax.jit(onnx2jax.compile(build("y = ReduceSum(x)")))(IDS).item() == 2**31 - 1


def test_under_grad_the_values_decide_whether_to_warn():
    model = onnx2jax.compile(graph("y = Mul(x, x) z = Sin(t)", "y, z", x="int64[4]", t="float"))
    run = jax.grad(lambda t, x: model(x, t)[::-1], has_aux=True)
    assert_close(run(1.0, ints(1, 2, 3, 4))[1], ints(1, 4, 9, 16))
    with pytest.warns(onnx2jax.PrecisionWarning):
        run(1.0, IDS)


def test_a_large_input_in_a_sequence_is_never_cut_silently():
    model, big = (
        onnx2jax.compile(graph("y = SequenceAt(s, i)", s="seq(int64[1])", i=np.int64(0))),
        ints(2**40),
    )
    assert_close(model([big]), big)
    with pytest.warns(onnx2jax.PrecisionWarning):
        jax.jit(lambda: model([big]))()


def test_an_int32_array_for_an_int64_input_folds_with_int64_constants():
    model = onnx2jax.compile(
        graph("s = Concat<axis=0>(n, one) y = Reshape(x, s)", x="float[4]", n="int64[1]", one=ints(-1))
    )
    assert model(normal(4), jax.numpy.array([2])).shape == (2, 2)


STEPS = ["Mul(@, k)", "Mul(@, x)", "Mod(@, m)", "Div(@, m)", "Add(@, huge)", "Sub(i1, @)", "Neg(@)", "Abs(@)"]
STEPS += [
    "Min(@, huge)",
    "Max(@, i3)",
    "Clip(@, i0, m)",
    "BitwiseAnd(@, m)",
    "BitwiseXor(@, huge)",
    "Sign(@)",
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_integer_arithmetic_under_jit_is_exact_or_warns(steps):
    names = ["x", *(f"t{index}" for index in range(1, len(steps))), "y"]
    proto = build(
        " ".join(f"{b} = {step.replace('@', a)}" for step, a, b in zip(steps, names, names[1:], strict=False))
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = jax.jit(onnx2jax.compile(proto))(IDS)
    assert all(warning.category is onnx2jax.PrecisionWarning for warning in caught)
    assert caught or got.tolist() == reference(proto, {"x": IDS})[0].tolist()


def test_an_integer_from_traced_weights_can_end_a_slice():
    body = "p = Greater(w, zero) c = Cast<to=7>(p) n = ReduceSum(c) s = Slice(x, start, n) y = Mul(s, s)"
    stored = {"w": np.float32([1, -1, 2]), "zero": np.float32(0), "start": ints(0)}
    model = onnx2jax.compile(graph(body, x="float[4]", **stored))
    slopes = jax.grad(lambda model, x: model(x).sum(), (0, 1))(model, np.ones(4, np.float32))
    assert slopes[1].tolist() == [2, 2, 0, 0]
