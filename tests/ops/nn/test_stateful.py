import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx2jax
from tests.ops.quantised.support import check_node, node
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


CONTRIB = "com.microsoft.LinearAttention"


def sequences(queries, keys, values, decays=1, rates=None):
    """Query, key, value, past state, decay and beta, for these counts of heads."""
    qkv = [normal(2, 3, 4 * queries), normal(2, 3, 4 * keys, seed=1) / 3, normal(2, 3, 3 * values, seed=2)]
    gates = [-abs(normal(2, 3, values * decays, seed=3)), abs(normal(2, 3, rates or values, seed=4)) / 3]
    return [*qkv, normal(2, values, 4, 3), *gates]


@pytest.mark.parametrize("heads", [(4, 2, 2), (2, 2, 4), (4, 2, 4), (2, 4, 4), (2, 3, 6), (4, 1, 2)])
def test_onnx_runtime_groups_heads_either_way(heads):
    check_node(CONTRIB, sequences(*heads), "y, s", q_num_heads=heads[0], kv_num_heads=heads[2])


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_each_rule_of_onnx_runtime_reads_only_its_own_inputs(rule):
    options = {"update_rule": rule, "scale": 0.7, "state_window": 0}
    check_node(CONTRIB, sequences(2, 2, 4, 4, 1), "y, s", q_num_heads=2, kv_num_heads=4, **options)


@pytest.mark.parametrize(("heads", "v_num_heads"), [((4, 2, 2), 0), ((2, 2, 2), 2), ((2, 2, 6), 6)])
def test_the_standard_groups_queries_or_values(heads, v_num_heads):
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[1], "v_num_heads": v_num_heads}
    model, feeds = node("LinearAttention", sequences(*heads), "y, s, states", opset=29, **counts)
    assert_close(list(onnx2jax.compile(model)(**feeds)), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize(
    ("kind", "heads", "counts"),
    [
        (CONTRIB, (3, 2, 2), (3, 2)),
        (CONTRIB, (2, 4, 2), (2, 2)),
        (CONTRIB, (2, 2, 2), (0, 2)),
        (CONTRIB, (2, 2, 2), (2, 0)),
        ("LinearAttention", (2, 4, 4), (2, 4)),
        ("LinearAttention", (2, 1, 2), (2, 2)),
        ("LinearAttention", (2, 2, 2), (2, 0)),
    ],
)
def test_heads_that_do_not_group_are_refused(kind, heads, counts):
    model, feeds = node(kind, sequences(*heads), opset=27, q_num_heads=counts[0], kv_num_heads=counts[1])
    with pytest.raises((onnx2jax.InvalidModel, onnx2jax.InvalidInput), match="heads"):
        onnx2jax.compile(model)(**feeds)
