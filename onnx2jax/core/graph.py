"""The immutable graph that passes rewrite and the interpreter runs.

Nodes are in topological order. A value's name is unique across all subgraphs, and "" marks an
omitted input or an output that nothing reads. Stored tensors live in one table, beside the graph.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from onnx2jax.core.registry import BY_FUNCTION, Operator
from onnx2jax.core.values import Role
from onnx2jax.errors import plain


@dataclass(frozen=True, eq=False)
class Node:
    """Passes set `bound` and the marks after it, which reach the operator through its `Context`."""

    name: str
    op: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bound: int | None = None
    exact: bool = False
    widens: bool = False
    carried: bool = False
    pads: bool = False
    written_as: str = ""
    """The operator's name in the file, where a pass has fused others into the node."""

    def is_a(self, *functions: Callable[..., object]) -> bool:
        return self.op.function in functions

    def input(self, name: str) -> str:
        """The value that goes to a parameter, or "" if the node omits it."""
        return next((self.inputs[index] for index in self.op.places([name], len(self.inputs))), "")

    def get(self, name: str) -> Any:
        """An attribute, with the operator's default."""
        return self.attributes.get(name, self.op.defaults.get(name))

    @property
    def kind(self) -> str:
        """The operator's name, qualified unless it is of the default domain."""
        return f"{self.op.domain}.{self.op.name}" if self.op.domain else self.op.name

    @cached_property
    def label(self) -> str:
        return f"node {self.name!r} ({plain(self.written_as or self.op.name)})"

    @cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and the outer values that its subgraphs capture."""
        captured = [name for graph in self.subgraphs.values() for name in graph.captures]
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    @cached_property
    def roles(self) -> tuple[tuple[str, Role], ...]:
        """Each input that it has, with how the operator takes it."""
        return tuple((name, self.op.parameter(i).role) for i, name in enumerate(self.inputs) if name)

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    def map_subgraphs(self, rewrite: Callable[["Graph"], "Graph"]) -> "Node":
        if not self.subgraphs:
            return self
        rewritten = {name: rewrite(graph) for name, graph in self.subgraphs.items()}
        if rewritten == self.subgraphs:
            return self
        return self.replace(attributes={**self.attributes, **rewritten})


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that it reads and does not define: outer values and stored tensors."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in defined)

    @cached_property
    def producers(self) -> dict[str, Node]:
        """The node behind each value, subgraphs included."""
        return {name: node for node in self.walk() for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node | None]]:
        """Who reads each value at this level; None stands for the graph's outputs."""
        readers: dict[str, list[Node | None]] = {name: [None] for name in self.outputs}
        for node in self.nodes:
            for name in node.reads:
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def members(self) -> frozenset[Node]:
        return frozenset(self.nodes)

    def levels(self) -> Iterator["Graph"]:
        """This graph, and every subgraph in it."""
        yield self
        yield from (graph for node in self.walk() for graph in node.subgraphs.values())

    def walk(self) -> Iterator[Node]:
        """Every node, each after the nodes of its subgraphs."""
        return iter(self._walked)

    @cached_property
    def _walked(self) -> tuple[Node, ...]:
        nodes: list[Node] = []
        for node in self.nodes:
            for graph in node.subgraphs.values():
                nodes += graph.walk()
            nodes.append(node)
        return tuple(nodes)

    def ancestors(self, names: Iterable[str], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
        """The nodes that `names` are computed by, going back only past those that `through` accepts."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                if through(node):
                    pending += node.reads
                    pending += (name for graph in node.subgraphs.values() for name in graph.outputs)
        return found

    def behind(self, names: Sequence[str]) -> "Graph":
        """The nodes that compute `names`, unchanged, as a graph that captures all that they read."""
        needed = self.ancestors(names)
        return Graph((), tuple(node for node in self.nodes if node in needed), tuple(names))

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """With the same nodes it is the same graph, and so keeps what has been worked out about it."""
        nodes = tuple(nodes)
        return self if nodes == self.nodes else Graph(self.inputs, nodes, self.outputs)

    def with_replaced(self, replaced: Mapping[Node, Sequence[Node]]) -> "Graph":
        """The graph with some nodes, at any level, each replaced by any number of others."""
        nodes = (new for node in self.nodes for new in replaced.get(node, [node]))
        inside = partial(Graph.with_replaced, replaced=replaced)
        return self.with_nodes(node.map_subgraphs(inside) for node in nodes) if replaced else self

    def map_nodes(self, rewrite: Callable[[Node], Node]) -> "Graph":
        """The graph with every node rewritten, in the order of `walk`."""
        return self.with_nodes(rewrite(n.map_subgraphs(lambda g: g.map_nodes(rewrite))) for n in self.nodes)


def derived(name: str, purpose: str) -> str:
    """A name for a value that a pass adds. No model holds it: the loader escapes this separator."""
    return f"{name}\x1f{purpose}"


def make_node(
    function: Callable[..., object], inputs: Iterable[str], *outputs: str, name: str, **attributes: object
) -> Node:
    """A node of a built-in operator, for passes."""
    return Node(name, BY_FUNCTION[function], tuple(inputs), outputs, attributes)
