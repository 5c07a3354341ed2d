import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, node
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_close, graph, ints, reference

RANGE = "com.microsoft.Range"


@pytest.mark.parametrize(
    ("dtype", "ends"), [(np.int16, (2, 7)), (np.float32, (2, 7)), (np.int64, (7, 2)), (np.int64, (7, -2, -3))]
)
def test_a_range_takes_vectors_and_may_omit_its_step(dtype, ends):
    check_node(RANGE, [np.array([end], dtype) for end in ends], fed=(1,))


def test_a_range_of_floats_drifts_as_the_standard_one():
    check_node(RANGE, np.float32([0, 300, 0.1]), tolerance=0)


def test_a_range_with_no_step_takes_a_bound_and_streams():
    model = graph(f"y = {RANGE}(one, n)", n="int64[1]", one=ints(1))
    got = jax.jit(onnx2jax.compile(model, bounds={"y": 8}))(ints(5))
    assert_close([got.trim()], reference(model, {"n": ints(5)}))
    body = f"n = Shape<start=2>(x) at = {RANGE}(v0, n) f = Cast<to=1>(at) y = Add(x, f)"
    assert_streams(streamable(body), lengths=(3, 10))


def test_a_step_of_zero_is_refused_and_the_standard_range_needs_one():
    model, feeds = node(RANGE, ints(0, 3, 0))
    with pytest.raises(onnx2jax.InvalidInput, match="delta is zero"):
        onnx2jax.compile(model)(**feeds)
    with pytest.raises(onnx2jax.InvalidModel, match=r"input 2 \(delta\) is missing"):
        onnx2jax.compile(node("Range", ints(0, 3))[0])
