"""If, Scan and Loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2jax import limits
from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.control import branch
from onnx2jax.ops.control import loop as looping
from onnx2jax.ops.control import scan as scanning
from onnx2jax.ops.control.common import single_boolean
from onnx2jax.ops.control.nest import in_nest
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import op, rule
from onnx2jax.pulse.rules.sequences import stack
from onnx2jax.pulse.rules.trips import TRUE, along_time, decided, loop_along_time, require_timeless
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Sizes, depends_on_time, time_axes


@rule(branch.if_)
def if_(step: Step, call: Call) -> list[Any]:
    (condition,), branches = call.args, [call.get("then_branch"), call.get("else_branch")]
    if depends_on_time(condition):
        raise NotStreamable("its condition depends on the total length, or on the whole sequence")
    condition = single_boolean(condition)
    if is_static(condition):
        return branches[not condition]()
    # The condition holds for the whole stream, but its value comes with `init`.
    pairs = list(zip(*(body() for body in branches), strict=True))
    if any(a.shape != b.shape or time_axes(a).keys() != time_axes(b).keys() for a, b in pairs):
        raise NotStreamable("its branches give different shapes, and its condition is not a constant")
    lengths = [
        (a.values, b.values)
        for x, y in pairs
        for a, b in zip(time_axes(x).values(), time_axes(y).values(), strict=True)
    ]
    if not all(step.timeline.holds(a == b) for a, b in lengths):
        raise NotStreamable("its branches give different lengths, and its condition is not a constant")
    return [op(step, call, arithmetic.where, condition, a, b) for a, b in pairs]


@rule(scanning.scan)
def scan(step: Step, call: Call) -> list[Any]:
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
        require_timeless([*state, *body.captured.values()])
        plain = body.plain()
        return along_time(step, call, lambda old, frames: plain(*old, *frames), state, inputs, axes, out_axes)
    trips, rows = inputs[0].shape[axes[0]], []
    limits.enforce(trips, limits.UNROLLED_TRIPS, "trips of a Scan unrolled in a stream")
    with in_nest(call.ctx) as history:
        for trip in range(trips):
            history.count_trace()
            places = [np.array(trips - 1 - trip if back else trip) for back in backward]
            frames = [
                op(step, call, indexing.gather, x, at, axis=axis)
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


@rule(looping.loop)
def loop(step: Step, call: Call) -> list[Any]:
    trips, condition, *state = (*call.args, None, None)[: max(len(call.args), 2)]
    body, going = call.get("body"), TRUE if condition is None else condition
    if isinstance(trips, Sizes):
        return loop_along_time(step, call, body, step.timeline.length(trips.values.ravel()), going, state)
    if trips is not None and not is_static(trips):
        raise NotStreamable("its trip count is computed from data")
    rows: list[Any] = []
    with in_nest(call.ctx) as history:
        while (trips is None or len(rows) < trips.item()) and decided(going):
            history.count_trace()
            limits.enforce(len(rows), limits.UNROLLED_TRIPS, "trips of a Loop unrolled in a stream")
            going, *results = body(np.array(len(rows)), TRUE, *state)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    zeros = [0] * len(call.ctx.outputs)
    return [*state, *_stacked(step, call, rows, len(state), zeros, zeros)]
