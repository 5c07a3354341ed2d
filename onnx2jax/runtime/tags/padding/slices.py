"""Rules for the operators that make a padded axis shorter or longer."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Call, Value, normalise, normalise_all
from onnx2jax.core.dtypes import require_integers
from onnx2jax.core.padded import Measured, PaddedTensor, filled, moved_by, sized, taken, with_padding
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.sizes import (
    Dim,
    Size,
    Variable,
    assumed,
    chosen,
    equal,
    greatest,
    is_hosted,
    least,
    padded_size,
    true_size,
    varies,
)
from onnx2jax.core.tagged import LoopIndex, Tensor, untagged
from onnx2jax.core.values import is_empty, is_static, sizes_array, traced
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.runtime.tags.padding.base import NoRule, listed_sizes, require_fixed, rule, run_padded

_ENDLESS = (2**31 - 1, 2**63 - 1)


@rule(slicing.slice_)
def _slice(call: Call) -> list[Value]:
    x, sizes = call.args[0], list(call.args[0].shape)
    if isinstance(call.given("starts"), LoopIndex):
        return [_by_counter(call)]
    for name in ("axes", "steps"):
        if hasattr(call.given(name), "dtype"):
            require_integers(name, call.given(name))
    starts, ends = (_positions(call, name) for name in ("starts", "ends"))
    axes = normalise_all(
        listed_sizes(call, "axes") if call.given("axes") is not None else (), x.ndim
    ) or range(len(starts))
    steps = (listed_sizes(call, "steps") if call.given("steps") is not None else ()) or [1] * len(starts)
    require_fixed(*steps)
    if not len(starts) == len(ends) == len(axes) == len(steps) <= x.ndim or 0 in steps:
        raise NoRule
    y, by_axis = with_padding(x), zip(axes, starts, ends, steps, strict=True)
    for axis, start, end, step in sorted(by_axis, key=lambda own: varies(own[1])):
        length = sizes[axis]
        if any(isinstance(at, jax.Array) for at in (start, end)):
            y, sizes[axis] = _at_computed_positions(call, y, axis, start, end, step, length)
        elif not varies(start, end, length):
            y = _fixed_window(call, y, axis, start, end, step)
            sizes[axis] = y.shape[axis]
        else:
            first, sizes[axis] = _window(start, end, step, length)
            y = window_of(call, y, axis, first, sizes[axis], step)
    return [sized(y, sizes)]


def _positions(call: Call, name: str) -> list[Any]:
    """Each is a fixed number, a `Size` or a traced scalar."""
    value = call.given(name)
    if isinstance(value, list | Measured) or is_static(value):
        return listed_sizes(call, name)
    if isinstance(value, PaddedTensor):
        raise NoRule
    return list(untagged(value).ravel())


def _window(start: Dim, end: Dim, step: int, length: Dim) -> tuple[Dim, Dim]:
    """The position of a slice's first item, and its count, by ONNX's clamping."""

    def clamped(at: Dim, low: int, high: Dim) -> Dim:
        return least(greatest(chosen(at < 0, at + length, at), low), high)

    if step > 0:
        first, stop = clamped(start, 0, length), clamped(end, 0, length)
        return first, -(-greatest(stop - first, 0) // step)
    first = clamped(start, 0, length - 1)
    stop = -1 if not varies(end) and end in _ENDLESS else clamped(end, -1, length - 1)
    return first, -(greatest(first - stop, 0) // step)


def _fixed_window(call: Call, x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    positions = [sizes_array([at]) for at in (start, end, axis, step)]
    return run_padded(Call(BY_FUNCTION[slicing.slice_], [x, *positions], {}, call.ctx))[0]


def window_of(call: Call, x: Tensor, axis: int, first: Dim, count: Dim, step: int = 1) -> Tensor:
    """The array of `count` items along an axis, from `first` on."""
    room = padded_size(count)
    if step > 0 and not isinstance(first, Size):
        return _fixed_window(call, x, axis, first, first + room * step, step)
    if step == 1:
        return moved_by(x, axis, first, room)
    return taken(x, axis, true_size(first) + jnp.arange(room) * max(min(step, x.shape[axis]), -x.shape[axis]))


def _at_computed_positions(
    call: Call, x: Tensor, axis: int, start: Any, end: Any, step: int, length: Dim
) -> tuple[Any, Dim]:
    is_limited = call.ctx.bound is not None or call.ctx.pads
    if not is_limited and is_hosted(start, end, length):
        raise NoRule  # the host fetches them, as for an exact program
    most = -(-padded_size(length) // abs(step))
    first, last = true_size(start), true_size(end)
    y, count = slicing.traced_window(traced(untagged(x)), axis, first, last, step, true_size(length), most)
    if not is_limited:
        return y, Variable(0, most, count).size
    limited = call.ctx.padded(y, count, most, axis)
    return limited.array, limited.shape[axis]


def _by_counter(call: Call) -> Tensor:
    """A window that a loop moves along a padded axis, and that stays inside the true size."""
    x, starts, ends = map(call.given, ("x", "starts", "ends"))
    if not (isinstance(ends, LoopIndex) or is_static(ends)):
        raise NoRule
    sizes, axes = list(x.shape), normalise_all(slicing.sliced_axes(call), x.ndim)
    (y,) = run_padded(call, with_padding(x))
    true_ends = ends.true_last if isinstance(ends, LoopIndex) else ends.ravel().tolist()
    by_axis = zip(axes, *map(slicing.first_and_last, (starts, ends)), true_ends, strict=True)
    for axis, begins, finishes, last in by_axis:
        size = sizes[axis]
        is_whole = begins == [0, 0] and y.shape[axis] == padded_size(size) <= min(finishes)
        stays_inside = min(*begins, *finishes) >= 0 and (finishes[0] <= size) * (last <= size)
        if varies(size) and not (is_whole or assumed(stays_inside + (starts.loop.true_count <= 0))):
            raise NoRule(size)
        sizes[axis] = size if is_whole else y.shape[axis]
    return sized(y, sizes)


@rule(shape.split_)
def _split(call: Call) -> list[Value]:
    x, count = call.args[0], len(call.ctx.outputs)
    axis = normalise(call.get("axis"), x.ndim)
    length, parts = x.shape[axis], [] if call.given("split") is None else listed_sizes(call, "split")
    if not varies(length, *parts) or call.get("num_outputs") not in (None, count):
        raise NoRule
    if not parts:
        if call.get("num_outputs") is None:
            call.ctx.require(equal(length % count, 0), f"its input does not split into {count} equal parts")
        part = -(-length // count)
        parts = [part] * (count - 1) + [length - part * (count - 1)]
    if len(parts) != count:
        raise InvalidModel(f"it has {count} outputs, but makes {len(parts)} parts")
    return pieces(call, x, parts, axis)


def pieces(call: Call, x: Tensor, parts: Sequence[Dim], axis: int) -> list[Value]:
    for condition in (equal(sum(parts), x.shape[axis]), *(part >= 0 for part in parts)):
        call.ctx.require(condition, "the parts do not add up to the length")
    return [
        sized(
            window_of(call, with_padding(x), axis, first, part), [*x.shape[:axis], part, *x.shape[axis + 1 :]]
        )
        for first, part in zip(itertools.accumulate(parts, initial=0), parts, strict=False)
    ]


@rule(slicing.pad)
def _pad(call: Call) -> list[Value]:
    x, mode = call.args[0], call.get("mode")
    widths = slicing.pad_widths(x.ndim, listed_sizes(call, "pads"), call.get("axes"))
    moving = [axis for axis, width in enumerate(widths) if varies(x.shape[axis], *width) and width != (0, 0)]
    fixed = [0 if axis in moving else width[side] for side in (0, 1) for axis, width in enumerate(widths)]
    value = call.given("value")
    fill = 0 if value is None or is_empty(value) else jnp.asarray(traced(untagged(value))).reshape(())
    (y,) = run_padded(
        call, filled(x, fill) if moving and mode == "constant" else with_padding(x), pads=fixed, axes=None
    )
    sizes = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    for axis in moving:
        call.ctx.require(sizes[axis] >= 0, "its pads remove more than there is")
        if mode == "constant":
            y = moved_by(y, axis, -widths[axis][0], padded_size(sizes[axis]), fill)
        else:
            y = taken(y, axis, _margin_sources(call, x.shape[axis], *widths[axis]))
    return [sized(y, sizes)]


def _margin_sources(call: Call, length: Dim, before: Dim, after: Dim) -> Array:
    """For each item of the result, the one that it repeats. Negative pads crop first."""
    first = greatest(-before, 0)
    kept = length - first - greatest(-after, 0)
    call.ctx.require((kept > 0) + (before <= 0) * (after <= 0), "it cannot extend an empty axis")
    at = jnp.arange(padded_size(length + before + after)) - true_size(greatest(before, 0))
    count = jnp.maximum(true_size(kept), 1)
    if call.get("mode") == "reflect":
        at = count - 1 - jnp.abs(at % jnp.maximum(2 * count - 2, 1) - (count - 1))
    return true_size(first) + (at % count if call.get("mode") == "wrap" else jnp.clip(at, 0, count - 1))
