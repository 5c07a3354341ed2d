import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, declared, graph, normal

NORM = {"scale": normal(4), "shift": normal(4, seed=1), "mean": normal(4, seed=2), "var": normal(4) ** 2 + 1}
BLOCK = "c = Conv<group=2>(x, w{}) y = BatchNormalization<epsilon=0.1>(c, scale, shift, mean, var)"
PROJECTIONS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) p = Mul(q, k) y = Concat<axis=-1>(p, v)"
MATRICES = {"wq": normal(6, 3), "wk": normal(6, 3, seed=1), "wv": normal(6, 5)}


def count(primitive, model, x):
    return str(jax.make_jaxpr(model)(x)).count(f"= {primitive}")


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        (BLOCK.format(""), {"w": normal(4, 2, 3), **NORM}),
        (BLOCK.format(", b"), {"w": normal(4, 2, 3), "b": normal(4, seed=3), **NORM}),
        (PROJECTIONS, MATRICES),
    ],
)
def test_fusing_keeps_values_and_gradients(body, weights):
    x = normal(2, 4, 6)
    fused = check(body, {"x": x}, **weights)
    unfused = onnx2jax.compile(
        graph(body, x=declared(x), **{name: declared(w) for name, w in weights.items()})
    )

    slopes = jax.grad(lambda model: jnp.sin(model(x)).sum())(fused).params
    expected = jax.grad(lambda given: jnp.sin(unfused(x, **given)).sum())(weights)
    assert_close([slopes[name] for name in weights], [expected[name] for name in weights], atol=1e-4)


def test_a_folded_batch_norm_costs_nothing_per_call():
    x = normal(2, 4, 6)
    model = check(BLOCK.format(""), {"x": x}, w=normal(4, 2, 3), **NORM)

    assert count("rsqrt", model, x) == count("sqrt", model, x) == 0


def test_a_convolution_with_another_reader_is_not_folded():
    check(BLOCK.format(""), {"x": normal(2, 4, 6)}, "y, c", w=normal(4, 2, 3), **NORM)


def test_projections_of_one_input_are_one_product(portable):
    x = normal(2, 4, 6)
    model = check(PROJECTIONS, {"x": x}, **MATRICES)

    assert count("dot_general", model, x) == 1


def test_weights_are_packed_outside_a_loop():
    body = """y = Loop(trips, "", x) <body = step (int64 i, bool go, float[2,6] h)
        => (bool more, float[2,6] next) {
        t = Transpose(w) e = Exp(t) next = MatMul(h, e) more = Identity(go) }>"""
    x = normal(2, 6)
    model = check(body, {"x": x}, w=normal(6, 6) - 2, trips=np.int64(3))

    program = str(jax.make_jaxpr(lambda model: model(x))(model))
    assert program.index("= exp") < program.index("= scan")
    assert count("exp", model, x) == 0
