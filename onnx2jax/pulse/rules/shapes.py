"""Shape arithmetic, and the operators that take a shape from it."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from onnx2jax.core import Array, Call, normalise
from onnx2jax.core.dtypes import available, is_float
from onnx2jax.core.labels import Axes
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.ops.math import arithmetic, generators
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.nn.normalisation import batch_normalization, is_training
from onnx2jax.ops.tensor import shape
from onnx2jax.pulse import due, floats, timed
from onnx2jax.pulse.dispatch import on_other_axes, op, rule, with_running
from onnx2jax.pulse.framewise import per_frame
from onnx2jax.pulse.moves import target_shape
from onnx2jax.pulse.refusals import BAKED, Misfit
from onnx2jax.pulse.rules import fillers, positional
from onnx2jax.pulse.rules.relative import drifting_counter
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Running, Signal, Sizes, Span, Spans, StreamValue, Timed, time_axes
from onnx2jax.pulse.timeline import Length


@rule(shape.shape_of, shape.size_of)
def shape_or_size(step: Step, call: Call) -> StreamValue:
    (x,) = call.args
    for length in time_axes(x).values():
        step.timeline.require_frames(length, 1)
    return measured(step, call, step.whole_shape(x))


def measured(step: Step, call: Call, sizes: np.ndarray) -> StreamValue:
    """The result of Shape or Size, from a shape as `[axes, probes]`."""
    part = slice(call.get("start"), call.get("end"))
    return step.as_sizes(sizes.prod(0) if call.op.function is shape.size_of else sizes[part])


def scaled_size(step: Step, call: Call, size: np.ndarray, scale: float) -> np.ndarray:
    """`size * scale` at each probe, rounded down as in float32."""
    real = op(step, call, cast, Sizes(size), to=TensorProto.FLOAT)
    scaled = op(step, call, arithmetic.multiply, real, np.array(scale, np.float32))
    return step.sizes_of(op(step, call, cast, scaled, to=TensorProto.INT64))[0]


@rule(generators.constant_of_shape)
def constant_of_shape(step: Step, call: Call) -> StreamValue:
    wanted = step.sizes_of(call.args[0])
    if (fixed := step.timeline.settled(wanted)) is not None:
        return op(step, call, call.op.function, fixed, **call.attributes)
    if filler := fillers.made(
        step, wanted, lambda sizes: op(step, call, call.op.function, sizes, **call.attributes)
    ):
        return filler
    sizes = [step.timeline.dimension(size) for size in wanted]
    return per_frame(step, replace(call, args=[None]), Axes([], [range(len(sizes))]), sizes)[0]


@rule(shape.expand)
@with_running(shape.expand)
def expand(step: Step, call: Call) -> StreamValue:
    x, target = call.args
    if isinstance(target, Running):
        return None
    if not isinstance(x, Timed):
        if (fixed := step.timeline.settled(step.sizes_of(target))) is not None:
            return op(step, call, shape.expand, x, fixed)
        filler = fillers.made(
            step, step.sizes_of(target), lambda sizes: op(step, call, shape.expand, x, sizes)
        )
        if filler:
            return filler
    if isinstance(x, Running):
        due.require_early([x])
        return due.repeated(step, op(step, call, shape.expand, x.array, target), x)
    wanted = [step.timeline.dimension(size) for size in step.sizes_of(target)]
    rank = max(len(wanted), x.ndim)
    sizes = [*[1] * (rank - len(wanted)), *wanted]
    for axis in time_axes(x):
        if isinstance(size := sizes[rank - x.ndim + axis], int) and size != 1:
            raise NotStreamable(BAKED)
    axes = Axes([range(rank - x.ndim, rank)], [range(rank)])
    return per_frame(step, replace(call, args=[x, None]), axes, sizes)[0]


@rule(shape.tile)
@with_running(shape.tile)
def tile(step: Step, call: Call) -> StreamValue:
    if isinstance(call.args[1], Running):
        return None
    x, repeats = call.args[0], step.sizes_of(call.args[1])
    counts = [step.timeline.constant(count) for count in repeats]
    if any(counts[axis] != 1 for axis in time_axes(x)):
        raise NotStreamable("it repeats the whole sequence")
    if any(count is None and size != 1 for count, size in zip(counts, x.shape, strict=True)):
        raise NotStreamable("there is no rule to repeat more than a single frame along time")
    y = on_other_axes(step, call, x, np.array([1 if count is None else count for count in counts]))
    if all(count is not None for count in counts):
        return y
    return op(step, call, shape.expand, y, Sizes(np.where([[count is None] for count in counts], repeats, 1)))


def counter(step: Step, length: Length, first: float = 0, stride: float = 1, dtype: type = np.int64) -> Field:
    """`first + stride * position`."""

    def compute(_: object, spans: Spans) -> Array:
        at = step.positions(spans[0])
        own = available(np if is_static(at) else jnp, dtype)
        return np.asarray(first, own) + at.astype(own) * np.asarray(stride, own)

    operator, narrowed = BY_FUNCTION[generators.range_], jax.dtypes.canonicalize_dtype(dtype)
    return Field(operator, (length.rate,), narrowed, {0: length}, compute, counted=frozenset({0}))


@rule(generators.range_)
def range_(step: Step, call: Call) -> Field:
    call = call.replaced(delta=generators.delta_or_one(call.given("delta"), call.args[0].dtype))
    start, _, delta = (step.sizes_of(x)[0] for x in call.args)
    first, stride = step.timeline.constant(start), step.timeline.constant(delta)
    if stride is None:
        raise NotStreamable("its step depends on the total length")
    if is_float(start.dtype) and (np.any(start * 256 % 1) or stride * 256 % 1):
        raise NotStreamable("its values drift as its step is added up; count in integers and scale them")
    if not stride:
        raise InvalidInput("delta is zero")
    count = floats.rounded(
        step, call, lambda begin, end: np.ceil((end - begin) / float(stride)), *call.args[:2]
    )
    length = step.timeline.length(count.ravel())
    if first is None:
        return drifting_counter(length, start, stride.item(), f"the start of {call.ctx.label}")
    return counter(step, length, first.item(), stride.item(), start.dtype.type)


@rule(arithmetic.less, arithmetic.greater, arithmetic.less_equal, arithmetic.greater_equal)
def padding_mask(step: Step, call: Call) -> StreamValue:
    """`position < length` holds for every frame, so it needs no length."""
    function = call.op.function
    at, total = call.args if function in (arithmetic.less, arithmetic.greater_equal) else call.args[::-1]
    if not (timed.is_positional(at) and isinstance(total, Sizes) and len(at.lengths) == 1):
        return None
    ((axis, length),) = at.lengths.items()
    rows = np.array([*range(64), 4099, 1_000_003])
    rows = rows[rows < (step.timeline.most_frames(length) or np.inf)]
    content = step.recall("positions", lambda: step.content(at, {axis: Span.over(length, rows)}))
    if content is None or np.any(np.moveaxis(content, axis, -1) != rows):
        return None
    if not step.timeline.holds(total.values >= length.values):
        return None
    # No position is negative, so this is true, or false, everywhere in the broadcast shape.
    is_true, zeros = function in (arithmetic.less, arithmetic.greater), np.zeros(total.shape, total.dtype)
    return op(step, call, arithmetic.greater_equal if is_true else arithmetic.less, at, zeros)


@rule(generators.trilu)
def trilu(step: Step, call: Call) -> StreamValue:
    x, k = call.args[0], call.given("k")
    lengths = time_axes(x)
    if lengths.keys() != {x.ndim - 2, x.ndim - 1} or isinstance(k, Timed | Sizes):
        return None
    ahead = distances(step, call, lengths[x.ndim - 2], lengths[x.ndim - 1])
    k = np.array(0) if k is None else untagged(k).reshape(())
    kept = op(step, call, arithmetic.greater_equal if call.get("upper") else arithmetic.less_equal, ahead, k)
    return op(step, call, arithmetic.where, kept, x, np.zeros((), x.dtype))


def distances(step: Step, call: Call, rows: Length, columns: Length) -> Field:
    """The position of each column, less that of each row."""
    row = op(step, call, shape.unsqueeze, counter(step, rows), axes=[1])
    return op(step, call, arithmetic.subtract, counter(step, columns), row)


@rule(batch_normalization)
def time_as_channels(step: Step, call: Call) -> StreamValue:
    """Keras's layer norm: each frame is a channel, with statistics of its own."""
    x, *terms = call.args
    has_own_terms = all(term.ndim == 1 and time_axes(term) for term in terms)
    if (
        list(time_axes(x)) != [1]
        or not has_own_terms
        or is_training(call.ctx.outputs, call.get("training_mode"))
    ):
        return None
    return per_frame(step, call, Axes([range(x.ndim), *[[1]] * len(terms)], [range(x.ndim)]))[0]


@rule(shape.squeeze)
def squeeze(step: Step, call: Call) -> StreamValue:
    x = call.args[0]
    if call.get("axes"):
        return None
    axes = [axis for axis, size in enumerate(x.shape) if size == 1 and axis not in x.lengths]
    return op(step, call, shape.squeeze, x, axes=axes) if axes else x


@rule(shape.flatten)
def flatten(step: Step, call: Call) -> StreamValue:
    x, axis = call.args[0], call.get("axis")
    sizes, axis = step.whole_shape(x), axis if axis == x.ndim else normalise(axis, x.ndim)
    return op(step, call, shape.reshape, x, Sizes(np.stack([sizes[:axis].prod(0), sizes[axis:].prod(0)])))


@rule(shape.reshape)
def reshape(step: Step, call: Call) -> StreamValue:
    x = call.args[0]
    if not isinstance(x, Timed):
        return None
    old = step.whole_shape(x)
    new, inferred = target_shape(step, call, old)
    if inferred is not None:
        _require_whole_frames(step, x, new, inferred)
    sizes = [step.timeline.dimension(size) for size in new]
    places = [axis for axis, size in enumerate(sizes) if isinstance(size, Length)]
    if len(places) != len(x.lengths):
        merges = "there is no rule to merge two time axes, or to split one into two"
        raise NotStreamable(merges if places else BAKED)
    step.timeline.require(new.prod(0) == old.prod(0), "its shape does not fit the length of its input")
    labels = dict(zip(x.lengths, places, strict=True))
    same = all(step.timeline.holds(old[a] == new[b]) for a, b in labels.items())
    if same and all(step.timeline.holds(old[:a].prod(0) == new[:b].prod(0)) for a, b in labels.items()):
        axes = Axes([[labels.get(axis) for axis in range(x.ndim)]], [range(len(sizes))])
        return per_frame(step, replace(call, args=[x, None]), axes, sizes)[0]
    axis, in_step = places[0], [size.rate if isinstance(size, Length) else size for size in sizes]
    keeps_runs = len(places) == 1 and math.prod(x.shape[: min(x.lengths)]) == math.prod(in_step[:axis])
    if keeps_runs and timed.is_positional(x):
        return positional.regrouped(step, x, in_step, axis, step.timeline.length(new[axis]))
    return _regrouped(step, step.as_signal(x), in_step, axis)


def _require_whole_frames(step: Step, x: Timed, new: np.ndarray, inferred: int) -> None:
    """Says which chunks would work where frames are stacked, even if that takes very many."""
    rest = step.timeline.constant(np.delete(new, inferred, 0).prod(0))
    if rest and len(x.lengths) == 1 and (items := math.prod(x.shape)) % rest:
        reason = f"it makes rows of {rest} items, and a step brings {items}"
        raise Misfit(reason, int(rest) // math.gcd(items, int(rest)))


def _regrouped(step: Step, x: Signal, sizes: list[int], axis: int) -> Signal:
    """Time merged with its neighbours, or split off them."""
    runs, items = math.prod(x.shape[: x.axis]) * x.outer, math.prod(x.shape[x.axis + 1 :])
    outer, rest = divmod(runs, math.prod(sizes[:axis]))
    if rest:
        raise NotStreamable("it cuts the sequence into a fixed number of parts")
    width = math.prod(sizes[axis + 1 :])
    group = width // math.gcd(width, items)  # this many old frames make whole new ones
    length = step.timeline.strided(x.length, group, x.length.values * items // width)
    step.timeline.require(x.length.values % group == 0, "its rows never end where the frames of its input do")
    x = step.delayed(x, -(-x.delay // group) * group)
    array = untagged(x.array).reshape(timed.resized(sizes, axis, outer * length.rate))
    return step.signal(array, axis, length, x.delay * items // width, outer=outer)
