"""A Scan or Loop that makes one trip for each frame."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Graph, Value, flow, normalise
from onnx2jax.core.labels import Axes
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidModel, NotStreamable
from onnx2jax.ops.control.common import carriable, layout_of, single_boolean
from onnx2jax.ops.math import generators
from onnx2jax.ops.tensor import sequences, shape
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.pulse import due, timed
from onnx2jax.pulse.dispatch import Body, op, run_node
from onnx2jax.pulse.framewise import shared_axes
from onnx2jax.pulse.generic import USES_LENGTH
from onnx2jax.pulse.rules.counters import CountedLoop
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.rules.written import Written, versions
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Running, Signal, Sizes, Span, Stacked, StreamValue, Timed
from onnx2jax.pulse.timeline import Length

Arrays = list[Array]
Trip = Callable[[Arrays, Arrays], Sequence[Value]]
Scanned = Sequence[tuple[timed.StreamTensor, int]]  # each input, with the axis that is scanned

TRUE = np.array(True)


def decided(condition: object) -> bool:
    if not is_static(condition):
        raise NotStreamable(
            "there is no rule for a loop that stops by a condition on data, or on the total length"
        )
    return bool(single_boolean(condition))


def _require_ready(values: Sequence[object]) -> None:
    """What every trip gets must be known from the first one on."""
    due.require_early(values)
    if any(isinstance(x, Sizes) for x in values):
        raise NotStreamable(USES_LENGTH)
    if any(timed.depends_on_time(x) and not isinstance(x, Running) for x in values):
        raise NotStreamable("there is no rule for a loop along time that gives each trip a whole sequence")


def along_time(
    step: Step,
    call: Call,
    body: Trip,
    initial: Sequence[StreamValue],
    captured: Sequence[StreamValue],
    scanned: Scanned,
    out_axes: Sequence[int],
) -> list[Any]:
    """Runs `body(state, frames)` on each frame. On a frame outside the sequence, the state holds still."""
    given = [*initial, *captured, *(x for x, _ in scanned if not isinstance(x, Timed))]
    _require_ready(given)
    scanned = [(step.unmerged(x) if isinstance(x, Signal) else x, axis) for x, axis in scanned]
    if any(timed.time_axes(x).keys() - {axis} for x, axis in scanned):
        raise NotStreamable("there is no rule for an input with time on an axis that it does not scan")
    labels = [[*[None] * axis, "time"] for _, axis in scanned]
    time = shared_axes(step, [x for x, _ in scanned], Axes(labels, []))["time"]
    delays = [due.delay_for(step, x, time.length) for x in given]
    span = Span.step(time.length, max([time.least_delay, *delays]))
    step.prime(span)
    step.delays[span.length] = max(span.delay, step.delays.get(span.length, span.delay))  # to flush it
    frames = [jnp.moveaxis(untagged(step.read(x, {axis: span})), axis, 0) for x, axis in scanned]
    firsts = carriable(list(map(timed.unwrapped, initial)))
    # A state that starts from the first frames is set anew, up to the first trip.
    late = {index: firsts[index] for index, x in enumerate(initial) if isinstance(x, Running)}
    slots = [step.slot(f"state {i}", jnp.zeros_like(x) if i in late else x) for i, x in enumerate(firsts)]

    def trip(old: Arrays, current: tuple[Array, Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        real, fresh, frame = current
        old = [jnp.where(fresh[0], late[index], x) if index in late else x for index, x in enumerate(old)]
        results = carriable(body(old, frame))
        if layout_of(new := results[: len(old)]) != layout_of(old):
            raise NotStreamable(
                "the shapes that it carries change from frame to frame, and a stream's state cannot"
            )
        kept: Arrays = [jnp.where(real, a, b) for a, b in zip(new, old, strict=True)]
        return kept, [jnp.where(real, y, jnp.zeros_like(y)) for y in results[len(old) :]]

    fresh: Arrays = [step.offsets(span) <= 0] if late else []
    finals, rows = flow.scan(trip, [slot.value for slot in slots], (step.real(span), fresh, frames))
    for slot, final in zip(slots, finals, strict=True):
        slot.value = final
    places = [(y, normalise(axis, y.ndim)) for y, axis in zip(rows, out_axes, strict=True)]
    signals = [step.signal(jnp.moveaxis(y, 0, axis), axis, time.length, span.delay) for y, axis in places]
    return [*(Running(final, call.ctx.label) for final in finals), *signals]


def loop_along_time(
    step: Step, call: Call, body: Body, length: Length, going: object, state: list[StreamValue]
) -> list[StreamValue]:
    """What the body reads of a sequence at its counter becomes a scanned input."""
    graph, values = body.graph, dict(body.captured)
    if len(graph.inputs) != 2 + len(state):
        raise InvalidModel(f"its body has {len(graph.inputs)} inputs, but needs {2 + len(state)}")
    values[graph.inputs[1]] = TRUE
    buffers = {index: x for index, x in enumerate(state) if isinstance(x, Timed)}
    alike = {name: x for index, x in buffers.items() for name in versions(graph, graph.inputs[2 + index])}
    trips, nodes, scanned = CountedLoop(step, call, graph, values, length), [], dict[str, Timed]()
    for node in graph.nodes:
        if all(name in values for name in node.reads):
            values |= run_node(step, node, values)
        elif node.is_a(shape.shape_of, shape.size_of) and node.inputs[0] in alike:
            values |= run_node(step, node, alike)
        elif node.inputs and isinstance(values.get(node.inputs[0]), Timed):
            scanned[node.outputs[0]] = trips.frames_taken(node)
        else:
            nodes.append(node)
    if not (decided(going) and decided(values.get(graph.outputs[0]))):
        raise NotStreamable("there is no rule for a loop along time whose condition is false")
    written = {index: Written.of(trips, x, index) for index, x in buffers.items()}
    for own in written.values():
        for node in own.indices:
            nodes[nodes.index(node)], indices = own.within_window(node)
            values |= indices
    appended = _appended(graph, state)
    carried = [index for index in range(len(state)) if index not in appended]
    stacked = range(len(state), len(graph.outputs) - 1)
    wanted = (*(graph.outputs[1 + index] for index in (*carried, *stacked)), *appended.values())
    rest = prune(Graph((), tuple(nodes), wanted))
    if graph.inputs[0] in rest.captures:
        scanned[graph.inputs[0]] = counter(step, length)
    captured = {name: values[name] for name in rest.captures if name in values}
    known = {name: timed.unwrapped(x) for name, x in captured.items()}
    names = [*(graph.inputs[2 + index] for index in carried), *scanned]

    def trip(old: Arrays, frames: Arrays) -> list[Value]:
        given = dict(zip(names, (*old, *frames), strict=False))
        for (index, own), frame in zip(written.items(), frames[len(scanned) :], strict=False):
            name = graph.inputs[2 + index]
            given[name] = own.window(given[name], frame)
        results = step.interpreter.evaluate(rest, known | given)
        for index, own in written.items():
            (window,) = carriable([results[place := carried.index(index)]])
            results[place], row = own.moved_on(window)
            results.append(row)
        return results

    # The last input only sets the count of trips.
    count = op(step, call, generators.constant_of_shape, Sizes(length.values[None]))
    inputs = [*scanned.values(), *(own.unwritten_frames() for own in written.values()), count]
    initial = [written[index].earlier_frames() if index in written else state[index] for index in carried]
    rows = [0] * (len(wanted) - len(carried) + len(written))
    outputs = along_time(step, call, trip, initial, list(captured.values()), [(x, 0) for x in inputs], rows)
    results = dict(zip((*carried, *stacked, *appended), outputs, strict=False))
    results |= {i: own.result(y) for (i, own), y in zip(written.items(), outputs[len(wanted) :], strict=True)}
    results |= {index: Stacked(results[index]) for index in appended}
    return [results[index] for index in sorted(results)]


def _appended(graph: Graph, state: Sequence[StreamValue]) -> dict[int, str]:
    """For each carried sequence, the item that a trip adds to it: a scan output by another name."""
    items = {}
    for index in (index for index, x in enumerate(state) if isinstance(x, tuple)):
        old, node = graph.inputs[2 + index], graph.producers.get(graph.outputs[1 + index])
        appends = node and node.is_a(sequences.sequence_insert) and not any(node.inputs[2:])
        unshared = node and graph.readers.get(old) == [node] and graph.readers.get(node.outputs[0]) == [None]
        if node is None or state[index] or not (appends and unshared):
            raise NotStreamable("there is no rule to do more with a carried list than append to an empty one")
        items[index] = node.inputs[1]
    return items
