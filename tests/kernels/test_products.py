"""Products that some release of jaxlib gets wrong, or makes slow."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, graph, ints, normal

pytestmark = pytest.mark.optimised

FILLED = "w = ConstantOfShape<value=float[1]{1}>(s)"


@pytest.mark.parametrize(
    ("product", "x", "w"),
    [
        ("MatMul(x, w)", (169, 64), (64, 128)),
        ("Gemm(x, w)", (169, 64), (64, 128)),
        ('Einsum<equation="ab,bc->ac">(x, w)', (169, 64), (64, 128)),
        ("Conv<pads=[1,1,1,1]>(x, w)", (2, 32, 13, 13), (64, 32, 3, 3)),
    ],
)
@pytest.mark.parametrize("reduction", ["ReduceMean", "ReduceMax"])
def test_a_product_with_a_filled_factor_can_be_reduced(product, x, w, reduction):
    body = f"{FILLED} c = {product} y = {reduction}(c, first)"
    check(body, {"x": abs(normal(*x))}, s=ints(*w), first=ints(0))


def test_a_very_wide_product_can_be_reduced():
    body = "t = Transpose(x) c = MatMul(w, t) y = ReduceSumSquare(c, first)"
    check(body, {"x": normal(40_000, 3)}, w=normal(3, 3), first=ints(0))


def test_the_products_of_a_gradient_can_be_reduced():
    model = onnx2jax.compile(graph("y = MatMul(x, w)", x="float[64,169]", w=normal(169, 128)))
    x = abs(normal(64, 169))
    total = jax.jit(lambda m, x: jax.grad(lambda m: m(x).sum())(m).params["w"].sum(0))(model, x)
    assert_close(total, np.full(128, x.sum(), np.float32))


@pytest.mark.parametrize(("device", "precision"), [("cpu", "DEFAULT"), ("cuda", "HIGHEST")])
def test_only_the_cpu_multiplies_by_a_vector_at_its_default_precision(device, precision, portable):
    model = onnx2jax.compile(graph("y = MatMul(x, w)", x="float[1,8]", w=normal(8, 4)), platform="cpu")
    text = jax.jit(model).trace(normal(1, 8)).lower(lowering_platforms=(device,)).as_text()
    assert text.count("dot_general") == 1 and f"[{precision}, {precision}]" in text
