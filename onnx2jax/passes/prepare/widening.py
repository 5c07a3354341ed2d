"""Finds where a graph's run-time values may need 64 bits."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.values import Role, fits_32_bits, is_wide
from onnx2jax.errors import InvalidModel
from onnx2jax.passes.analysis.static import Origin, find_static

# Operators whose integer result can be larger than their inputs.
_ARITHMETIC = frozenset(
    {
        "Add",
        "Sub",
        "Mul",
        "Pow",
        "Neg",
        "Abs",
        "BitShift",
        "BitwiseNot",
        "PRelu",
        "Sum",
        "MatMul",
        "Gemm",
        "Einsum",
    }
    | {
        "CumSum",
        "CumProd",
        "ReduceSum",
        "ReduceProd",
        "ReduceL1",
        "ReduceL2",
        "ReduceSumSquare",
        "ReduceMean",
    }
)
_MAKES_INT64 = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"})
_MAKES_BOOL = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"})
_TYPED_LIKE = {"Where": 1, "CastLike": 1, "OneHot": 2}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_INTEGERS = (onnx.TensorProto.INT64, onnx.TensorProto.UINT64)


def mark_wide(
    graph: Graph,
    dtypes: Mapping[str, np.dtype | None],
    tensors: Mapping[str, np.ndarray],
    origins: Mapping[str, Origin],
) -> tuple[Graph, bool]:
    """Marks int64 arithmetic on run-time values, and says whether x64 can change any result.

    `dtypes` has the declared types of the inputs of every graph.
    """
    dtypes = {**dtypes, **{name: tensors[name].dtype for name in graph.captures}}
    inputs = (
        *graph.inputs,
        *graph.captures,
        *(n for node in graph.walk() for g in node.subgraphs.values() for n in g.inputs),
    )
    types = {name: dtypes.get(name) for name in inputs}
    # A subgraph's input with no declared type may be anything.
    integers = {
        name for name, dtype in types.items() if dtype is None or (is_wide(dtype) and dtype.kind in "iu")
    }
    matters = any(dtype is not None and is_wide(dtype) and dtype.kind in "fc" for dtype in types.values())
    huge = {name for name in graph.captures if name in integers and not fits_32_bits(tensors[name])}
    matters |= not huge.isdisjoint(graph.outputs)

    for_shapes = find_static(graph, graph.captures).required - set(graph.outputs)

    def visit(node: Node) -> Node:
        nonlocal matters
        if node.kind == "Range":
            _require_one_type(node, types)
        integers.update(_int64_outputs(node, integers))
        matters |= _mentions_64_bits(node)
        data = [n for i, n in enumerate(node.inputs) if node.op.parameter(i).role in (Role.ARRAY, Role.AS_IS)]
        meets_huge = not huge.isdisjoint(data)
        is_computed = bool(origins[next(filter(None, node.outputs))] & (Origin.INPUT | Origin.DATA))
        if meets_huge and not is_computed:
            huge.update(filter(None, node.outputs))
        scatters = node.attributes.get("reduction") in ("add", "mul")
        grows = node.kind in _ARITHMETIC or node.kind in ("Cast", "CastLike") or scatters
        if meets_huge or (grows and not integers.isdisjoint(node.outputs)):
            multiplies = meets_huge or node.kind not in ("Add", "Sub", "Neg", "Abs", "Cast", "CastLike")
            matters |= is_computed or (multiplies and not for_shapes.issuperset(filter(None, node.outputs)))
            return node.replace(op=replace(node.op, widens=True))
        return node

    return graph.map_nodes(visit), matters


def _require_one_type(node: Node, types: Mapping[str, np.dtype | None]) -> None:
    """With x64 off, the operator itself cannot tell int32 from int64."""
    if len(known := {str(types[name]) for name in node.inputs if types.get(name) is not None}) > 1:
        raise InvalidModel(f"{node.label}: the inputs must have one type, not {' and '.join(sorted(known))}")


def _int64_outputs(node: Node, integers: set[str]) -> list[str]:
    if node.subgraphs:
        results = [graph.outputs[node.kind == "Loop" :] for graph in node.subgraphs.values()]
        return [
            out
            for names in results
            for out, name in zip(node.outputs, names, strict=False)
            if name in integers
        ]
    declared = next((node.attributes[name] for name in _TYPE_ATTRIBUTES if name in node.attributes), None)
    if node.kind == "ConstantOfShape":
        first = getattr(node.attributes.get("value"), "dtype", None) in (np.int64, np.uint64)
    elif declared is not None:
        first = declared in _INTEGERS
    else:
        like = (*node.inputs, "", "", "")[_TYPED_LIKE.get(node.kind, 0)]
        first = (
            node.kind in _MAKES_INT64 or node.op.host or (node.kind not in _MAKES_BOOL and like in integers)
        )
        if node.kind.endswith("Classifier") or node.kind.endswith("Encoder"):
            return [node.outputs[0]]
    indices = node.outputs[1:] if node.kind in ("TopK", "MaxPool", "Unique") else ()
    return list(filter(None, node.outputs if first else indices))


def _mentions_64_bits(node: Node) -> bool:
    for name, value in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and value in (onnx.TensorProto.DOUBLE, onnx.TensorProto.COMPLEX128):
            return True
        if name.endswith(("_int64", "_int64s", "_ints")):
            value = np.array(value, np.int64)
        if (
            isinstance(value, np.ndarray)
            and is_wide(value.dtype)
            and (value.dtype.kind == "f" or not fits_32_bits(value))
        ):
            return True
    return False
