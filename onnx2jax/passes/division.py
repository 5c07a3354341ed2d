"""Marks the divisions whose last bit decides a rounding or a comparison.

XLA multiplies by the reciprocal of a constant divisor, so floor(41 / 41) can come out as 0.
"""

from onnx2jax.graph import Graph

_STEPS = frozenset(
    {"Floor", "Ceil", "Round", "Cast", "CastLike", "Mod", "Sign", "QuantizeLinear"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)


def mark_exact_divisions(graph: Graph) -> Graph:
    sensitive = [name for node in graph.walk() if node.kind in _STEPS for name in node.inputs]
    # A loop feeds its outputs back to its inputs, which the walk cannot see.
    for node in graph.walk():
        for body in node.subgraphs.values():
            if body.inputs and any(inner.kind in _STEPS for inner in body.walk()):
                sensitive += [*node.inputs, *body.outputs]
    nodes = graph.ancestors(sensitive, lambda n: (n.op.foldable and n.kind != "Shape") or bool(n.subgraphs))
    exact = {node.outputs for node in nodes if node.kind == "Div"}
    if not exact:
        return graph
    return graph.map_nodes(lambda n: n.replace(attributes={"exact": 1}) if n.outputs in exact else n)
