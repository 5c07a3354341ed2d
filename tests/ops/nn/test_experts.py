import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal


@pytest.mark.parametrize("tokens", [1, 6], ids=["fewer choices than experts", "more"])
def test_each_token_meets_the_experts_that_it_chose(tokens):
    x, w, bias = normal(tokens, 3), normal(4, 5, 3), normal(4, 5)
    chosen = np.random.default_rng(0).integers(0, 4, (tokens, 2))
    model = graph(
        "y = GroupedMatMul<transB=1>(x, w, i, b)", x="float[M,3]", i="int64[M,2]", w=w, b=bias, opset=29
    )
    assert_close(onnx2jax.compile(model)(x, chosen), np.einsum("mk,msnk->msn", x, w[chosen]) + bias[chosen])
