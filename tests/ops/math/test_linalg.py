import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.support import assert_close, attributes, check, graph, normal

batches = st.lists(st.sampled_from([1, 2]), max_size=2)


@given(batches, batches, st.sampled_from(["", "a", "b"]), st.booleans())
def test_matmul_broadcasts(left, right, vector, stored):
    a = normal(4) if vector == "a" else normal(*left, 3, 4)
    b = normal(4, seed=1) if vector == "b" else normal(*right, 4, 5)
    check("y = MatMul(a, b)", {"a": a} if stored else {"a": a, "b": b}, **({"b": b} if stored else {}))


@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([(), (5,), (3, 1), (3, 5)]),
    st.sampled_from([0.0, 1.0, -2.0]),
)
def test_gemm_matches(trans_a, trans_b, bias, beta):
    a, b = normal(3, 4), normal(4, 5)
    node = f"y = Gemm{attributes(alpha=0.5, beta=beta, transA=int(trans_a), transB=int(trans_b))}(a, b, c)"
    check(node, {"a": a.T if trans_a else a}, b=b.T if trans_b else b, c=normal(*bias))


def test_gemm_ignores_c_when_beta_is_zero():
    check("y = Gemm<beta=0.0>(a, b, c)", {"a": normal(2, 3)}, b=normal(3, 2), c=np.float32([np.nan, 1]))


@pytest.mark.parametrize("shape", [(512,), (1, 3, 512), (100, 512), (0, 512)])
def test_a_large_matrix_keeps_values_and_gradients(shape):
    x, w = normal(*shape), normal(512, 300) / 20
    model = check("y = MatMul(x, w)", {"x": x}, w=w)

    slope = jax.grad(lambda x: jnp.sin(model(x)).sum())(x)
    assert_close(slope, jax.grad(lambda x: jnp.sin(x @ w).sum())(x), atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"), [("bij, bjk->bik", [(2, 3, 4), (2, 4, 2)]), ("...ii", [(2, 3, 3)])]
)
def test_einsum_matches(equation, shapes):
    feeds = {f"x{index}": normal(*shape) for index, shape in enumerate(shapes)}
    check(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)


def test_mixed_types_are_refused():
    model = onnx2jax.compile(graph("y = MatMul(x, w)", x="int32[2,2]", w=normal(2, 2)))
    with pytest.raises(onnx2jax.InvalidModel, match="one type"):
        model(np.ones((2, 2), np.int32))


NETWORK = graph(
    'c = Conv(x, k) m = MatMul(c, w) y = Einsum<equation="nct,nct->n">(m, m)',
    x="float[1,3,9]",
    k=normal(4, 3, 2),
    w=normal(8, 8),
)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    ("precision", "mark"), [("float32", "HIGHEST"), ("tf32", "HIGH"), ("bfloat16", "bf16")]
)
def test_precision_reaches_every_product(platform, precision, mark, portable):
    model = onnx2jax.compile(NETWORK, precision=precision, platform=platform)
    with jax.default_matmul_precision("default"):
        text = jax.jit(lambda m, x: m(x)).lower(model, normal(1, 3, 9)).as_text()

    lines = [line for line in text.splitlines() if "dot_general" in line or "convolution" in line]
    assert len(lines) == 3
    assert all(mark in line and line.endswith("xf32>") for line in lines)
    assert precision == "float32" or "HIGHEST" not in text


def test_bfloat16_rounds_the_factors_and_not_the_sum():
    model = onnx2jax.compile(
        graph("y = MatMul(x, w)", x="float[1,1001]", w=np.ones((1001, 2), "f4")), precision="bfloat16"
    )

    assert_close(model(np.full((1, 1001), 1 + 2**-10, "f4")), np.float32([[1001, 1001]]), rtol=0)


@pytest.mark.parametrize("tokens", [1, 6], ids=["fewer choices than experts", "more"])
def test_each_token_meets_the_experts_that_it_chose(tokens):
    x, w, bias = normal(tokens, 3), normal(4, 5, 3), normal(4, 5)
    chosen = np.random.default_rng(0).integers(0, 4, (tokens, 2))
    model = graph(
        "y = GroupedMatMul<transB=1>(x, w, i, b)", x="float[M,3]", i="int64[M,2]", w=w, b=bias, opset=29
    )
    assert_close(onnx2jax.compile(model)(x, chosen), np.einsum("mk,msnk->msn", x, w[chosen]) + bias[chosen])
