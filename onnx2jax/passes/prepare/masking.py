"""Gives masked assignment, `y[mask] = f(x[mask])`, the fixed shape of a `Where`.

Exporters write it as NonZero, GatherND, any operators and ScatterND. Here such a NonZero is padded
to the size of its mask, so that `f` runs on as many rows as `Where` would, and the scatter drops the
padding. If `f` cannot respect a true size, the stage ends there, as it would have at the NonZero.
"""

from onnx2jax.core import Graph, Node, make_node
from onnx2jax.ops.tensor import selection, shape
from onnx2jax.ops.tensor.indexing import gather_nd, scatter_nd
from onnx2jax.passes.analysis.stored import Stored


def rewrite_masking(graph: Graph, stored: Stored) -> Graph:
    replaced = {}
    for level in graph.levels():
        first_by_mask: dict[str, str] = {}
        for node in level.nodes:
            if node.is_a(selection.non_zero) and node.bound is None and _is_masking(level, node):
                (result,), mask = node.outputs, _original(level, node.inputs[0])
                twin = first_by_mask.setdefault(mask, result)
                inputs = node.inputs[0], "" if twin == result else twin
                replaced[node] = [make_node(selection.mask_indices, inputs, result, name=node.name)]
    return graph.with_replaced(replaced)


def _original(graph: Graph, mask: str) -> str:
    """Goes back past the operators that keep the share of ones."""
    reshaping = shape.expand, shape.reshape, shape.squeeze, shape.unsqueeze, shape.flatten
    while (node := graph.producers.get(mask)) and node.is_a(*reshaping):
        mask = node.inputs[0]
    return mask


def _is_masking(graph: Graph, non_zero: Node) -> bool:
    """Whether its result only indexes, and everything that follows ends up scattered into a tensor."""
    transposes = graph.readers[non_zero.outputs[0]]
    if not all(node and node.is_a(shape.transpose) for node in transposes):
        return False
    users = [user for node in transposes if node for user in graph.readers[node.outputs[0]]]
    if not all(node and node.is_a(gather_nd, scatter_nd, shape.shape_of) for node in users):
        return False
    pending, seen = list(non_zero.outputs), set()
    while pending:
        name = pending.pop()
        for node in graph.readers.get(name, ()):
            if node is None or node.subgraphs:
                return False
            if node not in seen and (not node.is_a(scatter_nd) or name == node.inputs[0]):
                seen.add(node)
                pending += filter(None, node.outputs)
    return True
