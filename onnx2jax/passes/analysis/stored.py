"""Sorts a model's stored tensors into constants, parameters and buffers."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx2jax.core import MICROSOFT, Graph, Node, Operator
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import is_text
from onnx2jax.files.importer import Loaded
from onnx2jax.ops.math.arithmetic import add, multiply
from onnx2jax.ops.math.generators import one_hot
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.tensor.shape import reshape
from onnx2jax.passes.analysis.formulas import is_literal, is_mask
from onnx2jax.passes.analysis.static import find_static

_LARGEST_CONSTANT = 1024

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
    frozen: frozenset[str] = frozenset()
    """The buffers that are float weights, which `params=` left out."""

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The float weights, trained or not. Tuning treats them alike."""
        return self.params | {name: x for name, x in self.buffers.items() if name in self.frozen}

    @cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        return self.params | self.buffers | self.constants

    def without(self, names: Container[str]) -> "Stored":
        tables = self.constants, self.params, self.buffers
        kept = ({name: x for name, x in table.items() if name not in names} for table in tables)
        constants, params, buffers = kept
        return Stored(self.input_types, constants, params, buffers, self.frozen)


def classify(graph: Graph, loaded: Loaded, params: Collection[str] | None = None) -> Stored:
    """`params` are by default all float weights. One that a shape needs becomes a constant all the same."""
    captured = set(graph.captures)
    used = {name: x for name, x in loaded.tensors.items() if name in captured}
    trained = set(params or ())
    weights = float_weights(graph, used, loaded.initializers, loaded.trained, used.keys() - trained)
    trained = weights if params is None else trained
    large = {name for name, x in used.items() if x.size > _LARGEST_CONSTANT and not is_text(x)}
    small = used.keys() - trained - weights - large
    required = find_static(graph, small, weights_may_fold=True).required
    specs = loaded.specs | {name: loaded.spec(name) for name in graph.inputs}
    types = {name: spec.dtype for name, spec in specs.items()}
    stored = Stored(types, {}, {}, {}, frozenset(weights - trained - required))
    for name, x in used.items():
        is_constant = name in small or name in required
        (stored.constants if is_constant else stored.params if name in trained else stored.buffers)[name] = x
    return stored


def float_weights(
    graph: Graph,
    used: Mapping[str, np.ndarray],
    initializers: Container[str],
    trained: Container[str],
    among: Iterable[str],
) -> set[str]:
    """The default params. Checkpoints depend on this set. The values of those `trained` do not count."""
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
            return kinds != {one_hot} and (name in trained or not is_mask(x))
        is_drawn = name in trained or not is_literal(x)
        if name in initializers and kinds <= {add, multiply, reshape} and is_drawn:
            return True  # a gain or an offset
        return any(_adds_bias(node, graph, used) for node in readers[name])

    return {name for name in among if is_param(name, used[name])}


def _is_layer(op: Operator) -> bool:
    """What a layer reads is learnt, whatever its size and values."""
    return bool(op.learns) and op.domain != MICROSOFT and op.name not in _NO_LAYERS


def _adds_bias(node: Node, graph: Graph, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether the node is the Add of a dense layer with one output."""
    products = [graph.producers.get(name) for name in node.inputs] if node.is_a(add) else []
    matrices = [tensors.get(p.inputs[1]) for p in products if p is not None and p.is_a(matmul)]
    return any(matrix is not None and matrix.shape[1:] in ((), (1,)) for matrix in matrices)
