import numpy as np
import pytest

import onnx2jax
from tests.ops.ml.nodes import check_node, one_node, strings
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_matches, graph, ints, normal

X = np.array([[1, -2, 0], [0, 0, 0], [-3, -1, -2]], np.float32)


@pytest.mark.parametrize(
    ("x", "count"),
    [(X, 1), (X[0], 3), (X.astype(np.int64), 3), (X.astype(np.float64), 3), (normal(2, 3, 4), 3)],
)
def test_scaler(x, count):
    check_node("Scaler", x, offset=[0.5, 1.0, 2.0][:count], scale=[2.0, 3.0, -1.0][:count])


@pytest.mark.parametrize("x", [X, X[0].astype(np.int32)])
@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(x, norm):
    check_node("Normalizer", x, norm=norm)


def test_binarizer():
    check_node("Binarizer", X, threshold=-1.0)


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (np.where(X, X, np.nan), {"imputed_value_floats": [4.0, 5.0, 6.0], "replaced_value_float": np.nan}),
        (X, {"imputed_value_floats": [4.0], "replaced_value_float": -2.0}),
        (X.astype(np.int64), {"imputed_value_int64s": [4, 5, 2**40], "replaced_value_int64": 0}),
    ],
)
def test_imputer(x, attributes):
    check_node("Imputer", x, **attributes)


@pytest.mark.parametrize(
    ("x", "indices"),
    [(X, np.array(1)), (X[0], ints(2, 0)), (normal(2, 2, 3), ints([1], [1])), (strings(["a", "b"]), ints(1))],
)
def test_array_feature_extractor(x, indices):
    feeds = {"x": x, "indices": indices}
    assert_matches(one_node("ArrayFeatureExtractor", feeds), feeds)


def test_feature_vectorizer_cuts_and_pads():
    feeds = {"a": X, "b": normal(3, 2, 2), "c": normal(3, 1)}
    assert_matches(one_node("FeatureVectorizer", feeds, inputdimensions=[2, 4, 3]), feeds)


PER_FEATURE = ["Scaler<offset=[0.0,0.0], scale=[1.0,2.0]>", "Imputer<imputed_value_floats=[1.0,2.0]>"]


@pytest.mark.parametrize("node", PER_FEATURE)
def test_values_for_each_feature_stream_along_the_batch_alone(node):
    body = f"r = Relu(x) y = ai.onnx.ml.{node}(r)"
    assert_streams(streamable(body, x="float[T,2]"), lengths=[9])
    with pytest.raises(onnx2jax.NotStreamable):
        assert_streams(streamable(body, x="float[1,2,T,3]"), size=3)


def test_one_value_for_all_features_streams_along_any_axis():
    assert_streams(streamable("y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)"), lengths=[9])


def test_the_largest_feature_is_normalised_to_exactly_one():
    model = graph("y = ai.onnx.ml.Normalizer(x)", x="float[2,9]")
    assert_matches(model, {"x": np.full((2, 9), 41, np.float32)}, rtol=0, atol=0)
