"""Rewrites as patterns. The engine owns subgraphs, other readers, fresh names and pruning."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import is_text
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.prune import prune

Function = Callable[..., object]


@dataclass(frozen=True)
class Match:
    """The value that each pattern stands for so far, and the nodes that a rewrite would replace."""

    graph: Graph
    stored: Stored
    names: Mapping["Pattern", str] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()

    def __getitem__(self, pattern: "Pattern") -> str:
        """An empty name if the pattern is in an alternative that was not taken."""
        return self.names.get(pattern, "")

    def naming(self, pattern: "Pattern", name: str) -> "Match":
        return Match(self.graph, self.stored, {**self.names, pattern: name}, self.nodes)

    def taking(self, nodes: Iterable[Node]) -> "Match":
        return Match(self.graph, self.stored, self.names, self.nodes.union(nodes))

    def node(self, pattern: "Pattern") -> Node:
        return self.graph.producers[self[pattern]]

    def tensor(self, pattern: "Pattern") -> np.ndarray:
        return self.stored.tensors[self[pattern]]


class Pattern:
    """Stands for any value. A pattern that occurs twice stands for the same value in both places."""

    def matches(self, name: str, match: Match) -> Iterator[Match]:
        if name and self not in match.names:
            if self.may_match(name, match.graph):
                yield from self._bind(name, match.naming(self, name))
        elif name and match[self] == name:
            yield match

    def may_match(self, name: str, graph: Graph) -> bool:
        """A quick look, which rules out most values."""
        return True

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        yield match

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)


@dataclass(eq=False)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def may_match(self, name: str, graph: Graph) -> bool:
        return self.first.may_match(name, graph) or self.second.may_match(name, graph)

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        yield from self.first.matches(name, match)
        yield from self.second.matches(name, match)


@dataclass(eq=False)
class Weight(Pattern):
    """A stored tensor, of which a rewrite may rely on the type and the shape."""

    fits: Callable[[np.ndarray], bool] = lambda _: True

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        if name in match.stored.tensors and self.fits(match.stored.tensors[name]):
            yield match


@dataclass(eq=False)
class Number(Pattern):
    """A constant of one item that is never trained. If given, `value` is within its last bit."""

    value: float | None = None
    most_axes: int = 0

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        x = match.stored.constants.get(name)
        if x is not None and x.size == 1 and x.ndim <= self.most_axes and not is_text(x):
            tolerance = float(jnp.finfo(x.dtype).eps) if is_float(x.dtype) else 0
            if self.value is None or math.isclose(x.item(), self.value, rel_tol=tolerance):
                yield match


class Op(Pattern):
    """The first output of a node, given its leading inputs. Unless `shared`, nothing else may read it."""

    def __init__(
        self,
        function: Function | tuple[Function, ...],
        *inputs: Pattern,
        where: Callable[[Node, Match], object] = lambda *_: True,
        shared: bool = False,
    ) -> None:
        self.functions = function if isinstance(function, tuple) else (function,)
        self.inputs, self.where, self.shared = inputs, where, shared

    def may_match(self, name: str, graph: Graph) -> bool:
        node = graph.producers.get(name)
        return node is not None and node.op.function in self.functions

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        node = match.graph.producers[name]
        if not any(node.outputs[1:]) and self.where(node, match):
            match = match if self.shared else match.taking([node])
            if len(node.inputs) >= len(self.inputs):
                yield from _match_all(self.inputs, node.inputs, match)


class Terms(Op):
    """A sum or a product, in any order and grouping."""

    def _bind(self, name: str, match: Match) -> Iterator[Match]:
        for names, nodes in self._groupings(name, len(self.inputs), match.graph):
            for order in itertools.permutations(names):
                yield from _match_all(self.inputs, order, match.taking(nodes))

    def _groupings(self, name: str, count: int, graph: Graph) -> Iterator[tuple[list[str], list[Node]]]:
        """The ways to read a value as `count` terms, with the nodes that join them."""
        if count == 1:
            yield [name], []
        elif (node := graph.producers.get(name)) and node.is_a(*self.functions):
            for first in range(1, count):
                sides = map(self._groupings, node.inputs, (first, count - first), (graph, graph))
                for (left, left_nodes), (right, right_nodes) in itertools.product(*sides):
                    yield [*left, *right], [node, *left_nodes, *right_nodes]


def _match_all(patterns: Sequence[Pattern], names: Sequence[str], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in patterns[0].matches(names[0], match):
        yield from _match_all(patterns[1:], names[1:], extended)


@dataclass
class Builder:
    """Collects the nodes that take the place of `root`. The last one gives its result."""

    root: Node
    purpose: str
    nodes: list[Node] = field(default_factory=list)

    def __call__(self, function: Function, *inputs: str, **attributes: object) -> str:
        return self.like(make_node(function, (), name=self.root.name, **attributes), *inputs)[0]

    def like(self, node: Node, *inputs: str, outputs: int = 1) -> tuple[str, ...]:
        """Adds a copy of a node, with other inputs."""
        stem = f"{self.purpose} {len(self.nodes)}"
        names = tuple(derived(self.root.outputs[0], f"{stem}.{index}") for index in range(outputs))
        self.nodes.append(node.replace(inputs=inputs, outputs=names))
        return names


Pass = Callable[[Graph, Stored], Graph]


def rewrite(pattern: Pattern) -> Callable[[Callable[[Match, Builder], None]], Pass]:
    """Makes a pass of a function that builds the replacement for a match, or nothing to leave it alone."""

    def decorate(build: Callable[[Match, Builder], None]) -> Pass:
        def replacement(root: Node, level: Graph, start: Match) -> dict[Node, list[Node]]:
            for match in pattern.matches(root.outputs[0], start):
                inner, builder = match.nodes - {root}, Builder(root, build.__name__)
                readers = (level.readers.get(node.outputs[0], [None]) for node in inner)
                if inner <= level.members and all(map(match.nodes.issuperset, readers)):
                    build(match, builder)
                if builder.nodes:
                    builder.nodes[-1] = builder.nodes[-1].replace(outputs=root.outputs[:1])
                    # Pruning removes the inner nodes, unless the replacement reads one, as of `p + p`.
                    return {node: [node] for node in inner} | {root: builder.nodes}
            return {}

        @functools.wraps(build)
        def apply(graph: Graph, stored: Stored) -> Graph:
            replaced: dict[Node, list[Node]] = {}
            for level in graph.levels():
                for node in reversed(level.nodes):  # so that the largest match wins
                    if pattern.may_match(node.outputs[0], graph) and node not in replaced:
                        replaced |= replacement(node, level, Match(graph, stored))
            return prune(graph.with_replaced(replaced)) if replaced else graph

        return apply

    return decorate
