"""A Scan or Loop that makes one trip for each frame."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Graph, Node, Value, flow, normalise
from onnx2jax.core.labels import Axes
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidModel, NotStreamable
from onnx2jax.ops.control.common import carriable, layout_of, single_boolean
from onnx2jax.ops.math import arithmetic, generators
from onnx2jax.ops.tensor import indexing, sequences, shape, slicing
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.pulse import timed
from onnx2jax.pulse.dispatch import Body, op, run_node
from onnx2jax.pulse.framewise import shared_axes
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Sizes, Span, Stacked, StreamValue, Timed
from onnx2jax.pulse.timeline import Length

Arrays = list[Array]
Trip = Callable[[Arrays, Arrays], Sequence[Value]]
Scanned = Sequence[tuple[timed.StreamTensor, int]]  # each input, with the axis that is scanned

TRUE = np.array(True)
_TRIPS = (0, 1, 2, 3, 1009, 65_537, 1_000_003)
_WIDEST_SLICE = 2**16


def decided(condition: object) -> bool:
    if not is_static(condition):
        raise NotStreamable("when it stops depends on data or on the total length")
    return bool(single_boolean(condition))


def require_timeless(values: Sequence[object]) -> None:
    if any(map(timed.depends_on_time, values)):
        raise NotStreamable("each trip along time depends on the whole sequence, or on its length")


def along_time(
    step: Step, call: Call, body: Trip, initial: Sequence[Value], scanned: Scanned, out_axes: Sequence[int]
) -> list[Any]:
    """Runs `body(state, frames)` on each frame. On a frame outside the sequence, the state holds still."""
    scanned = [(step.unmerged(x) if isinstance(x, Signal) else x, axis) for x, axis in scanned]
    if any(timed.time_axes(x).keys() - {axis} for x, axis in scanned):
        raise NotStreamable("an input has time on an axis that it does not scan")
    labels = [[*[None] * axis, "time"] for _, axis in scanned]
    time = shared_axes(step, [x for x, _ in scanned], Axes(labels, []))["time"]
    span = Span.step(time.length, time.least_delay)
    step.prime(span)
    frames = [jnp.moveaxis(untagged(step.read(x, {axis: span})), axis, 0) for x, axis in scanned]
    slots = [step.slot(f"state {index}", x) for index, x in enumerate(carriable(initial))]

    def trip(old: Arrays, current: tuple[Array, Arrays]) -> tuple[Arrays, Arrays]:
        real, frame = current
        results = carriable(body(old, frame))
        if layout_of(new := results[: len(old)]) != layout_of(old):
            raise NotStreamable("the shapes that it carries change from frame to frame")
        kept: Arrays = [jnp.where(real, a, b) for a, b in zip(new, old, strict=True)]
        return kept, [jnp.where(real, y, jnp.zeros_like(y)) for y in results[len(old) :]]

    finals, rows = flow.scan(trip, [slot.value for slot in slots], (step.real(span), frames))
    for slot, final in zip(slots, finals, strict=True):
        slot.value = final
    places = [(y, normalise(axis, y.ndim)) for y, axis in zip(rows, out_axes, strict=True)]
    signals = [step.signal(jnp.moveaxis(y, 0, axis), axis, time.length, span.delay) for y, axis in places]
    return [*(Running(final, call.ctx.label) for final in finals), *signals]


def loop_along_time(
    step: Step, call: Call, body: Body, length: Length, going: object, state: list[Value]
) -> list[StreamValue]:
    """What the body reads of a sequence at its counter becomes a scanned input."""
    graph, values = body.graph, dict(body.captured)
    if len(graph.inputs) != 2 + len(state):
        raise InvalidModel(f"its body has {len(graph.inputs)} inputs, but needs {2 + len(state)}")
    values[graph.inputs[1]] = TRUE
    nodes, scanned = [], {}
    for node in graph.nodes:
        if all(name in values for name in node.reads):
            values |= run_node(step, node, values)
        elif any(timed.depends_on_time(values.get(name)) for name in node.reads):
            scanned[node.outputs[0]] = _frames_at_counter(step, call, graph, node, values, length)
        else:
            nodes.append(node)
    if not (decided(going) and decided(values.get(graph.outputs[0]))):
        raise NotStreamable("it stops before the end of the sequence")
    appended = _appended(graph, state)
    carried = [index for index in range(len(state)) if index not in appended]
    stacked = range(len(state), len(graph.outputs) - 1)
    wanted = (*(graph.outputs[1 + index] for index in (*carried, *stacked)), *appended.values())
    rest = prune(Graph((), tuple(nodes), wanted))
    if graph.inputs[0] in rest.captures:
        scanned[graph.inputs[0]] = counter(step, length)
    require_timeless([*state, *map(values.get, rest.captures)])
    known = {name: timed.unwrapped(values[name]) for name in rest.captures if name in values}
    names = [*(graph.inputs[2 + index] for index in carried), *scanned]

    def trip(old: Arrays, frames: Arrays) -> list[Value]:
        return step.interpreter.evaluate(rest, known | dict(zip(names, (*old, *frames), strict=False)))

    # The last input only sets the count of trips.
    inputs = [*scanned.values(), op(step, call, generators.constant_of_shape, Sizes(length.values[None]))]
    initial, rows = [state[index] for index in carried], [0] * (len(wanted) - len(carried))
    outputs = along_time(step, call, trip, initial, [(x, 0) for x in inputs], rows)
    results = dict(zip((*carried, *stacked, *appended), outputs, strict=True))
    return [Stacked(results[i]) if i in appended else results[i] for i in sorted(results)]


def _appended(graph: Graph, state: Sequence[Value]) -> dict[int, str]:
    """For each carried sequence, the item that a trip adds to it: a scan output by another name."""
    items = {}
    for index in (index for index, x in enumerate(state) if isinstance(x, tuple)):
        old, node = graph.inputs[2 + index], graph.producers.get(graph.outputs[1 + index])
        appends = node and node.is_a(sequences.sequence_insert) and not any(node.inputs[2:])
        unshared = node and graph.readers.get(old) == [node] and graph.readers.get(node.outputs[0]) == [None]
        if node is None or state[index] or not (appends and unshared):
            raise NotStreamable("it carries a sequence, and does more with it than to append to an empty one")
        items[index] = node.inputs[1]
    return items


def _frames_at_counter(
    step: Step, call: Call, graph: Graph, node: Node, values: dict[str, StreamValue], length: Length
) -> Timed:
    """The results of `node` in all trips, if it takes frames of a sequence that move with the counter."""
    x = values.get(node.inputs[0])
    refusal = NotStreamable(f"in its body, {node.label} reads more than the frames at the counter")
    positions = prune(Graph((), graph.nodes, tuple(filter(None, node.inputs[1:]))))
    free = set(positions.captures) - values.keys() - {graph.inputs[0]}
    picks = node.is_a(indexing.gather, slicing.slice_)
    if free or not picks or not isinstance(x, Timed) or len(x.lengths) > 1:
        raise refusal
    (axis,), taken = x.lengths, []
    for trip in _TRIPS:
        given = values | {graph.inputs[0]: np.array(trip)}
        for inner in positions.nodes:
            given |= {} if inner.outputs[0] in values else run_node(step, inner, given)
        if (frames := _positions_taken(step.interpreter.bind(node, given), axis)) is None:
            raise refusal
        taken.append(frames.astype(np.int64))
    first, stride = taken[0], int(taken[1].flat[0] - taken[0].flat[0])
    steady = all(np.array_equal(y, first + stride * trip) for y, trip in zip(taken, _TRIPS, strict=True))
    if not steady or stride < 1 or first.min() < 0:
        raise refusal
    starts = counter(step, length, 0, stride)
    starts = op(step, call, shape.reshape, starts, np.array([-1, *[1] * first.ndim]))
    y = op(step, call, indexing.gather, x, op(step, call, arithmetic.add, starts, first), axis=axis)
    return op(step, call, shape.transpose, y, perm=[axis, *range(axis), *range(axis + 1, y.ndim)])


def _positions_taken(call: Call, axis: int) -> np.ndarray | None:
    """The positions that a Gather or Slice takes along `axis`, if it takes some and does nothing else."""
    x, *indices = call.args
    if not all(y is None or is_static(y) for y in indices):
        return None
    if call.op.function is indexing.gather:
        axes, frames = [call.get("axis")], indices[0]
    else:
        start, end, stride = int(indices[0].flat[0]), int(indices[1].flat[0]), (call.get("steps") or [1])[0]
        axes = call.get("axes") or list(range(indices[0].size))
        frames = np.arange(start, end if abs(end - start) < _WIDEST_SLICE else start, stride)
    return frames if [normalise(own, x.ndim) for own in axes] == [axis] and frames.size else None
