"""Lets gradients pass straight through quantised tensors.

An integer tensor has no tangent. So each tensor of codes gets a *carrier*: a float32 twin with the
same values, which whatever dequantises it reads instead. Most of the integer tensors are then unread.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from onnx import TensorProto

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.core.schemas import output_type
from onnx2jax.core.values import Holds
from onnx2jax.ops.internal import carry, guard, patch, refuse_gradient
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.ops.microsoft.integer_products import quantised_gemm
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.prune import prune

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def carry_codes(graph: Graph, stored: Stored) -> Graph:
    if not any(_quantises(node) or _code_inputs(node) for node in graph.walk()):
        return graph
    graph = _with_rounded_products(graph)
    return prune(_Carrying(graph).rewrite(graph))


def _with_rounded_products(graph: Graph) -> Graph:
    """ONNX rounds after each operator. XLA's fused multiply-add does not, which moves codes near a half."""
    quantised = graph.ancestors(name for node in graph.walk() if _quantises(node) for name in node.inputs)
    products = {node.outputs[0] for node in quantised if node.is_a(arithmetic.multiply)}
    sums = [node for node in quantised if node.op.arithmetic == "adds"]
    exact = (node for node in sums if not products.isdisjoint(node.inputs))
    return graph.with_replaced({node: [node.replace(exact=True)] for node in exact})


def _quantises(node: Node) -> bool:
    return node.op.gives_codes and not (node.is_a(quantised_gemm) and not node.input("y_scale"))


def _code_inputs(node: Node) -> list[int]:
    if node.is_a(cast):
        return [0] if node.get("to") in _FLOATS else []
    return [index for index in range(len(node.inputs)) if node.op.parameter(index).holds is Holds.CODES]


def _followed_inputs(node: Node) -> list[int]:
    """Those for which the same operator on floats gives the same result, or at least its derivative."""
    op, count = node.op, len(node.inputs)
    if op.arithmetic and not op.integers and not node.is_a(cast_like):
        return op.data_places(count)
    return op.places(op.moves or op.selects, count)


def _is_discrete(node: Node) -> bool:
    """Whether its result is a count or a truth, which has no derivative on floats either."""
    return output_type(node.op.name, node.op.domain, 0)[1] in ({"tensor(bool)"}, {"tensor(int64)"})


def _with_inputs(node: Node, changed: Mapping[int, str]) -> Node:
    return node.replace(inputs=tuple(changed.get(index, name) for index, name in enumerate(node.inputs)))


class _Carrying:
    def __init__(self, graph: Graph) -> None:
        self.carriers: dict[str, str] = {}
        self.serial = itertools.count()
        ends = [node for node in graph.walk() if _code_inputs(node) or node.is_a(cast, cast_like)]
        self.before_floats = graph.ancestors(name for node in ends for name in node.outputs)

    def rewrite(self, level: Graph, owner: Node | None = None) -> Graph:
        nodes = [new for node in level.nodes for new in self._rewritten(node)]
        outputs = list(level.outputs)
        if owner in self.before_floats:
            for index, refusal in self._guards(owner, outputs).items():
                nodes.append(refusal)
                outputs[index] = refusal.outputs[0]
        return Graph(level.inputs, tuple(nodes), tuple(outputs))

    def _rewritten(self, original: Node) -> Iterator[Node]:
        node = original.map_subgraphs(lambda subgraph: self.rewrite(subgraph, original))
        codes = {
            i: self.carriers[node.inputs[i]] for i in _code_inputs(node) if node.inputs[i] in self.carriers
        }
        data = _followed_inputs(node)
        if _quantises(node):
            node = _with_inputs(node, codes)
            yield node.replace(outputs=node.outputs[:1])
            outputs = (self._carrier(node.outputs[0]), *node.outputs[1:])
            yield node.replace(outputs=outputs, carried=True)
        elif node.is_a(patch):
            yield node
            if node.outputs[0] and node.inputs[0] in self.carriers:
                yield from self._past_patch(node)
        elif codes:
            yield _with_inputs(node, codes)
        elif any(node.inputs[index] in self.carriers for index in data):
            yield from self._twinned(node, data)
        elif original in self.before_floats and not _is_discrete(node):
            guards = self._guards(node, node.inputs)
            yield from guards.values()
            yield _with_inputs(node, {index: refusal.outputs[0] for index, refusal in guards.items()})
        else:
            yield node

    def _carrier(self, name: str) -> str:
        return name and self.carriers.setdefault(name, derived(name, "carrier"))

    def _past_patch(self, node: Node) -> Iterator[Node]:
        """A patch gets the integers. The codes that it changes are constants, and the others go on."""
        before, after = node.inputs[0], node.outputs[0]
        unchanged, smooth = derived(after, "unchanged"), derived(after, "smooth")
        yield make_node(arithmetic.equal, (before, after), unchanged, name=node.name)
        yield make_node(guard, (self.carriers[before], unchanged), smooth, name=node.name, when=True)
        yield _carry(node, after, smooth, self._carrier(after))

    def _twinned(self, node: Node, data: Sequence[int]) -> Iterator[Node]:
        """The node, and the same on carriers."""
        output = next(filter(None, node.outputs))
        floats = {index: self.carriers.get(node.inputs[index]) for index in data if node.inputs[index]}
        inputs = {index: name or derived(output, f"operand {index}") for index, name in floats.items()}
        for index in (index for index, name in floats.items() if name is None):
            yield make_node(cast, [node.inputs[index]], inputs[index], name=node.name, to=TensorProto.FLOAT)
        twin = _with_inputs(node, inputs)
        if node.op.moves or node.op.selects:
            yield node
            values = node.outputs if node.op.moves else node.outputs[:1]
            yield twin.replace(outputs=tuple(map(self._carrier, values)))
        elif node.is_a(cast):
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
        guards = {}
        for index, name in enumerate(names):
            if name in self.carriers:
                inputs, output = (name, self.carriers[name]), derived(name, f"guard {next(self.serial)}")
                guards[index] = make_node(refuse_gradient, inputs, output, name=node.name, reader=node.label)
        return guards


def _carry(node: Node, exact: str, smooth: str, output: str) -> Node:
    return make_node(carry, (exact, smooth), output, name=node.name)
