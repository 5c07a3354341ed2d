"""The part of a file between some of its tensors, as a file of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype

from onnx2jax.errors import Unsupported
from onnx2jax.files.declared import inferred_types, read_spec
from onnx2jax.files.functions import LocalFunctions
from onnx2jax.files.importer import Loaded
from onnx2jax.files.order import defined_names, in_order, reads, subgraphs
from onnx2jax.files.saving import STREAM_KEY
from onnx2jax.files.skeleton import Skeleton, clear_data, slot_of, tensors_in
from onnx2jax.ops.nn.training import gradient

_MOST_INFERRED_FROM = 64  # items of a tensor whose values may decide a shape


def cut_file(
    loaded: Loaded,
    skeleton: Skeleton,
    inputs: Sequence[str],
    outputs: Sequence[str],
    trace: Callable[[list[str]], Mapping[str, tuple[np.dtype, int]]],
) -> Skeleton:
    """`skeleton` is that of `loaded`, with other values. `trace` finds a type and rank where ONNX cannot."""
    whole, proto = skeleton.proto.graph, onnx.ModelProto()
    proto.CopyFrom(skeleton.proto)
    graph = proto.graph
    for field in ("node", "input", "output", "initializer", "value_info", "quantization_annotation"):
        graph.ClearField(field)
    nodes, needed = _needed(loaded, inputs, outputs)
    graph.node.extend(node for node in in_order(whole.node) if not nodes.isdisjoint(node.output))
    _rename_results(graph, inputs, defined_names(whole))

    declared = {value.name: value for value in (*whole.output, *whole.input)}
    new = [name for name in dict.fromkeys((*inputs, *outputs)) if name not in declared]
    types = _types(skeleton) if new else {}
    if vague := [name for name in new if read_spec(types.get(name, onnx.TypeProto())).shape is None]:
        for name, (dtype, rank) in trace(vague).items():
            types[name] = onnx.helper.make_tensor_type_proto(np_dtype_to_tensor_dtype(dtype), [None] * rank)
    # An input that has an initializer stays optional, and a function may take one that it does not use.
    others = [value.name for value in whole.input if value.name in needed and value.name not in inputs]
    for values, names in ((graph.input, [*inputs, *others]), (graph.output, outputs)):
        values.extend(
            declared.get(name) or onnx.ValueInfoProto(name=name, type=types.get(name)) for name in names
        )
    if untyped := [value.name for value in graph.input if not value.type.WhichOneof("value")]:
        raise Unsupported(
            f"the cut cannot be saved, because ONNX cannot infer the type of its input {untyped[0]!r}. "
            "Declare it in the file's value_info, or cut at another tensor."
        )
    graph.initializer.extend(x for x in whole.initializer if x.name in needed and x.name not in inputs)
    inner = defined_names(graph).difference(inputs, outputs)
    graph.value_info.extend(value for value in whole.value_info if value.name in inner)
    graph.quantization_annotation.extend(x for x in whole.quantization_annotation if x.tensor_name in needed)
    _drop_unused(proto)
    return Skeleton(proto, skeleton.arrays).compacted()


def _needed(loaded: Loaded, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[set[str], set[str]]:
    """The results that must be computed, and all the tensors that are read."""
    producers = {name: node for node in loaded.skeleton.proto.graph.node for name in node.output if name}
    needed, pending = set(inputs), list(outputs)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += reads(producers[name]) if name in producers else ()
            if (node := loaded.graph.producers.get(name)) and node.is_a(gradient):
                pending += (node.get("y"), *node.get("xs"), *(node.get("zs") or ()))
    return (needed & producers.keys()).difference(inputs), needed


def _rename_results(graph: onnx.GraphProto, inputs: Sequence[str], taken: set[str]) -> None:
    """A node that is kept for one of its results may have another that is now an input."""
    for node in graph.node:
        for index in (index for index, name in enumerate(node.output) if name in inputs):
            while node.output[index] in taken:
                node.output[index] += ".unused"


def _types(skeleton: Skeleton) -> dict[str, onnx.TypeProto]:
    """Inferred with the small tensors in place, such as the scales of a Resize."""
    proto = onnx.ModelProto()
    proto.CopyFrom(skeleton.proto)
    for tensor in tensors_in(proto):
        if (slot := slot_of(tensor)) is not None and skeleton.arrays[slot].size <= _MOST_INFERRED_FROM:
            clear_data(tensor)
            tensor.raw_data = onnx.numpy_helper.from_array(skeleton.arrays[slot]).raw_data
    return inferred_types(proto)


def _drop_unused(proto: onnx.ModelProto) -> None:
    """Functions that nothing calls, and what describes the whole graph."""
    functions, called = LocalFunctions(proto.functions), dict[int, onnx.FunctionProto]()
    pending = list(_walk(proto.graph.node))
    while pending:
        if (function := functions.called_by(pending.pop())) and id(function) not in called:
            called[id(function)] = function
            pending += _walk(function.node)
    for index in reversed(range(len(proto.functions))):
        if proto.functions[index] not in called.values():
            del proto.functions[index]
    for index in reversed(range(len(proto.metadata_props))):
        if proto.metadata_props[index].key == STREAM_KEY:
            del proto.metadata_props[index]
    proto.ClearField("training_info")


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _walk(graph.node)
