"""Hands each of the user's `bounds=` to the nodes that it limits."""

from collections.abc import Mapping
from numbers import Integral

from onnx2jax.errors import InvalidInput, listed
from onnx2jax.graph import Graph, Node


def assign_bounds(graph: Graph, bounds: Mapping[str, int]) -> Graph:
    """A name is that of a node, of its result, of a loop's trip count or of a tensor further on."""
    direct: dict[Node, int] = {}
    inherited: dict[Node, int] = {}
    candidates = [node for node in graph.walk() if node.op.bounded]
    for name, bound in bounds.items():
        if not isinstance(bound, Integral) or isinstance(bound, bool) or not 0 < int(bound) < 2**31:
            raise InvalidInput(f"the bound for {name!r} must be a positive integer, not {bound!r}")
        named = [node for node in candidates if name in (node.name, *node.outputs, *_counts(node))]
        results = [name, *(output for node in graph.walk() if node.name == name for output in node.outputs)]
        upstream = [node for node in graph.ancestors(results) if node.op.bounded]
        if not named and not upstream:
            known = listed(node.name for node in candidates)
            raise InvalidInput(f"bounds= names {name!r}, which has no size to bound; these nodes do: {known}")
        (direct if named else inherited).update(dict.fromkeys(named or upstream, int(bound)))
    by_output = {node.outputs: bound for node, bound in (inherited | direct).items()}
    return graph.map_nodes(lambda n: n.replace(bound=by_output[n.outputs]) if n.outputs in by_output else n)


def _counts(node: Node) -> tuple[str, ...]:
    return {"Loop": node.inputs[:1], "Range": node.inputs[1:2]}.get(node.kind, ())
