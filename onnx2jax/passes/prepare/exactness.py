"""Marks the nodes whose last bit matters, so that they round as ONNX does: floor(41 / 41) must not be 0."""

from collections.abc import Container, Iterator

from onnx2jax.core import Graph, Node
from onnx2jax.core.dtypes import from_onnx, is_float
from onnx2jax.core.values import Role
from onnx2jax.ops.math.arithmetic import subtract
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.microsoft.integer_products import dynamic_quantize_matmul
from onnx2jax.ops.quantised.quantisers import dynamic_quantize_linear
from onnx2jax.passes.analysis.static import content_inputs
from onnx2jax.passes.analysis.stored import Stored


def mark_exact(graph: Graph, stored: Stored) -> Graph:
    exact = graph.ancestors(_deciding_values(graph), _keeps_last_bit) | set(_cancelling(graph))
    last = graph.ancestors(graph.outputs, lambda node: False)
    exact |= {node for node in last if node.op.divides}  # the caller may compare them
    return graph.with_replaced({node: [node.replace(exact=True)] for node in exact})


def _deciding_values(graph: Graph) -> Iterator[str]:
    layered = _after_layers(graph)
    for node in graph.walk():
        if _is_step(node, layered):
            yield from node.inputs
        yield from (name for i, name in enumerate(node.inputs) if node.op.parameter(i).role is Role.STATIC)
        # A loop feeds its outputs back to its inputs, which the walk cannot see.
        for body in node.subgraphs.values():
            if body.inputs and any(_is_step(inner, layered) for inner in body.walk()):
                yield from (*node.inputs, *body.outputs)


def _after_layers(graph: Graph) -> set[str]:
    """What is computed from a product, or from dynamic codes, which stand before each product of integers."""
    found: set[str] = set()
    for node in graph.walk():
        is_layer = node.op.is_product or node.is_a(dynamic_quantize_linear)
        if is_layer or not found.isdisjoint(content_inputs(node)):
            found.update(filter(None, node.outputs))
    return found


def _is_step(node: Node, layered: Container[str]) -> bool:
    # These steps move with the data. Scaled pixels lie right on them, but a layer's results only by chance.
    if node.is_a(dynamic_quantize_linear, dynamic_quantize_matmul):
        return node.inputs[0] not in layered
    return not is_float(from_onnx(node.get("to"))) if node.is_a(cast) else node.op.steps


def _keeps_last_bit(node: Node) -> bool:
    """A layer with weights sums its products in an order of its own, so no care before it helps."""
    return not node.op.is_product and bool(content_inputs(node))


def _cancelling(graph: Graph) -> Iterator[Node]:
    """Spelled out, `x - max(x)` must be 0 at the peak, and `x - mean(x)` must be 0 for equal items."""
    peaked = {name for node in graph.walk() if _is_extreme(node) for name in node.inputs}
    for node in graph.walk():
        if node.op.elementwise and node.op.arithmetic == "adds" and len(node.inputs) > 1:
            terms = node.inputs if node.is_a(subtract) else ()
            nearby = graph.ancestors(terms, lambda other: bool(other.op.moves))
            yield from (other for other in nearby if other.op.divides and other.op.monoid)
            if not peaked.isdisjoint(node.inputs) or any(map(_is_extreme, nearby)):
                yield node


def _is_extreme(node: Node) -> bool:
    return bool(node.op.selects) and (not node.op.elementwise or node.op.variadic is not None)
