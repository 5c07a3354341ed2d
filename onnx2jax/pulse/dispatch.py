"""Walks a graph for one step, and finds each node's rule. A node that has none is refused."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from onnx2jax.core.call import Call
from onnx2jax.core.graph import Graph, Node
from onnx2jax.core.registry import INTERNAL, MICROSOFT, ML, find
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidModel, NotStreamable, listed
from onnx2jax.pulse.framewise import Axes, per_frame
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Sizes, Timed, depends_on_time
from onnx2jax.pulse.timeline import Misfit
from onnx2jax.runtime.interpreter import Blocked, blaming, scope_name
from onnx2jax.runtime.tags import propagate

Function = TypeVar("Function", bound=Callable[..., Any])

ELEMENTWISE, SHAPE_ARITHMETIC = "any elementwise operator", "any operator on sizes"
REPEATED_EDGES = "a Concat of a sequence and copies of its first or last frame"
USES_LENGTH = "it computes with the total length, which is not known until the stream ends"

_AXES: dict[str, Callable[[Call], Axes]] = {}
_GUARDS: dict[str, Callable[[Step, Call], Call]] = {}
_RULES: dict[str, Callable[[Step, Call], Any]] = {}


def _registrar(table: dict[str, Any]) -> Callable[..., Callable[[Function], Function]]:
    def register(*names: str) -> Callable[[Function], Function]:
        def decorate(function: Function) -> Function:
            table.update(dict.fromkeys(names, function))
            return function

        return decorate

    return register


axes_of = _registrar(_AXES)
"""Registers `(call) -> Axes`. Where time is on an axis that those keep, the operator runs per frame."""

guard = _registrar(_GUARDS)
"""Registers `(step, call) -> call`, which gets the inputs of a per-frame operator ready."""

rule = _registrar(_RULES)
"""Registers `(step, call) -> outputs`, for any other use of time."""


def mixing(*names: str, margins: bool = False) -> Callable[[Function], Function]:
    """Registers `(step, call, x: Signal) -> outputs`, for an operator that mixes its first input's frames.

    With `margins`, the rule reads `x` through `Step.slide` alone.
    """

    def decorate(function: Function) -> Function:
        def apply(step: Step, call: Call) -> Any:
            x, *others = call.args
            if not isinstance(x, Timed) or any(isinstance(other, Timed) for other in others):
                raise NotStreamable("only its first input may have a time axis")
            return function(step, call, x if margins and getattr(x, "margins", None) else unmerged(step, x))

        rule(*names)(apply)
        return function

    return decorate


def unmerged(step: Step, x: Timed) -> Signal:
    x = step.as_signal(x)
    if x.outer > 1:
        raise NotStreamable("it works along an axis in which time is merged with an axis before it")
    return x


def setting(call: Call, name: str) -> Any:
    """An attribute or static input, with the operator's default."""
    given = (x for parameter, x in zip(call.op.inputs, call.args, strict=False) if parameter.name == name)
    if isinstance(next(given, None), Sizes):
        raise NotStreamable(f"its {name} depends on the total length")
    return call.get(name, (call.op.function.__kwdefaults__ or {}).get(name))


def apply(step: Step, call: Call) -> list[Any]:
    """The outputs of one operator in this step."""
    bodies = [x for x in call.attributes.values() if isinstance(x, Body)]
    inputs = [*call.args, *(x for body in bodies for x in body.captured.values())]
    if not any(map(depends_on_time, inputs)):
        outputs = propagate(_plain(step, call))
        step.remember(call, outputs)
        return outputs
    running = next((x for x in inputs if isinstance(x, Running)), None)
    if running is not None and all(isinstance(x, Running) or not depends_on_time(x) for x in inputs):
        outputs = propagate(_plain(step, call))
        return [
            y if y is None or is_static(y) else Running(y, running.source, _edge(call, y)) for y in outputs
        ]
    given = [x for x in call.args if isinstance(x, Running)]
    if given and call.op.name == "Concat" and all(x.edge for x in given):
        return [_RULES[REPEATED_EDGES](step, call)]
    if running is not None and (given or not bodies):
        raise NotStreamable(f"it needs the result of {running.source}, which needs the whole sequence")
    outputs = _timed(step, call, any(isinstance(x, Sizes) for x in call.args))
    return outputs if isinstance(outputs, list) else [outputs]


def _edge(call: Call, y: Any) -> tuple[Signal, int] | None:
    """The frame that a running value still repeats after this operator."""
    repeated = call.args if call.op.name == "Concat" else call.args[:1]
    edges = {getattr(x, "edge", None) for x in repeated}
    if call.op.name not in ("Concat", "Expand", "Tile") or len(edges) > 1 or (edge := edges.pop()) is None:
        return None
    x = edge[0]
    return edge if y.ndim == x.ndim and not np.delete(np.subtract(y.shape, x.shape), x.axis).any() else None


def _timed(step: Step, call: Call, has_sizes: bool) -> Any:
    name = call.op.name if call.op.domain in ("", ML, MICROSOFT, INTERNAL) else ""
    has_frames = any(isinstance(x, Timed | tuple) and depends_on_time(x) for x in call.args)
    axes = _AXES.get(name, _AXES[ELEMENTWISE] if call.op.elementwise and not call.op.random else None)
    if axes and has_frames and not has_sizes and (labels := axes(call)).keep_time(call):
        return per_frame(step, _GUARDS[name](step, call) if name in _GUARDS else call, labels)
    if name in _RULES and (outputs := _RULES[name](step, call)) is not None:
        return outputs
    if has_sizes:
        if has_frames or not call.op.foldable:
            raise NotStreamable(USES_LENGTH)
        return _RULES[SHAPE_ARITHMETIC](step, call)
    if axes is None:
        raise NotStreamable("there is no rule to stream this operator")
    raise NotStreamable("it works across the time axis, so each result needs the whole sequence")


def _plain(step: Step, call: Call) -> Call:
    """The call as the interpreter would make it, with running values as they stand."""
    attributes = {k: x.plain() if isinstance(x, Body) else x for k, x in call.attributes.items()}
    return replace(call, args=list(map(_current, call.args)), attributes=attributes)


def _current(value: Any) -> Any:
    return value.value if isinstance(value, Running) else value


def op(step: Step, like: Call, name: str, *args: Any, **attributes: Any) -> Any:
    """The result of another operator, for a rule that is put together from others."""
    operator = find(name)
    assert operator is not None, name
    return apply(step, Call(operator, args, attributes, replace(like.ctx, outputs=("y",))))[0]


@dataclass(frozen=True)
class Body:
    """A subgraph, as a rule gets it. Calling it streams it."""

    step: Step
    node: Node
    name: str
    captured: Mapping[str, Any]

    @property
    def graph(self) -> Graph:
        return self.node.subgraphs[self.name]

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise InvalidModel(f"its subgraph has {len(self.graph.inputs)} inputs, but needs {len(inputs)}")
        values = {**self.captured, **dict(zip(self.graph.inputs, inputs, strict=True))}
        for node in self.graph.nodes:
            values |= run_node(self.step, node, values)
        return [values[name] for name in self.graph.outputs]

    def plain(self) -> Any:
        values = {name: _current(x) for name, x in self.captured.items()}
        return self.step.interpreter.bind(self.node.replace(inputs=()), values).attributes[self.name]


def run_node(step: Step, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
    call = step.interpreter.bind(node, values)
    bodies = {
        name: Body(step, node, name, {captured: values[captured] for captured in graph.captures})
        for name, graph in node.subgraphs.items()
    }
    step.node = node.name
    with _refusing(node), blaming(node, call.args), jax.named_scope(scope_name(node)):
        node.op.check_inputs(call.args)
        outputs = apply(step, replace(call, attributes={**call.attributes, **bodies}))
        if any(node.outputs[len(outputs) :]):
            raise NotStreamable("there is no rule to stream all of its outputs")
    return {name: y for name, y in zip(node.outputs, outputs, strict=False) if name}


def run_graph(step: Step, graph: Graph, values: dict[str, Any], cuttable: Callable[[str], bool]) -> list[Any]:
    """The outputs of the main graph. A refusal gains advice on where to cut."""
    for index, node in enumerate(graph.nodes):
        try:
            values |= run_node(step, node, values)
        except NotStreamable as refusal:
            refusal.nodes_passed = index  # type: ignore[attr-defined]
            if not isinstance(refusal, Misfit):
                before = [name for name in _signals_before(graph, node, values) if cuttable(name)]
                after = [name for name in node.outputs if cuttable(name) and name not in graph.outputs]
                refusal.args = (f"{refusal}. {_cuts(before, after)}",)
            raise
    return [values[name] for name in graph.outputs]


def _signals_before(graph: Graph, node: Node, values: Mapping[str, Any]) -> list[str]:
    """The nearest tensors behind a node that could be a stream's outputs."""
    found, pending = {}, list(node.reads)
    while pending:
        x = values[name := pending.pop(0)]
        if name not in found and name in graph.producers and isinstance(x, Timed | Running):
            found[name] = isinstance(x, Signal) and x.outer == 1
            pending += () if found[name] else graph.producers[name].reads
    return [name for name in found if found[name]]


def _cuts(before: list[str], after: list[str]) -> str:
    ways = [f"outputs=[{listed(before)}] to stream what comes before it"] if before else []
    ways += [f"inputs=[{listed(after)}] to stream what comes after it"] if after else []
    if not ways:
        return "No cut with inputs= or outputs= leaves anything on its path to stream."
    return f"Cut the graph with compile(): {', or '.join(ways)}."


@contextlib.contextmanager
def _refusing(node: Node) -> Iterator[None]:
    try:
        yield
    except Blocked as blocked:
        raise NotStreamable(f"{blocked.node.label} cannot stream: {blocked.reason}") from None
    except NotStreamable as refusal:
        refusal.args = (f"{node.label} cannot stream: {refusal}",)
        raise
