"""The order of the passes."""

from collections.abc import Iterable, Mapping, Sequence

from onnx2jax.core import Graph
from onnx2jax.files.importer import Loaded
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.derivatives.straight_through import carry_codes
from onnx2jax.passes.derivatives.unselected import guard_unselected
from onnx2jax.passes.prepare.appends import scan_appended_lists
from onnx2jax.passes.prepare.bounds import assign_bounds
from onnx2jax.passes.prepare.exactness import mark_exact
from onnx2jax.passes.prepare.fixed_state import capture_fixed_state
from onnx2jax.passes.prepare.idioms import restore_log_sum_exp
from onnx2jax.passes.prepare.masking import rewrite_masking
from onnx2jax.passes.prepare.prune import cut, prune, remove_identities
from onnx2jax.passes.prepare.qdq import recover_integer_products
from onnx2jax.passes.prepare.training import attach_gradient_bodies, settle_dropouts
from onnx2jax.passes.prepare.trip_counts import count_trips
from onnx2jax.passes.prepare.unbinding import gather_unbound_rows
from onnx2jax.passes.prepare.validate import validate
from onnx2jax.passes.prepare.widening import mark_wide
from onnx2jax.passes.rewrite import Pass
from onnx2jax.passes.tune import finishes, fusion, layers

PREPARE: tuple[Pass, ...] = (
    capture_fixed_state,
    count_trips,
    scan_appended_lists,
    gather_unbound_rows,
    restore_log_sum_exp,
    recover_integer_products,
    carry_codes,
    rewrite_masking,
    guard_unselected,
    mark_wide,  # the marks come last, so that the copies above get them too
    mark_exact,
)
"""These keep ONNX's meaning, in values and in derivatives, where XLA would lose it, and make loops scans."""

TUNE_STREAMS: tuple[Pass, ...] = (fusion.fold_batch_norms, fusion.fuse_projections)
"""The tuning that only does work on weights ahead of time, and so changes nothing in a stream's plan."""

TUNE: tuple[Pass, ...] = (
    layers.recover_attention,
    layers.recover_gelu,
    layers.recover_swish,
    layers.recover_hard_swish,
    layers.recover_layer_norm,
    *TUNE_STREAMS,
    fusion.expand_weights_late,
    finishes.fuse_addends,  # the bias
    finishes.fuse_addends,  # the residual
    finishes.fuse_activations,
)
"""These change only speed, memory and rounding."""


def select_graph(
    loaded: Loaded, inputs: Sequence[str] | None, outputs: Sequence[str] | None, bounds: Mapping[str, int]
) -> Graph:
    """The part of the file that the options of `compile` ask for. Its stored tensors decide the params."""
    graph = cut(attach_gradient_bodies(loaded.graph), inputs, outputs)
    validate(graph)
    fixed = {name: x for name, x in loaded.tensors.items() if name not in loaded.optional_inputs}
    return prune(remove_identities(assign_bounds(settle_dropouts(graph, fixed), bounds)))


def run_passes(passes: Iterable[Pass], graph: Graph, stored: Stored) -> Graph:
    for each in passes:
        graph = each(graph, stored)
    return graph
