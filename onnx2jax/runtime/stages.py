"""Runs a graph as jitted stages, with the host in between where a shape depends on computed values.

Most graphs are one stage. A stage traces every node that it can; the cuts are wherever tracing was
blocked. `jax.jit` remembers each stage by its input shapes and by the static values that it saw,
so a new value never meets an old program.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from onnx2jax.core.context import Settings
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.tagged import PaddedTensor, Pinned, Uncut, Wide, untagged
from onnx2jax.core.values import Role, concrete, is_host_only, is_static, is_symbolic, narrowed, traced
from onnx2jax.errors import NotStatic
from onnx2jax.passes.analysis.static import content_inputs, find_static
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.runtime.interpreter import Blocked, Interpreter, onnx_semantics

# A larger input is data: what a shape needs of it is computed on the device, in a stage of its own.
_LARGEST_HOSTED_INPUT = 2**16
_HOST_ONLY = "XLA cannot hold"
_LONGEST_TRACED_SEQUENCE = 256  # each item is an argument of the program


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
    """A `Blocked`, without the traceback that would keep its tracers alive."""

    node: Node
    reason: str
    wanted: str | None


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Progress:
    """What tracing a stage found out. `held` has the results that only the host can hold."""

    pending: tuple[Node, ...]
    obstacles: tuple[_Obstacle, ...]
    known: _Known
    held: dict[str, Any]
    live: frozenset[str]


class Stages:
    """A graph, callable with its inputs and weights by name."""

    def __init__(self, graph: Graph, constants: Mapping[str, Any], settings: Settings) -> None:
        bounded = settings.bounded or any(node.bound is not None for node in graph.walk())
        self.graph, self.constants, self.settings = graph, constants, replace(settings, bounded=bounded)
        self.static = find_static(graph, constants)
        self.stage = jax.jit(self._trace, static_argnums=(0, 1))
        self._parts: dict[Graph | str, Stages] = {}

    def run(self, inputs: Mapping[str, Any], weights: Mapping[str, Any], rng: Any = None) -> list[Any]:
        return _Run(self, inputs, weights, rng).finish(self.hosted(inputs), _stays_on_host)

    def hosted(self, inputs: Mapping[str, Any]) -> _Known:
        """What shapes and branches need of concrete inputs, worked out in NumPy before any tracing."""
        if not self.static.hosted:
            return _Known()
        prelude = self.static.prelude
        values = {name: self.constants[name] for name in prelude.captures}
        values |= {name: _as_hosted(inputs[name]) for name in prelude.inputs}
        interpreter = Interpreter(self.settings, self.static.required)
        for node in prelude.nodes:
            if all(_is_readable(node, index, values) for index in range(len(node.inputs))):
                try:
                    values |= interpreter.apply(node, values)
                except Blocked:
                    continue
        found = {name: values.get(name) for name in self.static.hosted}
        return _Known({name: np.array(x) for name, x in found.items() if _is_key(x)})

    def part(self, key: Graph | str, make: Callable[[], Graph]) -> "Stages":
        """The stages of a subgraph, or of the nodes behind one value."""
        if key not in self._parts:
            self._parts.setdefault(key, Stages(make(), self.constants, self.settings))
        return self._parts[key]

    def _trace(
        self,
        pending: tuple[Node, ...] | None,
        known: _Known,
        arguments: dict[str, Any],
        weights: Mapping[str, Any],
        rng: Any,
    ) -> tuple[dict[str, Any], _Progress]:
        fresh: dict[str, Any] = {}
        values = ChainMap(fresh, {**self.constants, **weights, **_together(arguments, known)})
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
                    obstacles.append(_Obstacle(node, blocked.reason, blocked.wanted))
                left.append(node)
                waiting.update(filter(None, node.outputs))
            live = dict.fromkeys([*(name for node in left for name in node.reads), *self.graph.outputs])
            results = {name: fresh[name] for name in live if name in fresh}
            now_known = _Known(
                {name: x for name, x in (known | results).items() if name in live and _is_key(x)}
            )
            held = {name: x for name, x in results.items() if is_host_only(x)}
            computed = {k: _returnable(x) for k, x in results.items() if k not in now_known and k not in held}
        return computed, _Progress(tuple(left), tuple(obstacles), now_known, held, frozenset(live))


class _Run:
    """One call. A value is in `known` if stages are traced with its content, else in `values`.

    A float that is being differentiated can be in both.
    """

    def __init__(
        self, stages: Stages, inputs: Mapping[str, Any], weights: Mapping[str, Any], rng: Any
    ) -> None:
        self.stages, self.inputs, self.weights, self.rng = stages, inputs, weights, rng
        self.values, self.known = dict(inputs), _Known()

    def finish(self, known: _Known, stays_on_host: Callable[[Any], bool]) -> list[Any]:
        pending: tuple[Node, ...] | None = None
        self.values = {name: x for name, x in self.values.items() if name not in known}
        while pending != ():
            arguments = {name: _as_argument(x) for name, x in self.values.items() if not stays_on_host(x)}
            computed, progress = self.stages.stage(pending, known, arguments, self.weights, self.rng)
            self.values |= progress.held | {name: _settled(x) for name, x in computed.items()}
            pending, known = progress.pending, progress.known
            if pending:
                self.known = _Known(known)
                pending = self._resolve(progress)
                known = self.known
                self.values = {name: x for name, x in self.values.items() if name in progress.live}
        return [self._output(name, known) for name in self.stages.graph.outputs]

    @cached_property
    def _is_staged_out(self) -> bool:
        """Whether an outer `jit` or `vmap` hides the values that stages compute."""
        leaves = jax.tree.leaves([*self.inputs.values(), *self.weights.values()])
        return any(_is_tracer(x) and _is_tracer(jax.lax.stop_gradient(x)) for x in leaves)

    def _output(self, name: str, known: _Known) -> Any:
        tables = self.values, known, self.weights, self.stages.constants
        value = next(table[name] for table in tables if name in table)
        return self._trimmed(name, None) if isinstance(value, Uncut) else value

    def _resolve(self, progress: _Progress) -> tuple[Node, ...]:
        """Clears a stage's obstacles on the host, and returns the nodes that are left."""
        for wanted, obstacle in {o.wanted: o for o in reversed(progress.obstacles) if o.wanted}.items():
            self._fetch(wanted, obstacle)
        for obstacle in progress.obstacles:
            for name in obstacle.node.reads:
                if isinstance(value := self.values.get(name), PaddedTensor) and value.is_concrete:
                    self.values[name] = value.trim()
        done = {self._run_on_host(obstacle) for obstacle in progress.obstacles if obstacle.wanted is None}
        return tuple(node for node in progress.pending if node not in done)

    def _fetch(self, name: str, obstacle: _Obstacle) -> None:
        if name in self.known:
            raise _not_static(obstacle.node, obstacle.reason)
        value = self.values[name] if name in self.values else _settled(self.weights[name])
        if isinstance(value, PaddedTensor):
            self.values[name] = self._trimmed(name, obstacle)
            return
        content = concrete(value)
        if content is not None and _is_tracer(value) and is_float(value.dtype):
            self.values[name] = value
        else:
            self.values.pop(name, None)
        content = self._from_concrete_inputs(name) if content is None else content
        if content is None:
            raise _not_static(obstacle.node, obstacle.reason)
        self.known[name] = np.array(content)

    def _trimmed(self, name: str, obstacle: _Obstacle | None) -> Any:
        value = self.values[name]
        if value.is_concrete:
            return value.trim()
        if isinstance(value, Uncut) or obstacle is None:
            raise _not_static(self.stages.graph.producers[name], "the size of its result depends on values")
        raise _not_static(obstacle.node, "it cannot take an input that is padded to a bound")

    def _from_concrete_inputs(self, name: str) -> np.ndarray | None:
        """Under an outer `jit` every stage gives tracers, even for what no traced input has a part in."""
        graph, given = self.stages.graph, {**self.weights, **self.inputs}
        tracers = {key: [x for x in jax.tree.leaves(given[key]) if _is_tracer(x)] for key in given}
        hidden = {key for key in given if tracers[key]}
        hidden_sizes = {key for key, x in given.items() if key in hidden and isinstance(x, PaddedTensor)}
        for node in graph.nodes:
            drawn = node.op.random or any(n.op.random for g in node.subgraphs.values() for n in g.walk())
            read = node.reads if node.subgraphs else content_inputs(node)
            inherits = not hidden_sizes.isdisjoint(node.reads)
            if drawn or inherits or not hidden.isdisjoint(read):
                hidden.update(filter(None, node.outputs))
                if inherits or node.subgraphs or node.op.pads or node.bound is not None:
                    hidden_sizes.update(filter(None, node.outputs))
        if name in hidden or any(is_symbolic(*x.shape) for leaves in tracers.values() for x in leaves):
            return None
        part = self.stages.part(name, lambda: prune(Graph(graph.inputs, graph.nodes, (name,))))
        with jax.core.eval_context():
            inputs, weights = jax.tree.map(_stand_in, (dict(self.inputs), dict(self.weights)))
            return concrete(part.run(inputs, weights, None if self.rng is None else jax.random.key(0))[0])

    def _run_on_host(self, obstacle: _Obstacle) -> Node:
        node, stages = obstacle.node, self.stages
        for name in node.reads:
            if isinstance(self.values.get(name), PaddedTensor):
                self.values[name] = self._trimmed(name, obstacle)
        interpreter = Interpreter(stages.settings, stages.static.required, self.rng, self._drive)
        while True:
            tables = _together(self.values, self.known), self.weights, stages.constants
            values = {name: next(table[name] for table in tables if name in table) for name in node.reads}
            try:
                with onnx_semantics(stages.settings):
                    outputs = interpreter.apply(node, values)
                break
            except Blocked as blocked:
                if blocked.wanted is None:
                    raise _not_static(node, blocked.reason) from None
                self._fetch(blocked.wanted, _Obstacle(node, blocked.reason, blocked.wanted))
        self.values |= {
            k: _settled(x) if isinstance(x, PaddedTensor | Wide) else untagged(x) for k, x in outputs.items()
        }
        return node

    def _drive(self, graph: Graph, values: dict[str, Any], rng: Any) -> list[Any]:
        """One run of a subgraph whose node is on the host."""
        given = {name: untagged(x) if isinstance(x, Pinned) else x for name, x in values.items()}
        given = {name: x for name, x in given.items() if name not in self.stages.constants}
        body = self.stages.part(graph, lambda: Graph(tuple(given), graph.nodes, graph.outputs))
        # Under an outer jit the loop is unrolled, and only what goes in static comes back so.
        fixed = (
            name for name, x in given.items() if _is_key(x) and (name in self.known or self._is_staged_out)
        )
        known = _Known({name: given[name] for name in fixed} | body.hosted(given))
        # A sequence that grows would make every iteration a new program.
        return _Run(body, given, {}, rng).finish(known, lambda x: isinstance(x, tuple) or is_host_only(x))


def _is_key(value: Any) -> bool:
    return is_static(value) and not is_host_only(value)


def _stays_on_host(value: Any) -> bool:
    return (isinstance(value, tuple) and len(value) > _LONGEST_TRACED_SEQUENCE) or is_host_only(value)


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _stand_in(value: Any) -> Any:
    """Zeros for a tracer of which only the shape is read."""
    return np.zeros(value.shape, value.dtype) if _is_tracer(value) else value


def _together(values: Mapping[str, Any], known: _Known) -> dict[str, Any]:
    return {**values, **{name: Pinned(values[name], x) if name in values else x for name, x in known.items()}}


def _as_hosted(value: Any) -> Any:
    visible = isinstance(value, jax.Array) and not _is_tracer(value) and value.is_fully_addressable
    if not (visible or _is_key(value)):
        return value
    small = value.size <= _LARGEST_HOSTED_INPUT
    return np.asarray(value) if small else jax.ShapeDtypeStruct(value.shape, value.dtype)


def _is_readable(node: Node, index: int, values: Mapping[str, Any]) -> bool:
    name = node.inputs[index]
    if name and node.op.parameter(index).role is Role.SHAPED:
        return hasattr(values.get(name), "shape") and not isinstance(values[name], PaddedTensor)
    return not name or is_static(values.get(name))


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    if not is_static(value):
        return value
    return traced(value) if value.dtype == object else narrowed(value)


def _returnable(value: Any) -> Any:
    if isinstance(value, PaddedTensor):
        return value.cleared()
    return value if isinstance(value, Wide) else traced(untagged(value))


def _settled(value: Any) -> Any:
    """Where a true int64 result is concrete, its content says whether narrowing loses anything."""
    if not isinstance(value, Wide):
        return value
    content = concrete(value.array)
    return value.plain() if content is None else content


def _not_static(node: Node, reason: str) -> NotStatic:
    advice = "Call the model outside jit and vmap, or close over the inputs that decide this."
    if node.op.host or _HOST_ONLY in reason:
        advice += " Or leave its result out with compile(..., outputs=), naming the tensors before it."
    elif node.op.bounded and node.bound is None:
        advice += f" To keep it traceable, give an upper bound: compile(..., bounds={{{node.name!r}: n}})."
    else:
        advice += " With compile(..., bounds=), value-dependent sizes stay traceable through most operators."
    return NotStatic(f"{node.label} cannot be traced under this JAX transformation: {reason}. {advice}")
