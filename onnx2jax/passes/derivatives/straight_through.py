"""Lets gradients pass straight through quantised tensors.

An integer tensor has no tangent. So each tensor of codes gets a *carrier*: a float32 twin with the
same values, which whatever dequantises it reads instead. Most of the integer tensors are then unread.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from onnx2jax.core.graph import Graph, Node, derived, make_node
from onnx2jax.core.registry import INTERNAL
from onnx2jax.ops.quantised.codes import Codes
from onnx2jax.ops.quantised.matmul import Matrix
from onnx2jax.passes.prepare.prune import prune

_FIRST, _ALL = slice(1), slice(None)

# They select among the values of these inputs, so carriers give the same result.
_SELECTING = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), _FIRST),
    **dict.fromkeys(("Expand", "Tile", "Slice", "Split", "DepthToSpace", "SpaceToDepth"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Relu", "ReduceMax", "ReduceMin"), _FIRST),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "com.microsoft.NhwcMaxPool"), _FIRST),
    **dict.fromkeys(("Concat", "Clip", "Max", "Min"), _ALL),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
# These may round or wrap, so carriers give only the derivative.
_COMPUTING = {
    **dict.fromkeys(("Cast", "Resize", "Upsample", "Neg", "Abs", "ReduceSum", "ReduceMean"), _FIRST),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "MatMul"), _ALL),
}
# These have no derivative on floats either.
_DISCRETE = frozenset(
    {
        "Shape",
        "Size",
        "ArgMax",
        "ArgMin",
        "NonZero",
        "Equal",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
    }
)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def carry_codes(graph: Graph, tensors: Mapping[str, np.ndarray]) -> Graph:
    """`tensors` are the stored ones."""
    if not any(_quantises(node) or _code_inputs(node) for node in graph.walk()):
        return graph
    graph = _with_rounded_products(graph).map_nodes(lambda node: _marked_per_tensor(node, tensors))
    return prune(_Carrying(graph).rewrite(graph))


def _with_rounded_products(graph: Graph) -> Graph:
    """ONNX rounds after each operator. XLA's fused multiply-add does not, which moves codes near a half."""
    quantised = graph.ancestors(name for node in graph.walk() if _quantises(node) for name in node.inputs)
    products = {node.outputs[0] for node in quantised if node.kind == "Mul"}
    sums = [node for node in quantised if node.kind in ("Add", "Sub", "Sum")]
    exact = {node.outputs for node in sums if not products.isdisjoint(node.inputs)}
    return graph.map_nodes(lambda node: node.replace(exact=True) if node.outputs in exact else node)


def _marked_per_tensor(node: Node, tensors: Mapping[str, np.ndarray]) -> Node:
    """With one scale a quantiser is elementwise, which `bounds=` and other passes can work through."""
    if node.op.name not in ("QuantizeLinear", "DequantizeLinear") or node.attributes.get("block_size"):
        return node
    if all(name in tensors and tensors[name].size == 1 for name in node.inputs[1:]):
        return node.replace(op=dataclasses.replace(node.op, elementwise=True))
    return node


def _quantises(node: Node) -> bool:
    gives_floats = node.op.name == "QGemm" and not any(node.inputs[7:])
    return "carried" in node.op.attributes and not gives_floats


def _code_inputs(node: Node) -> list[int]:
    if node.kind == "Cast":
        return [0] if node.attributes["to"] in _FLOATS else []
    return [index for index in range(len(node.inputs)) if node.op.parameter(index).type in (Codes, Matrix)]


def _with_inputs(node: Node, changed: Mapping[int, str]) -> Node:
    return node.replace(inputs=tuple(changed.get(index, name) for index, name in enumerate(node.inputs)))


class _Carrying:
    def __init__(self, graph: Graph) -> None:
        self.carriers: dict[str, str] = {}
        self.serial = itertools.count()
        ends = [node for node in graph.walk() if _code_inputs(node) or node.kind in ("Cast", "CastLike")]
        self.before_floats = graph.ancestors(name for node in ends for name in node.outputs)

    def rewrite(self, level: Graph, owner: Node | None = None) -> Graph:
        nodes = [new for node in level.nodes for new in self._rewritten(node)]
        outputs = list(level.outputs)
        if owner in self.before_floats:
            for index, guard in self._guards(owner, outputs).items():
                nodes.append(guard)
                outputs[index] = guard.outputs[0]
        return Graph(level.inputs, tuple(nodes), tuple(outputs))

    def _rewritten(self, original: Node) -> Iterator[Node]:
        node = original.map_subgraphs(lambda subgraph: self.rewrite(subgraph, original))
        codes = {
            i: self.carriers[node.inputs[i]] for i in _code_inputs(node) if node.inputs[i] in self.carriers
        }
        data = range(len(node.inputs))[(_SELECTING | _COMPUTING).get(node.kind, slice(0))]
        if _quantises(node):
            node = _with_inputs(node, codes)
            yield node.replace(outputs=node.outputs[:1])
            outputs = (self._carrier(node.outputs[0]), *node.outputs[1:])
            yield node.replace(outputs=outputs, attributes={**node.attributes, "carried": 1})
        elif codes:
            yield _with_inputs(node, codes)
        elif any(node.inputs[index] in self.carriers for index in data):
            yield from self._twinned(node, data)
        elif original in self.before_floats and node.kind not in _DISCRETE:
            guards = self._guards(node, node.inputs)
            yield from guards.values()
            yield _with_inputs(node, {index: guard.outputs[0] for index, guard in guards.items()})
        else:
            yield node

    def _carrier(self, name: str) -> str:
        return name and self.carriers.setdefault(name, derived(name, "carrier"))

    def _twinned(self, node: Node, data: Sequence[int]) -> Iterator[Node]:
        """The node, and the same on carriers."""
        output = next(filter(None, node.outputs))
        floats = {index: self.carriers.get(node.inputs[index]) for index in data if node.inputs[index]}
        inputs = {index: name or derived(output, f"operand {index}") for index, name in floats.items()}
        for index in (index for index, name in floats.items() if name is None):
            yield make_node("Cast", [node.inputs[index]], inputs[index], name=node.name, to=TensorProto.FLOAT)
        twin = _with_inputs(node, inputs)
        if node.kind in _SELECTING:
            yield node
            values = node.outputs if node.kind == "Split" else node.outputs[:1]
            yield twin.replace(outputs=tuple(map(self._carrier, values)))
        elif node.kind == "Cast":
            yield from self._cast(node, inputs[0])
        else:
            yield node
            yield twin.replace(outputs=(derived(output, "smooth"),))
            yield _carry(node, output, derived(output, "smooth"), self._carrier(output))

    def _cast(self, node: Node, carrier: str) -> Iterator[Node]:
        (output,), to = node.outputs, node.attributes["to"]
        if to == TensorProto.DOUBLE:  # a carrier may have rounded a large sum
            yield node.replace(outputs=(derived(output, "exact"),))
            yield _carry(node, derived(output, "exact"), carrier, output)
            return
        yield node
        if to not in (TensorProto.BOOL, TensorProto.STRING):
            yield _carry(node, output, carrier, self._carrier(output))

    def _guards(self, node: Node, names: Sequence[str]) -> dict[int, Node]:
        """Where codes go on without their carrier, a gradient is an error rather than zero."""
        return {
            index: make_node(
                "RefuseGradient",
                (name, self.carriers[name]),
                derived(name, f"guard {next(self.serial)}"),
                name=node.name,
                domain=INTERNAL,
                reader=node.label,
            )
            for index, name in enumerate(names)
            if name in self.carriers
        }


def _carry(node: Node, exact: str, smooth: str, output: str) -> Node:
    return make_node("Carry", (exact, smooth), output, name=node.name, domain=INTERNAL)
