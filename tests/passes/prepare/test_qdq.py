import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import codes, f32, i8, scales, u8
from tests.support import assert_close, check, graph, normal


@pytest.mark.parametrize(
    ("layer", "shapes", "axis", "fused"),
    [
        ("Conv<pads=[1,1]>(a, d, b)", ((2, 4, 5), (4, 4, 3)), 0, True),
        ("Conv(a, d)", ((2, 4, 5), (4, 4, 3)), 1, False),
        ("MatMul(a, d)", ((2, 3, 4), (4, 4)), -1, True),
        ("MatMul(a, d)", ((2, 3, 4), (4, 4)), 0, False),
        ("Gemm<alpha=0.5, transA=1, transB=1>(a, d, b)", ((4, 3), (4, 4)), 0, True),
        ("Gemm<beta=0.5>(a, d, b)", ((3, 4), (4, 4)), 1, False),
    ],
)
def test_a_layer_multiplies_integers_when_scales_follow_its_outputs(layer, shapes, axis, fused, portable):
    body = f"a = DequantizeLinear(x, s, z) d = DequantizeLinear<axis={axis}>(w, t, v) y = {layer}"
    weights = {"w": codes(i8, *shapes[1]), "t": scales(4), "v": codes(i8, 4), "b": normal(4)}
    x = codes(u8, *shapes[0])
    model = check(body, {"x": x}, s=f32(0.02), z=u8(100), **weights)
    assert ("preferred_element_type=int32" in str(jax.make_jaxpr(model)(x))) == fused


def scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (
            "d{n} = DequantizeLinear<axis=0, block_size=32>(w{n}, s) x{m} = MatMul(x{n}, d{n})",
            (ml_dtypes.int4, 128),
        ),
        ("x{m} = com.microsoft.MatMulNBits<K=128, N=128, block_size=32>(x{n}, w{n}, s)", (u8, 64)),
    ],
)
def test_one_layer_at_a_time_is_expanded_even_under_vmap(layer, weights):
    body = " ".join(layer.format(n=n, m=n + 1) for n in range(6))
    stored = {f"w{n}": codes(weights[0], 128, weights[1], seed=n) for n in range(6)}
    model, x = (
        onnx2jax.compile(graph(body, "x6", x0="float[1,128]", s=scales(4, 128), **stored)),
        normal(8, 1, 128),
    )
    assert scratch_bytes(lambda m, x: jax.vmap(m)(x), model, x) < 2 * 128 * 128 * 4
    assert_close(jax.vmap(jax.grad(lambda x: model(x).sum()))(x)[0], jax.grad(lambda x: model(x).sum())(x[0]))


def test_an_embedding_table_is_not_expanded():
    body = "d = DequantizeLinear<axis=0>(w, s) y = Gather(d, x)"
    x = np.int32([3, 999])
    model = check(body, {"x": x}, w=codes(i8, 1000, 64), s=scales(1000))
    assert scratch_bytes(lambda m, x: m(x), model, x) < 1000 * 64
