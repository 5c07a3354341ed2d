"""A Loop node taken apart, for the passes that rewrite one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx2jax.core import Graph, Node
from onnx2jax.core.registry import Parameter
from onnx2jax.core.values import Role
from onnx2jax.ops.control.loop import loop
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.passes.analysis.static import content_inputs
from onnx2jax.passes.prepare.prune import prune


class State(NamedTuple):
    """A carried value: before the loop, before and after a trip, and after the loop."""

    initial: str
    old: str
    new: str
    final: str
    declared: object


class Row(NamedTuple):
    """A scan output: in one trip, and after the loop."""

    new: str
    final: str
    declared: object = (None, None)


@dataclass(frozen=True)
class Loop:
    node: Node
    trips: str
    condition: str
    iteration: str
    going: str
    """The condition as the body gets it, which is always true."""
    more: str
    """The condition as the body gives it."""
    body: Graph
    states: Sequence[State]
    rows: Sequence[Row]

    @classmethod
    def of(cls, node: Node) -> "Loop | None":
        """None for any other node, and for a loop whose parts do not fit, which fails when it runs."""
        body = node.subgraphs.get("body")
        if not node.is_a(loop) or body is None:
            return None
        (trips, condition, *_), initial = (*node.inputs, "", ""), node.inputs[2:]
        count, declared = len(initial), node.get("declared")[1:]
        fits = len(body.inputs) - 2 == count <= len(node.outputs) == len(body.outputs) - 1
        if not fits or not all(initial):
            return None
        states = list(map(State, initial, body.inputs[2:], body.outputs[1:], node.outputs, declared))
        rows = list(map(Row, body.outputs[1:], node.outputs, declared))[count:]
        return cls(
            node, trips, condition, body.inputs[0], body.inputs[1], body.outputs[0], body, states, rows
        )

    def built(self, **attributes: object) -> Node:
        results: list[State | Row] = [*self.states, *self.rows]
        inputs = (self.iteration, self.going, *(state.old for state in self.states))
        body = prune(Graph(inputs, self.body.nodes, (self.more, *(y.new for y in results))))
        declared = (self.node.get("declared")[0], *(y.declared for y in results))
        return self.node.replace(
            inputs=(self.trips, self.condition, *(state.initial for state in self.states)),
            outputs=tuple(y.final for y in results),
            attributes={**self.node.attributes, "body": body, "declared": declared, **attributes},
        )


def rewrite_loops(graph: Graph, rewrite: Callable[[Loop], Sequence[Node]]) -> Graph:
    """Puts the nodes that `rewrite` gives, if any, in the place of each loop. Inner loops go first."""

    def replacement(node: Node) -> Sequence[Node]:
        node = node.map_subgraphs(rewritten)
        return ((parts := Loop.of(node)) and rewrite(parts)) or [node]

    def rewritten(level: Graph) -> Graph:
        return level.with_nodes(new for node in level.nodes for new in replacement(node))

    return prune(rewritten(graph)) if has_loops(graph) else graph


def has_loops(graph: Graph) -> bool:
    return any(node.is_a(loop) for node in graph.walk())


def source(graph: Graph, name: str) -> str:
    """Goes back past Identity."""
    while (node := graph.producers.get(name)) and node.is_a(identity):
        name = node.inputs[0]
    return name


def values_for_shapes(graph: Graph, *, conditions: bool = False) -> set[str]:
    """The values that shapes and counts fold from, and on request the conditions of If and Loop."""

    def is_wanted(parameter: Parameter) -> bool:
        is_preferred = parameter.role is Role.PREFER_STATIC and (conditions or parameter.name != "condition")
        return parameter.role is Role.STATIC or is_preferred

    found: set[str] = set()
    pending = [
        x for node in graph.walk() for i, x in enumerate(node.inputs) if is_wanted(node.op.parameter(i))
    ]
    while pending:
        if (name := pending.pop()) and name not in found:
            found.add(name)
            if (node := graph.producers.get(name)) and node.op.foldable:
                pending += content_inputs(node)
    return found
