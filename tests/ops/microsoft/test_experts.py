import numpy as np
import pytest

from tests.ops.quantised.support import check_node, codes, scales, u8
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
