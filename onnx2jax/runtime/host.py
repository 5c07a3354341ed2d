"""Drives the stages of one call, and does on the host whatever blocks the next."""

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from onnx2jax.core import Array, Graph, Node, Value, values
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.padded import PaddedTensor, Uncut, padded_in
from onnx2jax.core.tagged import Pinned, Wide, untagged
from onnx2jax.core.values import Key, Weights, concrete, is_host_only, is_static, is_top_level, is_tracer
from onnx2jax.errors import InvalidInput, NotStatic
from onnx2jax.ops.internal import patch
from onnx2jax.passes.analysis.static import content_inputs
from onnx2jax.passes.prepare.bounds import padded_to_the_most, provable_bounds
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.passes.prepare.taps import FUNCTIONS
from onnx2jax.runtime.interpreter import Blocked, Interpreter, onnx_semantics
from onnx2jax.runtime.known import Known, can_be_known
from onnx2jax.runtime.patches import Patches, apply_patch
from onnx2jax.runtime.programs import Results
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.stages import Stages, together

_HOST_ONLY = "XLA cannot hold"
_LONGEST_TRACED_SEQUENCE = 256  # each item is an argument of the program


def run_stages(
    stages: Stages,
    inputs: Mapping[str, Value],
    weights: Weights,
    rng: Key | None = None,
    begun: tuple[Known, Results] | None = None,
) -> list[Value]:
    """`begun` has what the first stage knew and gave, if it has run already."""

    def run(own: Stages) -> list[Value]:
        return _Run(own, inputs, weights, rng, own.hosted(inputs)).finish(_stays_on_host)

    try:
        if begun is not None:
            return _Run(stages, inputs, weights, rng, begun[0]).finish(_stays_on_host, begun[1])
        return run(stages)
    except NotStatic:
        # Where no stage can end, a result is padded to the most that it can hold, if no output shows that.
        hidden = frozenset(_depending_on(stages.graph, _with_tracers({**weights, **inputs})))
        if nodes := provable_bounds(stages.graph, hidden):
            padded = stages.part(nodes, lambda: padded_to_the_most(stages.graph, nodes))
            with contextlib.suppress(NotStatic):
                results = run(padded)
                # A size that leaves a branch or a stage no longer says where it came from.
                if not _has_padding(results) or _asks_for_padding(stages.graph, inputs):
                    return results
        raise
    except InvalidInput:
        # Padding that nobody asked for must not refuse what the graph accepts, such as a Concat's empty part.
        if any(node.pads for node in stages.graph.walk()):
            exact = stages.part(None, lambda: stages.graph.map_nodes(lambda node: node.replace(pads=False)))
            with contextlib.suppress(NotStatic):
                return run(exact)
        raise


def first_request(stages: Stages, inputs: Mapping[str, Value]) -> Request:
    run = _Run(stages, inputs, {}, None, stages.hosted(inputs))
    return run.request(run.values, _stays_on_host)


def _has_padding(values: Iterable[object]) -> bool:
    return any(any(padded_in(x)) for x in values)


def _asks_for_padding(graph: Graph, inputs: Mapping[str, object]) -> bool:
    return _has_padding(inputs.values()) or any(node.bound is not None for node in graph.walk())


class _Run:
    """One call: run a stage, clear what blocked it, and go on until no node is pending.

    A value is in `known` if stages are traced with its content, else in `values`. A float that is being
    differentiated can be in both.
    """

    def __init__(
        self, stages: Stages, inputs: Mapping[str, object], weights: Weights, rng: Key | None, known: Known
    ) -> None:
        self.stages, self.inputs, self.weights, self.rng, self.known = stages, inputs, weights, rng, known
        self.values: dict[str, Any] = {name: x for name, x in inputs.items() if name not in known}

    def request(self, read: Container[str], stays_on_host: Callable[[object], bool]) -> Request:
        arguments = {k: _as_argument(x) for k, x in self.values.items() if k in read and not stays_on_host(x)}
        return Request(self.known, arguments)

    def finish(self, stays_on_host: Callable[[object], bool], first: Results | None = None) -> list[Value]:
        pending: tuple[Node, ...] | None = None
        read: Container[str] = self.values
        while pending != ():
            computed, progress = first or self._run_stage(pending, self.request(read, stays_on_host))
            first = None
            self.values |= progress.held | {name: _settled(x) for name, x in computed.items()}
            self.known = Known(progress.known)  # a copy, since jit's cache keeps `progress`
            if pending := progress.pending:
                pending, read = self._resolve(progress), progress.read
                self.values = {
                    k: x for k, x in self.values.items() if k in read or k in self.stages.graph.outputs
                }
        return list(map(self._output, self.stages.graph.outputs))

    def _run_stage(self, pending: tuple[Node, ...] | None, request: Request) -> Results:
        if FUNCTIONS in self.values and self._patches_inside_stages:
            held = {name: x for name, x in self.values.items() if isinstance(x, Patches)}
            return self.stages.run_once(pending, request, held, self.weights, self.rng)
        return self.stages.programs(pending).run(request, self.weights, self.rng)

    def _output(self, name: str) -> Value:
        y = self._find(name, self.values, self.known)
        if _is_uncut(y):
            return self._trimmed(name, None)
        return y.cleared() if isinstance(y, PaddedTensor) and name in self.inputs else y

    @cached_property
    def _is_staged_out(self) -> bool:
        """Whether an outer `jit` or `vmap` hides the values that stages compute."""
        leaves = jax.tree.leaves([*self.inputs.values(), *self.weights.values()])
        return any(is_tracer(x) and is_tracer(jax.lax.stop_gradient(x)) for x in leaves)

    @cached_property
    def _patches_inside_stages(self) -> bool:
        """A traced true size loses its formula at the end of a stage, and the host cannot fetch it."""
        if is_top_level() or not (self._is_staged_out or is_tracer(jax.lax.neg(np.float32(0)))):
            return False
        graph = self.stages.graph
        return _asks_for_padding(graph, self.inputs) or any(node.pads for node in graph.walk())

    def _find(self, name: str, *first: Mapping[str, Any]) -> Value:
        return next(table[name] for table in (*first, self.weights, self.stages.constants) if name in table)

    def _resolve(self, progress: Progress) -> tuple[Node, ...]:
        """Clears a stage's obstacles on the host, and returns the nodes that are left."""
        for wanted, obstacle in {o.wanted: o for o in reversed(progress.obstacles) if o.wanted}.items():
            self._fetch(wanted, obstacle)
        obstacles = [obstacle for obstacle in progress.obstacles if not obstacle.node.is_a(patch)]
        for obstacle in obstacles:
            for name in obstacle.node.reads:
                if (padded := list(padded_in(self.values.get(name)))) and all(x.is_concrete for x in padded):
                    self.values[name] = self._trimmed(name, obstacle)
        done = {self._run_on_host(obstacle) for obstacle in obstacles if obstacle.wanted is None}
        if FUNCTIONS in self.values:
            done |= {node for node in progress.pending if node.is_a(patch) and self._patched(node)}
        return tuple(node for node in progress.pending if node not in done)

    def _patched(self, node: Node) -> bool:
        """Applies a patch if all that it reads is there, so that several in a row need no stage between."""
        tables = self.values, self.known, self.weights, self.stages.constants
        if not all(any(name in table for table in tables) for name in node.reads):
            return False
        for name in (name for name in node.reads if any(padded_in(self.values.get(name)))):
            if _is_uncut(self.values[name]) or not _asks_for_padding(self.stages.graph, self.inputs):
                self.values[name] = self._trimmed(name, None)
        read = {name: _settled(self._find(name, self.values, self.known)) for name in node.reads}
        for name, y in apply_patch(node, read).items():
            if node.input("size") and isinstance(y, Array) and not (is_tracer(y) or is_host_only(y)):
                self.known[name] = np.array(y)
            else:
                self.values[name] = y
        return True

    def _fetch(self, name: str, obstacle: Blocked) -> None:
        """Makes a value known, or trims it if it is padded."""
        if name in self.known:
            raise _not_static(obstacle.node, obstacle.reason)
        value: Any = self.values[name] if name in self.values else _settled(self.weights[name])
        if any(padded_in(value)):
            self.values[name] = self._trimmed(name, obstacle)
            return
        content = concrete(value)
        if content is not None and is_tracer(value) and is_float(value.dtype):
            self.values[name] = value  # its derivative goes on
        else:
            self.values.pop(name, None)
        content = self._from_concrete_inputs(name) if content is None else content
        if content is None:
            raise _not_static(obstacle.node, obstacle.reason)
        self.known[name] = np.array(content)

    def _trimmed(self, name: str, obstacle: Blocked | None) -> Value:
        value = self.values[name]
        if all(x.is_concrete for x in padded_in(value)):
            return tuple(map(_trimmed_item, value)) if isinstance(value, tuple) else value.trim()
        if _is_uncut(value) or obstacle is None:
            raise _not_static(self.stages.graph.producers[name], "the size of its result depends on values")
        raise _not_static(obstacle.node, "it cannot take an input that is padded to a bound")

    def _from_concrete_inputs(self, name: str) -> np.ndarray | None:
        """Under an outer `jit` every stage gives tracers, even for what no traced input has a part in."""
        graph, hidden = self.stages.graph, _with_tracers({**self.weights, **self.inputs})
        tracers = filter(is_tracer, jax.tree.leaves(hidden))
        if name in _depending_on(graph, hidden) or any(values.is_symbolic(*x.shape) for x in tracers):
            return None
        part = self.stages.part(name, lambda: prune(Graph(graph.inputs, graph.nodes, (name,))))
        with jax.core.eval_context():
            inputs, weights = jax.tree.map(_stand_in, (dict(self.inputs), dict(self.weights)))
            rng = None if self.rng is None else jax.random.key(0)
            return concrete(run_stages(part, inputs, weights, rng)[0])

    def _run_on_host(self, obstacle: Blocked) -> Node:
        node, stages = obstacle.node, self.stages
        for name in node.reads:
            if any(padded_in(self.values.get(name))):
                self.values[name] = self._trimmed(name, obstacle)
        interpreter = Interpreter(stages.settings, stages.static.required, self.rng, self._drive)
        while True:
            current = together(self.values, self.known)
            read = {name: self._find(name, current) for name in node.reads}
            try:
                with onnx_semantics(stages.settings):
                    outputs = interpreter.apply(node, read)
                break
            except Blocked as blocked:
                if blocked.wanted is None:
                    raise _not_static(node, blocked.reason) from None
                self._fetch(blocked.wanted, blocked)
        for name, y in outputs.items():
            self.values[name] = _settled(y) if isinstance(y, PaddedTensor | Wide) else untagged(y)
        return node

    def _drive(self, graph: Graph, inputs: dict[str, object], rng: Key | None) -> list[Value]:
        """One run of a subgraph whose node is on the host."""
        given = {name: x.array if isinstance(x, Pinned) else x for name, x in inputs.items()}
        given = {name: x for name, x in given.items() if name not in self.stages.constants}
        body = self.stages.part(graph, lambda: Graph(tuple(given), graph.nodes, graph.outputs))
        # Under an outer jit the loop is unrolled, and only what goes in static comes back so.
        static = {name: x for name, x in given.items() if can_be_known(x)}
        fixed = {name: x for name, x in static.items() if name in self.known or self._is_staged_out}
        run = _Run(body, given, {}, rng, Known(fixed | body.hosted(given)))
        # A sequence that grows would make every iteration a new program.
        return run.finish(lambda x: isinstance(x, tuple) or is_host_only(x))


def _is_uncut(value: object) -> bool:
    return any(isinstance(x, Uncut) for x in padded_in(value))


def _trimmed_item(x: Value) -> Value:
    return x.trim() if isinstance(x, PaddedTensor) else x


def _with_tracers(values: Mapping[str, object]) -> dict[str, object]:
    """A patch counts, since it may close over one."""
    return {
        name: x
        for name, x in values.items()
        if isinstance(x, Patches) or any(map(is_tracer, jax.tree.leaves(x)))
    }


def _depending_on(graph: Graph, inputs: Mapping[str, object]) -> set[str]:
    """The values that depend on a draw or on the content of `inputs`. The true size of one is content."""
    found = set(inputs)
    padded = {name for name, x in inputs.items() if isinstance(x, PaddedTensor)}
    for node in graph.nodes:
        draws = any(inner.op.random for inner in graph.with_nodes([node]).walk())
        reads_padded = not padded.isdisjoint(node.reads)
        read = node.reads if node.subgraphs else content_inputs(node)
        if draws or reads_padded or not found.isdisjoint(read):
            found.update(filter(None, node.outputs))
            if reads_padded or node.subgraphs or node.pads or node.bound is not None:
                padded.update(filter(None, node.outputs))
    return found


def _stays_on_host(value: object) -> bool:
    return (isinstance(value, tuple) and len(value) > _LONGEST_TRACED_SEQUENCE) or is_host_only(value)


def _stand_in(value: Array | Patches) -> Array | Patches:
    """Zeros for a tracer of which only the shape is read."""
    if isinstance(value, Patches):
        return value.unchanged()
    return np.zeros(value.shape, value.dtype) if is_tracer(value) else value


def _as_argument(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    if isinstance(value, PaddedTensor) and is_static(value.array):
        return type(value)(values.narrowed(value.array), value.true_shape)
    if not isinstance(value, np.ndarray):
        return value
    return values.traced(value) if value.dtype == object else values.narrowed(value)


def _settled(value: object) -> object:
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
