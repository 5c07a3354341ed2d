import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, codes, node, scales, u8
from tests.support import assert_close, graph, normal, reference

X, VECTORS = normal(2, 3, 8), [normal(8, seed=n) for n in range(3)]
IDS, SEGMENTS, MASK = (
    np.int32([[4, 0, 2], [1, 1, 3]]),
    np.int32([[0, 1, 1], [0, 0, 1]]),
    np.int32([[1, 1, 0], [1, 0, 1]]),
)
TABLES = [normal(5, 8), normal(4, 8), normal(2, 8)]
STATISTICS = "y, float[?,?,?] mean, float[?,?,?] inverse, total"


def case(kind, inputs, outputs="y", **attributes):
    return pytest.param(kind, inputs, outputs, attributes, id=kind)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "attributes"),
    [
        case("Gelu", [X]),
        case("BiasGelu", [X, VECTORS[0]]),
        case("FastGelu", [X, VECTORS[0]]),
        case("QuickGelu", [X], alpha=1.3),
        case("FusedMatMul", [X, normal(4, 8)], alpha=0.5, transB=1),
        case("FusedMatMul", [normal(4, 2, 3), normal(4, 2, 5)], transA=1, transBatchA=1, transBatchB=1),
        case("FusedMatMul", [normal(3, 2, 2, 4), normal(5, 2, 2, 4)], transB=1, transBatchA=1, transBatchB=1),
        case("FusedMatMul", [normal(8), normal(8, 2)], transA=1),
        case("FusedGemm", [X[0], normal(4, 8), normal(4)], transB=1, beta=2.0, activation="Relu"),
        case(
            "FusedGemm", [X[0], normal(8, 4)], activation="Selu", activation_alpha=0.3, activation_gamma=2.0
        ),
        case("FusedConv", [X, normal(4, 3, 3), normal(4)], activation="Clip", activation_params=[-1.0, 2.0]),
        case("FusedConv", [X, normal(4, 3, 3), None, normal(2, 4, 6)], activation="Tanh"),
        case(
            "FusedConv", [X, normal(3, 1, 3)], group=3, activation="HardSigmoid", activation_params=[0.3, 0.4]
        ),
        case("CDist", [normal(3, 4), normal(5, 4)], metric="euclidean"),
        case("SkipLayerNormalization", [X, normal(3, 8), *VECTORS], STATISTICS, epsilon=0.1),
        case("SkipSimplifiedLayerNormalization", [X, normal(1, 3, 8), *VECTORS[:2]], STATISTICS),
        case(
            "EmbedLayerNormalization",
            [IDS, SEGMENTS, *TABLES, *VECTORS[:2], MASK],
            "y, index, float[?,?,?] sum",
        ),
        case(
            "EmbedLayerNormalization",
            [IDS, None, *TABLES[:2], None, *VECTORS[:2], None, MASK[:1]],
            "y, index",
        ),
        case(
            "QEmbedLayerNormalization",
            [
                IDS,
                SEGMENTS,
                *(codes(u8, *x.shape) for x in TABLES),
                *codes(u8, 2, 8),
                MASK,
                *scales(5),
                *codes(u8, 5),
            ],
            "y, index",
        ),
        case("ExpandDims", [X, np.int32(-2)]),
        case("Inverse", [normal(2, 3, 3)]),
        case("Trilu", [X, np.int64(1)], upper=0),
        case("GatherND", [X, np.int64([[1, 2]])]),
        case("GridSample", [normal(1, 2, 3, 3), normal(1, 2, 2, 2)], mode="bilinear"),
        case(
            "CausalConvWithState",
            [X, normal(3, 1, 3), normal(3), normal(2, 3, 2)],
            "y, s",
            ndim=1,
            channels_last=0,
            state_channels_last=-1,
            state_window=0,
            activation="silu",
        ),
        case(
            "LinearAttention", [X, X / 2, X / 3], "y, s", q_num_heads=2, kv_num_heads=2, update_rule="linear"
        ),
    ],
)
def test_matches_onnx_runtime(kind, inputs, outputs, attributes):
    check_node(f"com.microsoft.{kind}", inputs, outputs, **attributes)


def test_float16_keeps_its_type():
    inputs = [x.astype(np.float16) for x in (X, X / 2, *VECTORS)]
    check_node("com.microsoft.SkipLayerNormalization", inputs, 'y, "", "", total', tolerance=4e-3)


NCHW, NHWC = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
NORMALISED = f"t = {NCHW}(u) n = GroupNormalization<num_groups=2>(t, a, b)"


@pytest.mark.parametrize(
    ("fused", "spelled"),
    [
        ("BiasAdd(x, a, x)", "u = Add(x, a) y = Add(u, x)"),
        (
            "BiasSplitGelu(x, a)",
            "u = Add(x, a) l, r = Split<axis=3, num_outputs=2>(u) g = Gelu(r) y = Mul(l, g)",
        ),
        ("GemmFastGelu(x, m, a)", 'p = MatMul(x, m) u = Add(p, a) y = Gelu<approximate="tanh">(u)'),
        ("GroupNorm<activation=0, groups=2>(x, a, b)", f"u = Identity(x) {NORMALISED} y = {NHWC}(n)"),
        (
            "SkipGroupNorm<activation=1, groups=2>(x, a, b, row, b)",
            f"v = Add(x, row) u = Add(v, b) {NORMALISED} s = Sigmoid(n) p = Mul(n, s) y = {NHWC}(p)",
        ),
        ("NhwcConv(x, w, a)", f"t = {NCHW}(x) k = {NCHW}(w) c = Conv(t, k, a) y = {NHWC}(c)"),
    ],
)
def test_operators_for_gpus_match_what_they_replace(fused, spelled):
    values = {
        "a": normal(4),
        "b": normal(4, seed=1),
        "m": normal(4, 4),
        "w": normal(4, 2, 2, 4),
        "row": normal(1, 4),
    }
    values, x = values | {"x": "float[1,3,2,4]"}, normal(1, 3, 2, 4)
    (want,) = reference(graph(spelled, **values), {"x": x})
    assert_close(onnx2jax.compile(graph(f"y = com.microsoft.{fused}", **values))(x), want)


def test_more_tokens_than_position_embeddings_are_refused():
    inputs = [np.zeros((1, 5), np.int32), None, *TABLES[:2], None, *VECTORS[:2]]
    model, feeds = node("com.microsoft.EmbedLayerNormalization", inputs)
    with pytest.raises(onnx2jax.InvalidInput, match="4 positions"):
        onnx2jax.compile(model).run(feeds)


def test_a_fused_activation_without_its_parameters_is_refused():
    model, feeds = node("com.microsoft.FusedConv", [X, normal(4, 3, 3)], activation="Clip")
    with pytest.raises(onnx2jax.InvalidModel, match="lacks its 'low', 'high'"):
        onnx2jax.compile(model)(**feeds)
