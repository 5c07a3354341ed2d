"""Gives masked assignment, `y[mask] = f(x[mask])`, and routed experts a fixed shape.

Exporters write them as NonZero, gathers, any operators and a scatter. Here such a NonZero is padded
to the size of its mask, so that `f` runs on as many rows as `Where` would, and the scatter drops the
padding. If `f` cannot respect a true size, the stage ends there, as it would have at the NonZero.
"""

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.ops.tensor import selection, shape
from onnx2jax.ops.tensor.indexing import scatter_elements, scatter_nd
from onnx2jax.passes.analysis.stored import Stored


def rewrite_masking(graph: Graph, stored: Stored) -> Graph:
    replaced = {}
    for level in graph.levels():
        first_by_mask: dict[str, Node] = {}
        for node in level.nodes:
            if node.is_a(selection.non_zero) and node.bound is None and _ends_scattered(level, node):
                first = first_by_mask.setdefault(_original(level, node.inputs[0]), node)
                replaced[node] = [node.replace(pads=True)] if first is node else _as_many_as(first, node)
    return graph.with_replaced(replaced)


def _as_many_as(first: Node, node: Node) -> list[Node]:
    """Saves a check at run time that the two counts are equal, which an exported program cannot make."""
    own = derived(node.outputs[0], "counted")
    inputs = own, *node.inputs, *first.outputs, *first.inputs
    joined = make_node(selection.same_count, inputs, *node.outputs, name=node.name)
    return [node.replace(outputs=(own,), pads=True), joined]


def _original(graph: Graph, mask: str) -> str:
    """Goes back past the operators that keep the share of ones."""
    reshaping = shape.expand, shape.reshape, shape.squeeze, shape.unsqueeze, shape.flatten
    while (node := graph.producers.get(mask)) and node.is_a(*reshaping):
        mask = node.inputs[0]
    return mask


def _ends_scattered(graph: Graph, non_zero: Node) -> bool:
    """Whether everything that follows from it ends up scattered into a tensor."""
    pending, seen = list(non_zero.outputs), set()
    while pending:
        name = pending.pop()
        for node in graph.readers.get(name, ()):
            if node is None or node.subgraphs:
                return False
            if node not in seen and (not node.is_a(scatter_nd, scatter_elements) or name == node.inputs[0]):
                seen.add(node)
                pending += filter(None, node.outputs)
    return True
