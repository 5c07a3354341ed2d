"""Rules for gathers, scatters and selections, with padded data or padded indices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.tagged import PaddedTensor, Wide, untagged
from onnx2jax.core.values import Array, is_static, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.tensor import indexing, selection
from onnx2jax.ops.vision.suppression import non_max_suppression
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    filled,
    fitted,
    matched,
    padded_size,
    require_at_run_time,
    rule,
    run_padded,
    same,
    sized,
    sizes_of,
    true_size,
    unchecked,
    varies,
    with_padding,
)


def _resolved(call: Call, indices: Any, sizes: Sequence[Dim]) -> Array:
    """Indices into the whole array. One that is padding, or past the true size, is past its end too.

    `sizes` are those of the indexed axes: one for all the indices, or one for each of their last axis.
    """
    array = with_padding(indices)
    if not is_integer(array.dtype):
        raise InvalidModel(f"indices must be integers, not {array.dtype}")
    if is_static(array) and not varies(*sizes):
        return array
    array = array.saturated() if isinstance(array, Wide) else traced(untagged(array)).astype(int64())
    shape = (len(sizes),) if array.ndim else ()
    lengths, rooms = (
        jnp.array([of(size) for size in sizes], array.dtype).reshape(shape) for of in (true_size, padded_size)
    )
    within = (array >= -lengths) & (array < lengths)
    real = indices.mask() if isinstance(indices, PaddedTensor) else np.True_
    array = jnp.where(within & real, jnp.where(array < 0, array + lengths, array), rooms)
    if call.ctx.settings.check or (call.ctx.settings.bounded and is_static(indices)):
        return require_at_run_time(call, array, within | ~real, "an index is out of range")
    return array


def _gathered(call: Call, data: Any, indices: Array, sizes: list[Dim]) -> list[Any]:
    y = sized(run_padded(unchecked(call), data, indices)[0], sizes)
    # Past the end a gather gives NaN, which is better not left lying in the padding.
    return [sized(y.filled(0), sizes) if isinstance(y, PaddedTensor) and not isinstance(y.array, Wide) else y]


@rule(indexing.gather)
def _gather(call: Call) -> list[Any]:
    x, indices = call.args
    axis, sizes = normalise(call.get("axis"), x.ndim), sizes_of(x)
    places = _resolved(call, indices, [sizes[axis]])
    return _gathered(call, with_padding(x), places, [*sizes[:axis], *sizes_of(indices), *sizes[axis + 1 :]])


def _depth(x: Any, indices: Any) -> int:
    if not indices.ndim or varies(depth := sizes_of(indices)[-1]) or not 0 < depth <= x.ndim:
        raise NoRule
    return depth


@rule(indexing.gather_nd)
def _gather_nd(call: Call) -> list[Any]:
    x, indices = call.args
    depth, batch = _depth(x, indices), call.get("batch_dims")
    if varies(*sizes_of(x)[:batch], *sizes_of(indices)[:batch]) or batch + depth > x.ndim:
        raise NoRule
    places = _resolved(call, indices, sizes_of(x)[batch : batch + depth])
    return _gathered(call, with_padding(x), places, [*sizes_of(indices)[:-1], *sizes_of(x)[batch + depth :]])


def _elements(call: Call, x: Any, indices: Any) -> tuple[Array, list[Dim]]:
    """Indices for GatherElements or ScatterElements, in no more room than the data has, and their sizes."""
    if indices.ndim != x.ndim:
        raise InvalidInput("indices must have the data's rank")
    axis, sizes = normalise(call.get("axis"), x.ndim), sizes_of(indices)
    places = _resolved(call, indices, [sizes_of(x)[axis]])
    for other, (size, length) in enumerate(zip(sizes_of(indices), sizes_of(x), strict=True)):
        if other != axis and varies(size, length):
            if not same(size, length):
                places = require_at_run_time(
                    call, places, true_size(size) <= true_size(length), "the indices are larger than the data"
                )
            if varies(size) and padded_size(size) > padded_size(length):
                sizes[other] = type(size)(size.value, padded_size(length))
    return fitted(places, sizes), sizes


@rule(indexing.gather_elements)
def _gather_elements(call: Call) -> list[Any]:
    return _gathered(call, with_padding(call.args[0]), *_elements(call, *call.args))


def _scattered(call: Call, places: Array, sizes: list[Dim]) -> list[Any]:
    x, _, updates = call.args
    data, updates = (filled(x, 1), filled(matched(call, updates, sizes), 1))
    return [sized(run_padded(unchecked(call), data, places, updates)[0], sizes_of(x))]


@rule(indexing.scatter_elements)
def _scatter_elements(call: Call) -> list[Any]:
    return _scattered(call, *_elements(call, *call.args[:2]))


@rule(indexing.scatter_nd)
def _scatter_nd(call: Call) -> list[Any]:
    x, indices, _ = call.args
    depth = _depth(x, indices)
    return _scattered(
        call, _resolved(call, indices, sizes_of(x)[:depth]), [*sizes_of(indices)[:-1], *sizes_of(x)[depth:]]
    )


@rule(selection.non_zero, selection.mask_indices)
def _non_zero(call: Call) -> list[Any]:
    if not isinstance(call.args[0], PaddedTensor) or (call.ctx.bound is None and not call.op.pads):
        raise NoRule
    return run_padded(call, call.args[0].filled(0), *[None] * len(call.args[1:]))


@rule(selection.compress)
def _compress(call: Call) -> list[Any]:
    x, condition = call.args
    axis = 0 if x.ndim == 1 and call.get("axis") is None else call.get("axis")
    if call.ctx.bound is None or condition.ndim != 1 or (axis is None and isinstance(x, PaddedTensor)):
        raise NoRule
    condition = traced(untagged(filled(condition, False)))
    if not isinstance(x, PaddedTensor):
        return run_padded(call, x, condition)
    axis, sizes = normalise(axis, x.ndim), sizes_of(x)
    (y,) = run_padded(
        call, with_padding(x), condition & (jnp.arange(condition.size) < true_size(sizes[axis]))
    )
    return [sized(y.array, [*sizes[:axis], sizes_of(y)[axis], *sizes[axis + 1 :]])]


@rule(non_max_suppression)
def _non_max_suppression(call: Call) -> list[Any]:
    boxes, scores = call.args[:2]
    if call.ctx.bound is None or scores.ndim != 3:
        raise NoRule
    boxes, floor = (
        matched(call, boxes, [sizes_of(scores)[0], sizes_of(scores)[2], 4]),
        call.get("score_threshold"),
    )
    if floor is None and isinstance(scores, PaddedTensor):
        floor = np.array(-np.inf, np.float32)
        scores = PaddedTensor(jnp.maximum(scores.array, jnp.finfo(scores.dtype).min), scores.shape)
    return run_padded(call, with_padding(boxes), filled(scores, -np.inf), score_threshold=floor)
