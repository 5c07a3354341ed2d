import jax
import pytest

import onnx2jax
from tests.ops.ml.nodes import check_node, labels, one_node
from tests.support import normal, reference


@pytest.mark.parametrize("x", [normal(2, 3), normal(3), normal(0, 3)])
@pytest.mark.parametrize("text", [False, True])
def test_zip_map_gives_a_list_of_dicts(x, text):
    proto = one_node("ZipMap", {"x": x}, **labels(3, text, "classlabels_int64s"))
    assert onnx2jax.compile(proto)(x) == reference(proto, {"x": x})[0]


def test_zip_map_under_jit_names_the_node():
    model = onnx2jax.compile(one_node("ZipMap", {"x": normal(3)}, classlabels_int64s=[0, 1, 2]))
    with pytest.raises(onnx2jax.NotStatic, match="ZipMap"):
        jax.jit(model)(normal(3))


@pytest.mark.parametrize(
    ("x", "vocabulary"),
    [
        ({"b": 1.5, "z": 2.0}, {"string_vocabulary": ["a", "b"]}),
        ({3: 1.5, 1: 2.0}, {"int64_vocabulary": [1, 2, 3]}),
    ],
)
def test_dict_vectorizer(x, vocabulary):
    check_node("DictVectorizer", x, **vocabulary)


@pytest.mark.parametrize(
    ("kind", "x", "attributes", "expected"),
    [
        ("DictVectorizer", {"b": 4}, {"string_vocabulary": ["a", "b"]}, [0, 4]),
        ("DictVectorizer", {3: "c"}, {"int64_vocabulary": [1, 3]}, ["", "c"]),
        ("CastMap", {2: "7", 1: "3.5"}, {"cast_to": "TO_FLOAT"}, [3.5, 7]),
        ("CastMap", {2: "7", 1: "3.5"}, {"cast_to": "TO_INT64"}, [3, 7]),
    ],
)
def test_maps_that_onnx_runtime_cannot_take_from_python(kind, x, attributes, expected):
    assert onnx2jax.compile(one_node(kind, {"x": x}, **attributes))(x).tolist() == [expected]


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(cast_to, form):
    check_node("CastMap", {3: 1.5, 0: -2.0, 9: 1.0}, cast_to=cast_to, map_form=form, max_map=5)
