"""Which of a file's nodes each runtime's nodes stand for.

Each runtime fuses and renames nodes in its own way, but keeps the names of the tensors between them. Nodes
that either one runs as a whole form a group, so both times of a group are for the same work.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnx2jax.core import Graph, Node


class Work(NamedTuple):
    """A node as one runtime runs it."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Groups:
    """The nodes of a file's graph, which start apart and are joined by each `match`."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._producers = list(graph.walk()), graph.producers
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._parent = {node: node for node in self._nodes}
        self._named = {node.name: node for node in self._nodes}
        self._first_reader = {name: node for node in reversed(self._nodes) for name in node.reads}

    def group_of(self, node: Node) -> Node:
        """The node that stands for its group."""
        while (parent := self._parent[node]) is not node:
            self._parent[node] = self._parent[parent]
            node = parent
        return node

    def members(self) -> dict[Node, list[Node]]:
        groups: dict[Node, list[Node]] = {}
        for node in self._nodes:
            groups.setdefault(self.group_of(node), []).append(node)
        return groups

    def match(self, works: Sequence[Work]) -> dict[str, Node]:
        """A node of the file for the name of each of a runtime's nodes that has one."""
        uses = Counter(name for work in works for name in work.outputs)  # two branches may share a name
        found: dict[str, Node] = {}
        kept: set[Node] = set()
        blocked: set[Node] = set()
        for work in works:
            nodes = [self._producers[x] for x in work.outputs if x in self._producers and uses[x] == 1]
            if not nodes and work.name in self._named:
                nodes = [self._named[work.name]]
            if not nodes and (first := self._start_of_blocked(work)):
                nodes = [first]
                blocked.add(first)
            kept.update(nodes)
            for node in nodes:
                self._join(found.setdefault(work.name, node), node)
        self._join_fused(kept, blocked)
        first_reader: dict[str, Work] = {}
        for work in reversed(works):  # a node that the runtime added works for its reader
            readers = (first_reader[name].name for name in work.outputs if name in first_reader)
            if served := next((found[name] for name in readers if name in found), None):
                found.setdefault(work.name, served)
            first_reader |= dict.fromkeys(filter(None, work.inputs), work)
        return found

    def _start_of_blocked(self, work: Work) -> Node | None:
        """In its blocked layout ONNX Runtime renames tensors, and names a node after one that it gave."""
        named = re.fullmatch(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?", work.name)
        node = last = self._producers.get(named[1]) if named else None
        while named and not named[2] and node and node.op.name != work.op:
            node = self._latest_source(node)
        return node or last

    def _join_fused(self, kept: set[Node], blocked: set[Node]) -> None:
        """A node that is gone became part of its reader, or of the node in a blocked layout before it."""
        for node in self._nodes:
            if node not in kept:
                source = self._latest_source(node)
                if source is not None and source in blocked:
                    blocked.add(node)
                    self._join(source, node)
                elif reader := next(filter(None, map(self._first_reader.get, node.outputs)), None):
                    self._join(reader, node)

    def _latest_source(self, node: Node) -> Node | None:
        sources = (self._producers[name] for name in node.inputs if name in self._producers)
        return max(sources, key=self._order.__getitem__, default=None)

    def _join(self, first: Node, second: Node) -> None:
        self._parent[self.group_of(second)] = self.group_of(first)
