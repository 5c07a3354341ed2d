"""A loaded graph, taken through the passes: everything about a model but the values of its params."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx2jax.core.context import Settings
from onnx2jax.core.graph import Graph
from onnx2jax.files import Loaded
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.passes.analysis.stored import Stored, classify
from onnx2jax.passes.derivatives.straight_through import carry_codes
from onnx2jax.passes.derivatives.unselected import guard_unselected
from onnx2jax.passes.prepare.bounds import assign_bounds
from onnx2jax.passes.prepare.exactness import mark_exact
from onnx2jax.passes.prepare.idioms import restore_log_sum_exp
from onnx2jax.passes.prepare.masking import rewrite_masking
from onnx2jax.passes.prepare.prune import cut, prune, remove_identities
from onnx2jax.passes.prepare.qdq import fuse_dequantisers
from onnx2jax.passes.prepare.training import attach_gradient_bodies, settle_dropouts
from onnx2jax.passes.prepare.validate import validate
from onnx2jax.passes.prepare.widening import mark_wide
from onnx2jax.passes.tune.fusion import fold_batch_norms, fuse_projections
from onnx2jax.passes.tune.packing import split_packing
from onnx2jax.runtime.packer import Packer
from onnx2jax.runtime.stages import Stages


@dataclass(frozen=True, eq=False)
class Lowered:
    """A graph in its tuned form, with its work on weights split off."""

    stages: Stages
    pack: Packer
    needs_64_bits: bool


class Program:
    """The static data of a `Model`'s pytree. It never holds a tracer, and compares by identity."""

    def __init__(
        self,
        loaded: Loaded,
        settings: Settings,
        inputs: Sequence[str] | None,
        outputs: Sequence[str] | None,
        bounds: Mapping[str, int],
    ) -> None:
        graph = cut(attach_gradient_bodies(loaded.graph), inputs, outputs)
        validate(graph)
        self.loaded, self.settings = loaded, settings
        fixed = {name: x for name, x in loaded.tensors.items() if name not in loaded.optional_inputs}
        graph = settle_dropouts(graph, fixed)
        self.graph = prune(restore_log_sum_exp(remove_identities(assign_bounds(graph, bounds))))
        self.stored = classify(self.graph, loaded.tensors, loaded.initializers)
        self.param_names = tuple(self.stored.params)
        self.inputs = {name: loaded.spec(name) for name in graph.inputs}
        self.optional_inputs = {
            name: loaded.specs[name] for name in loaded.optional_inputs if name not in self.inputs
        }
        self.outputs = {name: loaded.spec(name) for name in graph.outputs}
        self.is_random = any(node.op.random for node in self.graph.walk())
        self.calls_back = settings.check or bool(bounds)
        self._lowered: dict[frozenset[str], Lowered] = {}

    def lowered(self, overridden: frozenset[str] = frozenset()) -> Lowered:
        """`overridden` names the inputs that a call gives in place of their initializers."""
        if overridden not in self._lowered:
            graph = replace(self.graph, inputs=(*self.graph.inputs, *sorted(overridden)))
            tables = (
                {k: x for k, x in table.items() if k not in overridden}
                for table in vars(self.stored).values()
            )
            specs = self.loaded.specs | self.inputs
            dtypes = {name: spec.dtype for name, spec in specs.items()}
            self._lowered.setdefault(overridden, lower(graph, Stored(*tables), dtypes, self.settings))
        return self._lowered[overridden]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self


def lower(graph: Graph, stored: Stored, dtypes: Mapping[str, np.dtype | None], settings: Settings) -> Lowered:
    weights = stored.params | stored.buffers
    graph = fuse_dequantisers(graph, weights | stored.constants)
    graph = carry_codes(graph, weights | stored.constants)
    graph = guard_unselected(rewrite_masking(graph, stored.constants), stored.constants)
    origins = find_static(graph, stored.constants).origins
    graph, needs_64_bits = mark_wide(graph, dtypes, weights | stored.constants, origins)
    graph = mark_exact(graph)
    graph = fuse_projections(fold_batch_norms(graph, stored.params), stored.params)
    packing, graph = split_packing(graph, stored.params, stored.buffers, stored.constants)
    packer = Packer(packing, stored.constants, stored.buffers, settings)
    return Lowered(Stages(graph, stored.constants, settings), packer, needs_64_bits)
