import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.core.rounding import long_division
from tests.support import graph


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_long_division_mends_a_quotient_that_is_a_bit_off(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    a, b = rng.integers(0, 256, (2, 2**19), np.uint8).view(dtype)
    b[:1000] = a[:1000]
    edges = np.array([0, -0.0, 1, 3, np.inf, np.nan, limits.max, limits.tiny, 2 - limits.eps], dtype)
    a, b = np.append(a, np.repeat(edges, len(edges))), np.append(b, np.tile(edges, len(edges)))
    with np.errstate(all="ignore"):
        want = a / b
        is_normal = np.all([(np.abs(x) > limits.tiny) & np.isfinite(x) for x in (a, b, want)], 0)
        rough = np.where(is_normal, np.nextafter(want, dtype(0)), want)
    np.testing.assert_array_equal(jax.jit(long_division)(rough, a, b), want)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_device_decides_whether_its_division_is_trusted(platform):
    model = onnx2jax.compile(graph("q = Div(a, b) y = Floor(q)", a="float[3]", b="float[3]"), platform="cpu")
    x = np.ones(3, np.float32)
    text = jax.export.export(jax.jit(model), platforms=[platform])(x, x).mlir_module()
    assert ("ui32" in text) == (platform == "cuda")
