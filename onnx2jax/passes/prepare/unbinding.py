"""Reads a list of a tensor's rows from the tensor itself, so that the list need not exist.

A Gather cannot refuse a computed position, so only those are taken that are checked or known to fit.
"""

import numpy as np

from onnx2jax.core import Graph, Node
from onnx2jax.ops.math.arithmetic import minimum
from onnx2jax.ops.math.generators import constant_of_shape
from onnx2jax.ops.tensor import sequences, stacked_rows
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.ops.tensor.shape import reshape, shape_of, unsqueeze
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.loops import Loop
from onnx2jax.passes.rewrite import Builder, Match, Op, Pattern, rewrite


def _has_unit_parts(split: Node, match: Match) -> bool:
    size = match.stored.constants.get(split.input("split"))
    is_one = size is not None and size.dtype.kind == "i" and size.tolist() == 1
    return is_one or not (split.input("split") or "split" in split.attributes)


_X, _POSITION = Pattern(), Pattern()
_ROWS = Op(sequences.split_to_sequence, _X, where=_has_unit_parts, shared=True)


def gather_unbound_rows(graph: Graph, stored: Stored) -> Graph:
    if not any(node.is_a(sequences.split_to_sequence) for node in graph.walk()):
        return graph
    return _row_count(_row(graph, stored), stored)


@rewrite(Op(sequences.sequence_at, _ROWS, _POSITION))
def _row(match: Match, build: Builder) -> None:
    position, split = match[_POSITION], match.node(_ROWS)
    check = match.graph.producers.get(position)
    unchecked = check.inputs[0] if check and check.is_a(stacked_rows.position_within) else position
    if unchecked in match.stored.constants or _counts_rows(match, unchecked):
        position = build(reshape, unchecked, shape=[])
    elif unchecked == position:
        return
    row = build(gather, match[_X], position, axis=split.get("axis"))
    if split.get("keepdims"):
        build(unsqueeze, row, axes=[split.get("axis")])


def _counts_rows(match: Match, position: str) -> bool:
    """Whether it is the iteration of a loop that has at most one trip for each row."""
    graph = match.graph
    loops = (loop for loop in map(Loop.of, graph.walk()) if loop and loop.iteration == position)
    if (loop := next(loops, None)) is None:
        return False
    node = graph.producers.get(loop.trips)
    limits = node.inputs if node and node.is_a(minimum) else [loop.trips]
    return any(_is_row_count(match, graph.producers.get(name)) for name in limits)


def _is_row_count(match: Match, node: Node | None) -> bool:
    if node is None or not node.is_a(gather):
        return node is not None and node.is_a(sequences.sequence_length) and node.inputs == (match[_ROWS],)
    sizes, axis = match.graph.producers.get(node.inputs[0]), match.stored.constants.get(node.inputs[-1])
    is_shape = (
        sizes is not None and sizes.is_a(shape_of) and sizes.inputs == (match[_X],) and not sizes.attributes
    )
    return is_shape and axis is not None and axis.tolist() == match.node(_ROWS).get("axis")


@rewrite(Op(sequences.sequence_length, _ROWS))
def _row_count(match: Match, build: Builder) -> None:
    axis = build(constant_of_shape, shape=[], value=np.array(match.node(_ROWS).get("axis")))
    build(gather, build(shape_of, match[_X]), axis)
