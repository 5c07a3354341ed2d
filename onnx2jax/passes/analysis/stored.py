"""Sorts a model's stored tensors into constants, parameters and buffers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from onnx2jax.core import MICROSOFT, Graph, Node, Operator
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import is_text
from onnx2jax.files.importer import Loaded
from onnx2jax.ops.math.arithmetic import add, multiply
from onnx2jax.ops.math.generators import one_hot
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.tensor.shape import reshape
from onnx2jax.passes.analysis.static import find_static

_LARGEST_CONSTANT = 1024
_INSPECTED_ITEMS = 2**20  # enough to tell a mask, and a large mapped file stays unread

# Checkpoints depend on the set of params. When it was fixed, these and all contrib operators were no layers.
_NO_LAYERS = ("DeformConv", "CausalConvWithState", "GroupedMatMul", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class Stored:
    """What passes know beside the graph."""

    input_types: Mapping[str, np.dtype | None]
    """As declared, for the inputs of every graph."""
    constants: dict[str, np.ndarray]
    """Known at trace time."""
    params: dict[str, np.ndarray]
    """Float weights: the leaves of a `Model`."""
    buffers: dict[str, np.ndarray]
    """Other weights: arguments of the program, but not trained."""

    @cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        return self.params | self.buffers | self.constants

    def without(self, names: Container[str]) -> "Stored":
        tables = self.constants, self.params, self.buffers
        kept = ({name: x for name, x in table.items() if name not in names} for table in tables)
        return Stored(self.input_types, *kept)


def classify(graph: Graph, loaded: Loaded) -> Stored:
    captured = set(graph.captures)
    used = {name: x for name, x in loaded.tensors.items() if name in captured}
    readers: dict[str, list[Node]] = {name: [] for name in used}
    for node in graph.walk():
        for name in readers.keys() & node.inputs:
            readers[name].append(node)

    def is_param(name: str, x: np.ndarray) -> bool:
        kinds = {node.op.function for node in readers[name]}
        if not (is_float(x.dtype) and x.dtype.itemsize > 1 and x.ndim and x.size):
            return False
        if any(_is_layer(node.op) for node in readers[name]):
            return True
        if x.size > 1:
            return kinds != {one_hot} and not _is_mask(x)
        if name in loaded.initializers and kinds <= {add, multiply, reshape} and not _is_literal(x):
            return True  # a gain or an offset
        return any(_adds_bias(node, graph, used) for node in readers[name])

    params = {name for name, x in used.items() if is_param(name, x)}
    buffers = {name for name, x in used.items() if x.size > _LARGEST_CONSTANT and not is_text(x)} - params
    required = find_static(graph, used.keys() - params - buffers, weights_may_fold=True).required
    specs = loaded.specs | {name: loaded.spec(name) for name in graph.inputs}
    stored = Stored({name: spec.dtype for name, spec in specs.items()}, {}, {}, {})
    for name, x in used.items():
        table = stored.params if name in params else stored.buffers if name in buffers else stored.constants
        (stored.constants if name in required else table)[name] = x
    return stored


def _is_layer(op: Operator) -> bool:
    """What a layer reads is learnt, whatever its size and values."""
    return bool(op.learns) and op.domain != MICROSOFT and op.name not in _NO_LAYERS


def _adds_bias(node: Node, graph: Graph, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether the node is the Add of a dense layer with one output."""
    products = [graph.producers.get(name) for name in node.inputs] if node.is_a(add) else []
    matrices = [tensors.get(p.inputs[1]) for p in products if p is not None and p.is_a(matmul)]
    return any(matrix is not None and matrix.shape[1:] in ((), (1,)) for matrix in matrices)


def _is_literal(x: np.ndarray) -> bool:
    """An epsilon, a fill value, or a number so short that a person must have typed it."""
    value, digits = float(x.item()), max(ml_dtypes.finfo(x.dtype).precision - 2, 1)
    return not 1e-4 < abs(value) < 1e4 or np.array(float(f"{value:.{digits}g}"), x.dtype) == x.item()


def _is_mask(x: np.ndarray) -> bool:
    """One step of training would turn -inf into NaN, or let a causal model see ahead."""
    items = x.reshape(-1)[:_INSPECTED_ITEMS].astype(np.float64)
    if not np.all(np.abs(items) < 1e30):  # infinite, NaN, or the type's limit
        return True
    filled = items[items != 0]
    if not filled.size or np.any(filled != filled[0]):
        return False
    if filled[0] != 1 or x.ndim < 2 or min(x.shape[-2:]) < 2:
        return bool(filled[0] <= -1e4)
    lower, kept = np.tri(x.shape[-2], x.shape[-1]) != 0, x != 0
    return any(np.all(kept == triangle) for triangle in (lower, ~lower))
