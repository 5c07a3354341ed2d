"""Finds the values that must be known at trace time, from the operators' signatures."""

import enum
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property

from onnx2jax.core import Graph, Node
from onnx2jax.core.values import Role
from onnx2jax.ops.control.branch import if_


class Origin(enum.Flag):
    """What a value is computed from, besides constants."""

    INPUT = enum.auto()  # the values of graph inputs, by operators that fold
    TRACE = enum.auto()  # shapes or subgraphs, which exist only during tracing
    WEIGHT = enum.auto()
    DATA = enum.auto()  # the program's own computation

    @property
    def is_computed(self) -> bool:
        """Whether the value can differ between calls with the same shapes."""
        return bool(self & (Origin.INPUT | Origin.DATA))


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


def find_static(graph: Graph, constants: Container[str], *, weights_may_fold: bool = False) -> StaticFacts:
    """Stored tensors that are not in `constants` count as weights."""
    stored = Origin.WEIGHT if weights_may_fold else Origin.DATA
    origins = {name: Origin(0) if name in constants else stored for name in graph.captures}
    origins |= dict.fromkeys(graph.inputs, Origin.INPUT)
    _trace_origins(graph, origins, set(graph.inputs), Origin(0))

    required: set[str] = set()
    hosted: dict[str, None] = {}
    pending = [name for node in graph.walk() for name in _wanted(node, origins)]
    frontier = set(pending)
    while pending:
        name = pending.pop()
        if name in required or Origin.DATA in origins[name]:
            continue
        required.add(name)
        if origins[name] & ~Origin.WEIGHT == Origin.INPUT:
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
    return StaticFacts(origins, frozenset(required), kept, prelude)


def _wanted(node: Node, origins: dict[str, Origin]) -> Iterator[str]:
    for index, name in enumerate(node.inputs):
        role = node.op.parameter(index).role
        preferred = role is Role.PREFER_STATIC and node.bound is None
        if name and (role is Role.STATIC or (preferred and Origin.WEIGHT not in origins[name])):
            yield name


def content_inputs(node: Node) -> list[str]:
    """The values whose content goes into a node's outputs."""
    names = [n for i, n in enumerate(node.inputs) if n and node.op.parameter(i).role is not Role.SHAPED]
    return names + [name for graph in node.subgraphs.values() for name in graph.outputs]


def _trace_origins(graph: Graph, origins: dict[str, Origin], inputs: set[str], base: Origin) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            origins |= dict.fromkeys(subgraph.inputs, Origin.DATA)
            _trace_origins(subgraph, origins, inputs, Origin.TRACE)
        origin = base | Origin.TRACE if node.subgraphs else base
        sources = content_inputs(node)
        for name in sources:
            origin |= origins[name]
        shaped = [name for name in node.inputs if name and name not in sources]
        if not inputs.issuperset(shaped):
            origin |= Origin.TRACE
        computes = not (node.op.foldable or node.is_a(if_)) or Origin.WEIGHT in origin
        if node.op.random or node.op.host or (Origin.INPUT in origin and computes):
            origin |= Origin.DATA
        origins |= dict.fromkeys(node.outputs, origin)
