"""Refuses, ahead of any call, a graph with nodes that no operator fits."""

from collections import Counter
from collections.abc import Iterable

from onnx2jax.core import Graph
from onnx2jax.errors import Error, Unsupported, plain
from onnx2jax.files.opsets import not_implemented


def missing_operators(graph: Graph) -> Counter[str]:
    return Counter(node.kind for node in graph.walk() if node.op.function is not_implemented)


def cure_for(missing: Iterable[str]) -> str:
    """What to do about operators that we lack, given with their domains."""
    if any(kind.startswith("com.microsoft.nchwc.") for kind in missing):
        return (
            "ONNX Runtime saved this file with its weights laid out for one processor. Use the original, or "
            "save that again with graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED."
        )
    return "Add them with onnx2jax.register_op, or cut them away with compile(..., inputs=, outputs=)."


def validate(graph: Graph) -> None:
    if missing := missing_operators(graph):
        names = ", ".join(f"{plain(kind)} (x{count})" for kind, count in missing.items())
        raise Unsupported(f"the model needs operators that onnx2jax lacks: {names}. {cure_for(missing)}")
    for node in graph.walk():
        try:
            node.op.validate([bool(name) for name in node.inputs], node.attributes)
        except Error as error:
            raise type(error)(f"{node.label}: {error}") from None
