"""Space-to-batch, which is how TensorFlow spells a dilated convolution.

It pads time to a multiple of the dilation, moves the phases into the batch, convolves, moves them back and
crops. Unless the dilation divides a chunk, the sizes in between grow by no fixed count in a step. So the
frames stay in their order here, and only the shapes are followed.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax.core import Call, normalise_all
from onnx2jax.core.labels import axes_of
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.pulse.dispatch import apply, op, reading
from onnx2jax.pulse.moves import target_shape
from onnx2jax.pulse.refusals import Misfit
from onnx2jax.pulse.rules.shapes import measured
from onnx2jax.pulse.rules.windows import SLIDING, window_of
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Pending, Signal, Sizes, StreamValue, depends_on_time


@dataclass(frozen=True, eq=False)
class Phased(Pending):
    """A tensor with `counts` items along time, whose item t of phase p is frame `t * block + p`.

    `frames` may go on for longer. The phases lie within the axis `home`, which has `runs` runs of them.
    """

    frames: Signal
    counts: np.ndarray
    block: int = 1
    home: int = 0
    runs: int = 1

    @classmethod
    def of(cls, frames: Signal, counts: np.ndarray, source: str, factor: int) -> "Phased":
        reason = f"what {source} pads does not grow by the same count in every step"
        return cls(frames.array, Misfit(reason, factor), frames, counts)

    def holding(self, frames: Signal) -> "Phased":
        return replace(self, array=frames.array, frames=frames)

    def whole_shape(self, step: Step) -> np.ndarray:
        sizes = step.whole_shape(self.frames)
        sizes[self.frames.axis] = self.counts
        sizes[self.home] *= self.block
        return sizes


@reading(Phased)
def follow(step: Step, call: Call, x: Phased) -> StreamValue:
    try:
        return _follow(step, call, x)
    except NotStreamable:  # with chunks that the padding fits, the ordinary rules may do
        return None


def _follow(step: Step, call: Call, x: Phased) -> StreamValue:
    function = call.op.function
    if function in (shape.shape_of, shape.size_of):
        return measured(step, call, x.whole_shape(step))
    if function is shape.reshape and call.args[0] is x:
        return _reshaped(step, call, x)
    if function is slicing.slice_ and call.args[0] is x and (y := _cropped(step, call, x)) is not None:
        return y
    if any(depends_on_time(y) for y in call.args if y is not x) or len(call.ctx.outputs) > 1:
        return None
    call = replace(call, args=[x.frames if y is x else y for y in call.args])
    return _frame_by_frame(step, call, x) or (_dilated(step, call, x) if function in SLIDING else None)


def _frame_by_frame(step: Step, call: Call, x: Phased) -> Phased | None:
    place, *others = (index for index, y in enumerate(call.args) if y is x.frames)
    if (axes := axes_of(call)) is None or (others and not call.op.elementwise):
        return None
    time, home = axes.of_input(place, x.frames.axis), axes.of_input(place, x.home)
    if not axes.keeps(time) or (x.block > 1 and not axes.keeps(home)):
        return None
    fixed = ((index, getattr(y, "shape", ())) for index, y in enumerate(call.args) if y is not x.frames)
    by_phase = (
        size > 1 and axes.of_input(i, axis) == home for i, own in fixed for axis, size in enumerate(own)
    )
    if x.block > 1 and any(by_phase):
        return None
    (frames,) = apply(step, call)
    return replace(x.holding(frames), home=axes.of_output(0).index(home) if x.block > 1 else 0)


def _dilated(step: Step, call: Call, x: Phased) -> Phased | None:
    if call.args[0] is not x.frames or x.home:
        return None
    window, index = window_of(call, x.frames)
    if window.strides[index] > 1 or any(window.pads[index]) or call.get("auto_pad").startswith("SAME"):
        return None
    counts = x.counts - window.extents[index] + 1
    step.timeline.require(counts > 0, "its input is smaller than its window")
    dilations = [gap * x.block if axis == index else gap for axis, gap in enumerate(window.dilations)]
    (frames,) = apply(step, replace(call, attributes={**call.attributes, "dilations": dilations}))
    return replace(x.holding(frames), counts=counts)


def _reshaped(step: Step, call: Call, x: Phased) -> Phased | None:
    """It may split the phases off time, move them between other axes, or merge them into time again."""
    timeline, time, before = step.timeline, x.frames.axis, x.whole_shape(step)
    after, _ = target_shape(step, call, before)
    varying = [axis for axis, size in enumerate(after) if timeline.settled(size) is None]
    if len(varying) != 1 or not timeline.settles(after.prod(0) == before.prod(0)):
        return None
    # At one long input, a place in row-major order is told by the product of the sizes ahead of it.
    (axis,), (old, new) = varying, (timeline.sample(sizes).tolist() for sizes in (before, after))
    behind_time, ahead = math.prod(old[: time + 1]), math.prod(old[: x.home]) * x.runs
    if x.block == 1 and (block := old[time] // new[axis]) > 1:
        ahead, follows = math.prod(new[: axis + 1]), after[axis] * block == x.counts
    elif x.block > 1 and ahead == behind_time and new[axis] != old[time]:
        block, follows = 1, after[axis] == x.counts * x.block
    else:
        block, follows = x.block, after[axis] == x.counts
    starts = [math.prod(new[:own]) for own in range(len(new) + 1)]
    homes = [
        own for own in range(len(new)) if not ahead % starts[own] and not starts[own + 1] % (ahead * block)
    ]
    home = 0 if block == 1 else next(iter(homes), axis)
    if math.prod(old[:time]) != starts[axis] or not timeline.settles(follows) or (block > 1 and home == axis):
        return None
    sizes = after.copy()
    sizes[home] //= block
    sizes[axis] = x.frames.length.values
    moved = x.holding(op(step, call, shape.reshape, x.frames, Sizes(sizes)))
    return replace(moved, counts=after[axis], block=block, home=home, runs=ahead // starts[home])


def _cropped(step: Step, call: Call, x: Phased) -> StreamValue:
    """A Slice along time, which may leave a steady length again."""
    if any(depends_on_time(y) and not isinstance(y, Sizes) for y in call.args[1:]):
        return None
    starts, ends = (np.array(step.sizes_of(call.given(name)), np.int64) for name in ("starts", "ends"))
    axes = list(normalise_all(call.get("axes") or range(len(starts)), x.ndim))
    if x.block > 1 or x.frames.axis not in axes or min(call.get("steps") or [1]) < 1:
        return None
    index = axes.index(x.frames.axis)
    for edge in (starts[index], ends[index]):
        edge[:] = np.where(
            edge < 0, np.maximum(np.minimum(edge, 0) + x.counts, 0), np.minimum(edge, x.counts)
        )
    return apply(step, call.replaced(x.frames, step.as_sizes(starts), step.as_sizes(ends)))[0]
