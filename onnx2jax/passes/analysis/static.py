"""Finds the values that must be known at trace time, from the operators' signatures."""

import enum
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from onnx2jax.core import Graph, Node
from onnx2jax.core.values import Role
from onnx2jax.ops.control.branch import if_


class Origin(enum.Flag):
    """What a value is computed from, besides constants."""

    INPUT = enum.auto()  # the values of graph inputs, by operators that fold
    TRACE = enum.auto()  # shapes or subgraphs, which exist only during tracing
    WEIGHT = enum.auto()
    DATA = enum.auto()  # the program's own computation

    @cached_property
    def is_computed(self) -> bool:
        """Whether the value can differ between calls with the same shapes."""
        return bool(self & (Origin.INPUT | Origin.DATA))


# The walks work on plain bits, as a flag's operators would take most of their time.
_INPUT, _TRACE, _WEIGHT, _DATA = (origin.value for origin in Origin)
_BY_BITS = [Origin(bits) for bits in range(2 ** len(Origin))]


@dataclass(frozen=True)
class StaticFacts:
    origins: dict[str, Origin]
    required: frozenset[str]
    """Everything on the way to a static input. A stored tensor in here is a constant, not a weight."""
    hosted: tuple[str, ...]
    """The last values on that way that follow from graph inputs alone: a stage's static arguments."""
    prelude: Graph
    """Computes `hosted`."""

    @cached_property
    def deciding(self) -> tuple[str, ...]:
        """The graph inputs of which `hosted` needs more than the shape."""
        read = {*self.hosted, *(name for node in self.prelude.nodes for name in content_inputs(node))}
        return tuple(name for name in self.prelude.inputs if name in read)


_FOUND: WeakKeyDictionary[Graph, dict[Hashable, StaticFacts]] = WeakKeyDictionary()
"""Many passes ask, and few of them change the graph."""


def find_static(graph: Graph, constants: Container[str], *, weights_may_fold: bool = False) -> StaticFacts:
    """Stored tensors that are not in `constants` count as weights."""
    weights = frozenset(name for name in graph.captures if name not in constants)
    found, key = _FOUND.setdefault(graph, {}), (weights, weights_may_fold)
    if key not in found:
        found[key] = _find_static(graph, weights, _WEIGHT if weights_may_fold else _DATA)
    return found[key]


def _find_static(graph: Graph, weights: Container[str], of_weights: int) -> StaticFacts:
    origins = {name: of_weights if name in weights else 0 for name in graph.captures}
    origins |= dict.fromkeys(graph.inputs, _INPUT)
    _trace_origins(graph, origins, set(graph.inputs), 0)

    required: set[str] = set()
    hosted: dict[str, None] = {}
    pending = [name for node in graph.walk() for name in _wanted(node, origins)]
    frontier = set(pending)
    while pending:
        name = pending.pop()
        if name in required or origins[name] & _DATA:
            continue
        required.add(name)
        if origins[name] & ~_WEIGHT == _INPUT:
            hosted[name] = None
        if node := graph.producers.get(name):
            pending += content_inputs(node)

    # Only the frontier is a static argument: ReduceSum(mask) takes fewer values than the mask.
    inner = {node for name in hosted if (node := graph.producers.get(name))}
    for node in graph.walk():
        if node not in inner and not required.isdisjoint(node.outputs):
            frontier.update(content_inputs(node))
    kept = tuple(name for name in hosted if name in frontier)
    part = graph.behind(kept)
    prelude = Graph(tuple(name for name in graph.inputs if name in part.captures), part.nodes, kept)
    flags = {name: _BY_BITS[bits] for name, bits in origins.items()}
    return StaticFacts(flags, frozenset(required), kept, prelude)


def _wanted(node: Node, origins: dict[str, int]) -> Iterator[str]:
    for name, role in node.roles:
        preferred = role is Role.PREFER_STATIC and node.bound is None
        if role is Role.STATIC or (preferred and not origins[name] & _WEIGHT):
            yield name


def content_inputs(node: Node) -> list[str]:
    """The values whose content goes into a node's outputs."""
    names = [name for name, role in node.roles if role is not Role.SHAPED]
    for graph in node.subgraphs.values():
        names += graph.outputs
    return names


def _trace_origins(graph: Graph, origins: dict[str, int], inputs: set[str], base: int) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            origins |= dict.fromkeys(subgraph.inputs, _DATA)
            _trace_origins(subgraph, origins, inputs, _TRACE)
        origin = base | _TRACE if node.subgraphs else base
        sources = content_inputs(node)
        for name in sources:
            origin |= origins[name]
        for name in node.inputs:
            if name and name not in sources and name not in inputs:
                origin |= _TRACE
        op = node.op
        if op.random or op.host or (origin & _INPUT and (origin & _WEIGHT or not _folds(node))):
            origin |= _DATA
        for name in node.outputs:
            origins[name] = origin


def _folds(node: Node) -> bool:
    return node.op.foldable or node.is_a(if_)
