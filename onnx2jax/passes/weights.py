"""Sorts a model's stored tensors into constants, parameters and buffers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from onnx2jax.graph import Graph
from onnx2jax.ops.dtypes import is_float
from onnx2jax.ops.values import is_text
from onnx2jax.passes.static import find_static

_LARGEST_CONSTANT = 1024

# A one-item tensor here is learnt. Elsewhere it is a literal: an exponent, an epsilon, a clip bound.
_LAYERS = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "RNN", "GRU", "LSTM"}
    | {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS")}
)


@dataclass(frozen=True)
class Stored:
    constants: dict[str, np.ndarray]
    """Known at trace time."""
    params: dict[str, np.ndarray]
    """Float weights: the leaves of a `Model`."""
    buffers: dict[str, np.ndarray]
    """Other weights: arguments of the program, but not trained."""


def classify(graph: Graph, tensors: Mapping[str, np.ndarray], initializers: Container[str]) -> Stored:
    captured = set(graph.captures)
    used = {name: x for name, x in tensors.items() if name in captured}
    learnt = {
        name
        for node in graph.walk()
        for name in node.inputs
        if node.kind in _LAYERS or (node.kind in ("Add", "Mul") and name in initializers)
    }

    def is_param(name: str, x: np.ndarray) -> bool:
        weight_like = x.size > 1 or (x.size == 1 and x.ndim > 0 and name in learnt)
        return is_float(x.dtype) and x.dtype.itemsize > 1 and weight_like

    params = {name for name, x in used.items() if is_param(name, x)}
    buffers = {name for name, x in used.items() if x.size > _LARGEST_CONSTANT and not is_text(x)} - params
    required = find_static(graph, used.keys() - params - buffers, weights_may_fold=True).required
    stored = Stored({}, {}, {})
    for name, x in used.items():
        table = stored.params if name in params else stored.buffers if name in buffers else stored.constants
        (stored.constants if name in required else table)[name] = x
    return stored
