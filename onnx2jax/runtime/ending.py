"""Nodes at the end of a graph that only the host can run, such as the ZipMap of a classifier."""

from collections.abc import Mapping

import jax

from onnx2jax.core import Call, Graph, Node, Value
from onnx2jax.core.registry import is_custom
from onnx2jax.core.tagged import Tagged
from onnx2jax.core.values import Key
from onnx2jax.runtime.interpreter import Interpreter, onnx_semantics
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.stages import Stages


class Ending:
    """The nodes that a stage leaves, bound once. `runtime.host` would take longer than a small model does."""

    def __init__(self, stages: Stages, progress: Progress) -> None:
        self._settings, pending = stages.settings, progress.pending
        interpreter = Interpreter(stages.settings, stages.static.required, drive=_no_subgraphs)
        blocked = {obstacle.node for obstacle in progress.obstacles if obstacle.wanted is None}
        self._calls: list[tuple[Node, Call]] = []
        if all(node in blocked and _is_simple(node) for node in pending):
            self._calls = [(node, interpreter.bind(node, dict.fromkeys(node.reads))) for node in pending]

    def results(self, computed: Mapping[str, Value]) -> dict[str, Value]:
        """Those of the nodes, or none if the host has more to do than to apply each to plain arrays."""
        results: dict[str, Value] = {}
        for node, call in self._calls:
            args = [computed.get(name) for name in node.inputs]
            if not all(isinstance(x, jax.Array) for x in args):
                return {}
            try:
                node.op.check_inputs(args)
                with onnx_semantics(self._settings):
                    outputs = call(*args)
            except Exception:  # the host meets it again, and names the node
                return {}
            if any(isinstance(y, Tagged) for y in outputs):
                return {}
            results.update(zip(node.outputs, outputs, strict=False))
        return results


def _is_simple(node: Node) -> bool:
    """A user's operator is not, as it should never run twice."""
    return not (node.subgraphs or node.widens or node.op.random or is_custom(node.op))


def _no_subgraphs(graph: Graph, inputs: dict[str, object], rng: Key | None) -> list[Value]:
    raise AssertionError("a simple node has no subgraph")
