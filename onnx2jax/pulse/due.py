"""When a value that follows from a sequence's first or last frames is final, and what must wait for it."""

import functools
from collections.abc import Sequence

import numpy as np

from onnx2jax.core import Array, Call
from onnx2jax.core.labels import axes_of
from onnx2jax.core.tagged import Tensor
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import shape
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Due, Field, Running, Signal, Span, StreamValue, Timed, resized
from onnx2jax.pulse.timeline import Length

ALWAYS = -(2**31)  # a step before any other


def awaits_end(x: Running) -> bool:
    return x.due is None or bool(x.due.ends)


def require_early(values: Sequence[object]) -> None:
    """For what each frame of a sequence is computed from."""
    if late := [x for x in values if isinstance(x, Running) and awaits_end(x)]:
        raise NotStreamable(
            f"it needs the result of {late[0].source}, which is known only when the stream ends"
        )


def of_result(call: Call, plain: Call, inputs: Sequence[Running], index: int, y: Tensor) -> Due | None:
    """For one output of an operator on running values. `plain` is the call on their arrays."""
    dues = [x.due for x in inputs if x.due]
    if len(dues) < len(inputs):
        return None
    places = {x: place for place, x in enumerate(call.args) if isinstance(x, Running)}
    steps = (_steps(plain, places.get(x), due.steps, index, y) for x, due in zip(inputs, dues, strict=True))
    ends = {(span.length, span.delay): span for due in dues for span in due.ends}
    return Due(functools.reduce(np.maximum, steps), tuple(ends.values()), max(due.baked for due in dues))


def _steps(call: Call, place: int | None, steps: np.ndarray, index: int, y: Tensor) -> np.ndarray:
    """Frames that an operator keeps apart are still due one by one."""
    varying = [axis for axis, size in enumerate(steps.shape) if size > 1]
    if place is None or len(varying) != 1 or sum(x is call.args[place] for x in call.args) > 1:
        return np.array(steps.max(initial=ALWAYS))
    if call.op.function in (shape.reshape, shape.expand) and y.shape == call.args[place].shape:
        return steps
    axes = axes_of(call)
    if axes is None or not axes.keeps(label := axes.of_input(place, varying[0])):
        return np.array(steps.max())
    return steps.reshape(resized([1] * y.ndim, axes.of_output(index).index(label), -1))


def delay_for(
    step: Step, x: object, length: Length, start: np.ndarray | int = 0, offsets: Array | int = 0
) -> int:
    """The least delay of a sequence that needs the items of `x` for its frames at `start + offsets`.

    `start` may differ from probe to probe, and `offsets` from item to item.
    """
    if not isinstance(x, Running):
        return ALWAYS
    if x.due is None:
        raise NotStreamable(f"there is no rule to put the result of {x.source} into a sequence")
    needed = np.full(step.timeline.probes.shape, np.max(x.due.steps * length.rate - offsets, initial=ALWAYS))
    for span in x.due.ends:
        last_step = (span.length.values - 1 + span.delay) // span.length.rate
        needed = np.maximum(needed, last_step * length.rate - np.min(offsets))
    if (delay := step.timeline.most(needed - start)) is None:
        raise NotStreamable(f"its first frames need the result of {x.source}, which needs the last frames")
    return delay


def waiting(step: Step, x: Timed, values: Sequence[object]) -> Signal:
    """`x`, delayed until all `values` are final."""
    x = step.as_signal(x)
    return step.delayed(x, max(delay_for(step, value, x.length) for value in values))


def repeated(step: Step, y: StreamValue, x: Running) -> Signal:
    """`y` repeats `x` along time, so its frames are read only once `x` is final."""
    if not isinstance(y, Field) or len(y.lengths) > 1:
        raise NotStreamable(f"there is no rule to repeat the result of {x.source} along two time axes")
    ((axis, length),) = y.lengths.items()
    delay = max(delay_for(step, x, length), length.least_delay)
    return step.signal(step.read(y, {axis: Span.step(length, delay)}), axis, length, delay)
