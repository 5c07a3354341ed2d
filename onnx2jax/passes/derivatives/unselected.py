"""Keeps the unselected side of a `Where`, `Min`, `Max` or `Clip` from putting NaN into gradients.

Reverse mode hands that side a cotangent of zero, and 0 * inf is NaN: `Where(x > 0, Log(x), 0)` has
no gradient at 0. So an arm with a singular operator is copied, and the copy reads its inputs through
guards that let derivatives pass only where the arm is selected. Values do not change, and XLA
removes both the guards and the copy.

A patch of `Model.tap` inside an arm cannot be copied, and may mix selected items with others. The part of the
arm before it is guarded where the tensor that it gets is not finite.
"""

from collections.abc import Iterator

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.ops.internal import guard, is_finite, patch
from onnx2jax.ops.math import activations, arithmetic, unary
from onnx2jax.ops.math.cast import cast
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.prune import prune

_SELECTORS = (arithmetic.where, arithmetic.minimum, arithmetic.maximum, arithmetic.clip)
_SOFTMAXES = (
    *(activations.softmax, activations.softmax_before_opset_13),
    *(activations.log_softmax, activations.log_softmax_before_opset_13),
)
_LOGIC = (unary.logical_not, arithmetic.logical_and, arithmetic.logical_or, cast)
_LONGEST_ARM = 48  # nested selections copy each other's copies


def guard_unselected(graph: Graph, stored: Stored) -> Graph:
    if not any(node.is_a(*_SELECTORS) for node in graph.walk()):
        return graph
    origins = find_static(graph, stored.constants).origins
    rewriter = _Rewriter({name for name in origins if origins[name].is_computed}, _differentiable(graph))
    rewritten = rewriter.rewrite(graph)
    return prune(rewritten) if rewriter.changed else graph


def _differentiable(graph: Graph) -> set[str]:
    """The values that reach an output as operands, and not only as sizes or conditions."""
    found = {name for level in graph.levels() for name in level.outputs}
    for node in reversed(list(graph.walk())):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs[index] for index in node.op.data_places(len(node.inputs)))
    return found


class _Rewriter:
    """`varying` names the values that can have a derivative; shapes and literals have none."""

    def __init__(self, varying: set[str], differentiable: set[str]) -> None:
        self.varying, self.differentiable, self.changed = varying, differentiable, False

    def rewrite(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        places: dict[str, int] = {}
        patches = _patches_in_arms(graph)
        for node in graph.nodes:
            replacement = [node.map_subgraphs(self.rewrite)]
            if node in patches:
                replacement = list(self._guarded_patch(node, patches[node], nodes, places))
            elif node.is_a(*_SELECTORS) and node.outputs[0] in self.differentiable:
                replacement = list(self._guarded(node, graph, nodes, places))
            for new in replacement:
                places |= dict.fromkeys(filter(None, new.outputs), len(nodes))
                nodes.append(new)
        return graph.with_nodes(nodes)

    def _guarded(
        self, selector: Node, graph: Graph, nodes: list[Node], places: dict[str, int]
    ) -> Iterator[Node]:
        inputs, result = list(selector.inputs), selector.outputs[0]
        has_nan = _tests_for_nan(selector, graph)
        for index in _operands(selector):
            arm = self._arm(inputs[index], has_nan, nodes, places)
            if not arm:
                continue
            self.changed, tag = True, derived(result, f"arm {index}")
            if selector.is_a(arithmetic.where):
                condition, when = inputs[0], index == 1
            else:
                condition, when, value = derived(tag, "selected"), True, derived(tag, "value")
                yield selector.replace(outputs=(value,))
                yield make_node(arithmetic.equal, [value, inputs[index]], condition, name=selector.name)
            names: dict[str, str] = {}
            yield from self._copies(arm, condition, when, tag, names)
            inputs[index] = names[inputs[index]]
        yield selector.replace(inputs=tuple(inputs))

    def _guarded_patch(
        self, node: Node, has_nan: bool, nodes: list[Node], places: dict[str, int]
    ) -> Iterator[Node]:
        source, *others = node.inputs
        names = {source: source}
        if arm := self._arm(source, has_nan, nodes, places):
            self.changed, tag, names = True, derived(source, "arm"), {}
            yield make_node(is_finite, [source], finite := derived(tag, "finite"), name=node.name)
            yield from self._copies(arm, finite, True, tag, names)
        yield node.replace(inputs=(names[source], *others))

    def _arm(self, end: str, has_nan: bool, nodes: list[Node], places: dict[str, int]) -> list[Node]:
        """The elementwise nodes from the first singular ones to `end`, in order."""
        found, pending = set[int](), [end]
        while pending and len(found) < _LONGEST_ARM:
            name = pending.pop(0)
            if name not in self.varying or name not in places or places[name] in found:
                continue
            node = nodes[places[name]]
            if has_nan and node.is_a(*_SOFTMAXES):
                found.add(places[name])
            elif node.op.elementwise and len(node.outputs) == 1 and not node.op.random:
                found.add(places[name])
                pending += (node.inputs[index] for index in _operands(node))
        arm, tainted = [], set[str]()
        for node in (nodes[position] for position in sorted(found)):
            is_singular = any(node.input(name) in self.varying for name in node.op.singular)
            if has_nan or is_singular or not tainted.isdisjoint(node.inputs):
                arm.append(node)
                tainted.update(node.outputs)
        return arm

    def _copies(
        self, arm: list[Node], condition: str, when: bool, tag: str, names: dict[str, str]
    ) -> Iterator[Node]:
        """Fills `names` with the stand-in of each value that the copies read or write."""

        def stand_in(name: str) -> str:
            names[name] = derived(tag, str(len(names)))
            self.varying.add(names[name])
            return names[name]

        for node in arm:
            inputs = list(node.inputs)
            if node.is_a(*_SOFTMAXES):
                # An item that is dropped still moves the others in its row, unless the whole row is NaN.
                undefined, inputs[0] = (derived(tag, f"{len(names)} {part}") for part in ("NaN", "scores"))
                yield make_node(unary.is_nan, node.outputs, undefined, name=node.name)
                yield make_node(guard, [node.inputs[0], undefined], inputs[0], name=node.name, when=False)
            for index in _operands(node) if node.op.elementwise else ():
                name = inputs[index]
                if name in self.varying and name not in names:
                    yield make_node(guard, [name, condition], stand_in(name), name=node.name, when=when)
                inputs[index] = names.get(name, name)
            yield node.replace(inputs=tuple(inputs), outputs=(stand_in(node.outputs[0]),))


def _operands(node: Node) -> list[int]:
    """The inputs of an elementwise node that are numbers and may be broadcast further."""
    count = len(node.inputs)
    return node.op.places(node.op.moves, count) or list(filter(node.op.broadcasts, range(count)))


def _patches_in_arms(graph: Graph) -> dict[Node, bool]:
    """Each with whether a selection after it tests for NaN."""
    found: dict[Node, bool] = {}
    if not any(node.is_a(patch) for node in graph.nodes):
        return found
    for selector in (node for node in graph.nodes if node.is_a(*_SELECTORS)):
        ends = (selector.inputs[index] for index in _operands(selector))
        arms = graph.ancestors(ends, lambda node: node.op.elementwise or node.is_a(patch))
        for node in (node for node in arms if node.is_a(patch)):
            found[node] = found.get(node, False) or _tests_for_nan(selector, graph)
    return found


def _tests_for_nan(selector: Node, graph: Graph) -> bool:
    """Whether the condition tests for NaN or infinity. With such data, any operator is singular."""
    condition = selector.inputs[:1] if selector.is_a(arithmetic.where) else ()
    behind = graph.ancestors(condition, lambda node: node.is_a(*_LOGIC))
    return any(node.is_a(unary.is_nan, unary.is_inf) for node in behind)
