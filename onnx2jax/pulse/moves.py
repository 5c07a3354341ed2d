"""Follows the items of a tensor with two time axes through operators that only move them.

Transformer-XL scores each query against each distance, and then moves the scores to their keys by way of
shapes that no stream has. Here each such operator says where an item of its result came from.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnx2jax.core import Call, normalise, normalise_all
from onnx2jax.core.labels import axes_of
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse.framewise import per_frame
from onnx2jax.pulse.refusals import Refusal
from onnx2jax.pulse.shifts import Move, Moved, settled
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Sizes, Span, StreamTensor, is_positional, time_axes


def following_moves(step: Step, call: Call, ordinary: Callable[[Step, Call], object]) -> object:
    """The result of the `ordinary` rule, which sees moved items only once they have come to rest."""
    if any(isinstance(x, Moved) for x in call.args):
        if (y := _followed(step, call)) is not None:
            return y
        call = replace(call, args=[settled(step, x) if isinstance(x, Moved) else x for x in call.args])
    try:
        return ordinary(step, call)
    except Refusal:  # other chunks or rates would do
        raise
    except NotStreamable:
        with suppress(NotStreamable):
            y = _followed(step, call)
            if isinstance(y, Moved) and step.timeline.constant(y.whole) is None:
                return y
        raise


def _followed(step: Step, call: Call) -> Moved | Sizes | np.ndarray | None:
    function = call.op.function
    index = next((i for i, x in enumerate(call.args) if len(time_axes(x)) == 2), None)
    if index is None:
        return None
    x, others = call.args[index], [*call.args[:index], *call.args[index + 1 :]]
    if isinstance(x, Moved) and function is shape.shape_of:
        return step.as_sizes(x.whole[call.get("start") : call.get("end")])
    if isinstance(x, Moved) and (call.op.elementwise or function is shape.identity):
        return _before_the_moves(step, call, x, others)
    if function is shape.concat:
        move = _concat(step, call, index)
    elif function in (indexing.gather, indexing.gather_elements) and not index:
        move = _gather(step, call, _whole_shape(step, x))
    elif function in _BY_SIZES and not index:
        data = call.op.places(call.op.moves, len(call.args))
        sizes = (y for place, y in enumerate(call.args) if y is not None and place not in data)
        known = all(isinstance(y, Sizes) or is_static(y) for y in sizes)
        move = _BY_SIZES[function](step, call, _whole_shape(step, x)) if known else None
    else:
        return None
    return None if move is None else Moved.by(step, call, x, move)


def _before_the_moves(step: Step, call: Call, x: Moved, others: list[StreamTensor | None]) -> Moved | None:
    """What is done to every item alike may as well be done first."""
    scalars = all(y is None or (not isinstance(y, Sizes) and not time_axes(y)) for y in others)
    if not scalars or any(y is not None and (math.prod(y.shape) != 1 or y.ndim > 1) for y in others):
        return None
    call = replace(call, args=[x.source if y is x else y for y in call.args])
    axes = axes_of(call)
    source = per_frame(step, call, axes)[0] if axes else None
    return replace(x, source=source, dtype=source.dtype) if isinstance(source, Field) else None


def _whole_shape(step: Step, x: StreamTensor) -> np.ndarray:
    return x.whole if isinstance(x, Moved) else step.whole_shape(x)


def _strided(new: np.ndarray, starts: np.ndarray, strides: np.ndarray | int = 1) -> Move:
    return Move(new, lambda at, probe: starts[:, probe, None] + strides * at)


def _regrouped(old: np.ndarray, new: np.ndarray) -> Move:
    def back(at: np.ndarray, probe: int) -> np.ndarray:
        return np.array(np.unravel_index(np.ravel_multi_index(tuple(at), new[:, probe]), old[:, probe]))

    return Move(new, back)


def target_shape(step: Step, call: Call, old: np.ndarray) -> tuple[np.ndarray, int | None]:
    """The shape that a Reshape gives, as `[axes, probes]`, and the axis whose size it infers."""
    new, inferred = np.array(step.sizes_of(call.given("shape")), np.int64), None
    for axis, size in enumerate(map(step.timeline.constant, new)):
        new[axis] = old[normalise(axis, len(old))] if size == 0 and not call.get("allowzero") else new[axis]
        inferred = axis if size == -1 else inferred
    if inferred is not None:
        new[inferred] = old.prod(0) // np.maximum(-new.prod(0), 1)
    return new, inferred


def _reshape(step: Step, call: Call, old: np.ndarray) -> Move:
    new, _ = target_shape(step, call, old)
    step.timeline.require(new.prod(0) == old.prod(0), "its shape does not fit the length of its input")
    return _regrouped(old, new)


def _flatten(step: Step, call: Call, old: np.ndarray) -> Move:
    axis = len(old) if call.get("axis") == len(old) else normalise(call.get("axis"), len(old))
    return _regrouped(old, np.stack([old[:axis].prod(0), old[axis:].prod(0)]))


def _relabelled(step: Step, call: Call, old: np.ndarray) -> Move | None:
    """For an operator that reorders axes, or adds or drops some that have one item."""
    if (axes := axes_of(call)) is None:
        return None
    before, after = list(axes.inputs[0]), axes.of_output(0)
    new = np.stack([old[before.index(n)] if n in before else np.ones_like(old[0]) for n in after])
    return Move(
        new, lambda at, _: np.stack([at[after.index(n)] if n in after else 0 * at[0] for n in before])
    )


def _pad(step: Step, call: Call, old: np.ndarray) -> Move:
    axes = list(normalise_all(call.get("axes") or range(len(old)), len(old)))
    widths = np.zeros((2, *old.shape), np.int64)
    widths[:, axes] = step.sizes_of(call.given("pads")).reshape(2, len(axes), -1)
    return _strided(old + widths.sum(0), -widths[0])


def _slice(step: Step, call: Call, old: np.ndarray) -> Move:
    starts, ends = (step.sizes_of(call.given(name)).astype(np.int64) for name in ("starts", "ends"))
    axes = normalise_all(call.get("axes") or range(len(starts)), len(old))
    new, firsts, strides = old.copy(), np.zeros_like(old), np.ones((len(old), 1), np.int64)
    for axis, start, end, stride in zip(
        axes, starts, ends, call.get("steps") or [1] * len(axes), strict=True
    ):
        size, backward = old[axis], int(stride < 0)
        firsts[axis] = np.clip(start + size * (start < 0), 0, size - backward)
        end = np.clip(end + size * (end < 0), -backward, size - backward)
        new[axis], strides[axis] = np.maximum(-((firsts[axis] - end) // stride), 0), stride
    return _strided(new, firsts, strides)


def _concat(step: Step, call: Call, index: int) -> Move | None:
    """Only the input at `index` is followed. An item of any other counts as lost."""
    axis = normalise(call.get("axis"), call.args[index].ndim)
    if any(x.ndim != call.args[index].ndim for x in call.args):
        return None
    shapes = [_whole_shape(step, x) for x in call.args]
    new, starts = shapes[index].copy(), np.zeros_like(shapes[index])
    if step.timeline.constant(new[axis]) is not None:
        return None
    for own in shapes:
        fits = np.delete(own == new, axis, 0).all(0)
        step.timeline.require(fits, "its inputs differ in length along time")
    new[axis], starts[axis] = sum(own[axis] for own in shapes), -sum(own[axis] for own in shapes[:index])
    return _strided(new, starts)


def _gather(step: Step, call: Call, old: np.ndarray) -> Move | None:
    indices, axis = call.args[1], normalise(call.get("axis"), len(old))
    if not is_positional(indices) or isinstance(indices, Moved):
        return None
    picks = step.whole_shape(indices)
    by_element = call.op.function is indexing.gather_elements
    own = slice(None) if by_element else slice(axis, axis + len(picks))

    def back(at: np.ndarray, probe: int) -> np.ndarray:
        places, spans = at[own].copy(), {}
        for time, length in indices.lengths.items():
            rows, places[time] = np.unique(places[time], return_inverse=True)
            spans[time] = Span.over(length, rows, origin={probe: 0})
        content = step.content(indices, spans)
        if content is None:
            raise NotStreamable(f"the indices of {call.ctx.label} are computed from data")
        picked = content[tuple(places)].astype(np.int64)
        picked += old[axis, probe] * (picked < 0)
        return np.concatenate([at[:axis], picked[None], at[axis + 1 if by_element else own.stop :]])

    return Move(picks if by_element else np.concatenate([old[:axis], picks, old[axis + 1 :]]), back)


_BY_SIZES: dict[Callable[..., object], Callable[[Step, Call, np.ndarray], Move | None]] = {
    shape.reshape: _reshape,
    shape.flatten: _flatten,
    shape.transpose: _relabelled,
    shape.squeeze: _relabelled,
    shape.unsqueeze: _relabelled,
    slicing.pad: _pad,
    slicing.slice_: _slice,
}
