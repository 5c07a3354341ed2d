"""If, Scan and Loop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.call import Call
from onnx2jax.errors import InvalidModel, NotStreamable
from onnx2jax.graph import Graph, Node
from onnx2jax.ops.axes import normalise
from onnx2jax.ops.control.common import carriable, layout_of, single_boolean
from onnx2jax.ops.tagged import untagged
from onnx2jax.ops.values import is_static
from onnx2jax.passes.prune import prune
from onnx2jax.pulse.dispatch import Body, op, rule, run_node, setting, unmerged
from onnx2jax.pulse.framewise import Axes, meet
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timeline import Length
from onnx2jax.pulse.values import Running, Signal, Sizes, Span, Timed, depends_on_time, time_axes

_TRUE = np.array(True)
_TRIPS = np.array([0, 1, 2, 3, 1009, 65_537, 1_000_003])


@rule("If")
def if_(step: Step, call: Call) -> list[Any]:
    (condition,), branches = call.args, [call.get("then_branch"), call.get("else_branch")]
    if depends_on_time(condition):
        raise NotStreamable("its condition depends on the total length, or on the whole sequence")
    condition = single_boolean(condition)
    if is_static(condition):
        return branches[not condition]()
    # The condition holds for the whole stream, but its value comes with `init`.
    pairs = list(zip(*(branch() for branch in branches), strict=True))
    if any(a.shape != b.shape or time_axes(a).keys() != time_axes(b).keys() for a, b in pairs):
        raise NotStreamable("its branches give different shapes, and its condition is not a constant")
    lengths = [
        (a.values, b.values)
        for x, y in pairs
        for a, b in zip(time_axes(x).values(), time_axes(y).values(), strict=True)
    ]
    if not all(step.timeline.holds(a == b) for a, b in lengths):
        raise NotStreamable("its branches give different lengths, and its condition is not a constant")
    return [op(step, call, "Where", condition, a, b) for a, b in pairs]


@rule("Scan")
def scan(step: Step, call: Call) -> list[Any]:
    if call.op.since < 9:
        raise NotStreamable("there is no rule for the Scan of opset 8")
    body, count = call.get("body"), call.get("num_scan_inputs")
    state, inputs = list(call.args[:-count]), call.args[-count:]
    stacked = len(call.ctx.outputs) - len(state)
    axes = [
        normalise(axis, x.ndim)
        for x, axis in zip(inputs, call.get("scan_input_axes") or [0] * count, strict=True)
    ]
    backward = call.get("scan_input_directions") or [0] * count
    out_axes, out_backward = (
        call.get(f"scan_output_{name}") or [0] * stacked for name in ("axes", "directions")
    )
    if any(axis in time_axes(x) for x, axis in zip(inputs, axes, strict=True)):
        if any(backward) or any(out_backward):
            raise NotStreamable("it runs backward along time, so its first result needs the last frame")
        _require_timeless([*state, *body.captured.values()])
        plain = body.plain()
        return _along_time(
            step, call, lambda old, frames: plain(*old, *frames), state, inputs, axes, out_axes
        )
    trips, rows = inputs[0].shape[axes[0]], []
    limits.enforce(trips, limits.UNROLLED_TRIPS, "trips of a Scan unrolled in a stream")
    for trip in range(trips):
        places = [np.array(trips - 1 - trip if back else trip) for back in backward]
        frames = [
            op(step, call, "Gather", x, at, axis=axis)
            for x, at, axis in zip(inputs, places, axes, strict=True)
        ]
        results = body(*state, *frames)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *_stacked(step, call, rows, len(state), out_axes, out_backward)]


def _stacked(
    step: Step, call: Call, rows: list[Any], first: int, axes: Sequence[int], backward: Sequence[int]
) -> list[Any]:
    if not rows and any(call.ctx.outputs[first:]):
        raise NotStreamable("it runs no trips, so its scan outputs are empty")
    return [
        stack(step, call, column[:: -1 if back else 1], axis) if call.ctx.wants(first + index) else None
        for index, (column, axis, back) in enumerate(
            zip(zip(*rows, strict=True), axes, backward, strict=False)
        )
    ]


def stack(step: Step, call: Call, items: Sequence[Any], axis: int) -> Any:
    return op(step, call, "Concat", *(op(step, call, "Unsqueeze", x, axes=[axis]) for x in items), axis=axis)


def _require_timeless(values: Sequence[Any]) -> None:
    if any(map(depends_on_time, values)):
        raise NotStreamable("each trip along time depends on the whole sequence, or on its length")


def _along_time(
    step: Step,
    call: Call,
    body: Any,
    initial: Sequence[Any],
    inputs: Sequence[Any],
    axes: Sequence[int],
    out_axes: Sequence[int],
) -> list[Any]:
    """Runs `body(state, frames)` on each frame. On a frame outside the sequence, the state holds still."""
    inputs = [unmerged(step, x) if isinstance(x, Signal) else x for x in inputs]
    if any(time_axes(x).keys() - {axis} for x, axis in zip(inputs, axes, strict=True)):
        raise NotStreamable("an input has time on an axis that it does not scan")
    labels = [
        ["time" if own == axis else None for own in range(x.ndim)]
        for x, axis in zip(inputs, axes, strict=True)
    ]
    meeting = meet(step, inputs, Axes(labels, []))["time"]
    length = meeting.length
    span = Span.step(length, length.least_delay if meeting.delay is None else meeting.delay)
    step.prime(span)
    frames = [
        jnp.moveaxis(untagged(step.read(x, {axis: span})), axis, 0)
        for x, axis in zip(inputs, axes, strict=True)
    ]
    slots = [step.slot(x) for x in carriable(initial)]

    def trip(old: list[Any], current: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        real, frame = current
        results = carriable(body(old, frame))
        if layout_of(new := results[: len(old)]) != layout_of(old):
            raise NotStreamable("the shapes that it carries change from frame to frame")
        return [jnp.where(real, a, b) for a, b in zip(new, old, strict=True)], [
            jnp.where(real, y, jnp.zeros_like(y)) for y in results[len(old) :]
        ]

    finals, rows = jax.lax.scan(trip, [slot.value for slot in slots], (step.real(span), frames))
    for slot, final in zip(slots, finals, strict=True):
        slot.value = final
    places = [normalise(axis, y.ndim) for y, axis in zip(rows, out_axes, strict=True)]
    signals = [
        step.signal(jnp.moveaxis(y, 0, axis), axis, length, span.delay)
        for y, axis in zip(rows, places, strict=True)
    ]
    return [*(Running(final, call.ctx.label) for final in finals), *signals]


@rule("Loop")
def loop(step: Step, call: Call) -> list[Any]:
    trips, condition, *state = (*call.args, None, None)[: max(len(call.args), 2)]
    body, going = call.get("body"), _TRUE if condition is None else condition
    if isinstance(trips, Sizes):
        return _loop_along_time(step, call, body, step.timeline.length(trips.values.ravel()), going, state)
    if trips is not None and not is_static(trips):
        raise NotStreamable("its trip count is computed from data")
    rows: list[Any] = []
    while (trips is None or len(rows) < trips.item()) and _decided(going):
        limits.enforce(len(rows), limits.UNROLLED_TRIPS, "trips of a Loop unrolled in a stream")
        going, *results = body(np.array(len(rows)), _TRUE, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    zeros = [0] * len(call.ctx.outputs)
    return [*state, *_stacked(step, call, rows, len(state), zeros, zeros)]


def _decided(condition: Any) -> bool:
    if not is_static(condition):
        raise NotStreamable("when it stops depends on data or on the total length")
    return bool(single_boolean(condition))


def _loop_along_time(
    step: Step, call: Call, body: Body, length: Length, going: Any, state: list[Any]
) -> list[Any]:
    """What the body reads of a sequence at its counter becomes a scanned input."""
    graph, values = body.graph, dict(body.captured)
    if len(graph.inputs) != 2 + len(state):
        raise InvalidModel(f"its body has {len(graph.inputs)} inputs, but needs {2 + len(state)}")
    values[graph.inputs[1]] = _TRUE
    nodes, scanned = [], {}
    for node in graph.nodes:
        if all(name in values for name in node.reads):
            values |= run_node(step, node, values)
        elif any(depends_on_time(values.get(name)) for name in node.reads):
            scanned[node.outputs[0]] = _frames_at_counter(step, call, graph, node, values, length)
        else:
            nodes.append(node)
    if not (_decided(going) and _decided(values.get(graph.outputs[0]))):
        raise NotStreamable("it stops before the end of the sequence")
    rest = prune(Graph((), tuple(nodes), graph.outputs[1:]))
    if graph.inputs[0] in rest.captures:
        scanned[graph.inputs[0]] = counter(step, length)
    known = {name: values[name] for name in rest.captures if name in values}
    _require_timeless([*state, *known.values()])

    def trip(old: list[Any], frames: list[Any]) -> list[Any]:
        current = dict(zip((*graph.inputs[2:], *scanned, ""), (*old, *frames), strict=True))
        return step.interpreter.evaluate(rest, known | current)

    inputs = [*scanned.values(), op(step, call, "ConstantOfShape", Sizes(length.values[None]))]
    return _along_time(
        step, call, trip, state, inputs, [0] * len(inputs), [0] * (len(rest.outputs) - len(state))
    )


def _frames_at_counter(
    step: Step, call: Call, graph: Graph, node: Node, values: dict[str, Any], length: Length
) -> Any:
    """The results of `node` in all trips, if it takes frames of a sequence that move with the counter."""
    x, others = values.get(node.inputs[0]), node.inputs[1:]
    refusal = NotStreamable(
        f"in its body, {node.label} reads more of a sequence than the frames at the counter"
    )
    index = prune(Graph((), graph.nodes, tuple(filter(None, others))))
    free = set(index.captures) - values.keys() - {graph.inputs[0]}
    if node.kind not in ("Gather", "Slice") or not isinstance(x, Timed) or free or len(x.lengths) > 1:
        raise refusal
    (axis,) = x.lengths

    def taken(trip: int) -> tuple[np.ndarray, Call]:
        given = dict(values) | {graph.inputs[0]: np.array(trip)}
        for inner in index.nodes:
            given |= {} if all(name in values for name in inner.outputs) else run_node(step, inner, given)
        own = step.interpreter.bind(node, given)
        if not all(y is None or is_static(y) for y in own.args[1:]):
            raise refusal
        if node.kind == "Gather":
            along, frames = [setting(own, "axis")], own.args[1]
        else:
            along, frames = (
                setting(own, "axes") or [0],
                np.arange(
                    own.args[1].flat[0],
                    min(own.args[2].flat[0], own.args[1].flat[0] + 2**16),
                    (setting(own, "steps") or [1])[0],
                ),
            )
        if (
            [normalise(a, x.ndim) for a in along] != [axis]
            or (np.size(own.args[1]) > 1
            and node.kind == "Slice")
        ):
            raise refusal
        return frames, own

    first, second, *later = (taken(int(trip))[0] for trip in _TRIPS)
    if not first.size or first.shape != second.shape or first.min() < 0 or first.size >= 2**16:
        raise refusal
    stride = int((second - first).flat[0])
    if stride < 1 or not all(
        np.array_equal(y, first + stride * trip) for y, trip in zip((second, *later), _TRIPS[1:], strict=True)
    ):
        raise refusal
    starts = counter(step, length, 0, stride)
    starts = (
        op(step, call, "Unsqueeze", starts, axes=list(range(1, 1 + first.ndim))) if first.ndim else starts
    )
    frames = op(step, call, "Gather", x, op(step, call, "Add", starts, first.astype(np.int64)), axis=axis)
    return op(step, call, "Transpose", frames, perm=[axis, *range(axis), *range(axis + 1, frames.ndim)])
