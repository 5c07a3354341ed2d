import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx2jax
from onnx2jax.core.dtypes import bits_of_type
from onnx2jax.files import load, saving
from tests.support import graph

NUMERIC = [name for name in TensorProto.DataType.keys() if name not in ("UNDEFINED", "STRING")]  # noqa: SIM118


def loaded(tensor):
    model = graph("y = Identity(w)")
    model.graph.initializer.append(tensor)
    return load(model)


@pytest.mark.parametrize("count", [1, 5, 1027])
@pytest.mark.parametrize("name", NUMERIC)
def test_every_element_type_loads_and_saves_bit_for_bit(name, count):
    code = TensorProto.DataType.Value(name)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    patterns = 2 if name == "BOOL" else 2 ** min(bits_of_type(dtype), 8)
    items = np.random.default_rng(0).integers(patterns, size=count * dtype.itemsize, dtype=np.uint8)
    raw = onnx.numpy_helper.from_array(items.view(dtype), "w")
    typed = helper.make_tensor("w", code, [count], np.resize([1, 0.5, 0], count).astype(dtype))

    for tensor in (raw, typed):
        want, model = onnx.numpy_helper.to_array(tensor), loaded(tensor)
        saved = onnx.numpy_helper.to_array(saving.inline(model.skeleton).graph.initializer[0])
        for got in (model.tensors["w"], saved):
            assert (got.dtype, got.tobytes()) == (dtype, want.tobytes())


def test_a_segment_that_is_the_whole_tensor_loads():
    tensor = helper.make_tensor("w", TensorProto.FLOAT, [2], [1, 2])
    tensor.segment.end = 2
    assert loaded(tensor).tensors["w"].tolist() == [1, 2]


def test_an_item_too_wide_for_six_bits_is_refused():
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT6E2M3, dims=[1], int32_data=[64])
    with pytest.raises(onnx2jax.InvalidModel, match="6 bits"):
        loaded(tensor)
