import jax
import pytest

import onnx2jax
from tests.ops.ml.nodes import check_node, labels, one_node
from tests.support import assert_close, graph, normal, reference


@pytest.mark.parametrize("x", [normal(2, 3), normal(3), normal(0, 3)])
@pytest.mark.parametrize("text", [False, True])
def test_zip_map_gives_a_list_of_dicts(x, text):
    proto = one_node("ZipMap", {"x": x}, **labels(3, text, "classlabels_int64s"))
    assert onnx2jax.compile(proto)(x) == reference(proto, {"x": x})[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_gradients_pass_through_zip_map(transform):
    body = 'p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_strings=["b", "a", "c"]>(p)'
    model, x = onnx2jax.compile(graph(body, x="float[2,3]")), normal(2, 3)
    got = transform(jax.grad(lambda x: model(x)[1]["a"]))(x)
    assert_close(got, jax.grad(lambda x: jax.nn.softmax(x)[1, 1])(x))


def test_zip_map_under_vmap_has_a_vector_for_each_label():
    model, x = (
        onnx2jax.compile(one_node("ZipMap", {"x": normal(3)}, classlabels_int64s=[5, 6, 7])),
        normal(4, 3),
    )
    assert_close(jax.vmap(model)(x)[0][6], x[:, 1])


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("DictVectorizer", {"int64_vocabulary": [0, 1, 3]}), ("CastMap", {"map_form": "SPARSE", "max_map": 4})],
)
def test_gradients_reach_the_values_of_a_map(kind, attributes):
    x = {3: 1.5, 1: 2.0, 9: 1.0}
    model = onnx2jax.compile(one_node(kind, {"x": x}, **attributes))
    assert jax.grad(lambda x: (model(x) ** 2).sum())(x) == {3: 3, 1: 4, 9: 0}


def test_text_under_jit_names_the_cure():
    model = onnx2jax.compile(graph("y = Cast<to=8>(x)", x="float[3]"))
    with pytest.raises(onnx2jax.NotStatic, match=r"Cast.*outputs=") as refusal:
        jax.jit(model)(normal(3))
    assert "bounds=" not in str(refusal.value)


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
