"""If, Scan and Loop."""

from collections.abc import Sequence

import numpy as np

from onnx2jax import limits
from onnx2jax.core import Call, normalise
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.control import branch, loop, scan
from onnx2jax.ops.control.common import single_boolean
from onnx2jax.ops.control.nest import in_nest
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import Body, op, rule, with_running
from onnx2jax.pulse.rules.sequences import stack
from onnx2jax.pulse.rules.trips import TRUE, along_time, decided, loop_along_time
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Sizes, StreamValue, depends_on_time, time_axes

Rows = list[list[StreamValue]]  # the scan outputs of each trip
_SCAN_LISTS = ("axes", "directions")


@rule(branch.if_)
def if_(step: Step, call: Call) -> list[StreamValue]:
    (condition,), branches = call.args, [call.get("then_branch"), call.get("else_branch")]
    if isinstance(condition, Sizes):
        if (settled := step.timeline.settled(condition.values)) is None:
            raise NotStreamable("its condition depends on the total length")
        condition = np.asarray(settled)
    if depends_on_time(condition):
        raise NotStreamable("there is no rule for a condition that is computed from the sequence")
    condition = single_boolean(condition)
    if is_static(condition):
        return branches[not condition]()
    # The condition holds for the whole stream, but its value comes with `init`.
    pairs = list(zip(*(body() for body in branches), strict=True))
    if any(a.shape != b.shape or time_axes(a).keys() != time_axes(b).keys() for a, b in pairs):
        raise NotStreamable("its branches give different shapes, and its condition is not a constant")
    lengths = ((length, time_axes(b)[axis]) for a, b in pairs for axis, length in time_axes(a).items())
    if not all(step.timeline.holds(a.values == b.values) for a, b in lengths):
        raise NotStreamable("its branches give different lengths, and its condition is not a constant")
    return [op(step, call, arithmetic.where, condition, a, b) for a, b in pairs]


def _repeated_body(call: Call) -> Body:
    body = call.get("body")
    if drawing := [node for node in body.graph.walk() if node.op.random]:
        raise NotStreamable(f"{drawing[0].label} in its body would draw the same numbers in every trip")
    return body


@rule(scan.scan)
@with_running(scan.scan)
def scan_(step: Step, call: Call) -> list[StreamValue]:
    body, count = _repeated_body(call), call.get("num_scan_inputs")
    state, inputs = list(call.args[:-count]), call.args[-count:]
    stacked = len(call.ctx.outputs) - len(state)
    axes, backward = (call.get(f"scan_input_{key}") or [0] * count for key in _SCAN_LISTS)
    out_axes, out_backward = (call.get(f"scan_output_{key}") or [0] * stacked for key in _SCAN_LISTS)
    axes = [normalise(axis, x.ndim) for x, axis in zip(inputs, axes, strict=True)]
    if any(axis in time_axes(x) for x, axis in zip(inputs, axes, strict=True)):
        if any(backward) or any(out_backward):
            raise NotStreamable("it runs backward along time, so its first result needs the last frame")
        plain, scanned = body.plain(), list(zip(inputs, axes, strict=True))
        captured = list(body.captured.values())
        return along_time(step, call, lambda old, now: plain(*old, *now), state, captured, scanned, out_axes)
    trips, rows = inputs[0].shape[axes[0]], []
    limits.enforce(trips, limits.UNROLLED_TRIPS, "trips of a Scan unrolled in a stream")
    with in_nest(call.ctx) as history:
        for trip in range(trips):
            history.count_trace()
            frames = [
                op(step, call, indexing.gather, x, np.array(trips - 1 - trip if back else trip), axis=axis)
                for x, back, axis in zip(inputs, backward, axes, strict=True)
            ]
            results = body(*state, *frames)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    return [*state, *_stacked(step, call, rows, len(state), out_axes, out_backward)]


def _stacked(
    step: Step, call: Call, rows: Rows, first: int, axes: Sequence[int], backward: Sequence[int]
) -> list[StreamValue]:
    if not rows:
        if any(call.ctx.outputs[first:][: len(axes)]):
            raise NotStreamable("it runs no trips, so its scan outputs are empty")
        return [None] * len(axes)
    columns = zip(zip(*rows, strict=True), axes, backward, strict=False)
    return [
        stack(step, call, column[::-1] if back else column, axis) if call.ctx.wants(index) else None
        for index, (column, axis, back) in enumerate(columns, first)
    ]


@rule(loop.loop)
@with_running(loop.loop)
def loop_(step: Step, call: Call) -> list[StreamValue]:
    (trips, condition), state = (*call.args, None, None)[:2], list(call.args[2:])
    body, going = _repeated_body(call), TRUE if condition is None else condition
    if isinstance(trips, Sizes):
        return loop_along_time(step, call, body, step.timeline.length(trips.values.ravel()), going, state)
    if trips is not None and not is_static(trips):
        raise NotStreamable("there is no rule for a trip count that is computed from data")
    rows: Rows = []
    with in_nest(call.ctx) as history:
        while (trips is None or len(rows) < trips.item()) and decided(going):
            history.count_trace()
            limits.enforce(len(rows), limits.UNROLLED_TRIPS, "trips of a Loop unrolled in a stream")
            going, *results = body(np.array(len(rows)), TRUE, *state)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    count = len(call.ctx.outputs) - len(state)
    zeros = [0] * (count - call.get("lists"))
    lists = (tuple(row[index] for row in rows) for index in range(len(zeros), count))
    return [*state, *_stacked(step, call, rows, len(state), zeros, zeros), *lists]
