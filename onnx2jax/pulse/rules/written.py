"""A sequence that a loop carries and fills, as in `out[t] = f(out[t - 1], x[t])`.

A trip gets a window of it that ends at the frame that it writes, and its indices count within that window.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Graph, Node, along, derived, normalise
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse.dispatch import op
from onnx2jax.pulse.rules.counters import CountedLoop, no_rule, steady
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.timed import Sizes, StreamTensor, StreamValue, Timed, resized


def versions(graph: Graph, old: str) -> list[str]:
    """The names that a carried value goes by in a trip, as it is written to."""
    names = [old]
    for node in graph.nodes:
        if node.is_a(indexing.scatter_nd, shape.identity) and node.inputs[0] in names:
            names.append(node.outputs[0])
    return names


@dataclass(frozen=True)
class Written:
    """Trip t writes frame `t + ahead` of `x`, and may read the `back` frames before that.

    `indices` has those of each node that does either, within the window.
    """

    trips: CountedLoop
    x: Timed
    axis: int
    ahead: int
    back: int
    indices: Mapping[Node, np.ndarray]

    @classmethod
    def of(cls, trips: CountedLoop, x: Timed, index: int) -> "Written":
        """For the loop's carried value of this number."""
        graph = trips.graph
        names, new = versions(graph, graph.inputs[2 + index]), graph.outputs[1 + index]
        if len(x.lengths) > 1 or [name for name in graph.outputs if name in names] != [new]:
            raise NotStreamable(
                "there is no rule for a carried sequence that changes in more than one frame a trip"
            )
        (axis,) = x.lengths
        users = [node for node in graph.nodes if not set(names).isdisjoint(node.reads)]
        skipped = shape.identity, shape.shape_of, shape.size_of
        grids = {node: _grid(trips, node, names, axis, x.ndim) for node in users if not node.is_a(*skipped)}
        frames = {node: grid[moves] for node, (grid, moves) in grids.items()}
        ahead = max((int(own.max()) for own in frames.values()), default=0)
        first = min((int(own.min()) for own in frames.values()), default=0)
        for node, own in frames.items():
            if own.min() < 0:
                raise no_rule(node)
            if node.is_a(indexing.scatter_nd) and own.min() < ahead:
                raise NotStreamable(
                    f"there is no rule for {node.label} in its body, as the same trip also uses a later "
                    "frame of the sequence that it writes to"
                )
        indices = {node: np.asarray(grid - first * moves) for node, (grid, moves) in grids.items()}
        return cls(trips, x, axis, ahead, ahead - first, indices)

    def within_window(self, node: Node) -> tuple[Node, dict[str, np.ndarray]]:
        """The node with its indices in the window, and those by name."""
        name = derived(node.outputs[0], "window")
        return node.replace(inputs=(node.inputs[0], name, *node.inputs[2:])), {name: self.indices[node]}

    def earlier_frames(self) -> StreamValue:
        """Those that the first trip may read."""
        if not self.back:
            return jnp.zeros(resized(self.x.shape, self.axis, 0), self.x.dtype)
        return self._slice(self.x, self.ahead - self.back, np.array([self.ahead]), self.axis)

    def unwritten_frames(self) -> StreamTensor:
        """For each trip, the frame that it writes, along the first axis."""
        return self._slice(
            self._time_first(), self.ahead, Sizes(self.trips.length.values[None] + self.ahead), 0
        )

    def window(self, earlier: Array, frame: Array) -> Array:
        return jnp.concatenate([earlier, jnp.expand_dims(frame, self.axis)], self.axis)

    def moved_on(self, window: Array) -> tuple[Array, Array]:
        """The earlier frames of the next trip, and the frame that this one wrote."""
        return window[along(self.axis, slice(1, None))], window[along(self.axis, -1)]

    def result(self, rows: Timed) -> StreamValue:
        step, call = self.trips.step, self.trips.call
        places = op(step, call, shape.unsqueeze, counter(step, self.trips.length, self.ahead), axes=[1])
        y = op(step, call, indexing.scatter_nd, self._time_first(), places, rows)
        return op(step, call, shape.transpose, y, perm=np.argsort(self._order).tolist())

    @property
    def _order(self) -> list[int]:
        return [self.axis, *range(self.axis), *range(self.axis + 1, self.x.ndim)]

    def _time_first(self) -> Timed:
        return op(self.trips.step, self.trips.call, shape.transpose, self.x, perm=self._order)

    def _slice(self, x: Timed, start: int, end: np.ndarray | Sizes, axis: int) -> StreamTensor:
        return op(self.trips.step, self.trips.call, slicing.slice_, x, np.array([start]), end, axes=[axis])


def _grid(
    trips: CountedLoop, node: Node, names: list[str], axis: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """A node's indices in the first trip, and which of them name frames. Those move on by one in a trip."""
    gathers = node.is_a(indexing.gather) and normalise(node.get("axis"), rank) == axis
    if not (gathers or node.is_a(indexing.scatter_nd)) or not set(names).isdisjoint(node.inputs[1:]):
        raise no_rule(node)
    grid, pace = steady(node, [given[node.inputs[1]] for given in trips.samples(node, node.inputs[1:2])])
    moves = np.broadcast_to(True if gathers else np.arange(grid.shape[-1]) == axis, grid.shape)
    if not moves.any() or not np.array_equal(pace, moves):
        raise no_rule(node)
    return grid, moves
