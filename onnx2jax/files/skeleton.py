"""Takes a model's weights out of its proto, and puts new ones back.

The skeleton is the original model with a numbered stub in place of each weight. It is small, so a
`Model` keeps it for `to_onnx` without holding the weights twice.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from onnx2jax import limits
from onnx2jax.core.dtypes import from_onnx, is_float
from onnx2jax.core.values import is_text
from onnx2jax.files.external import ExternalData
from onnx2jax.files.hub import Downloaded
from onnx2jax.files.lifting import Lifted
from onnx2jax.files.tensors import decode, densify, text

TRAINED_KEY = "onnx2jax.trained"  # in a tensor's metadata: it is a weight, whatever its values look like
NOT_AN_INPUT = "onnx2jax.constant"  # as an input's doc string: it is listed only for IR version 3
_LARGEST_INLINE = 1024
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_Level: TypeAlias = onnx.GraphProto | onnx.FunctionProto


@dataclass(frozen=True)
class Skeleton:
    proto: onnx.ModelProto
    arrays: list[np.ndarray]

    def with_stubs(self) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, int]]]:
        """A copy of the proto, and its emptied tensors, each with its index into `arrays`."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        stubs = [(tensor, slot) for tensor in tensors_in(proto) if (slot := slot_of(tensor)) is not None]
        for tensor, _ in stubs:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto, stubs

    def compacted(self) -> "Skeleton":
        """A copy with only the arrays that its stubs stand for."""
        proto, stubs = self.with_stubs()
        for place, (tensor, _) in enumerate(stubs):
            make_stub(tensor, place)
        return Skeleton(proto, [self.arrays[slot] for _, slot in stubs])


def slot_of(tensor: onnx.TensorProto) -> int | None:
    """A stub's index into the skeleton's arrays."""
    return int(tensor.external_data[0].value) if tensor.data_location == tensor.EXTERNAL else None


def stub(name: str, array: np.ndarray, slot: int) -> onnx.TensorProto:
    """Stands for the skeleton's array of that index."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind)
    make_stub(tensor, slot)
    return tensor


def make_stub(tensor: onnx.TensorProto, slot: int) -> None:
    clear_data(tensor)
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=str(slot))


def clear_data(tensor: onnx.TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)


def is_marked_trained(tensor: onnx.TensorProto) -> bool:
    return any(entry.key == TRAINED_KEY for entry in tensor.metadata_props)


def mark_trained(tensor: onnx.TensorProto, marked: bool) -> None:
    others = [(entry.key, entry.value) for entry in tensor.metadata_props if entry.key != TRAINED_KEY]
    tensor.ClearField("metadata_props")
    for key, value in [*others, (TRAINED_KEY, "1")] if marked else others:
        tensor.metadata_props.add(key=key, value=value)


def strip_tensors(proto: onnx.ModelProto, lifted: Lifted, origin: Path | Downloaded | None) -> Skeleton:
    external, arrays = ExternalData(origin), []
    sizes = (abs(math.prod(sparse.dims)) for sparse in _sparse_tensors(proto))
    limits.enforce(sum(sizes), limits.FOLDED_ELEMENTS, "the items of sparse tensors")
    for graph in _graphs(proto):
        _normalise(graph, external)
    for index, tensor in enumerate(tensors_in(proto)):  # the main graph's initializers come first
        if _is_weight(tensor):
            arrays.append(decode(tensor, external, lifted.pop(index, None)))
            make_stub(tensor, len(arrays) - 1)
    # A proto frees its memory only as a whole.
    return Skeleton(onnx.ModelProto.FromString(proto.SerializeToString()), arrays)


def _is_weight(tensor: onnx.TensorProto) -> bool:
    if tensor.data_location == tensor.EXTERNAL:
        return True
    if tensor.data_type in (tensor.STRING, tensor.UNDEFINED) or not tensor.dims:
        return False
    return is_float(from_onnx(tensor.data_type)) or math.prod(tensor.dims) > _LARGEST_INLINE


def _graphs(proto: onnx.ModelProto) -> Iterator[_Level]:
    def nested(graphs: Iterable[_Level], depth: int) -> Iterator[_Level]:
        for graph in graphs:
            limits.enforce(depth, limits.SUBGRAPH_DEPTH, "subgraph nesting")
            yield graph
            yield from nested((a.g for a in _attributes(graph) if a.HasField("g")), depth + 1)

    return nested([proto.graph, *proto.functions], 0)


def tensors_in(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _graphs(proto):
        yield from getattr(graph, "initializer", ())
        for attribute in _attributes(graph):
            yield from [attribute.t] if attribute.HasField("t") else ()
            yield from attribute.tensors


def _attributes(graph: _Level) -> Iterator[onnx.AttributeProto]:
    yield from (attribute for node in graph.node for attribute in node.attribute)
    yield from getattr(graph, "attribute_proto", ())


def _sparse_tensors(proto: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    for graph in _graphs(proto):
        yield from getattr(graph, "sparse_initializer", ())
        yield from (a.sparse_tensor for a in _attributes(graph) if a.HasField("sparse_tensor"))


def _normalise(graph: _Level, external: ExternalData) -> None:
    """Rewrites the rarer ways to store a weight as plain tensors."""
    if isinstance(graph, onnx.GraphProto):
        for sparse in graph.sparse_initializer:
            graph.initializer.append(_tensor(densify(sparse, external), text(sparse.values.name)))
        graph.ClearField("sparse_initializer")
    for attribute in (a for node in graph.node if node.op_type == "Constant" for a in node.attribute):
        if attribute.HasField("sparse_tensor"):
            array = densify(attribute.sparse_tensor, external)
        elif attribute.floats:
            array = np.array(attribute.floats, np.float32)
        else:
            continue
        attribute.CopyFrom(onnx.helper.make_attribute("value", _tensor(array)))


def _tensor(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(array.astype(object) if is_text(array) else array, name)
