import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, ints, normal, reference

X = normal(2, 4)
ML = "ai.onnx.ml"
BODIES = {
    "cast": "a = Cast<to=1>(x) y = MatMul(a, w)",
    "filled": """s = Shape(x) z = ConstantOfShape(s) o = ConstantOfShape<value=float[1] {2}>(s)
        y = Sum(x, z, o)""",
    "statistics": """g = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>()
        n, m, i = LayerNormalization(x, g) y = Add(n, m)""",
    "loop": """n = Constant<value_int=2>()
        y = Loop<body = b (int64 i, bool c, float[2,4] s) => (c, float[2,4] t) {
        f = Cast<to=1>(i) p = MatMul(s, w) t = Add(p, f) }>(n, , x)""",
    "scaler": f"""a = {ML}.Scaler<offset=[0.5], scale=[3.0]>(x) b = {ML}.Normalizer<norm="L2">(a)
        y = {ML}.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0]>(b)""",
    "machine": f"""y = {ML}.SVMRegressor<kernel_type="RBF", kernel_params=[0.1, 0.0, 1.0], n_supports=1,
        support_vectors=[1.0, 0.0, 1.0, 0.0], coefficients=[2.0], rho=[0.5]>(x)""",
}


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("case", BODIES)
def test_finite_differences_agree_with_the_gradient(case, x64):
    proto, x = graph(BODIES[case], x="float[2,4]", w=normal(4, 4)), X.astype(float)
    model = onnx2jax.compile(proto, precision="float64")
    y, slope = jax.jvp(model, [x], [x**2])

    assert y.dtype == model.inputs["x"].dtype == np.float64
    assert_close([y.astype(np.float32)], reference(proto, {"x": X}))
    assert_close((model(x + 1e-9 * x**2) - y) / 1e-9, slope)


def test_sizes_are_still_worked_out_in_float32(x64):
    body = """s = Shape(x) f = Cast<to=1>(s) m = Mul(f, share) d = Floor(m) n = Cast<to=7>(d)
        a = Slice(x, zero, n) y = Mul(a, share)"""
    proto = graph(body, x="float[n]", share=np.float32(0.7), zero=ints(0))
    y = onnx2jax.compile(proto, precision="float64")(normal(10))
    assert_close([y.astype(np.float32)], reference(proto, {"x": normal(10)}))


def test_so_is_a_size_that_is_rounded_and_stays_a_float(x64):
    body = "s = Size(x) f = Cast<to=1>(s) m = Mul(f, share) n = Ceil(m) y = Range(zero, n, one)"
    proto = graph(body, x="float[n]", share=np.float32(0.1), zero=np.float32(0), one=np.float32(1))
    model = onnx2jax.compile(proto, precision="float64")
    for x in map(normal, (10, 20, 30, 31)):
        assert model(x).dtype == np.float64
        assert_close([model(x).astype(np.float32)], reference(proto, {"x": x}))


@pytest.mark.parametrize(
    "forest",
    [
        """TreeEnsembleRegressor<nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0],
        nodes_modes=["BRANCH_LT", "LEAF", "LEAF"], nodes_values=[0.1, 0.0, 0.0], nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0], n_targets=1, target_treeids=[0, 0], target_nodeids=[1, 2],
        target_ids=[0, 0], target_weights=[1.0, 2.0]>""",
        """TreeEnsemble<n_targets=1, tree_roots=[0], nodes_featureids=[0], nodes_modes=uint8[1] {1},
        nodes_splits=float[1] {0.1}, nodes_truenodeids=[0], nodes_trueleafs=[1], nodes_falsenodeids=[1],
        nodes_falseleafs=[1], leaf_targetids=[0, 0], leaf_weights=float[2] {1, 2}>""",
    ],
    ids=["regressor", "ensemble"],
)
def test_a_value_at_a_threshold_takes_the_same_branch(forest, x64):
    proto, x = graph(f"y = {ML}.{forest}(x)", x="float[n,1]"), np.array([[0.05], [0.1]])
    proto.opset_import[1].version = 3 if "Regressor" in forest else 5
    y = onnx2jax.compile(proto, precision="float64")(x)
    assert y.dtype == np.float64
    assert_close([y.astype(np.float32)], reference(proto, {"x": x.astype(np.float32)}))


@pytest.mark.parametrize("norm", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_fused_norm_are_float64(norm, x64):
    proto = graph(f"y, m, i = com.microsoft.{norm}(x, x, g)", "y, m, i", x="float[1,2,4]", g=normal(4))
    assert all(y.dtype == np.float64 for y in onnx2jax.compile(proto, precision="float64")(X[None]))


def test_a_pickle_keeps_every_bit_and_a_file_stays_float32(x64):
    proto = graph("y = MatMul(x, w)", x="float[2,4]", w=normal(4, 4))
    model = jax.tree.map(lambda w: w + 1e-12, onnx2jax.compile(proto, precision="float64"))
    assert model.to_onnx() == proto
    with jax.enable_x64(False):
        again = pickle.loads(pickle.dumps(model))
    assert np.array_equal(again(X), model(X))


def test_without_x64_the_error_names_it():
    proto = graph("y = Conv(x, w)", x="float[1,2,T]", w=normal(2, 2, 3))
    with jax.enable_x64(True):
        model = onnx2jax.compile(proto, precision="float64")
        stream, x = onnx2jax.pulsify(model, axis="T", size=4), normal(1, 2, 8)
        assert_close(stream.scan(x), model(x), rtol=1e-13, atol=1e-13)
        with pytest.raises(onnx2jax.Unsupported, match="float64"):
            stream.to_onnx()
    for use in (
        lambda: onnx2jax.compile(proto, precision="float64"),
        lambda: model(x),
        lambda: stream.scan(x),
    ):
        with jax.enable_x64(False), pytest.raises(onnx2jax.InvalidInput, match="jax_enable_x64"):
            use()


def test_a_cell_carries_float64(x64):
    proto = graph(
        "h_out = Add(h, x) y = Neg(h_out)", "float[4] y, float[4] h_out", x="float[4]", h="float[4]"
    )
    cell = onnx2jax.stateful(onnx2jax.compile(proto, precision="float64"))
    state, _ = cell.step(cell.init(), np.ones(4))
    assert np.array_equal(cell.step(state, np.full(4, 1e-12))[1], np.full(4, -1 - 1e-12))


def test_a_quantiser_is_refused(x64):
    proto = graph("c = QuantizeLinear(x, s) y = DequantizeLinear(c, s)", x="float[4]", s=np.float32(0.1))
    with pytest.raises(onnx2jax.Unsupported, match=r"QuantizeLinear.*float64"):
        onnx2jax.compile(proto, precision="float64")
