"""The types and shapes that a file declares, or that ONNX can infer from it."""

from collections.abc import Iterator

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from onnx2jax.core import Spec
from onnx2jax.core.dtypes import from_onnx
from onnx2jax.files.order import subgraphs
from onnx2jax.files.tensors import text

_MOST_FOLLOWED = 2**22


def read_spec(declared: onnx.TypeProto) -> Spec:
    match declared.WhichOneof("value"):
        case "tensor_type":
            tensor = declared.tensor_type
            shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
            return Spec(from_onnx(tensor.elem_type) if tensor.elem_type else None, shape)
        case "sequence_type":
            return read_spec(declared.sequence_type.elem_type).within("sequence")
        case "optional_type":
            return read_spec(declared.optional_type.elem_type).within("optional")
        case "map_type":
            return read_spec(declared.map_type.value_type).within("map")
    return Spec(None, None)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return text(dimension.dim_param) or None


def inferred_types(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Inferred afresh, since the file's own annotations are often stale; those fill the gaps."""
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    bare.graph.ClearField("value_info")
    try:
        shaped = infer_shapes(bare)
        shapes = (declared.tensor_type.shape.dim for _, declared in _types(shaped.graph))
        # To follow values too, ONNX makes an object for every item of every vector.
        items = sum(max(shape[0].dim_value, 0) for shape in shapes if len(shape) == 1)
        bare = shaped if items > _MOST_FOLLOWED else infer_shapes(bare, data_prop=True)
    except (InferenceError, ValidationError, ValueError, RuntimeError, IndexError):
        bare = proto
    return dict(_types(proto.graph)) | dict(_types(bare.graph))


def _types(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from _types(inner)
    for tensor in graph.initializer:
        yield tensor.name, onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for info in (*graph.value_info, *graph.output, *graph.input):
        if info.type.WhichOneof("value"):
            yield info.name, info.type
