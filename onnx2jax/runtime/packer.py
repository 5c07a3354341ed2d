"""Runs the packing graph: from a model's params and buffers to the arguments of its program."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from onnx2jax.core import Array, Graph, Node, Settings
from onnx2jax.core.placement import placement_of, to_device
from onnx2jax.core.values import Failed, Weights, traced, x64_enabled
from onnx2jax.errors import Error
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.runtime.interpreter import Interpreter, onnx_semantics


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """Stands for an argument of the packing program among its results, where `jax.jit` would give a copy."""

    name: str


class Packer:
    """A differentiable function of the params, whose result is concrete whenever they are.

    A weight that packing leaves as it is, or only wraps, is the param itself and no copy.
    """

    def __init__(self, graph: Graph, stored: Stored, settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._constants, self._buffers = stored.constants, stored.buffers
        self._from_buffers: dict[tuple[bool, Sharding | None], dict[str, object]] = {}
        self._trained = set(graph.captures).difference(stored.constants, stored.buffers)
        for node in graph.nodes:
            if not self._trained.isdisjoint(node.reads):
                self._trained.update(node.outputs)
        self._traced = jax.jit(self._trace, static_argnums=0)

    @property
    def graph(self) -> Graph:
        return self._graph

    def __call__(self, params: Mapping[str, Any], place: Sharding | None = None) -> dict[str, Any]:
        """The weights that are no leaves go where the params were put, or else to `place`."""
        place = placement_of(params.values()) or place
        key = x64_enabled(), place
        if key not in self._from_buffers:
            fixed = [name for name in self._graph.outputs if name not in self._trained]
            with jax.core.eval_context():  # these are kept, so they must not be tracers
                self._from_buffers[key] = self._on_host(fixed, {}, place)
        packed = {name: to_device(params[name]) for name in self._graph.outputs if name in params}
        wanted = [name for name in self._graph.outputs if name in self._trained and name not in params]
        graph = self._graph.behind(wanted)
        sources = {name: params[name] for name in graph.captures if name in params}
        if all(map(_is_on_one_cpu, sources.values())):
            packed |= self._on_host(wanted, sources, placement_of(sources.values()))
        else:
            buffers = {name: self._buffers[name] for name in graph.captures if name in self._buffers}
            arguments = jax.tree.map(to_device, sources | buffers)
            packed |= jax.tree.map(
                lambda x: arguments[x.name] if isinstance(x, _Unchanged) else x,
                self._traced(tuple(wanted), arguments),
                is_leaf=lambda x: isinstance(x, _Unchanged),
            )
        return packed | self._from_buffers[key]

    def _on_host(self, outputs: list[str], params: Weights, place: Sharding | None) -> dict[str, object]:
        """NumPy needs no compilation, and one weight at a time keeps the peak memory low."""
        graph = self._graph.behind(outputs)
        values: dict[str, object] = {**self._constants, **self._buffers}
        values |= {name: np.asarray(x) for name, x in params.items()}
        sources = {id(values[name]): (name, values[name]) for name in graph.captures}
        on_device = {name: x for name, x in params.items() if isinstance(x, jax.Array)}

        def placed(leaf: object) -> object:
            if id(leaf) not in sources:
                return to_device(leaf, place)
            name, _ = sources[id(leaf)]
            if name not in on_device:
                on_device[name] = to_device(leaf, place)
            return on_device[name]

        packed = {name: placed(values[name]) for name in outputs if name in values}
        readers = Counter(name for node in graph.nodes for name in node.reads)
        interpreter = Interpreter(self._settings, frozenset(graph.producers))
        for node in graph.nodes:
            for name, value in _results(interpreter, node, values).items():
                if None in graph.readers.get(name, ()):
                    packed[name] = jax.tree.map(placed, value)
                if readers[name]:
                    values[name] = value
            for name in node.reads:
                readers[name] -= 1
                if not readers[name]:
                    del values[name]
        return packed

    def _trace(self, outputs: tuple[str, ...], sources: Weights) -> Weights:
        interpreter, values = Interpreter(self._settings), {**self._constants, **sources}
        with onnx_semantics(self._settings):
            for node in self._graph.behind(outputs).nodes:
                values |= _results(interpreter, node, values)
        unchanged = {id(x): _Unchanged(name) for name, x in sources.items()}
        return {
            name: jax.tree.map(lambda x: unchanged.get(id(x)) or traced(x), values[name]) for name in outputs
        }


def _results(interpreter: Interpreter, node: Node, values: Weights) -> Weights:
    try:
        return interpreter.apply(node, values)
    except Error as error:
        return dict.fromkeys(filter(None, node.outputs), Failed(type(error), str(error)))


def _is_on_one_cpu(value: Array) -> bool:
    if isinstance(value, np.ndarray):
        return True
    if isinstance(value, jax.core.Tracer):
        return False
    return len(value.sharding.device_set) == 1 and next(iter(value.devices())).platform == "cpu"
