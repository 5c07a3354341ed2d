"""Runs a cell's graph while its step is traced."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import jax

from onnx2jax.api.signature import convert_key
from onnx2jax.cells.growth import Shapes
from onnx2jax.core import Array, Graph, Value
from onnx2jax.core.checks import Checks
from onnx2jax.core.values import Weights, is_static
from onnx2jax.errors import NotStatic
from onnx2jax.passes.prepare.bounds import padded_to_the_most, provable_bounds
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.runtime.host import run_stages
from onnx2jax.runtime.interpreter import Blocked, Interpreter, onnx_semantics
from onnx2jax.runtime.stages import Stages

_ADVICE = "A cell's step is one jitted program. If an input decides this, bind it with stateful(..., fixed=)."


@dataclass(frozen=True)
class Runner:
    """`known` has the bound inputs that decide a shape or a branch. The others come among the weights."""

    stages: Stages
    known: Mapping[str, Value]
    is_random: bool

    def only(self, outputs: tuple[str, ...]) -> "Runner":
        graph = self.stages.graph
        return replace(self, stages=self.stages.part(outputs, lambda: prune(replace(graph, outputs=outputs))))

    def plain(self, weights: Weights, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """As a model runs under `jit`."""
        rng = convert_key(None) if self.is_random else None
        bound = {name: cast(Array, weights[name]) for name in self.stages.graph.inputs if name in weights}
        try:
            outputs = run_stages(self.stages, {**feeds, **bound, **self.known}, weights, rng)
        except NotStatic as error:
            raise NotStatic(f"{str(error).partition(' Call the model outside')[0]} {_ADVICE}") from None
        return dict(zip(self.stages.graph.outputs, outputs, strict=True))

    def shapes(self, weights: Weights, feeds: Mapping[str, Array | jax.ShapeDtypeStruct]) -> Shapes:
        static = {name: x for name, x in feeds.items() if is_static(x)}
        others = {name: x for name, x in feeds.items() if name not in static}
        outputs = jax.eval_shape(lambda weights, xs: self.plain(weights, xs | static), weights, others)
        return {name: getattr(y, "shape", ()) for name, y in outputs.items()}

    def padded(self, weights: Weights, feeds: Mapping[str, Value]) -> tuple[dict[str, Value], Checks]:
        """Not as a stage: its `jit` would hide that the sizes are related, and its checks would call back."""
        graph = self.stages.graph
        try:
            return self._evaluate(graph, weights, feeds)
        except Blocked:  # a result whose size depends on values can be padded too, as in a mixture of experts
            graph = padded_to_the_most(graph, provable_bounds(graph, graph.producers))
        try:
            return self._evaluate(graph, weights, feeds)
        except Blocked as blocked:
            raise NotStatic(
                f"with a cache whose true size is traced, {blocked}. {_ADVICE} If the length decides it, as "
                "where a long context has other rotary tables, lower max_context."
            ) from None

    def _evaluate(
        self, graph: Graph, weights: Weights, feeds: Mapping[str, Value]
    ) -> tuple[dict[str, Value], Checks]:
        stages, checks = self.stages, Checks()
        rng = convert_key(None) if self.is_random else None
        interpreter = Interpreter(stages.settings, stages.static.required, rng, checks=checks)
        with onnx_semantics(stages.settings):
            outputs = interpreter.evaluate(graph, {**stages.constants, **weights, **feeds, **self.known})
        return dict(zip(graph.outputs, outputs, strict=True)), checks
