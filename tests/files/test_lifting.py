import io

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.files.lifting import lift_weights
from tests.support import assert_close, graph, normal

X, SMALL, LARGE = normal(1, 4), normal(4, 4), normal(4, 4096)
MODEL = graph("t = MatMul(x, a) y = MatMul(t, b)", x="float[1,4]", a=SMALL, b=LARGE)
CONTENT = MODEL.SerializeToString()


def test_only_large_weights_are_lifted_and_nothing_else_changes():
    rest, lifted = lift_weights(io.BytesIO(CONTENT))
    proto = onnx.ModelProto.FromString(rest)
    assert list(lifted) == [1] and len(rest) < 1000
    proto.graph.initializer[1].raw_data = lifted[1].tobytes()
    assert proto == MODEL


def test_a_model_owns_its_weights_and_saves_them(tmp_path):
    (tmp_path / "m.onnx").write_bytes(CONTENT)
    model = onnx2jax.compile(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(bytes(len(CONTENT)))
    assert_close(model(X), X @ SMALL @ LARGE)
    assert model.to_onnx() == MODEL


def test_a_graph_written_in_two_parts():
    more = onnx.ModelProto()
    more.graph.initializer.append(onnx.numpy_helper.from_array(-LARGE, "b"))
    assert_close(onnx2jax.compile(CONTENT + more.SerializeToString())(X), X @ SMALL @ -LARGE)


def test_a_cut_inside_a_weight_is_called_truncated():
    for length in np.linspace(1, len(CONTENT) - 1, 9).astype(int):
        with pytest.raises(onnx2jax.InvalidModel, match="truncated"):
            onnx2jax.compile(CONTENT[:length])
