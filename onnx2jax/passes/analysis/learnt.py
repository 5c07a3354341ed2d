"""Decides which tensors the exporting framework would train, from how they are stored and used."""

from collections.abc import Container, Iterable, Mapping

import numpy as np

from onnx2jax.core import Graph, Node
from onnx2jax.core.dtypes import is_float, is_integer
from onnx2jax.errors import Error
from onnx2jax.files import opsets
from onnx2jax.files.importer import Loaded
from onnx2jax.files.untying import is_uniform
from onnx2jax.passes.analysis.formulas import is_literal, is_table, looks_drawn
from onnx2jax.passes.analysis.uses import NO_USE, Use, Uses
from onnx2jax.passes.prepare.prune import prune, remove_identities

_AS_WEIGHT = Use.LAYER | Use.BIAS | Use.TERM | Use.FACTOR | Use.LOGARITHM


def is_trainable(x: np.ndarray) -> bool:
    return is_float(x.dtype) and x.dtype.itemsize > 1


class Learnt:
    """It looks at the whole file, so that a cut model has the params of the whole one that it reads."""

    def __init__(self, loaded: Loaded, outputs: Iterable[str] = ()) -> None:
        graph = loaded.graph.map_nodes(_opaque_if_invalid)
        unread = (graph.producers.keys() & set(outputs)) - prune(graph).producers.keys()
        graph = prune(remove_identities(Graph(graph.inputs, graph.nodes, (*graph.outputs, *sorted(unread)))))
        self._loaded, self._uses = loaded, Uses(graph, loaded)
        self._used = {name: self._uses.of_tensor.get(name, NO_USE) for name in graph.captures}
        layers = [name for name, use in self._used.items() if Use.LAYER in use]
        self._weights_are_constants = len(layers) > 2 * len(loaded.initializers.intersection(layers))
        # TorchScript keeps what is written in the code in Constant nodes. Other exporters mix it in.
        own = [loaded.tensors[name] for name in self._used if name in loaded.initializers]
        has_sizes = any(is_integer(x.dtype) and x.dtype.itemsize > 1 and x.ndim < 2 for x in own)
        self._literals_are_apart = len(own) < len(self._used) and not has_sizes

    def among(self, tensors: Mapping[str, np.ndarray], trained: Container[str]) -> set[str]:
        """The values of those `trained` do not count."""
        used = {name: x for name, x in tensors.items() if name in self._used and is_trainable(x) and x.size}
        return {name for name, x in used.items() if self._fits(name, x, self._used[name], name in trained)}

    def merged_reads(self, learnt: Container[str]) -> list[tuple[Node, int]]:
        """Where a learnt tensor serves as something fixed too: an exporter has merged two that were equal."""
        found = []
        for (node, index), use in self._uses.of_read.items():
            if (name := node.inputs[index]) in learnt and name not in self._loaded.trained:
                x = self._loaded.tensors[name]
                is_statistic = node.op.parameter(index).name in node.op.untrained
                if is_statistic or (x.size > 1 and not use & _AS_WEIGHT and is_uniform(x)):
                    found.append((node, index))
        return found

    def _fits(self, name: str, x: np.ndarray, use: Use, is_trained: bool) -> bool:
        is_initializer = name in self._loaded.initializers
        if not (is_initializer or self._weights_are_constants):
            # Among initializers, a Constant is a weight only if the exporter folded one into it.
            is_drawn = is_trained or (looks_drawn(x) and not is_table(x, multiplies=False))
            return bool(x.ndim and use & (Use.LAYER | (Use.BIAS if x.size > 1 else NO_USE))) and is_drawn
        if x.size == 1:
            return self._fits_one_item(x, use, is_initializer, is_trained or not is_literal(x))
        is_vector = max(x.shape) == x.size
        if not use & (_AS_WEIGHT | Use.OTHER | (NO_USE if is_vector else Use.CALIBRATION)):
            return False
        if is_trained:
            return True
        if is_uniform(x) and not use & _AS_WEIGHT:
            return False
        return not is_table(x, multiplies=Use.FACTOR in use)

    def _fits_one_item(self, x: np.ndarray, use: Use, is_initializer: bool, is_drawn: bool) -> bool:
        """Most are literals: exponents, epsilons and scales."""
        if Use.LAYER in use and (x.ndim or is_drawn):
            return True
        if not is_initializer:
            return bool(x.ndim) and Use.BIAS in use and is_drawn
        if self._literals_are_apart and use & (_AS_WEIGHT | Use.DIVISOR):
            return is_drawn or (bool(x.ndim) and abs(x.item()) < 1e4)
        return is_drawn and bool(use & (_AS_WEIGHT if x.ndim else Use.LOGARITHM))


def _opaque_if_invalid(node: Node) -> Node:
    """A cut may leave out a node that no operator fits."""
    try:
        node.op.validate([bool(name) for name in node.inputs], node.attributes)
    except Error:
        return node.replace(op=opsets.missing(node.op.name, node.op.domain))
    return node
