"""Pad and Slice: frames added at the ends of a sequence, or taken off them."""

import itertools

import numpy as np

from onnx2jax.core import Array, Call, normalise, normalise_all
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse import timed
from onnx2jax.pulse.dispatch import on_other_axes, op, rule
from onnx2jax.pulse.refusals import Misfit
from onnx2jax.pulse.rules import positional
from onnx2jax.pulse.rules.ends import first_frames, last_frames
from onnx2jax.pulse.rules.phases import Phased
from onnx2jax.pulse.rules.relative import backward, rows_around
from onnx2jax.pulse.rules.shapes import counter
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Margins, Signal, Sizes, StreamValue, Timed

Cut = tuple[int, np.ndarray, np.ndarray, int]  # an axis, the start and the end at each probe, and the stride
_ENDLESS = 2**24  # an end this far out stands for "to the end", and is no baked-in length


@rule(slicing.pad)
def pad(step: Step, call: Call) -> StreamValue:
    x, value = call.args[0], call.given("value")
    if not isinstance(x, Timed) or isinstance(value, Timed | Sizes):
        return None
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    widths = step.sizes_of(call.given("pads")).reshape(2, len(axes), -1)
    sides = zip(axes * 2, widths.reshape(2 * len(axes), -1), strict=True)
    others = [0 if axis in x.lengths else step.timeline.fixed(width, "its padding") for axis, width in sides]
    if any(others):
        x = on_other_axes(step, call, x, None, *call.args[2:], pads=others)
    value = untagged(value) if hasattr(value, "shape") else np.array(value or 0)  # once an attribute
    fill = value.reshape(()) if value.size else np.array(0)
    for index, axis in enumerate(axes):
        if axis in x.lengths and not step.timeline.holds(widths[:, index] == 0):
            before = step.timeline.fixed(widths[0, index], "the padding before the first frame")
            after, mode = widths[1, index], call.get("mode")
            if timed.is_positional(x) and (y := positional.padded(step, call, x, axis, before, after)):
                x = y
                continue
            x = step.unmerged(x)
            try:
                x = _pad_time(step, x, before, after, mode, fill)
            except Misfit as misfit:
                most = step.timeline.most(after)
                if most is None or mode != "constant" or not step.timeline.holds(after >= 0):
                    raise
                padded = _pad_time(step, x, before, np.array(most), mode, fill)
                return Phased.of(padded, x.length.values + before + after, call.ctx.label, misfit.factor)
    return x


def _pad_time(step: Step, x: Signal, before: int, after: np.ndarray, mode: str, fill: Array) -> Signal:
    if before < 0 or not step.timeline.holds(after >= 0):  # negative pads crop first
        kept = step.timeline.length(x.length.values + min(before, 0) + np.minimum(after, 0))
        if step.timeline.holds(after <= 0) and before <= 0:
            return step.signal(x.array, x.axis, kept, x.delay - before)
        x = Signal(x.array, x.axis, kept, x.delay - min(before, 0))
        x, before, after = step.delayed(x, kept.least_delay), max(before, 0), np.maximum(after, 0)
    length = step.timeline.length(x.length.values + before + after)
    if mode == "constant":
        step.timeline.require_frames(x.length, 0)
        frames = step.masked(x, fill, before=before > 0, after=not step.timeline.holds(after == 0)).array
        silent = x.silent + before if is_static(fill) and fill == 0 else 0
        return step.signal(frames, x.axis, length, x.delay - before, silent=silent)
    if mode not in ("edge", "reflect"):
        raise NotStreamable(f"in {mode} mode, its first frames come from the end of the sequence")
    margins = Margins(mode == "reflect", before, x.length, int(after.max()))
    step.timeline.require_frames(x.length, 1 + margins.reflect * max(before, int(after.min())))
    return step.signal(x.array, x.axis, length, x.delay - before, silent=before, margins=margins)


def pad_edges(step: Step, x: Signal, before: int, after: int) -> Signal:
    return _pad_time(step, x, before, np.array(after), "edge", np.array(0))


@rule(shape.split_)
def split(step: Step, call: Call) -> list[StreamValue]:
    x, given = call.args[0], call.given("split")
    if given is None:
        raise NotStreamable("it cuts the sequence into a fixed number of parts")
    axis, sizes = normalise(call.get("axis"), x.ndim), step.sizes_of(given)
    step.timeline.require(sizes.sum(0) == step.whole_shape(x)[axis], "it has the length baked in")
    edges = [step.as_sizes(edge[None]) for edge in np.cumsum([0 * sizes[0], *sizes], 0)]
    return [
        op(step, call, slicing.slice_, x, start, end, axes=[axis]) if call.ctx.wants(index) else None
        for index, (start, end) in enumerate(itertools.pairwise(edges))
    ]


@rule(slicing.slice_)
def slice_(step: Step, call: Call) -> StreamValue:
    x = call.args[0]
    starts, ends = (step.sizes_of(call.given(name)) for name in ("starts", "ends"))
    axes = normalise_all(call.get("axes") or range(len(starts)), x.ndim)
    varying = []
    for cut in zip(axes, starts, ends, call.get("steps") or [1] * len(axes), strict=True):
        axis, start, end, stride = cut
        first, last = step.timeline.constant(start), step.timeline.constant(end)
        if axis not in timed.time_axes(x) and first is not None and last is not None:
            x = on_other_axes(step, call, x, first[None], last[None], np.array([axis]), np.array([stride]))
        elif stride < 0 and isinstance(x, Timed) and first is not None and last is not None:
            x = _reversed_end(step, call, x, range(int(first), int(last), stride))
        elif stride < 1:
            raise NotStreamable("it runs backward along time")
        else:
            varying.append(cut)
    for cut in varying:
        x = (_slice_time if cut[0] in timed.time_axes(x) else _slice_table)(step, call, x, cut)
    return x


def _reversed_end(step: Step, call: Call, x: Timed, wanted: range) -> StreamValue:
    """Frames near the start or the end, last one first, as reflection is spelled out."""
    if 0 <= wanted.start < _ENDLESS and (0 <= wanted.stop < _ENDLESS or wanted.stop <= -_ENDLESS):
        return first_frames(step, call, x, range(wanted.start, max(wanted.stop, -1), wanted.step))
    if -_ENDLESS < wanted.stop < wanted.start < 0:
        return last_frames(step, call, x, wanted)
    is_whole = (wanted.start == -1 or wanted.start >= _ENDLESS) and wanted.stop <= -_ENDLESS
    if is_whole and wanted.step == -1 and timed.is_positional(x) and len(x.lengths) == 1:
        return backward(call, x)
    raise NotStreamable("it runs backward along time")


def _slice_table(step: Step, call: Call, x: timed.StreamTensor, cut: Cut) -> StreamValue:
    """The rows of a table, up to the length."""
    axis, start, end, stride = cut
    if step.timeline.constant(start) is None:
        return rows_around(step, call, x, *cut)
    size, first = x.shape[axis], step.timeline.fixed(start, "the first row that it takes")
    first = max(first + size, 0) if first < 0 else first
    if step.timeline.constant(np.minimum(end, size)) == size:
        return op(
            step, call, slicing.slice_, x, np.array([first]), np.array([size]), axes=[axis], steps=[stride]
        )
    length = step.timeline.length(-((first - end) // stride))
    step.timeline.limit(length, -((first - size) // stride), f"the table of {call.ctx.label} has {size} rows")
    return op(step, call, indexing.gather, x, counter(step, length, first, stride), axis=axis)


def _slice_time(step: Step, call: Call, x: Timed, cut: Cut) -> StreamValue:
    axis, start, end, stride = cut
    timeline, frames = step.timeline, step.whole_shape(x)[axis]
    last = timeline.constant(end)
    start, end = (at + (at < 0) * frames for at in (start, end))
    if last is not None and last >= _ENDLESS:
        end = frames
        if last < 2**31 - 1:
            timeline.limit(x.lengths[axis], int(last), f"{call.ctx.label} ends at {last}")
    first = 0 if timeline.holds(start <= 0) else timeline.settled(start)
    if first is not None and last is not None and 0 <= last < _ENDLESS:
        if timed.is_positional(x) and first < last <= first + stride:
            return positional.frames_at(step, x, axis, np.array([int(first)]))
        return first_frames(step, call, x, range(int(first), int(last), stride))
    end = np.minimum(end, frames)
    if first is None:
        back, short = timeline.settled(frames - start), timeline.settled(frames - end)
        if back is None or short is None:
            raise NotStreamable("the first frame that it takes depends on the total length")
        return last_frames(step, call, x, range(-int(back), -int(short), stride))
    if not first and stride == 1 and timeline.holds(end == frames):
        return x
    if x.outer > 1:
        step.unmerged(x)
    length = step.timeline.strided(x.lengths[axis], stride, -((first - end) // stride))
    if timed.is_positional(x):
        return positional.rearranged(step, x, axis, length, lambda at: int(first) + stride * at)
    if (rest := step.rests.get(x)) and stride == 1 and first >= rest[0]:  # no need to wait for the prefix
        return step.signal(rest[1].array, axis, length, rest[1].delay + int(first) - rest[0])
    x = step.unmerged(x)
    if stride == 1:
        return step.signal(x.array, axis, length, x.delay + int(first), silent=0 if first else x.silent)
    taken, delay = step.slide(x, length, 1, stride, -int(first))
    (y,) = call(untagged(taken), np.array([0]), np.array([taken.shape[axis]]), axes=[axis], steps=[stride])
    return step.signal(y, axis, length, delay)
