"""Traces a graph as jitted stages, with the host in between where a shape depends on computed values.

Most graphs are one stage. A stage traces every node that it can; the cuts are wherever tracing was
blocked. `jax.jit` remembers each stage by its input shapes and by the static values that it saw,
so a new value never meets an old program.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from onnx2jax.core import Graph, Node, Settings, Value
from onnx2jax.core.tagged import PaddedTensor, Pinned, Wide, untagged
from onnx2jax.core.values import Key, Weights, is_host_only, traced
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.runtime.interpreter import Blocked, Interpreter, onnx_semantics
from onnx2jax.runtime.known import Known, can_be_known, hosted_values


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Progress:
    """What tracing a stage found out. `held` has the results that only the host can hold.

    The obstacles were never raised: a traceback would keep tracers alive.
    """

    pending: tuple[Node, ...]
    obstacles: tuple[Blocked, ...]
    known: Known
    held: dict[str, Value]
    live: frozenset[str]


class Stages:
    """The jitted stages of a graph, which `runtime.host` runs."""

    def __init__(self, graph: Graph, constants: Mapping[str, np.ndarray], settings: Settings) -> None:
        bounded = settings.bounded or any(node.bound is not None for node in graph.walk())
        self.graph, self.constants, self.settings = graph, constants, replace(settings, bounded=bounded)
        self.static = find_static(graph, constants)
        self.stage = jax.jit(self._trace, static_argnums=(0, 1))
        self._parts: dict[Graph | str, Stages] = {}

    def hosted(self, inputs: Mapping[str, object]) -> Known:
        return hosted_values(self.static, self.constants, self.settings, inputs)

    def part(self, key: Graph | str, make: Callable[[], Graph]) -> "Stages":
        """The stages of a subgraph, or of the nodes behind one value."""
        if key not in self._parts:
            self._parts.setdefault(key, Stages(make(), self.constants, self.settings))
        return self._parts[key]

    def _trace(
        self,
        pending: tuple[Node, ...] | None,
        known: Known,
        arguments: Mapping[str, Value],
        weights: Weights,
        rng: Key | None,
    ) -> tuple[dict[str, Value], Progress]:
        """Traces each pending node that it can; None stands for all nodes."""
        fresh: dict[str, Any] = {}
        values = ChainMap(fresh, {**self.constants, **weights, **together(arguments, known)})
        left, obstacles = [], []
        waiting: set[str] = set()
        interpreter = Interpreter(self.settings, self.static.required, rng)
        with onnx_semantics(self.settings):
            for node in self.graph.nodes if pending is None else pending:
                if all(name in known for name in node.outputs if name):
                    continue
                try:
                    if waiting.isdisjoint(node.reads):
                        if not all(name in values for name in node.reads):
                            raise Blocked(node, "it works on values that only the host holds")
                        fresh |= {k: x for k, x in interpreter.apply(node, values).items() if k not in known}
                        continue
                except Blocked as blocked:
                    obstacles.append(Blocked(node, blocked.reason, blocked.wanted))
                left.append(node)
                waiting.update(filter(None, node.outputs))
            live = dict.fromkeys([*(name for node in left for name in node.reads), *self.graph.outputs])
            results = {name: fresh[name] for name in live if name in fresh}
            still_read = {name: x for name, x in (known | results).items() if name in live}
            now_known = Known({name: x for name, x in still_read.items() if can_be_known(x)})
            held = {name: x for name, x in results.items() if is_host_only(x)}
            computed = {k: _returnable(x) for k, x in results.items() if k not in now_known and k not in held}
        return computed, Progress(tuple(left), tuple(obstacles), now_known, held, frozenset(live))


def together(values: Mapping[str, Any], known: Known) -> dict[str, Value]:
    """One table of both. A value that is in both is pinned."""
    return {**values, **{name: Pinned(values[name], x) if name in values else x for name, x in known.items()}}


def _returnable(value: Value) -> Value:
    if isinstance(value, PaddedTensor):
        return value.cleared()
    return value if isinstance(value, Wide) else traced(untagged(value))
