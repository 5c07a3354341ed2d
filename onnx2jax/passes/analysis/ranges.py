"""The least and the greatest value that each int64 tensor can hold, whatever the inputs are."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
import onnx

from onnx2jax.core import Graph, Node
from onnx2jax.core.schemas import output_type
from onnx2jax.ops.math import arithmetic, reductions
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.generators import range_
from onnx2jax.ops.nn.pooling import max_pool
from onnx2jax.ops.tensor.shape import size_of
from onnx2jax.passes.analysis.stored import Stored

Limits = tuple[int, int]

_LONGEST = 2**31 - 1  # of an axis
_MOST_ITEMS = 2**63 - 1  # of a whole tensor
_LABELS = {"tensor(int64)", "tensor(string)"}
_BINARY = {arithmetic.add: operator.add, arithmetic.subtract: operator.sub, arithmetic.multiply: operator.mul}


def small_integers(graph: Graph, stored: Stored) -> set[str]:
    """The values that are int64 for certain, and fit 32 bits for certain."""
    tensors = {name: stored.tensors[name] for name in graph.captures}
    known = {
        name: (int(x.min(initial=0)), int(x.max(initial=0)))
        for name, x in tensors.items()
        if x.dtype == np.int64
    }
    flags = {name for name in graph.inputs if stored.input_types.get(name) == np.bool_}
    for node in graph.walk():
        for index, name in enumerate(node.outputs):
            _, types = output_type(node.op.name, node.op.domain, index)
            if not name:
                continue
            if types == {"tensor(bool)"} or (node.op.moves and flags.issuperset(_sources(node))):
                flags.add(name)
            elif types == {"tensor(int64)"} and not node.op.domain:  # a length, or a position on an axis
                known[name] = 0, (_MOST_ITEMS if node.is_a(size_of, max_pool) else _LONGEST)
            elif node.is_a(cast) and node.get("to") == onnx.TensorProto.INT64 and node.inputs[0] in flags:
                known[name] = 0, 1
            elif types == _LABELS and (labels := _integer_labels(node)):
                known[name] = min(-1, *labels), max(1, *labels)  # with two classes, it may give 0, 1 or -1
            elif index == 0 or node.op.moves:
                reached = _reached(node, [known.get(source) for source in _sources(node)], stored)
                if reached and max(map(abs, reached)) < 2**63:
                    known[name] = min(reached), max(reached)
    return {name for name, (least, most) in known.items() if least >= -_LONGEST and most <= _LONGEST}


def _integer_labels(node: Node) -> list[int]:
    """Those of a classifier."""
    if node.get("classlabels_strings"):
        return []
    return [*(node.get("classlabels_ints") or ()), *(node.get("classlabels_int64s") or ())]


def _sources(node: Node) -> list[str]:
    """The inputs that a result's items are made of."""
    if node.is_a(range_):
        return list(node.inputs[:2])
    passed_on, count = node.op.moves or node.op.selects, len(node.inputs)
    places = node.op.places(passed_on, count) if passed_on else node.op.data_places(count)
    return [node.inputs[index] for index in places if node.inputs[index]]


def _reached(node: Node, sources: Sequence[Limits | None], stored: Stored) -> list[int]:
    """Numbers between which the result lies; none if that is not known."""
    limits = [source for source in sources if source]
    if not limits or len(limits) < len(sources):
        return []
    ends = list(itertools.chain(*limits))
    keeps_type = node.is_a(cast) and node.get("to") == onnx.TensorProto.INT64
    if node.op.moves or (node.op.selects and node.op.elementwise) or node.is_a(range_) or keeps_type:
        return [0, *ends]  # an operator that moves items may add zeros
    if combine := _BINARY.get(node.op.function):
        return list(itertools.starmap(combine, itertools.product(*limits)))
    if node.is_a(reductions.reduce_sum):
        axes = stored.constants.get(node.input("axes"), node.get("axes"))
        return [0, *(end * _LONGEST for end in ends)] if axes is not None and np.size(axes) == 1 else []
    return []
