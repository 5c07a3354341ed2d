"""Resize along time, and scatters at indices that follow from position."""

from fractions import Fraction
from functools import reduce

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, normalise, normalise_all, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.tagged import as_stored, permuted, untagged
from onnx2jax.core.values import traced
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import indexing
from onnx2jax.ops.vision.resize import Sampling, resize, sampling_of, upsample
from onnx2jax.pulse.dispatch import on_other_axes, rule
from onnx2jax.pulse.rules.reach import IRREGULAR, Reach, moves_on_by, steady_reads
from onnx2jax.pulse.rules.shapes import scaled_size
from onnx2jax.pulse.step import Step, as_array
from onnx2jax.pulse.timed import Field, Signal, Span, StreamValue, Timed, is_positional
from onnx2jax.pulse.timeline import Length

_SAMPLE = 4096
_STEADY = ("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn")


@rule(resize, upsample)
def resize_(step: Step, call: Call) -> StreamValue:
    x = call.args[0]
    if not isinstance(x, Timed):
        return None
    if call.get("keep_aspect_ratio_policy") not in (None, "stretch"):
        raise NotStreamable("its aspect ratio depends on the total length")
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotStreamable("its region of interest is a share of the total length")
    x = step.as_signal(x)
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    if x.axis not in axes:
        return on_other_axes(step, call, x, *call.args[1:])
    index, sizes = axes.index(x.axis), call.given("sizes")
    frames = x.outer * x.length.values
    if sizes is not None and 0 not in sizes.shape:
        wanted = step.sizes_of(sizes)
        ratio = step.timeline.constant(wanted[index] / np.maximum(frames, 1))
        if ratio is None:
            raise NotStreamable("its scale depends on the total length, which may be baked into its sizes")
        pairs = zip(axes, wanted, strict=True)
        own = [x.shape[axis] if axis == x.axis else step.timeline.fixed(n, "a size") for axis, n in pairs]
        x = on_other_axes(step, call, x, None, None, np.array(own))
        scale, counts = float(np.float32(ratio)), wanted[index]
    else:
        scales = list(call.get("scales"))
        scale, scales[index] = scales[index], 1.0
        x = on_other_axes(step, call, x, scales=scales)
        counts = frames if scale == 1 else scaled_size(step, call, frames, scale)
    return x if scale == 1 else _resize_time(step, call, step.unmerged(x), scale, counts)


def _resize_time(step: Step, call: Call, x: Signal, scale: float, counts: np.ndarray) -> Signal:
    sampling, ratio = sampling_of(call), Fraction(scale).limit_denominator(1024)
    ragged = sampling.coordinates == "half_pixel_symmetric" and ratio.denominator > 1
    if sampling.coordinates not in _STEADY or ragged:
        raise NotStreamable(f"with {sampling.coordinates}, every position depends on the total length")
    if sampling.mode != "nearest" and not is_float(x.dtype):
        raise NotStreamable("there is no rule to interpolate integers along time")
    length = step.timeline.strided(x.length, ratio.denominator, counts)
    if sampling.coordinates == "pytorch_half_pixel" and scale < 2:  # it treats a single result apart
        step.timeline.require_frames(length, 2)
    taps, shares = _taps(sampling, scale, ratio)
    rows = np.arange(length.rate + ratio.numerator)

    def taps_of(rows: np.ndarray) -> np.ndarray:
        return taps[rows % ratio.numerator] + rows[:, None] // ratio.numerator * ratio.denominator

    # Near the end a tap falls back on the last frame, which is no earlier than the result's own place.
    first = np.minimum(taps_of(rows).min(1), rows * ratio.denominator // ratio.numerator)
    reach = Reach.of((rows, first, taps_of(rows).max(1)), length, x.length, (length.least_delay, x.delay))
    rows = np.arange(length.rate) - reach.delay
    at = step.clock.index * x.length.rate + taps_of(rows).astype(np.int32)
    weights: Array = shares[rows % ratio.numerator]
    nearest = jnp.clip(at, 0, step.end(x.length) - 1)
    if sampling.exclude_outside:
        weights = jnp.where(at == nearest, weights, 0)
        weights /= jnp.where((total := weights.sum(1, keepdims=True)) == 0, 1, total)
    span = Span(x.length, reach.back, x.length.rate - x.delay + reach.back)
    terms = [as_stored(step.pick(x, span, column)) for column in nearest.T]
    y, axes = terms[0]
    if sampling.mode != "nearest":
        columns = (spread(column, axes[x.axis], x.ndim) for column in weights.T)
        y = reduce(jnp.add, (term * column for (term, _), column in zip(terms, columns, strict=True)))
    return step.signal(permuted(y.astype(x.dtype), axes), x.axis, length, reach.delay)


def _taps(sampling: Sampling, scale: float, ratio: Fraction) -> tuple[Array, Array]:
    """The frames and weights of one period of results, as if the sequence had no ends."""
    period, shift, periods = ratio.numerator, ratio.denominator, max(_SAMPLE // ratio.numerator, 16)
    positions = sampling.positions(periods * shift, periods * period, scale)
    margin = 4 * shift + 4
    if sampling.mode == "nearest":
        taps = sampling.nearest(positions, scale).astype(int).reshape(periods, period)
        if np.any(np.diff(taps, axis=0) != shift):
            raise NotStreamable(f"with a scale of {scale}, rounding picks frames in no steady pattern")
        return taps[0][:, None], np.ones((period, 1), np.float32)
    taps, weights = sampling.taps(positions[:period].astype(float) + margin, 3 * margin, scale)
    heaviest = np.take_along_axis(taps, np.abs(weights).argmax(1)[:, None], 1)
    taps = np.where(np.abs(weights) > 1e-6, taps, heaviest)  # a tap with no weight must not add to the delay
    return taps - margin, weights.astype(np.float32)


@rule(indexing.scatter_elements, indexing.scatter_nd)
def overlap_add(step: Step, call: Call) -> StreamValue:
    """Adds each frame of the updates to the frames that its indices name."""
    x, indices, updates = call.args
    if not (isinstance(x, Timed) and isinstance(updates, Timed) and is_positional(indices)):
        return None
    by_element = call.op.function is indexing.scatter_elements
    axis = normalise(call.get("axis"), x.ndim) if by_element else 0
    names_frames = list(x.lengths) == [axis] and (by_element or indices.shape[-1] == 1)
    if call.get("reduction") != "add" or not names_frames:
        return None
    updates = step.unmerged(updates)
    if list(indices.lengths) != [updates.axis] or (by_element and updates.axis != axis):
        return None
    x, frames = x if is_positional(x) else step.unmerged(x), updates.length
    length = x.lengths[axis]
    equal = indices.lengths[updates.axis].values == frames.values
    step.timeline.require(equal, "its inputs differ in length")
    reach = step.recall("reach", lambda: _scattered_reach(step, indices, updates, length, x.delays.get(axis)))
    relative = step.recall("relative", lambda: moves_on_by(step, indices, length.rate))
    span, results = reach.span(frames, relative=relative), Span.step(length, reach.delay)
    at = traced(as_array(step.read(indices, {updates.axis: span}))) - step.start(results)
    inside = (at >= 0) & (at < length.rate)
    by_update = inside if by_element else inside.reshape(*at.shape[:-1], *[1] * (x.ndim - 1))
    added = jnp.where(by_update, untagged(step.window(step.masked(updates), span)), 0)
    (y,) = call(step.read(x, {axis: results}), jnp.where(inside, at, 0), added)
    return step.signal(y, axis, length, reach.delay)


def _scattered_reach(step: Step, indices: Field, updates: Signal, length: Length, delay: int | None) -> Reach:
    rows, lowest, highest = steady_reads(step, indices, length)
    lowest, highest = np.minimum.accumulate(lowest[::-1])[::-1], np.maximum.accumulate(highest)
    results = np.arange(max(lowest[len(rows) * 3 // 4], 1))
    if len(results) < 2 * length.rate:
        raise NotStreamable(IRREGULAR)
    first, last = np.searchsorted(highest, results), np.searchsorted(lowest, results, "right") - 1
    delays = (length.least_delay if delay is None else delay, updates.delay)
    return Reach.of((results, np.minimum(first, last), last), length, updates.length, delays)
