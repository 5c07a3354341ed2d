import numpy as np

import onnx2jax
from tests.support import assert_close, check, graph, ints


def test_a_spelled_out_log_softmax_keeps_a_tiny_loss():
    body = "m = ReduceMax(x, a) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, a) l = Log(t) y = Sub(s, l)"
    y = onnx2jax.compile(graph(body, x="float[2]", a=ints(0)))([21.0, 1.0])
    assert_close(y, np.float32([-np.exp(-20), -20]), atol=0)


def test_a_sum_of_exponentials_with_no_shift_still_overflows():
    check("e = Exp(x) t = ReduceSum(e) y = Log(t)", {"x": np.float32([200, 1])})
