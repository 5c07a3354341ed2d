"""Rules for gathers, scatters and selections, with padded data or padded indices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.tagged import Padded, Wide, untagged
from onnx2jax.core.values import Array, is_static, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    dims,
    filled,
    fitted,
    matched,
    provided,
    room,
    rule,
    run,
    same,
    sized,
    true,
    unchecked,
    varies,
    whole,
)


def _resolved(call: Call, indices: Any, sizes: Sequence[Dim]) -> Array:
    """Indices into the whole array. One that is padding, or past the true size, is past its end too.

    `sizes` are those of the indexed axes: one for all the indices, or one for each of their last axis.
    """
    array = whole(indices)
    if not is_integer(array.dtype):
        raise InvalidModel(f"indices must be integers, not {array.dtype}")
    if is_static(array) and not varies(*sizes):
        return array
    array = array.saturated() if isinstance(array, Wide) else traced(untagged(array)).astype(int64())
    shape = (len(sizes),) if array.ndim else ()
    lengths, rooms = (
        jnp.array([of(size) for size in sizes], array.dtype).reshape(shape) for of in (true, room)
    )
    within = (array >= -lengths) & (array < lengths)
    real = indices.mask() if isinstance(indices, Padded) else np.True_
    array = jnp.where(within & real, jnp.where(array < 0, array + lengths, array), rooms)
    if call.ctx.settings.check or (call.ctx.settings.bounded and is_static(indices)):
        return provided(call, array, within | ~real, "an index is out of range")
    return array


def _gathered(call: Call, data: Any, indices: Array, sizes: list[Dim]) -> list[Any]:
    y = sized(run(unchecked(call), data, indices)[0], sizes)
    # Past the end a gather gives NaN, which is better not left lying in the padding.
    return [sized(y.filled(0), sizes) if isinstance(y, Padded) and not isinstance(y.array, Wide) else y]


@rule("Gather")
def _gather(call: Call) -> list[Any]:
    x, indices = call.args
    axis, sizes = normalise(call.get("axis", 0), x.ndim), dims(x)
    places = _resolved(call, indices, [sizes[axis]])
    return _gathered(call, whole(x), places, [*sizes[:axis], *dims(indices), *sizes[axis + 1 :]])


def _depth(x: Any, indices: Any) -> int:
    if not indices.ndim or varies(depth := dims(indices)[-1]) or not 0 < depth <= x.ndim:
        raise NoRule
    return depth


@rule("GatherND")
def _gather_nd(call: Call) -> list[Any]:
    x, indices = call.args
    depth, batch = _depth(x, indices), call.get("batch_dims", 0)
    if varies(*dims(x)[:batch], *dims(indices)[:batch]) or batch + depth > x.ndim:
        raise NoRule
    places = _resolved(call, indices, dims(x)[batch : batch + depth])
    return _gathered(call, whole(x), places, [*dims(indices)[:-1], *dims(x)[batch + depth :]])


def _elements(call: Call, x: Any, indices: Any) -> tuple[Array, list[Dim]]:
    """Indices for GatherElements or ScatterElements, in no more room than the data has, and their sizes."""
    if indices.ndim != x.ndim:
        raise InvalidInput("indices must have the data's rank")
    axis, sizes = normalise(call.get("axis", 0), x.ndim), dims(indices)
    places = _resolved(call, indices, [dims(x)[axis]])
    for other, (size, length) in enumerate(zip(dims(indices), dims(x), strict=True)):
        if other != axis and varies(size, length):
            if not same(size, length):
                places = provided(
                    call, places, true(size) <= true(length), "the indices are larger than the data"
                )
            if varies(size) and room(size) > room(length):
                sizes[other] = type(size)(size.value, room(length))
    return fitted(places, sizes), sizes


@rule("GatherElements")
def _gather_elements(call: Call) -> list[Any]:
    return _gathered(call, whole(call.args[0]), *_elements(call, *call.args))


def _scattered(call: Call, places: Array, sizes: list[Dim]) -> list[Any]:
    x, _, updates = call.args
    data, updates = (filled(x, 1), filled(matched(call, updates, sizes), 1))
    return [sized(run(unchecked(call), data, places, updates)[0], dims(x))]


@rule("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> list[Any]:
    return _scattered(call, *_elements(call, *call.args[:2]))


@rule("ScatterND")
def _scatter_nd(call: Call) -> list[Any]:
    x, indices, _ = call.args
    depth = _depth(x, indices)
    return _scattered(
        call, _resolved(call, indices, dims(x)[:depth]), [*dims(indices)[:-1], *dims(x)[depth:]]
    )


@rule("NonZero")
def _non_zero(call: Call) -> list[Any]:
    if not isinstance(call.args[0], Padded) or (call.ctx.bound is None and not call.op.domain):
        raise NoRule
    return run(call, call.args[0].filled(0), *[None] * len(call.args[1:]))


@rule("Compress")
def _compress(call: Call) -> list[Any]:
    x, condition = call.args
    axis = call.get("axis", 0 if x.ndim == 1 else None)
    if call.ctx.bound is None or condition.ndim != 1 or (axis is None and isinstance(x, Padded)):
        raise NoRule
    condition = traced(untagged(filled(condition, False)))
    if not isinstance(x, Padded):
        return run(call, x, condition)
    axis, sizes = normalise(axis, x.ndim), dims(x)
    (y,) = run(call, whole(x), condition & (jnp.arange(condition.size) < true(sizes[axis])))
    return [sized(y.array, [*sizes[:axis], dims(y)[axis], *sizes[axis + 1 :]])]


@rule("NonMaxSuppression")
def _non_max_suppression(call: Call) -> list[Any]:
    boxes, scores = call.args[:2]
    if call.ctx.bound is None or scores.ndim != 3:
        raise NoRule
    boxes, floor = matched(call, boxes, [dims(scores)[0], dims(scores)[2], 4]), call.get("score_threshold")
    if floor is None and isinstance(scores, Padded):
        floor = np.array(-np.inf, np.float32)
        scores = Padded(jnp.maximum(scores.array, jnp.finfo(scores.dtype).min), scores.shape)
    return run(call, whole(boxes), filled(scores, -np.inf), score_threshold=floor)
