"""Shape arithmetic, and the operators that take a shape from it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import available, is_float
from onnx2jax.core.labels import Axes
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import is_static, traced
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.ops.math import arithmetic, generators
from onnx2jax.ops.tensor import shape
from onnx2jax.pulse.dispatch import apply, op, rule
from onnx2jax.pulse.framewise import per_frame
from onnx2jax.pulse.refusals import Misfit
from onnx2jax.pulse.sizes import as_sizes, dimension, sizes_of, whole_shape
from onnx2jax.pulse.step import Step, as_array
from onnx2jax.pulse.timed import Field, Signal, Sizes, Span, Spans, Timed, is_positional, time_axes
from onnx2jax.pulse.timeline import Length

_BAKED = "it has the length baked in. Export the model with a dynamic time axis"


@rule(shape.shape_of, shape.size_of)
def shape_or_size(step: Step, call: Call) -> Any:
    (x,) = call.args
    for length in time_axes(x).values():
        step.timeline.require_frames(length, 1)
    sizes = whole_shape(step, x)
    return as_sizes(
        step,
        sizes.prod(0) if call.op.function is shape.size_of else sizes[call.get("start") : call.get("end")],
    )


@rule(generators.constant_of_shape)
def constant_of_shape(step: Step, call: Call) -> list[Any]:
    sizes = [dimension(step, size) for size in sizes_of(step, call.args[0])]
    return per_frame(step, replace(call, args=[None]), Axes([], [range(len(sizes))]), sizes)


@rule(shape.expand)
def expand(step: Step, call: Call) -> Any:
    x, target = call.args
    if isinstance(x, Sizes):
        return None
    wanted = [dimension(step, size) for size in sizes_of(step, target)]
    rank = max(len(wanted), x.ndim)
    sizes = [*[1] * (rank - len(wanted)), *wanted]
    for axis in time_axes(x):
        if isinstance(size := sizes[rank - x.ndim + axis], int) and size != 1:
            raise NotStreamable(_BAKED)
    return per_frame(
        step, replace(call, args=[x, None]), Axes([range(rank - x.ndim, rank)], [range(rank)]), sizes
    )


@rule(shape.tile)
def tile(step: Step, call: Call) -> Any:
    x, repeats = call.args[0], sizes_of(step, call.args[1])
    if isinstance(x, Sizes):
        return None
    counts = [step.timeline.constant(count) for count in repeats]
    if any(counts[axis] != 1 for axis in time_axes(x)):
        raise NotStreamable("it repeats the whole sequence")
    if any(count is None and size != 1 for count, size in zip(counts, x.shape, strict=True)):
        raise NotStreamable("it repeats a pattern along time; only a single frame can be repeated")
    plain = replace(call, args=[x, np.array([1 if count is None else count for count in counts])])
    (y,) = (
        per_frame(step, plain, Axes([range(x.ndim)], [range(x.ndim)])) if time_axes(x) else apply(step, plain)
    )
    if None not in counts:
        return y
    return op(step, call, shape.expand, y, Sizes(np.where([[count is None] for count in counts], repeats, 1)))


def counter(step: Step, length: Length, first: Any = 0, stride: Any = 1, dtype: Any = np.int64) -> Field:
    """`first + stride * position`."""

    def compute(_: Sequence[Any], spans: Spans) -> Any:
        at = step.positions(spans[0])
        own = available(np if is_static(at) else jnp, dtype)
        return np.asarray(first, own) + at.astype(own) * np.asarray(stride, own)

    return Field(
        BY_FUNCTION[generators.range_],
        (length.rate,),
        jax.dtypes.canonicalize_dtype(dtype),
        {0: length},
        compute,
        counted=frozenset({0}),
    )


@rule(generators.range_)
def range_(step: Step, call: Call) -> Field:
    start, limit, delta = (sizes_of(step, x)[0] for x in call.args)
    first, stride = step.timeline.constant(start), step.timeline.constant(delta)
    if first is None or stride is None:
        raise NotStreamable("its start or its step depends on the total length")
    if is_float(start.dtype) and (first * 256 % 1 or stride * 256 % 1):
        raise NotStreamable("its values drift as its step is added up; count in integers and scale them")
    if not stride:
        raise InvalidInput("delta is zero")
    count = np.ceil((limit.astype(float) - float(first)) / float(stride))
    return counter(step, step.timeline.length(count), first, stride, start.dtype)


@rule(arithmetic.less, arithmetic.greater, arithmetic.less_equal, arithmetic.greater_equal)
def padding_mask(step: Step, call: Call) -> Any:
    """`position < length` holds for every frame, so it needs no length."""
    function = call.op.function
    at, total = call.args if function in (arithmetic.less, arithmetic.greater_equal) else call.args[::-1]
    if not (is_positional(at) and isinstance(total, Sizes) and len(at.lengths) == 1):
        return None
    ((axis, length),) = at.lengths.items()
    rows = np.array([*range(64), 4099, 1_000_003])
    rows = rows[rows < (step.timeline.most_frames(length) or np.inf)]
    content = step.recall("positions", lambda: step.content(at, {axis: Span.over(length, rows)}))
    if content is None or np.any(np.moveaxis(content, axis, -1) != rows):
        return None
    if not step.timeline.holds(total.values >= length.values):
        return None
    beyond = np.zeros(total.shape, total.dtype)
    return op(
        step,
        call,
        arithmetic.greater_equal if function in (arithmetic.less, arithmetic.greater) else arithmetic.less,
        at,
        beyond,
    )


@rule(generators.trilu)
def trilu(step: Step, call: Call) -> Any:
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


@rule(shape.squeeze)
def squeeze(step: Step, call: Call) -> Any:
    x = call.args[0]
    if isinstance(x, Sizes) or call.get("axes"):
        return None
    axes = [axis for axis, size in enumerate(x.shape) if size == 1 and axis not in x.lengths]
    return op(step, call, shape.squeeze, x, axes=axes) if axes else x


@rule(shape.flatten)
def flatten(step: Step, call: Call) -> Any:
    x, axis = call.args[0], call.get("axis")
    if isinstance(x, Sizes):
        return None
    sizes, axis = whole_shape(step, x), axis if axis == x.ndim else normalise(axis, x.ndim)
    return op(step, call, shape.reshape, x, Sizes(np.stack([sizes[:axis].prod(0), sizes[axis:].prod(0)])))


@rule(shape.reshape)
def reshape(step: Step, call: Call) -> Any:
    x = call.args[0]
    if not isinstance(x, Timed):
        return None
    old, new = whole_shape(step, x), np.array(sizes_of(step, call.given("shape")), np.int64)
    inferred = None
    for axis, size in enumerate(map(step.timeline.constant, new)):
        new[axis] = old[axis] if size == 0 and not call.get("allowzero") else new[axis]
        inferred = axis if size == -1 else inferred
    if inferred is not None:
        new[inferred] = old.prod(0) // np.maximum(-new.prod(0), 1)
        _require_whole_frames(step, x, new, inferred)
    sizes = [dimension(step, size) for size in new]
    timed = [axis for axis, size in enumerate(sizes) if isinstance(size, Length)]
    if len(timed) != len(x.lengths):
        raise NotStreamable(
            "it merges or splits time axes in a way that needs the total length" if timed else _BAKED
        )
    step.timeline.require(new.prod(0) == old.prod(0), "its shape does not fit the length of its input")
    labels = dict(zip(x.lengths, timed, strict=True))
    same = all(step.timeline.holds(old[a] == new[b]) for a, b in labels.items())
    if same and all(step.timeline.holds(old[:a].prod(0) == new[:b].prod(0)) for a, b in labels.items()):
        axes = Axes([[labels.get(axis) for axis in range(x.ndim)]], [range(len(sizes))])
        return per_frame(step, replace(call, args=[x, None]), axes, sizes)
    if is_positional(x) and len(timed) == 1 and (y := _regrouped_field(step, x, sizes, timed[0])):
        return y
    return _regrouped(step, step.as_signal(x), sizes, timed[0])


def _require_whole_frames(step: Step, x: Timed, new: np.ndarray, inferred: int) -> None:
    """Says which chunks would work where frames are stacked, even if that takes very many."""
    rest = step.timeline.constant(np.delete(new, inferred, 0).prod(0))
    if rest and len(x.lengths) == 1 and (items := math.prod(x.shape)) % rest:
        reason = f"it makes rows of {rest} items, and a step brings {items}"
        raise Misfit(reason, int(rest) // math.gcd(items, int(rest)))


def _regrouped(step: Step, x: Signal, sizes: list[Any], axis: int) -> Signal:
    """Time merged with its neighbours, or split off them."""
    runs, items = math.prod(x.shape[: x.axis]) * x.outer, math.prod(x.shape[x.axis + 1 :])
    outer, rest = divmod(runs, math.prod(sizes[:axis]))
    if rest:
        raise NotStreamable("it cuts the sequence into a fixed number of parts")
    width = math.prod(sizes[axis + 1 :])
    group = width // math.gcd(width, items)  # this many old frames make whole new ones
    length = step.strided(x, x.axis, group, x.length.values * items // width)
    step.timeline.require(x.length.values % group == 0, "its rows never end where the frames of its input do")
    x = step.delayed(x, -(-x.delay // group) * group)
    array = untagged(x.array).reshape(*sizes[:axis], outer * length.rate, *sizes[axis + 1 :])
    return step.signal(array, axis, length, x.delay * items // width, outer=outer)


def _regrouped_field(step: Step, x: Field, sizes: list[Any], axis: int) -> Field | None:
    """As `_regrouped`, for positions, which stay free of any delay."""
    ((source, length),) = x.lengths.items()
    runs, items, width = (
        math.prod(x.shape[:source]),
        math.prod(x.shape[source + 1 :]),
        math.prod(sizes[axis + 1 :]),
    )
    if runs != math.prod(sizes[:axis]):
        return None

    def places(spans: Spans) -> Any:
        return (step.positions(spans[axis])[:, None] * width + np.arange(width, dtype=np.int32)).ravel()

    def compute(operands: Sequence[Any], spans: Spans) -> Any:
        at = places(spans)
        rows = operands[0] if is_static(at) else traced(as_array(operands[0]))
        chosen = rows.reshape(runs, len(at), items)[:, np.arange(len(at)), at % items]
        return chosen.reshape(*sizes[:axis], -1, *sizes[axis + 1 :])

    return Field(
        BY_FUNCTION[shape.reshape],
        (*sizes[:axis], sizes[axis].rate, *sizes[axis + 1 :]),
        x.dtype,
        {axis: sizes[axis]},
        compute,
        [x],
        lambda spans: [{source: Span.over(length, places(spans) // items)}],
        counted=frozenset({axis}),
    )
