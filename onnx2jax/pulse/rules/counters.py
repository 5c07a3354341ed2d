"""Which frames the nodes in a loop's body name with its counter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax.core import Call, Graph, Node, normalise
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.pulse.dispatch import op, run_node
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import StreamValue, Timed
from onnx2jax.pulse.timeline import Length

# The far ones lie at different places in blocks of any common size: 720,720 is a multiple of 1 to 16.
_TRIPS = (*range(17), 1009, 10_007, 65_535, 720_719, 720_720, 999_999, 1_000_003)
_WIDEST_SLICE = 2**16


@dataclass(frozen=True)
class CountedLoop:
    """A loop that makes `length` trips. `values` has what is the same in all of them."""

    step: Step
    call: Call
    graph: Graph
    values: Mapping[str, StreamValue]
    length: Length

    def samples(self, node: Node, names: Sequence[str]) -> Iterator[dict[str, StreamValue]]:
        """The values in a few trips, with `names` among them, which must follow from the counter."""
        changing = (inner for inner in self.graph.nodes if self.values.keys().isdisjoint(inner.outputs))
        needed = prune(Graph((), tuple(changing), tuple(filter(None, names))))
        if set(needed.captures) - self.values.keys() - {self.graph.inputs[0]}:
            raise no_rule(node)
        for trip in _TRIPS:
            given = {**self.values, self.graph.inputs[0]: np.array(trip)}
            try:
                for inner in needed.nodes:
                    given |= run_node(self.step, inner, given)
            except InvalidInput:
                if not trip:
                    raise
                raise no_rule(node) from None  # its indices come from a table, which has no such row
            yield given

    def frames_taken(self, node: Node) -> Timed:
        """The results of `node` in all trips, if it takes frames of a sequence that move with the counter."""
        step, call, x = self.step, self.call, self.values.get(node.inputs[0])
        if not node.is_a(indexing.gather, slicing.slice_) or not isinstance(x, Timed) or len(x.lengths) > 1:
            raise no_rule(node)
        (axis,) = x.lengths
        calls = (step.interpreter.bind(node, given) for given in self.samples(node, node.inputs[1:]))
        first, pace = steady(node, [_positions_taken(own, axis) for own in calls])
        if (stride := int(pace.flat[0])) < 1 or np.any(pace != stride) or first.min() < 0:
            raise no_rule(node)
        starts = counter(step, self.length, 0, stride)
        starts = op(step, call, shape.reshape, starts, np.array([-1, *[1] * first.ndim]))
        y = op(step, call, indexing.gather, x, op(step, call, arithmetic.add, starts, first), axis=axis)
        return op(step, call, shape.transpose, y, perm=[axis, *range(axis), *range(axis + 1, y.ndim)])


def no_rule(node: Node) -> NotStreamable:
    return NotStreamable(
        f"there is no rule for {node.label} in its body, which uses a sequence elsewhere than at frames "
        "that move forward with the counter"
    )


def steady(node: Node, samples: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """Indices in the first trip, and what each further trip adds to them."""
    taken = [x.astype(np.int64) for x in samples if is_static(x) and x.size]
    if len(taken) < len(_TRIPS) or len({x.shape for x in taken}) > 1:
        raise no_rule(node)
    first, pace = taken[0], np.asarray(taken[1] - taken[0])
    if not all(np.array_equal(x, first + pace * trip) for x, trip in zip(taken, _TRIPS, strict=True)):
        raise no_rule(node)
    return first, pace


def _positions_taken(call: Call, axis: int) -> np.ndarray | None:
    """The positions that a Gather or Slice takes along `axis`, if it does nothing else."""
    x, *indices = call.args
    if not all(y is None or is_static(y) for y in indices):
        return None
    if call.op.function is indexing.gather:
        axes, frames = [call.get("axis")], indices[0]
    else:
        start, end, stride = int(indices[0].flat[0]), int(indices[1].flat[0]), (call.get("steps") or [1])[0]
        axes = call.get("axes") or list(range(indices[0].size))
        frames = np.arange(start, end if abs(end - start) < _WIDEST_SLICE else start, stride)
    return frames if [normalise(own, x.ndim) for own in axes] == [axis] else None
