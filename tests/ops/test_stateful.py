import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal


def test_linear_attention_carries_its_state_between_chunks():
    body = "y, state = LinearAttention<q_num_heads=2, kv_num_heads=1>(q, k, k, past, decay, beta)"
    widths = {"q": 6, "k": 3, "decay": 1, "beta": 1}
    inputs = {name: f"float[1,T,{width}]" for name, width in widths.items()}
    model = onnx2jax.compile(graph(body, "y, state", opset=27, past="float[1,1,3,3]", **inputs))
    feeds = {name: normal(1, 4, width) / 2 for name, width in widths.items()}

    whole, final = model(past=np.zeros((1, 1, 3, 3)), **feeds)
    first, state = model(past=np.zeros((1, 1, 3, 3)), **{name: x[:, :2] for name, x in feeds.items()})
    second, state = model(past=state, **{name: x[:, 2:] for name, x in feeds.items()})

    assert_close([np.concatenate([first, second], 1), state], [whole, final])


def test_an_update_rule_without_its_inputs_is_refused():
    model = graph(
        "y, s = LinearAttention<q_num_heads=1, kv_num_heads=1>(x, x, x)", x="float[1,2,3]", opset=27
    )
    with pytest.raises(onnx2jax.InvalidModel, match="gated_delta"):
        onnx2jax.compile(model)(normal(1, 2, 3))


def test_a_causal_convolution_is_a_left_padded_depthwise_one():
    body = (
        "y, state = CausalConvWithState<dilation=2>(x, w) z = Conv<group=2, dilations=[2], pads=[4, 0]>(x, w)"
    )
    x = normal(1, 2, 3)
    y, state, z = onnx2jax.compile(graph(body, "y, state, z", x="float[1,2,3]", w=normal(2, 1, 3), opset=29))(
        x
    )
    assert_close([y, state], [z, np.pad(x, [(0, 0), (0, 0), (1, 0)])])
