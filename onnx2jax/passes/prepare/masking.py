"""Gives masked assignment, `y[mask] = f(x[mask])`, the fixed shape of a `Where`.

Exporters write it as NonZero, GatherND, any operators and ScatterND. Here such a NonZero is padded
to the size of its mask, so that `f` runs on as many rows as `Where` would, and the scatter drops the
padding. If `f` cannot respect a true size, the stage ends there, as it would have at the NonZero.
"""

from collections.abc import Mapping

import numpy as np

from onnx2jax.core.graph import Graph, Node, make_node
from onnx2jax.core.registry import INTERNAL

_KEEPS_DENSITY = frozenset({"Expand", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


def rewrite_masking(graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    nodes = []
    first_by_mask: dict[str, str] = {}
    for node in graph.nodes:
        if node.kind == "NonZero" and node.bound is None and _is_masking(graph, node):
            (result,), mask = node.outputs, _original(graph, node.inputs[0])
            twin = first_by_mask.setdefault(mask, result)
            inputs = node.inputs[0], "" if twin == result else twin
            node = make_node("NonZero", inputs, result, name=node.name, domain=INTERNAL)
        nodes.append(node.map_subgraphs(lambda subgraph: rewrite_masking(subgraph, constants)))
    return graph.with_nodes(nodes)


def _original(graph: Graph, mask: str) -> str:
    while (node := graph.producers.get(mask)) and node.kind in _KEEPS_DENSITY:
        mask = node.inputs[0]
    return mask


def _is_masking(graph: Graph, non_zero: Node) -> bool:
    """Whether its result only indexes, and everything that follows ends up scattered into a tensor."""
    transposes = graph.readers[non_zero.outputs[0]]
    if not all(node and node.kind == "Transpose" for node in transposes):
        return False
    users = [user for node in transposes if node for user in graph.readers[node.outputs[0]]]
    if not all(node and node.kind in ("GatherND", "ScatterND", "Shape") for node in users):
        return False
    pending, seen = list(non_zero.outputs), set()
    while pending:
        name = pending.pop()
        for node in graph.readers.get(name, ()):
            if node is None or node.subgraphs:
                return False
            if node not in seen and (node.kind != "ScatterND" or name == node.inputs[0]):
                seen.add(node)
                pending += filter(None, node.outputs)
    return True
