"""Finds where a graph's run-time values may need 64 bits."""

from collections.abc import Container, Iterator, Mapping

import numpy as np
import onnx

from onnx2jax.core import ML, Graph, Node, derived, make_node
from onnx2jax.core.schemas import input_type, output_type
from onnx2jax.core.values import Role, fits_32_bits, is_wide
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.control.loop import loop
from onnx2jax.ops.math.arithmetic import add, multiply, subtract
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.generators import constant_of_shape, range_
from onnx2jax.passes.analysis.ranges import small_integers
from onnx2jax.passes.analysis.static import content_inputs, find_static
from onnx2jax.passes.analysis.stored import Stored

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_INT64 = {"tensor(int64)", "tensor(uint64)"}


def mark_wide(graph: Graph, stored: Stored) -> Graph:
    """Marks int64 arithmetic on run-time values."""
    wide = dict(_wide_nodes(graph, stored))
    if any(wide.values()) and not _may_overflow(graph, stored, wide):
        # A marked node makes its own, rougher estimate, and would warn of a value that is known to fit.
        small = small_integers(graph, stored)
        wide = {node: risk for node, risk in wide.items() if node.outputs[0] not in small}
    return graph.with_replaced({node: [node.replace(widens=True)] for node in wide})


def needs_64_bits(graph: Graph, stored: Stored) -> bool:
    """Whether x64 can change any result."""
    types = _source_types(graph, stored).values()
    return (
        any(dtype is not None and is_wide(dtype) and dtype.kind in "fc" for dtype in types)
        or not _huge_tensors(graph, stored).isdisjoint(graph.outputs)
        or any(map(_mentions_64_bits, graph.walk()))
        or _may_overflow(graph, stored, dict(_wide_nodes(graph, stored)))
    )


def narrow_outputs(graph: Graph, prepared: Graph, stored: Stored) -> Graph:
    """Casts to int32 each int64 output that is sure to fit. `graph` is the tuned form of `prepared`."""
    small = small_integers(prepared, stored).intersection(graph.outputs).intersection(graph.producers)
    origins = find_static(prepared, stored.constants).origins

    def is_on_device(name: str) -> bool:
        """The host has the others anyway, and sees whether they fit."""
        op = graph.producers[name].op
        return origins[name].is_computed and not op.bounded and not op.host

    narrowed = {name: derived(name, "int32") for name in sorted(small) if is_on_device(name)}
    casts = [
        make_node(cast, [old], new, name=old, to=onnx.TensorProto.INT32) for old, new in narrowed.items()
    ]
    outputs = tuple(narrowed.get(name, name) for name in graph.outputs)
    return Graph(graph.inputs, (*graph.nodes, *casts), outputs) if casts else graph


def _may_overflow(graph: Graph, stored: Stored, wide: Mapping[Node, bool]) -> bool:
    """Whether 32 bits can change a result. `wide` says of each node whether they may be too few for it.

    They cannot if its values provably fit. Nor can they if its values are only indices, and come from a
    cast, which saturates and so stays out of range, or from arithmetic on sizes alone.
    """
    if not any(wide.values()):
        return False
    small = small_integers(graph, stored)
    suspects = [node for node, is_suspect in wide.items() if is_suspect and node.outputs[0] not in small]
    if not _only_indices(graph).issuperset(node.outputs[0] for node in suspects):
        return True
    results = [node.outputs[0] for node in suspects if not node.is_a(cast)]
    if not results:
        return False
    origins, sources = find_static(graph, stored.constants).origins, graph.ancestors(results, _reads_content)
    huge = _huge_tensors(graph, stored)
    return any(origins[name].is_computed for name in results) or any(
        node.inputs[index] in huge for node in sources for index in node.op.data_places(len(node.inputs))
    )


def _reads_content(node: Node) -> bool:
    return bool(content_inputs(node))


def _only_indices(graph: Graph) -> set[str]:
    """The values that only pick items of other tensors, once they have been moved, added or multiplied."""
    others = {name for level in graph.levels() for name in level.outputs}
    for node in reversed(list(graph.walk())):
        count = len(node.inputs)
        passes_on = (node.op.moves or node.is_a(add, subtract, multiply)) and others.isdisjoint(node.outputs)
        spared = node.op.places(node.op.positions, count) if node.op.moves else []
        spared += node.op.data_places(count) if passes_on else []
        spared += [index for index in range(count) if node.op.parameter(index).role is Role.SHAPED]
        others.update(name for index, name in enumerate(node.inputs) if name and index not in spared)
    return graph.producers.keys() - others


def _source_types(graph: Graph, stored: Stored) -> dict[str, np.dtype | None]:
    declared = {name: stored.input_types.get(name) for level in graph.levels() for name in level.inputs}
    return declared | {name: stored.tensors[name].dtype for name in graph.captures}


def _is_int64(dtype: np.dtype | None) -> bool:
    """A subgraph's input with no declared type may be anything."""
    return dtype is None or (dtype.kind in "iu" and is_wide(dtype))


def _huge_tensors(graph: Graph, stored: Stored) -> set[str]:
    tensors = ((name, stored.tensors[name]) for name in graph.captures)
    return {name for name, x in tensors if _is_int64(x.dtype) and not fits_32_bits(x)}


def _wide_nodes(graph: Graph, stored: Stored) -> Iterator[tuple[Node, bool]]:
    """Each with whether 32 bits may be too few for it."""
    types, huge = _source_types(graph, stored), _huge_tensors(graph, stored)
    integers = {name for name, dtype in types.items() if _is_int64(dtype)}
    origins = find_static(graph, stored.constants).origins
    for_shapes = find_static(graph, graph.captures).required - set(graph.outputs)
    for node in graph.walk():
        if node.is_a(range_):
            _require_one_type(node, types)
        outputs = [name for name in node.outputs if name]
        integers.update(name for name in outputs if _may_be_int64(node, node.outputs.index(name), integers))
        from_huge = huge.intersection(node.inputs[index] for index in node.op.data_places(len(node.inputs)))
        is_computed = origins[outputs[0]].is_computed
        if from_huge and not is_computed:
            huge.update(outputs)
        meets_huge = not integers.isdisjoint(from_huge)  # once it is an int32, it must wrap like one
        grows = node.op.arithmetic in ("adds", "multiplies") or node.get("reduction") in ("add", "mul")
        if meets_huge or (grows and not integers.isdisjoint(outputs)):
            grows_fast = meets_huge or node.op.arithmetic != "adds" or not node.op.elementwise
            yield node, is_computed or (grows_fast and not for_shapes.issuperset(outputs))


def _require_one_type(node: Node, types: Mapping[str, np.dtype | None]) -> None:
    """With x64 off, the operator itself cannot tell int32 from int64."""
    if len(known := {str(types[name]) for name in node.inputs if types.get(name) is not None}) > 1:
        raise InvalidModel(f"{node.label}: the inputs must have one type, not {' and '.join(sorted(known))}")


def _may_be_int64(node: Node, index: int, integers: Container[str]) -> bool:
    """For one output, by the standard's type constraints, or else by the first input."""
    if node.subgraphs:
        skipped = 1 if node.is_a(loop) else 0  # a loop's body gives its condition first
        results = (name for graph in node.subgraphs.values() for name in graph.outputs[skipped + index :][:1])
        return any(name in integers for name in results)
    variable, allowed = output_type(node.op.name, node.op.domain, index)
    if node.op.hashes or (allowed and not any("int64" in name for name in allowed)):
        return False
    if allowed and allowed - {"tensor(string)"} <= _INT64:
        return True
    types = (input_type(node.op.name, node.op.domain, place) for place in range(len(node.inputs)))
    alike = [name for name, own in zip(node.inputs, types, strict=True) if own == variable]
    if variable and alike:
        return any(name in integers for name in alike)
    if declared := [node.attributes[name] for name in _TYPE_ATTRIBUTES if name in node.attributes]:
        return declared[0] in (onnx.TensorProto.INT64, onnx.TensorProto.UINT64)
    if node.is_a(constant_of_shape):
        return getattr(node.get("value"), "dtype", None) in (np.int64, np.uint64)
    return node.op.host or node.op.domain == ML or any(name in integers for name in node.inputs[:1])


def _mentions_64_bits(node: Node) -> bool:
    if node.op.hashes and node.get("key_type") is None:  # only x64 shows how wide its keys are
        return True
    for name, value in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and value in (onnx.TensorProto.DOUBLE, onnx.TensorProto.COMPLEX128):
            return True
        if name.endswith(("_int64", "_int64s", "_ints")):
            value = np.array(value, np.int64)
        is_64_bit = isinstance(value, np.ndarray) and is_wide(value.dtype)
        if is_64_bit and (value.dtype.kind == "f" or not fits_32_bits(value)):
            return True
    return False
