import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, declared, graph, ints, normal, reference

RANGES = [
    np.float32([0, 0.3, 0.1]),
    np.float32([5, -1.2, -0.7]),
    np.float32([5, 1, 1]),
    np.int16([-30_000, 30_000, 7_000]),
    np.int32([2**31 - 1, -(2**31), -(2**30)]),
    np.int64([10, 3, -3]),
]


def range_of(values):
    feeds = dict(zip("abd", map(np.asarray, values), strict=True))
    return graph("[count] y = Range(a, b, d)", **{name: declared(x) for name, x in feeds.items()}), feeds


@pytest.mark.parametrize("values", RANGES)
def test_range_is_the_same_static_or_traced(values):
    proto, feeds = range_of(values)
    want = reference(proto, feeds)
    assert_close([onnx2jax.compile(proto)(**feeds)], want, rtol=0, atol=0)
    assert_close(
        [jax.jit(onnx2jax.compile(proto, bounds={"count": 12}))(**feeds).trim()], want, rtol=0, atol=0
    )


@pytest.mark.parametrize("values", [np.float64([1e9, 1e9 + 1, 0.25]), np.int64([2**40, 2**42, 2**40])])
def test_range_keeps_64_bits(values):
    proto, feeds = range_of(values)
    assert_close([onnx2jax.compile(proto)(**feeds)], reference(proto, feeds), rtol=0, atol=0)


@pytest.mark.parametrize("bounds", [None, {"count": 4}])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.int32([0, 3, 0]), "delta is zero"),
        (np.float32([0, 3, 0]), "delta is zero"),
        ([np.int32(0), np.int64(3), np.int32(1)], "one type"),
        ([np.float32(0), np.int32(3), np.float32(1)], "one type"),
    ],
)
def test_a_bad_range_is_named_with_the_cause(values, cause, bounds):
    proto, feeds = range_of(values)
    with pytest.raises(onnx2jax.Error, match=f"'count'.*{cause}"):
        onnx2jax.compile(proto, bounds=bounds)(**feeds)


def test_one_hot_eye_like_and_trilu():
    body = "h = OneHot<axis=0>(i, depth, values) e = EyeLike<k=1>(x) t = Trilu<upper=0>(x, k)"
    feeds = {"i": ints(0, -1, 3), "x": normal(3, 4), "k": np.int64(-1)}
    check(body, feeds, "h, e, t", depth=np.int64(3), values=np.float32([-2, 5]))
