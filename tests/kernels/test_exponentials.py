"""Scores that XLA would subtract their peak from before it rounds them."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, graph, ints, normal

pytestmark = pytest.mark.optimised

LOWEST = np.finfo(np.float32).min
SCALINGS = [
    "s = Div(a, k)",
    "r = Reciprocal(k) s = Mul(a, r)",
    "m = Mul(a, tenth) s = Transpose<perm=[0,1]>(m)",
]
SPELLED_OUT = "p = ReduceMax(s, last) d = Sub(s, p) e = Exp(d) t = ReduceSum(e, last) y = Div(e, t)"
READERS = ["y = Softmax(s)", "y = LogSoftmax(s)", "y = ReduceLogSumExp(s, last)", SPELLED_OUT]
CONSTANTS = {"k": np.float32(48**0.5), "tenth": np.float32(0.1), "last": ints(-1)}


def masked(width):
    mask = np.zeros((16, width), np.float32)
    mask[8:] = LOWEST
    return {"x": normal(16, width), "mask": mask}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("width", [8, 512])
def test_a_row_that_is_masked_and_then_scaled_is_uniform(scaling, reader, width):
    check(f"a = Add(x, mask) {scaling} {reader}", masked(width), **CONSTANTS)


def test_attention_takes_huge_scores():
    feeds = {name: normal(1, 2, 16, 8, seed=name) for name in "qkv"}
    check("y = Attention<scale=0.3>(q, k, v)", feeds | {"q": feeds["q"] * np.float32(1e12)}, opset=23)


@pytest.mark.parametrize(
    ("kind", "function"), [("Softmax", jax.nn.softmax), ("LogSoftmax", jax.nn.log_softmax)]
)
def test_the_peak_has_its_whole_derivative_also_in_a_tie(kind, function):
    model, x = onnx2jax.compile(graph(f"y = {kind}(x)", x="float[3]")), np.float32([2, 2, -1])
    assert_close(jax.jacrev(model)(x), jax.jacrev(function)(x))
    assert_close(jax.hessian(model)(x), jax.hessian(function)(x))
