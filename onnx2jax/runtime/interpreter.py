"""Evaluates a graph while JAX traces it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax.core import Array, Call, Context, Graph, Node, Settings, Value
from onnx2jax.core.checks import Checks
from onnx2jax.core.derivatives import standard_promotion
from onnx2jax.core.padded import CannotPad, Measured, PaddedTensor
from onnx2jax.core.tagged import Pinned, Tagged
from onnx2jax.core.values import Failed, Key, NeedsHost, NeedsValue, Role
from onnx2jax.errors import Error, InvalidModel, NotStreamable
from onnx2jax.passes.analysis.static import content_inputs
from onnx2jax.runtime.blame import Located, is_located, located
from onnx2jax.runtime.tags import propagate

_MATMUL_PRECISION = {"float32": "highest", "tf32": "high", "bfloat16": "default", "float64": "highest"}


class Blocked(NeedsHost):
    """A node cannot be traced until the value `wanted` is concrete or, with none, cannot be at all."""

    def __init__(self, node: Node, reason: str, wanted: str | None = None) -> None:
        super().__init__(reason)
        self.node, self.wanted = node, wanted

    def __str__(self) -> str:
        return f"{self.node.label}: {self.reason}"


@dataclass(frozen=True)
class Interpreter:
    """`required` names the values that must fold whatever their size.

    `drive` is set when nodes run on the host, between stages; it then runs their subgraphs.
    """

    settings: Settings
    required: frozenset[str] = frozenset()
    rng: Key | None = None
    drive: Callable[[Graph, dict[str, object], Key | None], list[Value]] | None = None
    live: Array | None = None
    checks: Checks | None = None

    def evaluate(self, graph: Graph, values: Mapping[str, Any]) -> list[Any]:
        """The graph's outputs, given its inputs and everything that it captures."""
        values = dict(values)
        for node in graph.nodes:
            values.update(self.apply(node, values))
        return [values[name] for name in graph.outputs]

    def apply(self, node: Node, values: Mapping[str, object]) -> dict[str, Any]:
        """One node's outputs by name."""
        call = self.bind(node, values)
        with blaming(node, call.args, values), jax.named_scope(scope_name(node)):
            node.op.check_inputs(call.args)
            outputs = propagate(call)
            if any(node.outputs[len(outputs) :]):
                raise InvalidModel(f"it has {len(node.outputs)} outputs, but gives only {len(outputs)}")
        return {name: value for name, value in zip(node.outputs, outputs, strict=False) if name}

    def bind(self, node: Node, values: Mapping[str, object]) -> Call:
        args = [_as_input(node, i, values[name]) if name else None for i, name in enumerate(node.inputs)]
        closures = {name: _Closure(self, graph, values) for name, graph in node.subgraphs.items()}
        on_host, marks = self.drive is not None, (node.exact, node.widens, node.carried, node.pads)
        ctx = Context(
            self.settings,
            node.label,
            node.outputs,
            node.bound,
            self.rng,
            on_host,
            self.live,
            *marks,
            self.checks,
        )
        must_fold = not self.required.isdisjoint(node.outputs)
        return Call(node.op, args, {**node.attributes, **closures}, ctx, must_fold)


def _as_input(node: Node, index: int, value: object) -> object:
    if isinstance(value, Failed):
        raise value.kind(Located(value.message))
    role = node.op.parameter(index).role
    if role is Role.SHAPED and node.op.elementwise and hasattr(value, "dtype"):
        return np.zeros((), value.dtype)  # only its type is read, so no rule need follow it
    if not isinstance(value, Pinned) or Pinned in node.op.parameter(index).accepts:
        return value
    return value.content if role in (Role.STATIC, Role.PREFER_STATIC) else value.array


@dataclass(frozen=True)
class _Closure:
    interpreter: Interpreter
    graph: Graph
    outer: Mapping[str, object]

    @property
    def input_count(self) -> int:
        return len(self.graph.inputs)

    @property
    def output_count(self) -> int:
        return len(self.graph.outputs)

    def __call__(self, *inputs: object, step: Array | None = None, live: Array | None = None) -> list[Value]:
        if len(inputs) != self.input_count:
            raise InvalidModel(f"its subgraph has {self.input_count} inputs, but needs {len(inputs)}")
        values = {name: self.outer[name] for name in self.graph.captures}
        values.update(zip(self.graph.inputs, inputs, strict=True))
        rng = self.interpreter.rng
        if rng is not None and step is not None:
            rng = jax.random.fold_in(rng, step)
        if self.interpreter.drive is not None:
            return self.interpreter.drive(self.graph, values, rng)
        outer = self.interpreter.live
        live = outer if live is None else live if outer is None else live & outer
        return dataclasses.replace(self.interpreter, rng=rng, live=live).evaluate(self.graph, values)


@contextlib.contextmanager
def blaming(node: Node, args: Sequence[object], values: Mapping[str, object] | None = None) -> Iterator[None]:
    """Turns an operator's bare reason into an error that names the node and its inputs, once."""
    try:
        yield
    except NeedsValue as need:
        named = zip(node.inputs, args, strict=False)
        wanted = (name for name, x in named if name and (x is need.value or _is_tag_on(x, need.value)))
        raise Blocked(node, need.reason, next(wanted, None)) from None
    except Blocked as inner:
        raise Blocked(node, f"inside it, {inner}", _outer_cause(node, inner, values or {})) from None
    except NeedsHost as need:
        raise Blocked(node, need.reason) from None
    except CannotPad as refusal:
        raise CannotPad(refusal.variables, refusal.label or node.label) from None
    except (Warning, NotStreamable):  # a stream names the node itself: the shapes of one chunk would mislead
        raise
    except Exception as error:
        if is_located(error):
            raise
        raise located(error, node, args) from (None if isinstance(error, Error) else error)


def _is_tag_on(value: object, array: object) -> bool:
    return isinstance(value, Tagged) and getattr(value, "array", None) is array


def _outer_cause(node: Node, inner: Blocked, values: Mapping[str, object]) -> str | None:
    """The captured value that would unblock a subgraph, which then need not run from the host."""
    if inner.wanted is None:
        return None
    sources = {inner.wanted: None}
    for graph in node.subgraphs.values():
        for step in reversed(graph.nodes):
            if not sources.keys().isdisjoint(step.outputs):
                if not step.op.foldable:
                    return None
                sources |= dict.fromkeys(content_inputs(step))
        if not sources.keys().isdisjoint(graph.inputs):
            return None
    outer = (name for name in sources if name in node.reads)
    return next(
        (name for name in outer if isinstance(values.get(name), jax.Array | PaddedTensor | Measured)), None
    )


@contextlib.contextmanager
def onnx_semantics(settings: Settings) -> Iterator[None]:
    """Sets the JAX options that operators rely on, whatever the caller's are."""
    settings.require_x64()
    with jax.default_matmul_precision(_MATMUL_PRECISION[settings.precision]), standard_promotion():
        yield


def scope_name(node: Node) -> str:
    return re.sub(r"[^\w./-]", "_", node.name).strip("/") or "node"
