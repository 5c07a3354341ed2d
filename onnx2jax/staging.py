"""Runs a graph as jitted stages, with the host in between where a shape depends on computed values.

Most graphs are one stage. A stage traces every node that it can; the cuts are wherever tracing was
blocked. `jax.jit` remembers each stage by its input shapes and by the static values that it saw,
so a new value never meets an old program.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import NotStatic
from onnx2jax.graph import Graph, Node
from onnx2jax.interpreter import Blocked, Interpreter, onnx_semantics
from onnx2jax.ops.context import Settings
from onnx2jax.ops.tagged import Padded, Tagged, Uncut, untagged
from onnx2jax.ops.values import Role, concrete, is_host_only, is_static, is_symbolic, narrowed, traced
from onnx2jax.passes.static import find_static

# A larger input is data: what a shape needs of it is computed on the device, in a stage of its own.
_LARGEST_HOSTED_INPUT = 2**16


class _Known(dict[str, np.ndarray]):
    """Static values by name, hashed by content so that they can be part of a stage's cache key."""

    def _content(self) -> tuple[Any, ...]:
        return tuple(
            (name, x.dtype, x.shape, tuple(x.flat) if x.dtype.kind in "OT" else x.tobytes())
            for name, x in self.items()
        )

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._content())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Known) and self._content() == other._content()


@dataclass(frozen=True)
class _Obstacle:
    node: Node
    reason: str
    wanted: str | None


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Progress:
    """What tracing a stage found out."""

    pending: tuple[Node, ...]
    obstacles: tuple[_Obstacle, ...]
    known: _Known
    live: frozenset[str]


class Stages:
    """A graph, callable with its inputs and weights by name."""

    def __init__(self, graph: Graph, constants: Mapping[str, Any], settings: Settings) -> None:
        self.graph, self._constants, self._settings = graph, constants, settings
        self._static = find_static(graph, constants)
        self._stage = jax.jit(self._trace, static_argnums=(0, 1))
        self._subgraphs: dict[Graph, Stages] = {}

    def run(self, inputs: Mapping[str, Any], weights: Mapping[str, Any], rng: Any = None) -> list[Any]:
        return self._run(dict(inputs), self._hosted(inputs), weights, rng, keep_on_host=is_host_only)

    def _run(
        self, values: dict[str, Any], known: _Known, weights: Mapping[str, Any], rng: Any, keep_on_host: Any
    ) -> list[Any]:
        pending: tuple[Node, ...] | None = None
        while pending != ():
            arguments = {
                name: narrowed(x) if is_static(x) else x
                for name, x in values.items()
                if name not in known and not keep_on_host(x)
            }
            computed, progress = self._stage(pending, known, arguments, weights, rng)
            values |= computed
            pending, known = progress.pending, progress.known
            if pending:
                known = _Known(known)
                pending = self._resolve(progress, values, known, weights, rng)
                values = {name: x for name, x in values.items() if name in progress.live}
        tables = (known, values, weights, self._constants)
        outputs = [next(table[name] for table in tables if name in table) for name in self.graph.outputs]
        return [
            self._trimmed(n, x) if isinstance(x, Uncut) else x
            for n, x in zip(self.graph.outputs, outputs, strict=True)
        ]

    def _hosted(self, inputs: Mapping[str, Any]) -> _Known:
        """What shapes and branches need of concrete inputs, worked out in NumPy before any tracing."""
        if not self._static.hosted:
            return _Known()
        values = {name: self._constants[name] for name in self._static.prelude.captures}
        for name in self._static.prelude.inputs:
            x = values[name] = inputs[name]
            visible = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
            if (is_static(x) or visible) and not is_host_only(x):
                small = x.size <= _LARGEST_HOSTED_INPUT
                values[name] = np.asarray(x) if small else jax.ShapeDtypeStruct(x.shape, x.dtype)
        interpreter = Interpreter(self._settings, self._static.required)
        for node in self._static.prelude.nodes:
            if all(_readable(node, index, values) for index in range(len(node.inputs))):
                try:
                    values |= interpreter.apply(node, values)
                except Blocked:
                    continue
        found = {name: values.get(name) for name in self._static.hosted}
        return _Known(
            {name: np.array(x) for name, x in found.items() if is_static(x) and not is_host_only(x)}
        )

    def _trace(
        self,
        pending: tuple[Node, ...] | None,
        known: _Known,
        arguments: dict[str, Any],
        weights: Mapping[str, Any],
        rng: Any,
    ) -> tuple[dict[str, Any], _Progress]:
        given = {**self._constants, **weights, **arguments, **known}
        values, left, obstacles = dict(given), [], []
        waiting: set[str] = set()
        interpreter = Interpreter(self._settings, self._static.required, rng)
        with onnx_semantics(self._settings):
            for node in self.graph.nodes if pending is None else pending:
                if all(name in known for name in node.outputs if name):
                    continue
                try:
                    if waiting.isdisjoint(node.reads):
                        if not all(name in values for name in node.reads):
                            raise Blocked(node, "it works on values that only the host holds")
                        values = _merged(values, interpreter.apply(node, values), known)
                        continue
                except Blocked as blocked:
                    obstacles.append(_Obstacle(node, blocked.reason, blocked.wanted))
                left.append(node)
                waiting.update(node.outputs)
            live = dict.fromkeys([*(name for node in left for name in node.reads), *self.graph.outputs])
            fresh = {name: values[name] for name in live if name in values and name not in given}
            now_known = _Known(
                {name: x for name, x in (known | fresh).items() if name in live and is_static(x)}
            )
            computed = {name: _returnable(x) for name, x in fresh.items() if name not in now_known}
        return computed, _Progress(tuple(left), tuple(obstacles), now_known, frozenset(live))

    def _resolve(
        self, progress: _Progress, values: dict[str, Any], known: _Known, weights: Mapping[str, Any], rng: Any
    ) -> tuple[Node, ...]:
        """Clears a stage's obstacles on the host, and returns the nodes that are left."""
        done = set()
        for wanted, obstacle in {o.wanted: o for o in progress.obstacles if o.wanted}.items():
            self._fetch(wanted, obstacle, values, known, weights)
        for obstacle in progress.obstacles:
            if obstacle.wanted is None:
                self._run_on_host(obstacle.node, values, known, weights, rng)
                done.add(obstacle.node)
        return tuple(node for node in progress.pending if node not in done)

    def _fetch(
        self,
        name: str,
        obstacle: _Obstacle,
        values: dict[str, Any],
        known: _Known,
        weights: Mapping[str, Any],
    ) -> None:
        value = values[name] if name in values else weights[name]
        if isinstance(value, Padded):
            values[name] = self._trimmed(name, value, obstacle)
        elif (content := concrete(value)) is not None:
            known[name] = np.array(content)
        else:
            raise _not_static(obstacle.node, obstacle.reason)

    def _trimmed(self, name: str, value: Padded, obstacle: _Obstacle | None = None) -> Any:
        if any(is_symbolic(size) or concrete(size) is None for size in value.shape):
            if isinstance(value, Uncut) or obstacle is None:
                raise _not_static(self.graph.producers[name], "the size of its result depends on values")
            raise _not_static(obstacle.node, "it cannot take an input that bounds= has padded")
        return value.trim()

    def _run_on_host(
        self, node: Node, values: dict[str, Any], known: _Known, weights: Mapping[str, Any], rng: Any
    ) -> None:
        def drive(graph: Graph, inputs: dict[str, Any], key: Any) -> list[Any]:
            given = {name: x for name, x in inputs.items() if name not in self._constants}
            if graph not in self._subgraphs:
                closed = Graph(tuple(given), graph.nodes, graph.outputs)
                self._subgraphs[graph] = Stages(closed, self._constants, self._settings)
            stages = self._subgraphs[graph]
            facts = _Known({name: known[name] for name in given if name in known} | stages._hosted(given))
            # A sequence that grows would make every iteration a new program.
            return stages._run(given, facts, {}, key, lambda x: isinstance(x, tuple) or is_host_only(x))

        for name in node.reads:
            if isinstance(values.get(name), Padded):
                values[name] = self._trimmed(name, values[name], _Obstacle(node, "", name))
        interpreter = Interpreter(self._settings, self._static.required, rng, drive)
        while True:
            try:
                with onnx_semantics(self._settings):
                    outputs = interpreter.apply(node, {**self._constants, **weights, **values, **known})
                break
            except Blocked as blocked:
                if blocked.wanted is None or blocked.wanted in known:
                    raise _not_static(node, blocked.reason) from None
                self._fetch(blocked.wanted, _Obstacle(node, blocked.reason, None), values, known, weights)
        values |= {name: x if isinstance(x, Padded) else untagged(x) for name, x in outputs.items()}


def _readable(node: Node, index: int, values: Mapping[str, Any]) -> bool:
    name = node.inputs[index]
    if node.op.parameter(index).role is Role.SHAPED:
        return hasattr(values.get(name), "shape") and not isinstance(values[name], Padded)
    return not name or is_static(values.get(name))


def _merged(values: dict[str, Any], outputs: dict[str, Any], known: _Known) -> dict[str, Any]:
    values.update((name, x) for name, x in outputs.items() if name not in known)
    return values


def _returnable(value: Any) -> Any:
    if isinstance(value, Tagged):
        return value if isinstance(value, Padded) else value.plain()
    return traced(value)


def _not_static(node: Node, reason: str) -> NotStatic:
    advice = "Call the model outside jit and vmap, or close over the inputs that decide this."
    if node.op.bounded and node.bound is None:
        advice += f" To keep it traceable, give an upper bound: compile(..., bounds={{{node.name!r}: n}})."
    else:
        advice += " With compile(..., bounds=), value-dependent sizes stay traceable through most operators."
    return NotStatic(f"{node.label} cannot be traced under this JAX transformation: {reason}. {advice}")
