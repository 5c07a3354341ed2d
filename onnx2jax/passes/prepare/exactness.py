"""Marks the nodes whose last bit matters, so that they round as ONNX does: floor(41 / 41) must not be 0."""

from collections.abc import Iterator

from onnx2jax.core.dtypes import from_onnx, is_float
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.values import Role

_STEPS = frozenset(
    {"Floor", "Ceil", "Round", "CastLike", "Mod", "Sign", "QuantizeLinear", "Shrink", "ThresholdedRelu"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonZero", "Unique", "OneHot", "Range"}
    | {"NonMaxSuppression", "Binarizer", "Imputer", "LabelEncoder", "OneHotEncoder"}
    | {"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}
)
_DIVIDING = frozenset({"Div", "Mean", "ReduceMean", "AveragePool", "GlobalAveragePool"})
_EXTREMES = frozenset({"ReduceMax", "ReduceMin", "GlobalMaxPool", "MaxPool", "TopK", "Max", "Min"})


def mark_exact(graph: Graph) -> Graph:
    exact = {node.outputs for node in graph.ancestors(_deciding_values(graph), _keeps_last_bit)}
    exact |= {node.outputs for node in graph.walk() if _subtracts_extreme(graph, node)}
    last = graph.ancestors(graph.outputs, lambda node: False)
    exact |= {node.outputs for node in last if node.kind in _DIVIDING}  # the caller may compare them
    return graph.map_nodes(lambda node: node.replace(exact=True) if node.outputs in exact else node)


def _deciding_values(graph: Graph) -> Iterator[str]:
    for node in graph.walk():
        if _is_step(node):
            yield from node.inputs
        yield from (name for i, name in enumerate(node.inputs) if node.op.parameter(i).role is Role.STATIC)
        # A loop feeds its outputs back to its inputs, which the walk cannot see.
        for body in node.subgraphs.values():
            if body.inputs and any(map(_is_step, body.walk())):
                yield from (*node.inputs, *body.outputs)


def _is_step(node: Node) -> bool:
    if node.kind == "Cast":
        return not is_float(from_onnx(node.attributes["to"]))
    return node.op.name in _STEPS


def _keeps_last_bit(node: Node) -> bool:
    """A layer with weights sums its products in an order of its own, so no care before it helps."""
    return node.kind not in ("Shape", "Size", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


def _subtracts_extreme(graph: Graph, node: Node) -> bool:
    """In a spelled-out softmax, `x - max(x)` must be 0 at the peak, however large that is."""
    if node.kind != "Sub":
        return False
    nearby = graph.ancestors(node.inputs, lambda other: other.kind in ("Reshape", "Unsqueeze", "Expand"))
    return any(other.kind in _EXTREMES for other in nearby)
