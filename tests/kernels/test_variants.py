"""The CPU's variants against the portable forms, which any other platform gets."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, declared, graph, normal

NIBBLES = (np.abs(normal(1024, 64, 8)) * 60).astype(np.uint8)
LAYERS = {
    "dense by columns": ("Gemm(x, w, b)", (3, 512), {"w": normal(512, 256) / 16, "b": normal(256)}),
    "activation": (
        'com.microsoft.FusedGemm<activation="Tanh">(x, w, b)',
        (3, 8),
        {"w": normal(8, 4), "b": normal(4)},
    ),
    "depthwise": ("Conv<group=4, pads=[1,1]>(x, w, b)", (2, 4, 9), {"w": normal(4, 1, 3), "b": normal(4)}),
    "patches": ("Conv<strides=[2,1]>(x, w)", (1, 3, 6, 5), {"w": normal(4, 3, 3, 2)}),
    "Winograd": ("Conv<pads=[1,1,1,1]>(x, w)", (1, 64, 33, 32), {"w": normal(64, 64, 3, 3) / 24}),
    "phases": (
        "ConvTranspose<strides=[3], pads=[1,2]>(x, w, b)",
        (2, 3, 5),
        {"w": normal(3, 2, 5), "b": normal(2)},
    ),
    "taps": ("AveragePool<kernel_shape=[3], pads=[1,0]>(x)", (2, 3, 7), {}),
    "blocks in pieces": (
        "com.microsoft.MatMulNBits<K=1024, N=1024, block_size=16>(x, w, s)",
        (2, 1024),
        {"w": NIBBLES, "s": normal(1024 * 64) / 128},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_variant_has_the_values_and_derivatives_of_the_portable_form(name):
    node, shape, stored = LAYERS[name]
    x = normal(*shape)
    proto = graph(f"y = {node}", x=declared(x), **stored)

    def outcome(platform):
        model = onnx2jax.compile(proto, platform=platform)
        y = model(x)
        slopes = jax.grad(lambda model, x: (model(x) * normal(*y.shape)).sum(), (0, 1))(model, x)
        return [y, *(slope / np.abs(slope).max() for slope in jax.tree.leaves(slopes))]

    assert_close(outcome("cpu"), outcome("tpu"), atol=2e-5)
