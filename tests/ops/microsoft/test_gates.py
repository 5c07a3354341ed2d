import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, node
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_close, normal

ADD, NORM, GATE = (f"com.microsoft.{name}" for name in ("GatedAdd", "GatedRMSNorm", "LinearAttentionGate"))
X, Z = normal(2, 3, 8), normal(2, 3, 8, seed=1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_a_gated_sum(dtype, tolerance):
    check_node(ADD, [x.astype(dtype) for x in (X, Z, normal(2, 3, 1))], tolerance=tolerance)


def test_a_gate_is_projected_as_the_schema_says():
    """ONNX Runtime has this mode only on CUDA, so its documented formula is the oracle."""
    gate, weight = normal(2, 3, 5), normal(5, 1)
    model, feeds = node(ADD, [X, Z, gate, weight])
    assert_close(onnx2jax.compile(model)(**feeds), X + Z / (1 + np.exp(-gate @ weight)))


@pytest.mark.parametrize(
    ("dtype", "tolerance", "size", "options"),
    [
        (np.float32, 1e-5, 8, {}),
        (np.float32, 1e-5, 4, {"activation": "sigmoid", "epsilon": 0.5}),
        (np.float16, 4e-3, 2, {"activation": "swish"}),
    ],
)
def test_each_head_is_normalised_and_gated(dtype, tolerance, size, options):
    check_node(NORM, [x.astype(dtype) for x in (X, normal(size), Z)], tolerance=tolerance, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "outputs"),
    [(np.float32, 1e-5, "y"), (np.float32, 1e-5, "y, beta"), (np.float16, 4e-3, "y, beta")],
)
def test_the_gates_of_linear_attention(dtype, tolerance, outputs):
    a, b = (X * 40).astype(dtype), Z.astype(dtype) if "beta" in outputs else None
    check_node(GATE, [a, normal(8), normal(8, seed=1), b], outputs, tolerance=tolerance)


def test_no_tokens():
    none = normal(2, 0, 8)
    check_node(ADD, [none, none, none[..., :1]])
    check_node(NORM, [none, normal(4), none])
    check_node(GATE, [none, normal(8), normal(8), none], "y, beta")


def test_gates_stream():
    body = f"""t = Transpose<perm=[0,2,1]>(x) rate = ReduceMean(t, v2) a = {ADD}(t, t, rate)
        n = {NORM}(a, gain, t) decay, beta = {GATE}(n, gain, gain, t) y = Add(decay, beta)"""
    assert_streams(streamable(body, gain=normal(2)), lengths=(3, 10))


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "options", "reason"),
    [
        (ADD, [X, Z, Z], "y", {}, r"gate must have the shape \[2, 3, 1\]"),
        (ADD, [X, Z[:1], Z[..., :1]], "y", {}, "y must have the shape"),
        (NORM, [X, normal(3), Z], "y", {}, "does not split into heads of 3"),
        (NORM, [X, normal(4), Z], "y", {"activation": "relu"}, "no activation 'relu'"),
        (GATE, [X, normal(1), normal(8)], "y", {}, "dt_bias must have the shape"),
        (GATE, [X, normal(8), normal(8)], "y, beta", {}, "needs the input b"),
    ],
)
def test_what_does_not_fit_is_refused(kind, inputs, outputs, options, reason):
    model, feeds = node(kind, inputs, outputs, **options)
    with pytest.raises(onnx2jax.Error, match=reason):
        onnx2jax.compile(model)(**feeds)
