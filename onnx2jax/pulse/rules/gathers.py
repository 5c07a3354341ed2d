"""Gathers along time, at indices that follow from position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax.core import Array, Call, normalise
from onnx2jax.core.labels import Axes, axes_of
from onnx2jax.core.tagged import Tensor
from onnx2jax.core.values import is_static, to_namespace
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse.dispatch import op, rule
from onnx2jax.pulse.rules.positional import frames_at, namespace
from onnx2jax.pulse.rules.reach import Reach, indices_at, moves_on_by, reads_of, sample_rows
from onnx2jax.pulse.step import Step, as_array
from onnx2jax.pulse.timed import Field, Signal, Sizes, Span, Spans, StreamValue, Timed, is_positional
from onnx2jax.runtime.tags import propagate


@dataclass(frozen=True)
class _Naming:
    """Which of the indices name frames: all of them, or one `part` of each tuple."""

    part: int | None

    def positions(self, indices: Array) -> Array:
        return indices if self.part is None else indices[..., self.part]

    def replaced(self, indices: Array, positions: Array) -> Array:
        if self.part is None:
            return positions
        xp = namespace(indices, positions)
        is_time = np.arange(indices.shape[-1]) == self.part
        return xp.where(is_time, to_namespace(xp, positions)[..., None], to_namespace(xp, indices))

    def renumbered(self, indices: Array) -> Array:
        """For a tensor that has one frame for each index, in their order."""
        sizes = self.positions(indices).shape
        return self.replaced(indices, np.arange(math.prod(sizes)).reshape(sizes))


@rule(indexing.gather, indexing.gather_elements, indexing.gather_nd)
def gather(step: Step, call: Call) -> StreamValue:
    x, indices = call.args
    if not isinstance(x, Timed):
        return None
    single = not isinstance(indices, Timed) and indices.ndim <= 1 and math.prod(indices.shape) == 1
    if call.op.function is indexing.gather and single:
        return _one_frame(step, call, x, normalise(call.get("axis"), x.ndim))
    if len(x.lengths) > 1 or isinstance(indices, Sizes):
        return None
    if (axes := axes_of(call)) is None or (naming := _naming(call, x, axes)) is None:
        return None
    if is_static(indices):
        if not is_positional(x) or not indices.size or naming.positions(indices).min() < 0:
            return None
        frames = frames_at(step, x, min(x.lengths), naming.positions(indices).ravel())
        return op(step, call, call.op.function, frames, naming.renumbered(indices), **call.attributes)
    if not is_positional(indices):
        return None
    if not is_positional(x) and len(indices.lengths) == 2 and len(indices.counted) == 1:
        return _broadcast_later(step, call, axes)
    named = indices
    if naming.part is not None:
        named = op(step, call, indexing.gather, indices, np.array(naming.part), axis=-1)
    if is_positional(x):
        step.recall("from the start", lambda: indices_at(step, named, sample_rows(step, named)).size)
        return _of_positions(step, call, axes, naming)
    return _of_signal(step, call, axes, naming, named) if len(indices.lengths) == 1 else None


def _one_frame(step: Step, call: Call, x: Timed, axis: int) -> StreamValue:
    if axis not in x.lengths:
        return None
    start = step.sizes_of(call.args[1])
    end = np.where(start == -1, 2**63 - 1, start + 1)
    frame = op(step, call, slicing.slice_, x, step.as_sizes(start), step.as_sizes(end), axes=[axis])
    return frame if call.args[1].ndim else op(step, call, shape.squeeze, frame, axes=[axis])


def _broadcast_later(step: Step, call: Call, axes: Axes) -> StreamValue:
    """For indices that are repeated along a second time axis, as those of the keys are for each query."""
    (x, indices), labels = call.args, axes.of_output(0)
    (axis,) = indices.lengths.keys() - indices.counted
    y = op(step, call, call.op.function, x, frames_at(step, indices, axis, np.array([0])), **call.attributes)
    sizes = step.whole_shape(y)
    sizes[labels.index(axes.of_input(1, axis))] = indices.lengths[axis].values
    return op(step, call, shape.expand, y, Sizes(sizes))


def _naming(call: Call, x: Timed, axes: Axes) -> _Naming | None:
    """None unless the indices name frames, and have time only on axes of their own."""
    (axis,), indices = x.lengths, call.args[1]
    own = [axes.of_input(1, time) for time in getattr(indices, "lengths", ())]
    if any(label is None or label in axes.inputs[0] for label in own):
        return None
    if call.op.function is not indexing.gather_nd:
        return _Naming(None) if axis == normalise(call.get("axis"), x.ndim) else None
    part = axis - call.get("batch_dims")
    return _Naming(part) if 0 <= part < indices.shape[-1] else None


def _of_positions(step: Step, call: Call, axes: Axes, naming: _Naming) -> Field:
    x, indices = call.args
    ((axis, length),), labels = x.lengths.items(), axes.of_output(0)
    places = {time: labels.index(axes.of_input(1, time)) for time in indices.lengths}
    sizes = {axes.of_input(i, own): size for i in (0, 1) for own, size in enumerate(call.args[i].shape)}

    def route(spans: Spans) -> list[Spans]:
        own = {time: spans[place] for time, place in places.items()}
        on_host = step.planning and all(is_static(span.at) for span in own.values())
        content = step.content(indices, own) if on_host else None
        at = naming.positions(as_array(step.read(indices, own)) if content is None else content)
        return [{axis: Span.over(length, at.ravel())}, own]

    def compute(operands: Sequence[Tensor], spans: Spans) -> Tensor:
        args = [operands[0], naming.renumbered(as_array(operands[1]))]
        return propagate(replace(call, args=args, must_fold=all(map(is_static, args))))[0]

    lengths = {place: indices.lengths[time] for time, place in places.items()}
    made = Field(
        call.op, tuple(sizes[label] for label in labels), x.dtype, lengths, compute, call.args, route
    )
    return replace(made, counted=frozenset(places[time] for time in indices.counted))


def _of_signal(step: Step, call: Call, axes: Axes, naming: _Naming, named: Field) -> Signal:
    x, indices = step.unmerged(call.args[0]), call.args[1]
    ((own, length),) = indices.lengths.items()
    reads = step.recall("reads", lambda: reads_of(step, named, x.length))
    reach = Reach.of(reads, length, x.length, (length.least_delay, x.delay))
    advance = naming.replaced(np.zeros(indices.shape[-1], int), np.array(x.length.rate))
    relative = step.recall("relative", lambda: moves_on_by(step, indices, advance))
    at = as_array(step.read(indices, {own: Span(length, reach.delay, length.rate, relative=relative)}))
    span = reach.span(x.length)
    at = naming.replaced(at, (naming.positions(at) - step.start(span)).clip(0, span.count - 1))
    (y,) = call(step.window(x, span), at)
    return step.signal(y, axes.of_output(0).index(axes.of_input(1, own)), length, reach.delay)
