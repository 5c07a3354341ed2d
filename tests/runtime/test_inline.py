import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.inline import is_small
from tests.support import assert_close, graph, normal, reference

# Long enough that a result from another thread is never there at once.
SLOW = graph("a = MatMul(x, w)  b = Sin(a)  y = MatMul(b, w)", x="float[N,256]", w=normal(256, 256) / 16)


@pytest.mark.parametrize("rows", [[200, 200, 200], [200, 150, 140, 140]])
def test_a_small_call_is_done_when_it_returns(rows):
    model = onnx2jax.compile(SLOW, buckets=False)

    for x in (normal(count, 256) for count in rows):
        y = model(x)

        assert y.is_ready()
        assert_close([y], reference(SLOW, {"x": x}))


def test_a_program_of_the_users_gains_no_callback():
    model, x = onnx2jax.compile(SLOW), normal(3, 256)
    y = model(x)

    assert "inline" not in str(jax.make_jaxpr(model)(x))
    exported = jax.export.deserialize(jax.export.export(jax.jit(model))(x).serialize())
    assert_close([exported.call(x)], [y])


def test_a_stream_runs_with_jit_off():
    stream, x = onnx2jax.pulsify(onnx2jax.compile(SLOW), axis="N", size=2), normal(4, 256)

    with jax.disable_jit():
        assert_close([stream.open().push(x), stream.scan(x)], 2 * reference(SLOW, {"x": x}))


def test_large_inputs_or_weights_leave_the_caller_free():
    few, many = np.zeros(100), np.zeros(2**21)

    assert is_small({"x": few}, {"w": few})
    assert not is_small({"x": many}, {"w": few})
    assert not is_small({"x": few}, {"w": (few, many)})
