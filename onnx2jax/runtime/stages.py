"""Traces a graph as jitted stages, with the host in between where a shape depends on computed values.

Most graphs are one stage. A stage traces every node that it can; the cuts are wherever tracing was
blocked. `runtime.programs` remembers each stage by its input shapes and by the static values that it saw,
so a new value never meets an old program.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Graph, Node, Settings, Value
from onnx2jax.core.checks import Checks, enforce
from onnx2jax.core.padded import CannotPad, Measured, PaddedTensor, Uncut, sizes_in
from onnx2jax.core.sizes import Size, Variable, variables_of
from onnx2jax.core.tagged import Permuted, Pinned, Wide, untagged
from onnx2jax.core.values import Key, Weights, is_host_only, traced
from onnx2jax.kernels.products import is_on_mesh
from onnx2jax.ops.internal import patch
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.runtime.buckets import Buckets
from onnx2jax.runtime.interpreter import Blocked, Interpreter, onnx_semantics
from onnx2jax.runtime.known import Known, can_be_known, hosted_values
from onnx2jax.runtime.patches import apply_patch
from onnx2jax.runtime.programs import Programs, Results, Traced, checked
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.request import Formulas, Request, Twins


class Stages:
    """The jitted stages of a graph, which `runtime.host` runs."""

    def __init__(
        self, graph: Graph, constants: Mapping[str, np.ndarray], settings: Settings, buckets: Buckets | None
    ) -> None:
        self.graph, self.constants, self.settings, self._buckets = graph, constants, settings, buckets
        self.static = find_static(graph, constants)
        self._programs: dict[tuple[Node, ...] | None, Programs] = {}
        self._parts: dict[Hashable, Stages] = {}

    def hosted(self, inputs: Mapping[str, object]) -> Known:
        return hosted_values(self.static, self.constants, self.settings, inputs)

    def programs(self, pending: tuple[Node, ...] | None) -> Programs:
        """Those of the stage that starts with these nodes left to run. None stands for all nodes."""
        if (found := self._programs.get(pending)) is not None:
            return found
        nodes = self.graph.nodes if pending is None else pending
        return self._programs.setdefault(pending, Programs(nodes, partial(self._trace, nodes), self._buckets))

    def run_once(
        self,
        pending: tuple[Node, ...] | None,
        request: Request,
        held: Weights,
        weights: Weights,
        rng: Key | None,
    ) -> Results:
        """A stage whose program is not kept, so that it may close over the values in `held`."""
        nodes = self.graph.nodes if pending is None else pending

        def stage(arguments: Weights, weights: Weights, rng: Key | None) -> Traced:
            return self._trace(
                nodes, request.known, request.twins, None, {**arguments, **held}, None, weights, rng
            )

        return checked(*jax.jit(stage)(request.arguments, weights, rng))

    def part(self, key: Hashable, make: Callable[[], Graph]) -> "Stages":
        """The stages of a subgraph, of the nodes behind one value, or of another form of the graph."""
        if key not in self._parts:
            self._parts.setdefault(key, Stages(make(), self.constants, self.settings, self._buckets))
        return self._parts[key]

    def _trace(
        self,
        nodes: Sequence[Node],
        static: Known,
        twins: Twins,
        formulas: Formulas | None,
        arguments: dict[str, Any],
        sizes: Array | None,
        weights: Weights,
        rng: Key | None,
    ) -> Traced:
        """Traces each of the nodes that it can."""
        arguments, known, variables = _with_shared_sizes(arguments, twins), dict[str, Any](static), []
        if formulas is not None and sizes is not None:
            variables = formulas.variables(sizes)
            arguments, known = formulas.tagged(variables, arguments, known)
        stage = _Stage(Checks(is_bucketed=formulas is not None), known, variables)
        values = ChainMap(stage.fresh, {**self.constants, **weights, **together(arguments, known)})
        interpreter = Interpreter(self.settings, self.static.required, rng, checks=stage.checks)
        try:
            with onnx_semantics(self.settings):
                for node in nodes:
                    stage.add(interpreter, node, values)
                return stage.finish(self.graph.outputs)
        finally:
            for variable in variables:  # the program keeps its formulas, but no tracer
                variable.value = None


@dataclass
class _Stage:
    """One stage while it is traced."""

    checks: Checks
    known: dict[str, Any]
    variables: list[Variable]
    fresh: dict[str, Any] = field(default_factory=dict)
    left: list[Node] = field(default_factory=list)
    obstacles: list[Blocked] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)
    assumed: list[tuple[Size, bool, str]] = field(default_factory=list)

    def add(self, interpreter: Interpreter, node: Node, values: Mapping[str, object]) -> None:
        if all(name in self.known for name in node.outputs if name):
            return
        try:
            if self.waiting.isdisjoint(node.reads):
                if not all(name in values for name in node.reads):
                    raise Blocked(node, "it works on values that only the host holds")
                results = (apply_patch if node.is_a(patch) else interpreter.apply)(node, values)
                self.fresh |= {k: x for k, x in results.items() if k not in self.known}
                return
        except Blocked as blocked:
            wanted = values.get(blocked.wanted or "")
            if isinstance(wanted, Measured) and wanted.is_hosted:  # the host would only give it again
                raise CannotPad(variables_of(sizes_in(wanted)), node.label) from None
            self.obstacles.append(Blocked(node, blocked.reason, blocked.wanted))
        finally:
            self._note_assumptions(node)
        self.left.append(node)
        self.waiting.update(filter(None, node.outputs))

    def _note_assumptions(self, node: Node) -> None:
        if self.variables and (assumptions := self.variables[0].assumptions):
            new = itertools.islice(assumptions.settled.items(), len(self.assumed), None)
            self.assumed += [(condition, truth, node.label) for condition, truth in new]

    def finish(self, outputs: Sequence[str]) -> Traced:
        read = dict.fromkeys(name for node in self.left for name in node.reads)
        live = read | dict.fromkeys(outputs)
        results = {name: self.fresh[name] for name in live if name in self.fresh}
        still_read = {name: x for name, x in (self.known | results).items() if name in live}
        known = Known({name: x for name, x in still_read.items() if can_be_known(x)})
        measured = {name: x for name, x in still_read.items() if isinstance(x, Measured) and x.is_hosted}
        held = {name: x for name, x in results.items() if is_host_only(x)}
        on_host = {*known, *measured, *held}
        computed = {
            name: _returnable(x, name in outputs) for name, x in results.items() if name not in on_host
        }
        flags = jnp.stack(self.checks.flags) if self.checks.flags else None
        if flags is not None and jax.sharding.get_abstract_mesh().manual_axes:
            # An eager `shard_map` would run the check as a program of its own, for which no result waits.
            enforce(flags, self.checks.messages)
            flags = None
        found = known, measured, held, frozenset(read), tuple(self.checks.messages), tuple(self.assumed)
        return computed, flags, Progress(tuple(self.left), tuple(self.obstacles), *found)


def _with_shared_sizes(arguments: dict[str, Any], twins: Twins) -> dict[str, Any]:
    """`jax.jit` makes two tracers of a size that it is given twice, which would not be provably equal."""
    arguments = dict(arguments)
    for (name, axis), (other, other_axis) in twins:
        shape = list(arguments[name].shape)
        shape[axis] = arguments[other].shape[other_axis]
        arguments[name] = type(arguments[name])(arguments[name].array, shape)
    return arguments


def together(values: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Value]:
    """One table of both. A value that is in both is pinned."""
    return {**values, **{name: Pinned(values[name], x) if name in values else x for name, x in known.items()}}


def _returnable(value: Value, is_output: bool) -> Value:
    if isinstance(value, tuple):
        return tuple(_returnable(x, is_output) for x in value)
    if isinstance(value, Permuted) and not is_on_mesh(value.array):  # merging a split axis would gather it
        value = value.as_result()
    if not isinstance(value, PaddedTensor):
        return value if isinstance(value, Wide) else traced(untagged(value))
    if is_output:
        for size in sizes_in(value):
            hosted = [variable for variable in size.variables if variable.assumptions is not None]
            if hosted and not size.is_hosted:  # the bucket would show in the length of a `Padded`
                raise CannotPad(hosted, "an output whose size depends on values")
        if any(variable.is_hidden for variable in variables_of(value.shape)):
            value = Uncut(value.array, value.shape)
    return value.cleared()
