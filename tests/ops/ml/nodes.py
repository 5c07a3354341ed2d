"""One-node models whose attributes are too long for the text syntax."""

import numpy as np
import onnx
from hypothesis import settings
from onnx import helper

import onnx2jax
from tests.support import assert_close, reference

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]

# For properties whose every example compiles a loop.
fewer_examples = settings(max_examples=settings().max_examples // 5)


def one_node(kind, feeds, outputs=1, *, domain="ai.onnx.ml", version=3, **attributes):
    """Attributes that are None are left out, and arrays become tensors."""
    given = {
        name: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
        if value is not None
    }
    names = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(kind, list(feeds), names, domain=domain, **given)
    inputs = [helper.make_value_info(name, _type(value)) for name, value in feeds.items()]
    graph = helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info(n) for n in names])
    opsets = [helper.make_opsetid(*pair) for pair in ({domain: version} | {"": 21}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _type(value):
    if not isinstance(value, dict):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
    codes = {int: onnx.TensorProto.INT64, float: onnx.TensorProto.FLOAT, str: onnx.TensorProto.STRING}
    key, item = next(iter(value.items()))
    return helper.make_map_type_proto(codes[type(key)], helper.make_tensor_type_proto(codes[type(item)], []))


def check_node(kind, x, outputs=1, **attributes):
    """Holds a node with the one input `x` against ONNX Runtime, and returns the compiled model."""
    model = one_node(kind, {"x": x}, outputs, **attributes)
    compiled = onnx2jax.compile(model)
    assert_close(list(compiled.run({"x": x}).values()), reference(model, {"x": x}))
    return compiled


def strings(items):
    return np.array(items, object)


def labels(count, text, integers="classlabels_ints"):
    if text:
        return {"classlabels_strings": [f"class {index}" for index in range(count)]}
    return {integers: [3 * index + 2 for index in range(count)]}
