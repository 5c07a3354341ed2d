"""Runs an operator that treats each frame alone, given where it puts each axis of its inputs."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Call, is_custom
from onnx2jax.core.labels import Axes
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.refusals import Uneven
from onnx2jax.pulse.step import Step, as_array, select
from onnx2jax.pulse.timed import Field, Signal, Span, Spans, Timed, time_axes, unwrapped
from onnx2jax.pulse.timeline import Length
from onnx2jax.runtime.tags import propagate

T = TypeVar("T")
Dimensions = Sequence[int | Length]
LabelledSpans = Mapping[Hashable, Span]


@dataclass(frozen=True)
class SharedAxis:
    """One time axis, as all the operands of a node share it. With no signal on it, it has no delay."""

    length: Length
    outer: int = 1
    delay: int | None = None
    counted: bool = False

    @property
    def least_delay(self) -> int:
        return self.length.least_delay if self.delay is None else self.delay

    def joined(self, step: Step, other: "SharedAxis") -> "SharedAxis":
        if other.counted and not self.counted:
            return other.joined(step, self)
        rates = self.outer * self.length.rate, other.outer * other.length.rate
        if rates[0] != rates[1]:
            raise Uneven(f"its inputs have {rates[0]} and {rates[1]} frames in a step", rates)
        if other.counted and other.outer != self.outer:
            raise NotStreamable("its inputs have time merged with other axes in different ways")
        equal = self.outer * self.length.values == other.outer * other.length.values
        step.timeline.require(equal, "its inputs differ in length along time")
        delays = [delay for delay in (self.delay, other.delay) if delay is not None]
        return replace(self, delay=max(delays, default=None))


def shared_axes(
    step: Step, args: Sequence[object], axes: Axes, shape: Dimensions = ()
) -> dict[Hashable, SharedAxis]:
    """The time axes among a node's inputs, by label."""
    shared: dict[Hashable, SharedAxis] = {
        label: SharedAxis(size) for label, size in enumerate(shape) if isinstance(size, Length)
    }
    for index, x in enumerate(args):
        if not isinstance(x, Timed):
            continue
        for axis, length in x.lengths.items():
            own = SharedAxis(length, x.outer, x.delays.get(axis), isinstance(x, Signal) or axis in x.counted)
            label = axes.of_input(index, axis)
            shared[label] = own.joined(step, shared[label]) if label in shared else own
    for index, x in enumerate(args):
        for axis, size in enumerate(getattr(x, "shape", ())):
            if size != 1 and axis not in time_axes(x) and axes.of_input(index, axis) in shared:
                raise NotStreamable(
                    f"it has the length {size} baked in. Export the model with a dynamic time axis"
                )
    return shared


def routes(args: Sequence[object], axes: Axes, spans: LabelledSpans) -> list[Spans]:
    """Each input's spans by axis, from spans by label."""
    return [{axis: spans[axes.of_input(i, axis)] for axis in time_axes(x)} for i, x in enumerate(args)]


def per_frame(step: Step, call: Call, axes: Axes, shape: Dimensions | None = None) -> Sequence[Timed | None]:
    """`shape` is for the operator's input of that name: sizes, and a `Length` for each time axis.

    The output's labels are then the numbers of its axes.
    """
    signals = [x for x in call.args if isinstance(x, Signal)]
    timed = [x for x in call.args if isinstance(x, Timed)]
    lengths = [size for size in shape or () if isinstance(size, Length)]
    # Filling in margins commutes with anything that is done to each frame alike.
    alike = len(signals) == len(timed) and len({(x.margins, x.delay, x.length) for x in signals}) == 1
    margins = signals[0].margins if alike and len(lengths) < 2 and not is_custom(call.op) else None
    args = [step.as_signal(x) if isinstance(x, Signal) and not margins else x for x in call.args]
    shared = shared_axes(step, args, axes, shape or ())
    if margins and len(shared) > 1:
        settled = [step.as_signal(x) if isinstance(x, Signal) else x for x in args]
        return per_frame(step, replace(call, args=settled), axes, shape)
    if len(shared) > 1 or not signals:
        return _deferred(replace(call, args=[unrepeated(step, x) for x in args]), axes, shared, shape)
    ((label, time),) = shared.items()
    spans = {label: Span.step(time.length, time.least_delay, time.outer)}
    frames = [step.read(x, own) for x, own in zip(args, routes(args, axes, spans), strict=True)]
    outputs = (
        _on_real_frames(call, frames, axes.of_output(0).index(label), step.real(spans[label]))
        if is_custom(call.op)
        else _run(call, frames, spans, shape)
    )
    facts = {"outer": time.outer, "margins": margins, "silent": margins.before if margins else 0}
    results = [
        None
        if y is None or not call.ctx.wants(i)
        else step.signal(y, axes.of_output(i).index(label), time.length, time.least_delay, **facts)
        for i, y in enumerate(outputs)
    ]
    if (y := results[0]) and not margins and time.outer == 1 and _repeats(step, call, args, y):
        smaller = replace(call, args=[unrepeated(step, x) for x in args])
        step.repeats[y] = _field(smaller, axes, shared, shape, 0, y)
    return results


def unrepeated(step: Step, x: T) -> T | Field:
    """For a reader of many steps' frames: grouped heads are then stored before they are repeated."""
    return step.repeats.get(x, x) if isinstance(x, Signal) else x


def _repeats(step: Step, call: Call, args: Sequence[object], y: Signal) -> bool:
    """Whether `y` has more items than the signals that it comes from, by steps that are cheap to redo."""
    timed = {index for index, x in enumerate(args) if isinstance(x, Timed)}
    scalars = (math.prod(getattr(x, "shape", ())) == 1 for x in args if not isinstance(x, Timed))
    scales = call.op.elementwise and call.op.arithmetic and len(timed) == 1 and all(scalars)
    if not (scales or timed <= set(call.op.places(call.op.moves, len(args)))):
        return False
    stored, pending = set[Signal](), [unrepeated(step, x) for x in args]
    while pending:
        if isinstance(x := pending.pop(), Signal):
            stored.add(x)
        elif isinstance(x, Field):
            if not x.delays:
                return False
            pending += x.operands
    return sum(math.prod(x.shape) for x in stored) < math.prod(y.shape)


def _on_real_frames(call: Call, frames: Sequence[Any], axis: int, real: Array) -> list[Any]:
    """A user's operator may be singular anywhere, so no value or derivative passes outside the sequence."""
    shape = jnp.broadcast_shapes(*(x.shape for x in frames if x is not None))
    inputs = [x if x is None else select(real, axis, jnp.broadcast_to(untagged(x), shape), 1) for x in frames]
    return [y if y is None else select(real, axis, y, 0) for y in call(*inputs)]


def _run(
    call: Call, frames: Sequence[object], spans: LabelledSpans, shape: Dimensions | None
) -> list[Tensor]:
    if shape is not None:
        sizes = [spans[i].outer * spans[i].count if i in spans else size for i, size in enumerate(shape)]
        call = replace(call, attributes={**call.attributes, "shape": sizes})
    probing = any(span.at is not None for span in spans.values())
    return propagate(replace(call, args=frames, must_fold=probing))


def _deferred(
    call: Call, axes: Axes, shared: Mapping[Hashable, SharedAxis], shape: Dimensions | None
) -> list[Field | None]:
    if any(time.outer > 1 for time in shared.values()):
        raise NotStreamable("it has two time axes, and one is merged with another axis")

    def dry_run() -> list[Array | None]:
        frames = [jnp.zeros(x.shape, x.dtype) if isinstance(x, Timed) else unwrapped(x) for x in call.args]
        spans = {label: Span.step(time.length, 0) for label, time in shared.items()}
        return [
            jnp.asarray(as_array(y)) if y is not None and call.ctx.wants(i) else None
            for i, y in enumerate(_run(call, frames, spans, shape))
        ]

    return [
        None if y is None else _field(call, axes, shared, shape, index, y)
        for index, y in enumerate(jax.eval_shape(dry_run))
    ]


def _field(
    call: Call,
    axes: Axes,
    shared: Mapping[Hashable, SharedAxis],
    shape: Dimensions | None,
    index: int,
    like: jax.ShapeDtypeStruct | Signal,
) -> Field:
    labels = {axes.of_output(index).index(label): label for label in shared}
    own = {axis: shared[labels[axis]] for axis in sorted(labels)}

    def by_label(spans: Spans) -> LabelledSpans:
        return {label: spans[axis] for axis, label in labels.items()}

    return Field(
        call.op,
        like.shape,
        like.dtype,
        {axis: time.length for axis, time in own.items()},
        lambda frames, spans: _run(call, frames, by_label(spans), shape)[index],
        call.args,
        lambda spans: routes(call.args, axes, by_label(spans)),
        {axis: time.delay for axis, time in own.items() if time.delay is not None},
        frozenset(axis for axis, time in own.items() if time.counted),
    )
