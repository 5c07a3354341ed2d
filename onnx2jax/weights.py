"""Runs the packing graph: from a model's params and buffers to the arguments of its program."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onnx2jax.graph import Graph
from onnx2jax.interpreter import Interpreter, onnx_semantics
from onnx2jax.ops.context import Settings
from onnx2jax.ops.values import is_static, traced, x64_enabled
from onnx2jax.placement import to_device


class Packer:
    """A differentiable function of the params, whose result is concrete whenever they are."""

    def __init__(
        self, graph: Graph, constants: Mapping[str, Any], buffers: Mapping[str, Any], settings: Settings
    ) -> None:
        self._graph, self._constants, self._buffers, self._settings = graph, constants, buffers, settings
        self._from_buffers: dict[bool, dict[str, Any]] = {}
        params = [name for name in graph.captures if name not in constants and name not in buffers]
        self._trained = _downstream(graph, params)
        self._traced = jax.jit(self._trace, static_argnums=0)

    def __call__(self, params: Mapping[str, Any]) -> dict[str, Any]:
        x64 = x64_enabled()
        if x64 not in self._from_buffers:
            fixed = [name for name in self._graph.outputs if name not in self._trained]
            with jax.core.eval_context():  # these are kept, so they must not be tracers
                self._from_buffers[x64] = self._on_host(fixed, {})
        packed = {name: to_device(params[name]) for name in self._graph.outputs if name in params}
        wanted = [name for name in self._graph.outputs if name in self._trained and name not in params]
        graph = self._part(wanted)
        sources = {name: params[name] for name in graph.captures if name in params}
        if all(map(_is_on_one_cpu, sources.values())):
            packed |= self._on_host(wanted, sources)
        else:
            buffers = {name: self._buffers[name] for name in graph.captures if name in self._buffers}
            packed |= self._traced(tuple(wanted), jax.tree.map(to_device, sources | buffers))
        return packed | self._from_buffers[x64]

    def _part(self, outputs: list[str] | tuple[str, ...]) -> Graph:
        needed = self._graph.ancestors(outputs)
        return Graph((), tuple(node for node in self._graph.nodes if node in needed), tuple(outputs))

    def _on_host(self, outputs: list[str], params: Mapping[str, Any]) -> dict[str, Any]:
        """NumPy needs no compilation, and one weight at a time keeps the peak memory low."""
        graph = self._part(outputs)
        values = {**self._constants, **self._buffers, **{name: np.asarray(x) for name, x in params.items()}}
        device = next((x.device for x in params.values() if getattr(x, "committed", False)), None)
        packed = {name: to_device(values[name]) for name in outputs if name in values}
        readers = Counter(name for node in graph.nodes for name in node.reads)
        interpreter = Interpreter(self._settings, frozenset(graph.producers))
        for node in graph.nodes:
            for name, value in interpreter.apply(node, values).items():
                if None in graph.readers.get(name, ()):
                    packed[name] = jax.tree.map(lambda leaf: to_device(leaf, device), value)
                if readers[name]:
                    values[name] = value
            for name in node.reads:
                readers[name] -= 1
                if not readers[name]:
                    del values[name]
        return packed

    def _trace(self, outputs: tuple[str, ...], sources: Mapping[str, Any]) -> dict[str, Any]:
        with onnx_semantics(self._settings):
            values = Interpreter(self._settings).evaluate(self._part(outputs), {**self._constants, **sources})
        return dict(zip(outputs, jax.tree.map(traced, values), strict=True))


def _downstream(graph: Graph, names: list[str]) -> set[str]:
    reached = set(names)
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
    return reached


def _is_on_one_cpu(value: Any) -> bool:
    if is_static(value):
        return True
    if isinstance(value, jax.core.Tracer):
        return False
    return len(value.sharding.device_set) == 1 and next(iter(value.devices())).platform == "cpu"
