import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import INT64_MAX, assert_close, attributes, check, declared, graph, ints, normal, reference


def assert_works_plain_and_bounded(body, feeds, outputs="y", **initializers):
    check(body, feeds, outputs, **initializers)
    model = graph(body, outputs, **{name: declared(x) for name, x in feeds.items()}, **initializers)
    results = jax.jit(onnx2jax.compile(model, bounds={"y": 40}).run)(feeds).values()
    assert_close(
        [y.trim() if isinstance(y, onnx2jax.Padded) else y for y in results], reference(model, feeds)
    )


@pytest.mark.parametrize(
    "x",
    [normal(2, 3, 4) > 0, np.float32([0, np.nan, -0.0, 2]), np.array(3, np.int32), np.zeros((2, 0), bool)],
)
def test_non_zero(x):
    assert_works_plain_and_bounded("y = NonZero(x)", {"x": x})


@pytest.mark.parametrize(("axis", "condition"), [(None, [0, 1, 0, 1, 1]), (-1, [1, 0]), (0, [0, 1, 1, 1])])
def test_compress_stops_at_the_shorter_of_axis_and_condition(axis, condition):
    feeds = {"x": normal(2, 3), "c": np.array(condition, bool)}
    assert_works_plain_and_bounded(f"y = Compress{attributes(axis=axis)}(x, c)", feeds)


def test_compress_by_a_constant_needs_no_bound():
    model = onnx2jax.compile(graph("y = Compress(x, c)", x="float[3]", c=np.array([True, False, True])))
    assert_close(jax.jit(model)(np.float32([1, 2, 3])), np.float32([1, 3]))


@pytest.mark.parametrize(("axis", "is_sorted"), [(None, 1), (None, 0), (0, 0), (-1, 1)])
def test_unique(axis, is_sorted):
    x = np.float32([[2, 1, 2, -3], [0, 5, 0, 0], [2, 1, 2, -3]])
    body = f"y, i, j, n = Unique{attributes(axis=axis, sorted=is_sorted)}(x)"
    assert_works_plain_and_bounded(body, {"x": x}, "y, i, j, n")


def test_unique_text():
    model = graph("y, i, j, n = Unique<sorted=0>(x)", "y, i, j, n", x="string[4]")
    feeds = {"x": np.array(["b", "a", "b", "c"], object)}
    assert_close(list(onnx2jax.compile(model).run(feeds).values()), reference(model, feeds))


@pytest.mark.parametrize(
    ("inputs", "centred"), [("most, iou, floor", 0), ("two, iou", 1), ("two", 0), ('"", iou', 0)]
)
def test_non_max_suppression(inputs, centred):
    feeds = {"b": normal(2, 9, 4) + centred, "s": normal(2, 2, 9).round()}
    limits = {"most": ints(INT64_MAX), "two": ints(2), "iou": np.float32([0.1]), "floor": np.float32([0])}
    body = f"y = NonMaxSuppression<center_point_box={centred}>(b, s, {inputs})"
    assert_works_plain_and_bounded(body, feeds, **limits)


def test_non_max_suppression_refuses_a_threshold_above_one():
    model = graph(
        "y = NonMaxSuppression(b, s, n, t)", b="float[1,2,4]", s="float[1,1,2]", n=ints(1), t="float"
    )
    with pytest.raises(onnx2jax.InvalidInput, match="iou_threshold"):
        onnx2jax.compile(model)(normal(1, 2, 4), normal(1, 1, 2), 2.0)
