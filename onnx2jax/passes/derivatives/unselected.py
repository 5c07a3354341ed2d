"""Keeps the unselected side of a `Where`, `Min`, `Max` or `Clip` from putting NaN into gradients.

Reverse mode hands that side a cotangent of zero, and 0 * inf is NaN: `Where(x > 0, Log(x), 0)` has
no gradient at 0. So an arm with a singular operator is copied, and the copy reads its inputs through
guards that let derivatives pass only where the arm is selected. Values do not change, and XLA
removes both the guards and the copy.
"""

from collections.abc import Container, Iterator

import jax
import numpy as np

from onnx2jax.core.graph import Graph, Node, derived, make_node
from onnx2jax.core.registry import INTERNAL, op
from onnx2jax.core.values import Array, Namespace
from onnx2jax.passes.analysis.static import Origin, find_static
from onnx2jax.passes.prepare.prune import prune

_SELECTORS = frozenset({"Where", "Min", "Max", "Clip"})
_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean"})
_SINGULAR = frozenset(
    {"Sqrt", "Log", "Log1p", "Reciprocal", "Pow", "Exp", "Expm1", "Sinh", "Cosh", "Tan"}
    | {"Asin", "Acos", "Acosh", "Atanh"}
)
_LONGEST_ARM = 48  # nested selections copy each other's copies


@op("Guard", domain=INTERNAL, elementwise=True)
def guard(xp: Namespace, x: Array, condition: Array, *, when: int) -> Array:
    """`x`, broadcast against `condition`, with a derivative only where that equals `when`."""
    return xp.where(condition == bool(when), x, x if xp is np else jax.lax.stop_gradient(x))


def guard_unselected(graph: Graph, constants: Container[str]) -> Graph:
    if not any(node.kind in _SELECTORS for node in graph.walk()):
        return graph
    facts = find_static(graph, constants)
    data = {name for name, origin in facts.origins.items() if origin & (Origin.INPUT | Origin.DATA)}
    rewriter = _Rewriter(data, facts.required)
    rewritten = rewriter.rewrite(graph)
    return prune(rewritten) if rewriter.changed else graph


class _Rewriter:
    """`varying` names the values that can have a derivative; shapes and literals have none."""

    def __init__(self, varying: set[str], static: frozenset[str]) -> None:
        self.varying, self.static, self.changed = varying, static, False

    def rewrite(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        positions: dict[str, int] = {}
        for node in graph.nodes:
            node = node.map_subgraphs(self.rewrite)
            selects = node.kind in _SELECTORS and self.static.isdisjoint(node.outputs)
            for new in list(self._guarded(node, nodes, positions)) if selects else [node]:
                positions |= dict.fromkeys(filter(None, new.outputs), len(nodes))
                nodes.append(new)
        return graph.with_nodes(nodes)

    def _guarded(self, selector: Node, nodes: list[Node], positions: dict[str, int]) -> Iterator[Node]:
        inputs, result = list(selector.inputs), selector.outputs[0]
        tested = _tested_for_nan(selector, nodes, positions)
        for index in _operands(selector):
            arm = self._arm(inputs[index], tested, nodes, positions)
            if not arm:
                continue
            self.changed, tag = True, derived(result, f"arm {index}")
            if arm[0].kind == "Softmax":
                # An item that is dropped still moves the others in its row, unless the whole row is NaN.
                condition, when = derived(tag, "undefined"), False
                yield make_node("IsNaN", arm[0].outputs, condition, name=selector.name)
            elif selector.kind == "Where":
                condition, when = inputs[0], index == 1
            else:
                condition, when, value = derived(tag, "selected"), True, derived(tag, "value")
                yield selector.replace(outputs=(value,))
                yield make_node("Equal", [value, inputs[index]], condition, name=selector.name)
            names: dict[str, str] = {}
            yield from self._copies(arm, condition, when, tag, names)
            inputs[index] = names[inputs[index]]
        yield selector.replace(inputs=tuple(inputs))

    def _arm(self, end: str, tested: set[str], nodes: list[Node], positions: dict[str, int]) -> list[Node]:
        """The elementwise nodes from the first singular ones to `end`, in order."""
        found, pending = set[int](), [end]
        while pending and len(found) < _LONGEST_ARM:
            name = pending.pop(0)
            if name not in self.varying or name not in positions or positions[name] in found:
                continue
            node = nodes[positions[name]]
            if node.kind == "Softmax" and name == end and end in tested:
                return [node]
            if node.op.elementwise and len(node.outputs) == 1 and not node.op.random:
                found.add(positions[name])
                pending += (node.inputs[index] for index in _operands(node))
        arm, tainted = [], set[str]()
        for node in (nodes[position] for position in sorted(found)):
            if tested or self._is_singular(node) or not tainted.isdisjoint(node.inputs):
                arm.append(node)
                tainted.update(node.outputs)
        return arm

    def _is_singular(self, node: Node) -> bool:
        return node.kind in _SINGULAR or (node.kind in ("Div", "Mod") and node.inputs[1] in self.varying)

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
            for index in _operands(node):
                name = inputs[index]
                if name in self.varying and name not in names:
                    guarded = stand_in(name)
                    yield make_node(
                        "Guard", [name, condition], guarded, name=node.name, domain=INTERNAL, when=when
                    )
                inputs[index] = names.get(name, name)
            yield node.replace(inputs=tuple(inputs), outputs=(stand_in(node.outputs[0]),))


def _operands(node: Node) -> range:
    """The inputs that are numbers and may be broadcast further."""
    if node.kind == "Where":
        return range(1, len(node.inputs))
    return range(len(node.inputs) if node.kind in _BROADCASTING else 1)


def _tested_for_nan(selector: Node, nodes: list[Node], positions: dict[str, int]) -> set[str]:
    """The values that the condition tests for NaN or infinity. With such data, any operator is singular."""
    tested, seen = set(), set()
    pending = [selector.inputs[0]] if selector.kind == "Where" else []
    while pending:
        name = pending.pop()
        if name in positions and name not in seen:
            seen.add(name)
            node = nodes[positions[name]]
            if node.kind in ("IsNaN", "IsInf"):
                tested.add(node.inputs[0])
            elif node.kind in ("Not", "And", "Or", "Cast"):
                pending += node.inputs
    return tested
