"""Walks a graph for one step, and finds each node's rule. A node that has none is refused."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from onnx2jax.core import Call, Graph, Node, Subgraph, Value
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, axes_of
from onnx2jax.core.registry import BY_FUNCTION, keyed_by_function
from onnx2jax.core.tagged import Permuted, Tensor, Wide
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidModel, NotStreamable, listed
from onnx2jax.ops.tensor import shape
from onnx2jax.pulse import due, timed
from onnx2jax.pulse.framewise import per_frame
from onnx2jax.pulse.generic import size_arithmetic, summary, within_domain
from onnx2jax.pulse.moves import following_moves
from onnx2jax.pulse.refusals import BAKED, Misfit, across_time, reworded
from onnx2jax.pulse.step import Step, computed_on_host
from onnx2jax.pulse.timed import (
    Pending,
    Readable,
    Running,
    Signal,
    Sizes,
    StreamValue,
    Timed,
    depends_on_time,
)
from onnx2jax.runtime.interpreter import Blocked, blaming, scope_name
from onnx2jax.runtime.tags import propagate

Rule = TypeVar("Rule", bound=Callable[..., object])

RULES: dict[Callable[..., object], list[Callable[[Step, Call], object]]] = {}
_WITH_RUNNING: dict[Callable[..., object], Callable[[Step, Call], object]] = {}
with_running = keyed_by_function(_WITH_RUNNING)
"""Registers `(step, call) -> outputs` for inputs that are `Running`, beside others that depend on time."""
_READERS: dict[Callable[..., object], Callable[..., object]] = {}
reading = keyed_by_function(_READERS)
"""Registers `(step, call, x) -> outputs` for any operator with an input of this kind of `Pending`."""
_CHECKS: dict[Callable[..., object], Callable[[Step, Call], None]] = {}
before_frames = keyed_by_function(_CHECKS)
"""Registers `(step, call)` to run before the operators work frame by frame."""


def rule(*operators: Callable[..., object]) -> Callable[[Rule], Rule]:
    """Registers `(step, call) -> outputs` for the uses of time that the operators' axes do not keep.

    A rule gives None for a use that is not its own, and the operator's next rule is tried.
    """

    def decorate(function: Rule) -> Rule:
        for operator in operators:
            RULES.setdefault(operator, []).append(function)
        return function

    return decorate


def mixing(*operators: Callable[..., object], margins: bool = False) -> Callable[[Rule], Rule]:
    """Registers `(step, call, x: Signal) -> outputs`, for an operator that mixes its first input's frames.

    With `margins`, the rule reads `x` through `Step.slide` alone.
    """

    def decorate(function: Rule) -> Rule:
        @rule(*operators)
        def apply(step: Step, call: Call) -> object:
            x, *others = call.args
            if not isinstance(x, Timed) or any(isinstance(other, Timed) for other in others):
                raise NotStreamable("there is no rule for a time axis in any input but its first")
            return function(step, call, x if margins and getattr(x, "margins", None) else step.unmerged(x))

        return function

    return decorate


def apply(step: Step, call: Call) -> list[Any]:
    """The outputs of one operator in this step."""
    bodies = [x for x in call.attributes.values() if isinstance(x, Body)]
    inputs = [*call.args, *(x for body in bodies for x in body.captured.values())]
    running = [x for x in inputs if isinstance(x, Running)]
    if len(running) == sum(map(depends_on_time, inputs)):
        outputs = propagate(_plain(call))
        if running:
            return [_running(call, running, index, y) for index, y in enumerate(outputs)]
        from_weights = not bodies and any(isinstance(x, Readable) for x in inputs)
        return [_readable(step, call, index, y) if from_weights else y for index, y in enumerate(outputs)]
    if pending := next((x for x in call.args if isinstance(x, Pending)), None):
        if (results := _READERS[type(pending)](step, call, pending)) is None:
            raise pending.refusal
    elif any(isinstance(x, Running) for x in call.args):  # a captured one is left to the nodes that read it
        results = _beside_running(step, call)
    else:
        results = following_moves(step, call, _along_time)
    return results if isinstance(results, list) else [results]


def _readable(step: Step, call: Call, index: int, y: Any) -> Value:
    def content() -> np.ndarray | None:
        args = [step.content(x, {}) for x in call.args]
        return computed_on_host(call.args, args, lambda: replace(call, args=args, must_fold=True)()[index])

    is_tensor = isinstance(y, jax.Array | Permuted | Wide)
    return Readable(y, functools.cache(content)) if is_tensor else y


def _running(call: Call, inputs: list[Running], index: int, y: Tensor | None) -> Tensor | Running | None:
    if y is None or is_static(y):
        return y
    source = max(inputs, key=due.awaits_end).source
    return Running(y, source, _edge(call, y), due.of_result(call, _plain(call), inputs, index, y))


def _beside_running(step: Step, call: Call) -> object:
    """The sequence can wait for a value that follows from its first frames."""
    own = _WITH_RUNNING.get(call.op.function)
    if own and (outputs := own(step, call)) is not None:
        return outputs
    running = [x for x in call.args if isinstance(x, Running)]
    plain = replace(call, args=[x.array if isinstance(x, Running) else x for x in call.args])
    if any(isinstance(x, Sizes) for x in call.args) and not _time_places(call):
        raise NotStreamable(f"there is no rule to combine the result of {running[0].source} with the length")
    if _time_places(call):
        due.require_early(running)
    if not _keeps_time(plain, _axes(plain)):
        raise NotStreamable(f"there is no rule for this use of the result of {running[0].source}")
    args = [due.waiting(step, x, running) if isinstance(x, Timed) else x for x in plain.args]
    return _along_time(step, replace(plain, args=args))


def _edge(call: Call, y: Tensor) -> tuple[Signal, int] | None:
    """The frame that a running value still repeats after this operator."""
    if call.op.function not in (shape.concat, shape.expand, shape.tile):
        return None
    repeated = call.args if call.op.function is shape.concat else call.args[:1]
    edge, *others = {getattr(x, "edge", None) for x in repeated}
    if edge is None or others or y.ndim != (x := edge[0]).ndim:
        return None
    return edge if y.shape == timed.resized(x.shape, x.axis, y.shape[x.axis]) else None


def _along_time(step: Step, call: Call) -> object:
    """Frame by frame if the operator keeps the time axes; else by its rule; else by its traits."""
    function, monoid, x = call.op.function, call.op.monoid, next(iter(call.args), None)
    if function is shape.identity:
        return x
    if isinstance(x, Sizes) and call.op.parameter(0).name in call.op.moves:
        return size_arithmetic(step, call)
    axes = _axes(call)
    if axes and _keeps_time(call, axes):
        if function in _CHECKS:
            _CHECKS[function](step, call)
        return per_frame(step, within_domain(step, call), axes)
    for own in RULES.get(function, ()):
        if (outputs := own(step, call)) is not None:
            return outputs
    if any(isinstance(x, Sizes) for x in call.args):
        return size_arithmetic(step, call)
    places = _time_places(call)
    reduces = axes and len(places) == 1 and axes.of_input(*places[0]) not in axes.outputs[0]
    if reduces and monoid and isinstance(x, Timed) and (is_float(x.dtype) or not call.op.divides):
        return summary(step, call, step.unmerged(x), monoid)
    raise across_time(call.op, in_first_input=isinstance(x, Timed))


def _time_places(call: Call) -> list[tuple[int, int]]:
    return [(index, axis) for index, x in enumerate(call.args) for axis in timed.time_axes(x)]


def _axes(call: Call) -> Axes | None:
    has_sizes = any(isinstance(x, Sizes) for x in call.args)
    return axes_of(call) if _time_places(call) and not has_sizes else None


def _keeps_time(call: Call, axes: Axes | None) -> bool:
    return axes is not None and all(axes.keeps(axes.of_input(*place)) for place in _time_places(call))


def _plain(call: Call) -> Call:
    """The call as the interpreter would make it, with running values as they stand."""
    attributes = {k: x.plain() if isinstance(x, Body) else x for k, x in call.attributes.items()}
    return replace(call, args=list(map(timed.unwrapped, call.args)), attributes=attributes)


def op(step: Step, like: Call, function: Callable[..., object], *args: object, **attributes: object) -> Any:
    """The result of another operator, for a rule that is put together from others."""
    ctx = replace(like.ctx, outputs=("y",), widens=False, carried=False)
    return apply(step, Call(BY_FUNCTION[function], args, attributes, ctx))[0]


def on_other_axes(step: Step, call: Call, x: timed.StreamTensor, *others: object, **changed: object) -> Any:
    """The operator with arguments that leave the time axes of its first input alone."""
    call = replace(call, args=[x, *others], attributes={**call.attributes, **changed})
    unchanged = Axes([range(x.ndim)], [range(x.ndim)])
    return (per_frame(step, call, unchanged) if isinstance(x, Timed) else apply(step, call))[0]


@dataclass(frozen=True)
class Body:
    """A subgraph, as a rule gets it. Calling it streams it."""

    step: Step
    node: Node
    name: str
    captured: Mapping[str, StreamValue]

    @property
    def graph(self) -> Graph:
        return self.node.subgraphs[self.name]

    def __call__(self, *inputs: StreamValue) -> list[StreamValue]:
        if len(inputs) != len(self.graph.inputs):
            raise InvalidModel(f"its subgraph has {len(self.graph.inputs)} inputs, but needs {len(inputs)}")
        values = {**self.captured, **dict(zip(self.graph.inputs, inputs, strict=True))}
        for node in self.graph.nodes:
            values |= run_node(self.step, node, values)
        return [values[name] for name in self.graph.outputs]

    def plain(self) -> Subgraph:
        values = {name: timed.unwrapped(x) for name, x in self.captured.items()}
        return self.step.interpreter.bind(self.node.replace(inputs=()), values).attributes[self.name]


def run_node(step: Step, node: Node, values: Mapping[str, Any]) -> dict[str, StreamValue]:
    call = step.interpreter.bind(node, values)
    bodies = {
        name: Body(step, node, name, {captured: values[captured] for captured in graph.captures})
        for name, graph in node.subgraphs.items()
    }
    outer, step.node = step.node, node.name
    try:
        with blaming(node, call.args), jax.named_scope(scope_name(node)):
            node.op.check_inputs(call.args)
            outputs = apply(step, replace(call, attributes={**call.attributes, **bodies}))
        if any(node.outputs[len(outputs) :]):
            raise NotStreamable("there is no rule to stream all of its outputs")
    except Blocked as blocked:
        raise NotStreamable(f"{blocked.node.label} cannot stream: {blocked.reason}") from None
    except NotStreamable as refusal:
        raise reworded(refusal, f"{node.label} cannot stream: {refusal}") from None
    step.node = outer  # tuning moves nodes out of a body, so a key must not depend on which ran last
    return {name: y for name, y in zip(node.outputs, outputs, strict=False) if name}


def run_graph(step: Step, graph: Graph, values: dict[str, Any], cuttable: Container[str]) -> list[object]:
    """The outputs of the main graph. A refusal gains advice on where to cut."""
    for index, node in enumerate(graph.nodes):
        try:
            values |= run_node(step, node, values)
            for name in filter(graph.outputs.__contains__, node.outputs):
                _require_output(node, values[name])
        except NotStreamable as refusal:
            before = [name for name in _signals_before(graph, node, values) if name in cuttable]
            after = [name for name in node.outputs if name in cuttable and name not in graph.outputs]
            message = str(refusal) if isinstance(refusal, Misfit) else f"{refusal}. {_cuts(before, after)}"
            raise reworded(refusal, message, index) from None
    return [values[name] for name in graph.outputs]


def _require_output(node: Node, y: object) -> None:
    if isinstance(y, Pending):
        raise reworded(y.refusal, f"{node.label} cannot stream: {y.refusal}")
    if isinstance(y, Running) and y.due and y.due.baked:
        raise NotStreamable(f"{y.due.baked} cannot stream: {BAKED}")


def _signals_before(graph: Graph, node: Node, values: Mapping[str, object]) -> list[str]:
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
