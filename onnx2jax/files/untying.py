"""Gives a tensor an array of its own in the skeleton, so that it can be trained and saved alone.

Each function changes the skeleton, which nothing else may hold yet, and returns it loaded anew.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx

from onnx2jax.core import Node
from onnx2jax.core.dtypes import is_float
from onnx2jax.files.importer import Importer, Loaded
from onnx2jax.files.order import defined_names
from onnx2jax.files.skeleton import Skeleton, make_stub, stub
from onnx2jax.ops.tensor.shape import identity


def is_uniform(x: np.ndarray) -> bool:
    """Whether all items are one number. A weight that has been trained shows at once that they are not."""
    items = x.reshape(-1)
    return all(np.all(part == items[:1]) for part in (items[:64], items))


def untie_aliases(loaded: Loaded) -> Loaded:
    """Undoes an exporter's merging of equal initializers, where it kept their names as Identity nodes.

    In an untrained model all gains are ones, and so are the variances. Weights that are tied on purpose
    were drawn at random, and stay tied.
    """
    graph = loaded.skeleton.proto.graph
    sources = loaded.initializers.difference(loaded.optional_inputs)
    aliases = {node.outputs[0] for node in loaded.graph.nodes if node.is_a(identity) and node.outputs}
    untied = False
    for index, node in reversed(list(enumerate(graph.node))):
        if len(node.input) != 1 or len(node.output) != 1 or node.output[0] not in aliases:
            continue
        source, alias = node.input[0], loaded.graph.producers[node.output[0]]
        if source in sources and alias.inputs == (source,):
            array = loaded.tensors[source]
            if is_float(array.dtype) and array.ndim and is_uniform(array):
                _add_initializer(loaded.skeleton, node.output[0], array)
                del graph.node[index]
                untied = True
    return Importer(loaded.skeleton).run() if untied else loaded


def untie_reads(loaded: Loaded, reads: Collection[tuple[Node, int]]) -> Loaded:
    """Has these inputs of nodes of the main graph read a copy of their stored tensor."""
    if not reads:
        return loaded
    graph, copies = loaded.skeleton.proto.graph, dict[str, str]()
    producers = {name: node for node in graph.node for name in node.output if name}
    taken = {*defined_names(graph), *loaded.graph.producers, *loaded.tensors, *loaded.specs}
    for node, index in reads:
        name, proto = node.inputs[index], producers.get(next(filter(None, node.outputs)))
        if proto is None or proto.input[index : index + 1] != [name] or name in loaded.optional_inputs:
            continue
        if name not in copies:
            copies[name] = f"{name}.fixed"
            while copies[name] in taken:
                copies[name] += "_"
            _add_initializer(loaded.skeleton, copies[name], loaded.tensors[name])
        proto.input[index] = copies[name]
    return Importer(loaded.skeleton).run() if copies else loaded


def give_slots(loaded: Loaded, names: Iterable[str]) -> Loaded:
    """Makes stubs of the scalars among these, which the skeleton keeps inline."""
    scalars = {id(loaded.scalars[name]): name for name in names if name in loaded.scalars}
    arrays = loaded.skeleton.arrays
    for name in scalars.values():
        place, array = loaded.scalars[name], loaded.tensors[name]
        if isinstance(place, onnx.AttributeProto):
            place.CopyFrom(onnx.helper.make_attribute("value", stub("", array, len(arrays))))
        else:
            make_stub(place, len(arrays))
        arrays.append(array)
    return Importer(loaded.skeleton).run() if scalars else loaded


def _add_initializer(skeleton: Skeleton, name: str, array: np.ndarray) -> None:
    tensor = stub(name, array, len(skeleton.arrays))
    skeleton.proto.graph.initializer.append(tensor)
    skeleton.arrays.append(array)
    if skeleton.proto.ir_version < 4:  # until then, every initializer is an input too
        skeleton.proto.graph.input.append(
            onnx.helper.make_tensor_value_info(name, tensor.data_type, array.shape)
        )
