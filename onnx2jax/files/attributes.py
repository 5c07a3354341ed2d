"""A node's attributes as Python values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from onnx2jax.errors import InvalidModel
from onnx2jax.files.tensors import text

_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
_WHOLE_FLOATS = {(AttributeProto.INT, AttributeProto.FLOAT), (AttributeProto.INTS, AttributeProto.FLOATS)}


def read_attribute(
    attribute: AttributeProto, expected: int | None, array: Callable[[onnx.TensorProto], np.ndarray]
) -> Any:
    """`expected` is the type that the standard gives it, if any. A graph stays a proto."""
    if attribute.type not in _FIELDS:
        raise InvalidModel("has no type")
    field = _FIELDS[attribute.type]
    value = getattr(attribute, field)
    if (attribute.type, expected) in _WHOLE_FLOATS:
        return float(value) if field == "i" else list(map(float, value))
    if expected is not None and attribute.type != expected:
        wanted, given = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
        raise InvalidModel(f"must be of type {wanted}, not {given}")
    match field:
        case "s":
            return text(value)
        case "t":
            return array(value)
        case "strings":
            return list(map(text, value))
        case "tensors":
            return list(map(array, value))
    return list(value) if field.endswith("s") else value
