import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, codes, node, scales, u8
from tests.support import normal

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 2.0}
SWIGLU |= {"activation_alpha": 1.702, "activation_beta": 1.0}


@pytest.mark.parametrize(
    ("tokens", "options", "normalize"),
    [(2, SWIGLU, 1), (5, {"activation_type": "gelu"}, 0), (1, {}, 0)],
)
def test_float_experts(tokens, options, normalize):
    width = 12 if options is SWIGLU else 6
    layers = [normal(5, width, 8), normal(5, width), normal(5, 8, 6), normal(5, 8)]
    inputs = [normal(1, tokens, 8), normal(tokens, 5), *layers]
    check_node("com.microsoft.MoE", inputs, fed=(0, 1), k=2, normalize_routing_weights=normalize, **options)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, None, False), (8, None, True), (4, 16, True), (2, 16, False)]
)
def test_quantised_experts(bits, block, zeros):
    layers, zero_points = [], []
    for rows in (64, 32):
        shape = (3, rows, 2) if block else (3, rows)
        layers += [
            codes(u8, 3, rows, 4 * bits),
            scales(*shape) * np.float32(2.0 ** (4 - bits)),
            normal(3, rows),
        ]
        zero_points.append(codes(u8, *shape[:-1], -(-shape[-1] * bits // 8)))
    inputs = [normal(4, 32), normal(4, 3), *layers, *([None] * 3 + zero_points if zeros else [])]
    options = {"expert_weight_bits": bits, "block_size": block}
    check_node("com.microsoft.QMoE", inputs, fed=(0, 1), k=2, tolerance=1e-4, **options, **SWIGLU)


QUANTISED = [normal(4, 32), normal(4, 3), codes(u8, 3, 64, 16), scales(3, 64), None]
QUANTISED += [codes(u8, 3, 32, 16), scales(3, 32)]


@pytest.mark.parametrize("prepacked", [-1, 0])
def test_defaults_and_omitted_inputs_may_be_spelled_out(prepacked):
    options = {f"fc{layer}_expert_weight_bits": 4 for layer in (1, 2, 3)}
    options |= {"weights_prepacked": prepacked, "swiglu_limit_after_activation": 0, "use_sparse_mixer": 0}
    check_node("com.microsoft.QMoE", QUANTISED + [None] * 14, k=2, tolerance=1e-4, **options, **SWIGLU)


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        (QUANTISED, {"weights_prepacked": 1}, "weights_prepacked=0"),
        (QUANTISED, {"fc2_expert_weight_bits": 8}, "4 bits of expert_weight_bits"),
        (QUANTISED, {"swiglu_limit_after_activation": 1}, "only at 0, not 1"),
        (QUANTISED + [None] * 7 + [normal(4, 3)], {}, "the input 'router_weights'"),
        ([*QUANTISED[:3], None, None, QUANTISED[5]], {"quant_type": "fp8"}, "integer weights"),
    ],
)
def test_what_quantised_experts_lack_is_refused(inputs, options, reason):
    model, feeds = node("com.microsoft.QMoE", inputs, **options, **SWIGLU)
    with pytest.raises(onnx2jax.Unsupported, match=reason):
        onnx2jax.compile(model)(**feeds)
