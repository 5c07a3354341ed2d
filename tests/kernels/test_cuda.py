"""What a GPU is given to run, and the results of those forms on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.core import Context, Settings
from onnx2jax.kernels.attention import Band, Scoring, ZeroRows, attend
from tests.support import assert_close, assert_matches, declared, graph, normal

CUDA = Context(Settings("cuda"))
LOWEST = np.finfo(np.float32).min


def half(*shape, seed=0):
    return (normal(*shape, seed=seed) / 2).astype(np.float16)


@pytest.fixture
def library_calls(monkeypatch):
    calls, real = [], jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_recovered_attention_goes_to_jax(library_calls):
    feeds = {
        "q": normal(2, 3, 4, 8),
        "k": normal(2, 3, 8, 5),
        "v": normal(2, 3, 5, 8),
        "b": normal(2, 1, 1, 5),
    }
    body = "p = MatMul(q, k) s = Div(p, d) t = Add(s, b) w = Softmax(t) y = MatMul(w, v)"
    model = graph(body, d=np.float32(3), **{name: declared(x) for name, x in feeds.items()})
    assert_matches(model, feeds, platform="cuda")
    assert library_calls


@pytest.mark.parametrize("zero_rows", ZeroRows)
@pytest.mark.parametrize("given", ["", "bias", "mask", "bias mask band"])
def test_attention_keeps_its_meaning_with_hidden_rows_and_nan(zero_rows, given, library_calls):
    @jax.jit
    def both(q, k, v, bias, mask):
        parts = {"bias": bias, "mask": mask, "band": Band(-1, 2, 0)}
        scoring = Scoring(0.3, zero_rows=zero_rows, **{name: parts[name] for name in given.split()})
        return [form(CUDA, q, k, v, scoring) for form in (attend, attend.portable)]

    for seed in range(40):
        rng = np.random.default_rng(seed)
        q, k, v = (
            normal(2, 4, 5, 2, seed=seed) * (1e12 if seed % 8 == 1 else 1),
            normal(2, 2, 2, 3),
            normal(2, 2, 3, 2),
        )
        odd = [0, 1, -np.inf, LOWEST, 0.8 * LOWEST, np.inf, np.nan]
        bias = rng.choice(odd, (2, 1, 5, 3), p=[0.1, 0.1, 0.4, 0.25, 0.11, 0.02, 0.02]).astype(np.float32)
        if seed % 2 == 0:
            x = (q, k, v)[seed % 3]
            x.flat[rng.integers(x.size)] = np.nan
        assert_close(*both(q, k, v, bias, rng.random((2, 4, 5, 3)) < 0.6))
    assert library_calls


@pytest.mark.parametrize("zero_rows", ZeroRows)
def test_a_hidden_key_gets_no_weight_where_the_visible_ones_score_minus_infinity(zero_rows):
    q, k, v = np.abs(normal(1, 4, 3, 2)), np.abs(normal(1, 2, 2, 3)), normal(1, 2, 3, 2)
    k[0, 0, :, 0] = q[0, 3, 1] = -np.inf
    scoring = Scoring(None, band=Band(right=0), zero_rows=zero_rows)
    assert_close(
        *jax.jit(lambda *xs: [form(CUDA, *xs, scoring) for form in (attend, attend.portable)])(q, k, v)
    )


@pytest.mark.parametrize("zero_rows", [ZeroRows.HIDDEN, ZeroRows.UNDEFINED])
def test_a_hidden_row_has_the_portable_gradient(zero_rows):
    bias = np.where(np.arange(3)[:, None] == 1, -np.inf, normal(3, 3)).astype(np.float32)

    def slopes(form):
        def loss(q, k, v, bias):
            scoring = Scoring(None, bias=bias, band=Band(-1, right=0), zero_rows=zero_rows)
            return jnp.sin(form(CUDA, q, k, v, scoring)).sum()

        tensors = normal(1, 2, 3, 4), normal(1, 1, 4, 3), normal(1, 1, 3, 4)
        return list(jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*tensors, bias))

    assert_close(slopes(attend), slopes(attend.portable))


@pytest.mark.parametrize(
    ("scoring", "value"),
    [
        (Scoring(None, softcap=2.0), (1, 2, 3, 4)),
        (Scoring(None, sink=normal(2)), (1, 2, 3, 4)),
        (Scoring(None), (1, 2, 3, 5)),
        (Scoring(None, bias=normal(2, 1, 3, 3)), (1, 2, 3, 4)),
    ],
)
def test_what_jax_cannot_express_stays_portable(scoring, value, library_calls):
    jax.eval_shape(lambda: attend(CUDA, normal(1, 2, 3, 4), normal(1, 2, 4, 3), normal(*value), scoring))
    assert not library_calls


def gates(count):
    return {"w": half(1, 4 * count, 8), "r": half(1, 4 * count, 4), "b": half(1, 8 * count)}


HALF_LAYERS = {
    "y = Attention<is_causal=1>(x, x, x)": ((1, 2, 3, 8), {}),
    "y = Attention<softcap=2.0>(x, x, x)": ((1, 2, 3, 8), {}),
    "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)": ((1, 3, 8), {}),
    'y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, "", "", n, t)': (
        (1, 3, 16),
        {"n": np.int32([2]), "t": np.int32(3)},
    ),
    "y = com.microsoft.MatMulNBits<K=24, N=4, block_size=16>(x, w, s)": (
        (3, 24),
        {"w": (np.abs(normal(4, 2, 8)) * 60).astype(np.uint8), "s": half(8) / 8},
    ),
    "y = RNN<hidden_size=4>(x, w, r, b)": ((3, 2, 8), gates(1)),
    "y = GRU<hidden_size=4>(x, w, r, b)": ((3, 2, 8), gates(3)),
    "y = LSTM<hidden_size=4>(x, w, r, b)": ((3, 2, 8), gates(4)),
    'y = com.microsoft.MoE(x, s, w, "", v)': (
        (3, 4),
        {"s": half(3, 2), "w": half(2, 8, 4), "v": half(2, 4, 8)},
    ),
    "y = GroupedMatMul(x, w, i)": ((3, 4), {"w": half(2, 4, 5), "i": np.int64([[0], [1], [1]])}),
    "y = DeformConv(x, w, o)": ((1, 2, 3, 3), {"w": half(2, 2, 2, 2), "o": half(1, 8, 2, 2)}),
}


@pytest.mark.parametrize("body", HALF_LAYERS)
def test_float16_layers_multiply_in_float16(body):
    shape, stored = HALF_LAYERS[body]
    x = half(*shape)
    proto = graph(body, opset=29, x=declared(x), **stored)
    model = onnx2jax.compile(proto, platform="cuda")
    text = jax.export.export(jax.jit(model), platforms=["cuda"])(x).mlir_module()
    types = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)

    assert set(types) == {("f16", "f16")}
    assert_close(model(x), onnx2jax.compile(proto, platform="cpu")(x), rtol=2e-3, atol=2e-3)
