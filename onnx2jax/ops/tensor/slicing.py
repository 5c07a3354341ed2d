"""Slice and Pad: a tensor's axes made shorter or longer."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Namespace, along, normalise_all, op, values
from onnx2jax.core.dtypes import int64
from onnx2jax.core.labels import Axes, working_across
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.tagged import LoopIndex, untagged
from onnx2jax.core.values import (
    InconclusiveDimensionOperation,
    PreferStatic,
    Static,
    is_static,
    is_symbolic,
    traced,
)
from onnx2jax.errors import InvalidInput, InvalidModel

_ENDLESS = 2**31 - 1
_FAR = 10**9  # "to the end" in files from tf2onnx, which a symbolic length would otherwise have to be cut at

_Position = Array | LoopIndex


def _within_int32(position: int) -> int:
    return min(max(position, -_ENDLESS), _ENDLESS)


def _clamped(start: int, end: int, step: int, length: int) -> slice:
    """ONNX's clamping, as a Python slice. Exporters write "to the end" as INT32_MAX or INT64_MAX."""
    if step == 0:
        raise InvalidInput("a step is zero")
    if not is_symbolic(start):
        if step < 0 and not is_symbolic(length) and start < -length:
            start = 0
        start = _within_int32(start) if is_symbolic(length) else start
    if not is_symbolic(end):
        far = _FAR if is_symbolic(length) else _ENDLESS
        if end in (_ENDLESS, 2**63 - 1) or (end >= far if step > 0 else end <= -far):
            return slice(start, None, step)
        end = _within_int32(end)
    return slice(start, end, step)


def traced_window(
    x: Array, axis: int, start: Array | int, end: Array | int, step: int, length: Array | int, most: int
) -> tuple[Array, Array]:
    """The first `most` items of a slice whose ends or `length` are traced, and how many it really has."""
    start, end = (jnp.asarray(_within_int32(at) if type(at) is int else at) for at in (start, end))
    to_the_end = end >= _ENDLESS
    start, end = (jnp.where(at < 0, at + length, at) for at in (start, end))
    step = _within_int32(step)
    if step > 0:
        start, end = jnp.clip(start, 0, length), jnp.clip(end, 0, length)
    else:
        start, end = jnp.clip(start, 0, length - 1), jnp.where(to_the_end, -1, jnp.clip(end, -1, length - 1))
    count = jnp.maximum(-((start - end) // step), 0).astype(int64())
    if x.shape[axis] == 0:
        return x, count
    return jnp.take(x, start + jnp.arange(most) * step, axis, mode="clip"), count


def sliced_axes(call: Call) -> Sequence[int]:
    return call.get("axes") or range(math.prod(np.shape(call.get("starts"))))


@op(
    "Slice",
    bounded=True,
    integers=("starts", "ends"),
    axes=lambda call: working_across(call, sliced_axes(call)),
    positions=("starts", "ends"),
    moves=("x",),
)
def slice_(
    xp: Namespace,
    ctx: Context,
    x: Array,
    starts: PreferStatic[_Position],
    ends: PreferStatic[_Position],
    axes: Static[list[int]] | None = None,
    steps: Static[list[int]] | None = None,
) -> Array | PaddedTensor:
    count = starts.shape[0] if starts.ndim else 1
    chosen, steps = normalise_all(axes or range(count), x.ndim), steps or [1] * count
    if not count == len(chosen) == len(steps) == int(np.prod(ends.shape)):
        raise InvalidModel("starts, ends, axes and steps must be equally long")
    if (moving := _moving_window(x, starts, ends, chosen, steps)) is not None:
        return moving
    if (ctx.bound is not None or ctx.pads) and not (is_static(starts) and is_static(ends)):
        return _bounded(ctx, traced(x), untagged(starts), untagged(ends), chosen, steps)
    index = [slice(None)] * x.ndim
    begins, finishes = (values.static(at).ravel().tolist() for at in (starts, ends))
    for axis, start, end, step in zip(chosen, begins, finishes, steps, strict=True):
        index[axis] = _clamped(start, end, step, x.shape[axis])
    if is_symbolic(*(n for part in index for n in (part.start, part.stop))):
        return traced(x)[tuple(index)]
    if xp is np or is_symbolic(*x.shape):
        return x[tuple(index)]
    return _strided(x, [range(*part.indices(size)) for part, size in zip(index, x.shape, strict=True)])


def _bounded(
    ctx: Context, x: Array, starts: Array, ends: Array, axes: Sequence[int], steps: Sequence[int]
) -> PaddedTensor:
    if 0 in steps:
        raise InvalidInput("a step is zero")
    shape = list(x.shape)
    positions = (at.ravel().tolist() if is_static(at) else at.ravel() for at in (starts, ends))
    for axis, start, end, step in zip(axes, *positions, steps, strict=True):
        most = -(-x.shape[axis] // abs(step))
        window = traced_window(x, axis, start, end, step, x.shape[axis], ctx.room(most) or 0)
        part = ctx.padded(*window, most, axis)
        x, shape[axis] = part.array, part.shape[axis]
    return PaddedTensor(x, shape)


def _strided(x: Array, ranges: Sequence[range]) -> Array:
    """`x[::2]` would become a gather."""
    rising = [items[::-1] if items.step < 0 else items for items in ranges]
    starts = [items[0] if items else 0 for items in rising]
    stops = [items[-1] + 1 if items else 0 for items in rising]
    x = jax.lax.slice(x, starts, stops, [items.step if len(items) > 1 else 1 for items in rising])
    return jnp.flip(x, [axis for axis, items in enumerate(ranges) if items.step < 0])


def _moving_window(
    x: Array, starts: _Position, ends: _Position, axes: Sequence[int], steps: Sequence[int]
) -> Array | None:
    """A dynamic slice, if a loop's counter moves a window of fixed size that never leaves the tensor."""
    if not isinstance(starts, LoopIndex):
        return None
    if not (is_static(ends) or (isinstance(ends, LoopIndex) and ends.loop is starts.loop)):
        return None
    x, begins, finishes = traced(x), first_and_last(starts), first_and_last(ends)
    for index, (axis, step, begin, finish) in enumerate(zip(axes, steps, begins, finishes, strict=True)):
        if begin[0] == begin[1] and finish[0] == finish[1]:
            x = x[along(axis, _clamped(begin[0], finish[0], step, x.shape[axis]))]
            continue
        size = finish[0] - begin[0]
        if step < 1 or size != finish[1] - begin[1] or is_symbolic(size) or size < 0:
            return None
        if starts.loop.count == 0:  # only the shape matters
            x = jnp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
        elif _stays_inside(begin, finish, x.shape[axis]):
            x = jax.lax.dynamic_slice_in_dim(x, starts.array.ravel()[index], size, axis)
        else:
            return None
        x = jax.lax.slice_in_dim(x, 0, None, step, axis)
    return x


def first_and_last(at: _Position) -> list[list[int]]:
    """For each axis, the position in a loop's first iteration and in its last."""
    first, last = (at.first, at.last) if isinstance(at, LoopIndex) else (at, at)
    return np.stack([first.ravel(), last.ravel()], 1).tolist()


def _stays_inside(begins: Sequence[int], finishes: Sequence[int], length: int) -> bool:
    try:
        from_start = all(at >= 0 for at in begins) and all(at <= length for at in finishes)
        return from_start or (all(at >= -length for at in begins) and all(at < 0 for at in finishes))
    except InconclusiveDimensionOperation:
        return False


def pad_widths(rank: int, pads: Sequence[int], axes: Sequence[int] | None) -> list[tuple[int, int]]:
    chosen = normalise_all(range(rank) if axes is None else axes, rank)
    if len(pads) != 2 * len(chosen):
        raise InvalidModel(f"pads must have {2 * len(chosen)} items, not {len(pads)}")
    given = {axis: (pads[index], pads[index + len(chosen)]) for index, axis in enumerate(chosen)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def _padded_shape(x: Array, pads: list[int], _: object, axes: list[int] | None, **__: str) -> list[int]:
    return [size + sum(width) for size, width in zip(x.shape, pad_widths(x.ndim, pads, axes), strict=True)]


def _pad_axes(call: Call) -> Axes | None:
    widths = pad_widths(call.rank("x"), call.get("pads"), call.get("axes"))
    return working_across(call, [axis for axis, width in enumerate(widths) if any(width)])


@op("Pad", grows=_padded_shape, axes=_pad_axes, moves=("x", "value"))
def pad(
    xp: Namespace,
    x: Array,
    pads: Static[list[int]],
    value: Array | None = None,
    axes: Static[list[int]] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise InvalidModel(f"there is no mode {mode!r}")
    widths = pad_widths(x.ndim, pads, axes)
    fill = xp.zeros((), x.dtype) if value is None or not value.size else value.reshape(()).astype(x.dtype)
    if mode == "constant" and xp is not np:
        return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    if not x.ndim:
        return x
    crops = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    margins = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "constant":
        return np.pad(x, margins, constant_values=fill)[crops]
    return xp.pad(x[crops], margins, mode=mode)  # negative pads crop first


@op(
    "CenterCropPad",
    grows=lambda x, shape, **_: shape,
    axes=lambda call: working_across(call, call.get("axes") or range(call.rank("x"))),
    moves=("x",),
)
def center_crop_pad(x: Array, shape: Static[list[int]], *, axes: Sequence[int] | None = None) -> Array:
    chosen = normalise_all(range(x.ndim) if axes is None else axes, x.ndim)
    if len(shape) != len(chosen):
        raise InvalidInput(f"shape must have {len(chosen)} items, not {len(shape)}")
    extra = [size - x.shape[axis] for axis, size in zip(chosen, shape, strict=True)]
    before = [amount // 2 if amount >= 0 else -(-amount // 2) for amount in extra]
    return pad(jnp, x, [*before, *np.subtract(extra, before).tolist()], axes=list(chosen))
