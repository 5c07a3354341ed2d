import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, ints, reference

CONSTANTS = {"i0": np.int64(0), "i1": np.int64(1), "f0": np.float32(0), "zero": ints(0), "two": ints(2)}
SELECT = "mask = Greater(x, f0) [pick] n = NonZero(mask) [take] g = Gather(x, n) y = Exp(g)"
LENGTH = "top = ReduceMax<keepdims=0>(x) length = Cast<to=7>(top) u = Unsqueeze(length, zero)"
X = np.float32([3, -1, 2, -2, -5])


def assert_bounded(body, bounds, shape):
    proto = graph(body, x="float[5]", **CONSTANTS)
    y = jax.jit(onnx2jax.compile(proto, bounds=bounds))(X)
    assert y.array.shape == shape
    assert_close([y.trim()], reference(proto, {"x": X}))
    return onnx2jax.compile(proto, bounds=bounds)


@pytest.mark.parametrize("name", ["pick", "n", "take", "y"])
def test_a_bound_names_the_node_its_result_or_something_further_on(name):
    assert_bounded(SELECT, {name: 4}, (1, 4))


@pytest.mark.parametrize(
    ("body", "name", "shape"),
    [
        ("y = Range(i0, length, i1)", "length", (4,)),
        ("s = Concat<axis=0>(u, two) y = Expand(top, s)", "length", (4, 2)),
        ("[fill] y = ConstantOfShape(u)", "fill", (4,)),
        ("y, i = TopK(x, u)", "u", (4,)),
        ("r = Range(i0, length, i1) e = Expand(i1, u) y = Add(r, e)", "length", (4,)),
        ("y = Slice(x, zero, u)", "y", (4,)),
    ],
)
def test_a_bound_can_limit_a_computed_size(body, name, shape):
    model = assert_bounded(f"{LENGTH} {body}", {name: 4}, shape)
    with pytest.raises(onnx2jax.InvalidInput, match="bound of 4"):
        model(X + 2)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_at_a_traced_position_is_clamped_as_onnx_says(step):
    proto = graph(
        "y = Slice(x, a, b, zero, step)",
        x="float[5]",
        a="int64[1]",
        b="int64[1]",
        step=ints(step),
        **CONSTANTS,
    )
    model = jax.jit(jax.vmap(onnx2jax.compile(proto, bounds={"y": 5}), (None, 0, 0)))
    ends = np.array([(a, b) for a in (-9, -5, -1, 0, 3, 7) for b in (-9, -2, 0, 4, 7)])
    y = jax.device_get(model(X, ends[:, :1], ends[:, 1:]))
    for row, size, (a, b) in zip(y.array, y.shape[0], ends, strict=True):
        assert_close([row[:size]], reference(proto, {"x": X, "a": ints(a), "b": ints(b)}))


def test_a_bound_further_on_leaves_fixed_ranges_and_slices_alone():
    body = (
        "s = Size(x) r = Range(i0, s, i1) h = Slice(x, zero, two) mask = Greater(x, f0) c = Compress(r, mask)"
    )
    assert_bounded(f"{body} f = Cast<to=1>(c) t = ReduceSum(h) y = Add(f, t)", {"y": 2}, (2,))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"nope": 3}, "'nope'.*'pick'"),
        ({"mask": 3}, "no size"),
        ({"n": 0}, "positive"),
        ({"n": 2.5}, "positive"),
        ([3], "dict"),
    ],
)
def test_a_bad_bound_says_why(bounds, message):
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        onnx2jax.compile(graph(SELECT, x="float[5]", **CONSTANTS), bounds=bounds)
