import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.ml.nodes import check_node, one_node, strings
from tests.support import assert_close, assert_matches, graph, ints

KEYS = {
    "int64s": ([5, -1, 2**40], ints([5, 0], [2**40, -1])),
    "floats": ([1.5, np.nan, 0.0], np.array([np.nan, 2, 1.5, -0.0], np.float32)),
    "strings": (["b", "", "é"], strings([["é", "x"], ["", "b"]])),
}
VALUES = {"int64s": [1, 2, 3], "floats": [0.5, 1.5, 2.5], "strings": ["p", "q", "r"]}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("values", VALUES)
def test_label_encoder(keys, values):
    table = {f"keys_{keys}": KEYS[keys][0], f"values_{values}": VALUES[values]}
    check_node("LabelEncoder", KEYS[keys][1], version=4, **table)


def test_label_encoder_with_tensors():
    tables = {
        "keys_tensor": np.array([0.1, 0.1 + 1e-12]),
        "values_tensor": ints(7, 8),
        "default_tensor": ints(9),
    }
    check_node("LabelEncoder", np.array([0.1 + 1e-12, 0.1, 3]), version=4, **tables)


def test_of_a_repeated_key_the_last_counts():
    proto = one_node(
        "LabelEncoder", {"x": ints(1)}, version=4, keys_int64s=[1, 2, 1], values_int64s=[7, 8, 9]
    )
    assert_close(jax.jit(onnx2jax.compile(proto))(ints(1, 2)), ints(9, 8))


@pytest.mark.parametrize("x", [strings(["b", "z"]), ints(1, 5, 0)])
def test_mappers_that_go_both_ways(x):
    defaults = {"default_int64": -7, "default_string": "none"}
    check_node("CategoryMapper", x, cats_strings=["a", "b"], cats_int64s=[5, 1], **defaults)
    check_node("LabelEncoder", x, version=1, classes_strings=["a", "b"], **defaults)


@pytest.mark.parametrize("x", [ints([3, 1], [9, 0]), np.array([1.7, 3, 4], np.float32), strings(["b", "z"])])
def test_one_hot_encoder(x):
    categories = {"cats_strings": ["a", "b"]} if x.dtype == object else {"cats_int64s": [3, 0, 1]}
    check_node("OneHotEncoder", x, **categories)


def test_an_unknown_category_is_never_a_row_of_zeros_when_that_is_forbidden():
    numbers = one_node("OneHotEncoder", {"x": ints(1)}, cats_int64s=[1, 2], zeros=0)
    assert_close(onnx2jax.compile(numbers)(ints(2, 3)), np.array([[0, 1], [np.nan] * 2], np.float32))
    with pytest.raises(onnx2jax.InvalidInput, match="categories"):
        onnx2jax.compile(numbers, check=True)(ints(2, 3))
    with pytest.raises(onnx2jax.InvalidInput, match="'z' is not one of its categories"):
        onnx2jax.compile(one_node("OneHotEncoder", {"x": strings([])}, cats_strings=["a"], zeros=0))(["z"])


def test_padding_is_not_taken_for_an_unknown_category():
    body = """k = Greater(x, zero) g = Compress(x, k)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[2,3], zeros=0>(g)"""
    model = graph(body, x="int64[3]", zero=ints(0))
    assert_matches(model, {"x": ints(2, -1, 3)}, bounds={"g": 3}, check=True)
