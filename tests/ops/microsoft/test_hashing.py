import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import onnx2jax
from tests.ops.quantised.support import node
from tests.support import assert_close, assert_matches, check, graph, ints, reference

HASH = "com.microsoft.MurmurHash3"


@settings(max_examples=settings().max_examples // 5)  # each is a compilation, and has many keys
@given(st.lists(st.text(max_size=20), min_size=20), st.integers(0, 1), st.integers(-(2**31), 2**32 - 1))
@example([], 0, -1)
@example(["", "a", "ab", "abc", "abcd", "na\u00efve \u65e5\u672c \U0001f600", "end\0"], 1, 0)
def test_text_is_hashed_as_utf_8(keys, positive, seed):
    model = graph(f"y = {HASH}<positive={positive}, seed={seed}>(x)", x="string[N,1]")
    assert_matches(model, {"x": np.array(keys, object)[:, None]})


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_numbers_are_hashed_at_their_own_width(dtype):
    """With x64 off too, where JAX would hold the wider ones in 32 bits."""
    is_float = np.issubdtype(dtype, np.floating)
    extremes = [-0.0, np.nan, 1e-40, 0.1] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    body = f"y = {HASH}<seed=42>(x) folded = {HASH}<positive=0>(stored)"
    check(body, {"x": np.array(extremes, dtype)}, "y, folded", stored=np.array(extremes, dtype))


def test_a_scalar_and_no_keys():
    check(f"y = {HASH}(x) z = {HASH}(none)", {"x": np.int64(7), "none": np.zeros((0, 2), np.int32)}, "y, z")


@pytest.mark.parametrize(
    "keys", [np.int32([3, -4]), ints(3, -4), np.uint64([3, 2**32 - 1]), np.float32([0.5, -0.0])], ids=repr
)
def test_numbers_are_hashed_under_jit_and_vmap(keys):
    model, feeds = node(HASH, [keys])
    (want,) = reference(model, feeds)
    assert_close(jax.jit(jax.vmap(onnx2jax.compile(model)))(np.stack([keys] * 2)), np.stack([want] * 2))


def test_a_product_past_32_bits_is_hashed_whole():
    model, x = graph(f"p = Mul(x, x) y = {HASH}(p)", x="int64[2]"), ints(3, -(2**20))
    assert_close([jax.jit(assert_matches(model, {"x": x}))(x)], reference(model, {"x": x}))


@pytest.mark.parametrize(
    "narrowing", [f"{HASH}<positive=0>(x)", f"{HASH}<positive=0>(huge)", "Cast<to=6>(huge)"]
)
def test_32_bits_made_from_int64_wrap_as_32_bits(narrowing):
    body = f"h = {narrowing} p = Mul(h, factor) y = Cast<to=1>(p)"
    model = graph(body, x="int64[2]", factor="int32[2]", huge=ints(2**40 + 77))
    feeds = {"x": ints(3, -4), "factor": np.int32([2**31 - 1, 2**30])}
    assert_close([jax.jit(onnx2jax.compile(model))(**feeds)], reference(model, feeds))


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_keys_of_unknown_width_need_x64_under_jit(kind):
    """ONNX cannot infer a type past an operator of com.microsoft."""
    model = graph(f"t = com.microsoft.ExpandDims(x, axis) y = {HASH}(t)", x=f"{kind}[2]", axis=np.int32(0))
    x = np.array([3, -4], kind)
    compiled = assert_matches(model, {"x": x})
    with pytest.raises(onnx2jax.Unsupported, match="jax_enable_x64"):
        jax.jit(compiled)(x)


def test_floats_that_have_lost_their_bits_are_refused():
    double, single = (node(HASH, [np.ones(2, dtype)])[0] for dtype in (np.float64, np.float32))
    with pytest.raises(onnx2jax.Unsupported, match="jax_enable_x64"):
        jax.jit(onnx2jax.compile(double))(np.ones(2))
    with jax.enable_x64(True), pytest.raises(onnx2jax.Unsupported, match="bits of floats"):
        onnx2jax.compile(single, precision="float64")(np.ones(2))


def test_narrow_keys_are_refused():
    model, feeds = node(HASH, [np.int16([1, 2])])
    with pytest.raises(onnx2jax.InvalidInput, match="32 or 64 bits, not int16"):
        onnx2jax.compile(model)(**feeds)


def test_a_feature_hasher_from_scikit_learn():
    words = np.array(["cat", "dog", "na\u00efve", "\u65e5\u672c", "a longer feature", ""], object)
    rows = np.random.default_rng(0).choice(words, (12, 3))
    hasher = FeatureHasher(16, input_type="string", dtype=np.float32)
    pipeline = make_pipeline(hasher, LogisticRegression()).fit(rows, np.arange(12) % 3)
    proto = to_onnx(pipeline, initial_types=[("x", StringTensorType([None, 3]))], options={"zipmap": False})
    model = onnx2jax.compile(proto)
    for x in (rows, rows[:5], rows[:7]):
        assert_close(list(model(x)), reference(proto, {"x": x}))
        np.testing.assert_allclose(model(x)[1], pipeline.predict_proba(x), atol=1e-5)
