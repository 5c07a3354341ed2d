"""Rules for gathers, scatters and selections, with padded data or padded indices."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value, normalise
from onnx2jax.core.dtypes import int64, require_integers
from onnx2jax.core.tagged import PaddedTensor, Size, Tensor, Wide, untagged
from onnx2jax.core.values import is_static, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.tensor import indexing, selection
from onnx2jax.ops.vision.suppression import non_max_suppression
from onnx2jax.runtime.tags.padding import base
from onnx2jax.runtime.tags.padding.base import NoRule, rule, run_padded, sized, sizes_of, with_padding
from onnx2jax.runtime.tags.padding.dims import Dim, padded_size, same, true_size, varies


def _resolved(call: Call, indices: Tensor, sizes: Sequence[Dim]) -> Array:
    """Indices into the whole array. One that is padding, or past the true size, is past its end too.

    `sizes` are those of the indexed axes: one for all the indices, or one for each of their last axis.
    """
    array = with_padding(indices)
    require_integers("indices", array)
    if is_static(array) and not varies(*sizes):
        return array
    array = array.saturated() if isinstance(array, Wide) else traced(untagged(array)).astype(int64())
    shape = (len(sizes),) if array.ndim else ()
    lengths = jnp.array(list(map(true_size, sizes)), array.dtype).reshape(shape)
    rooms = jnp.array(list(map(padded_size, sizes)), array.dtype).reshape(shape)
    within = (array >= -lengths) & (array < lengths)
    real = indices.mask() if isinstance(indices, PaddedTensor) else np.True_
    array = jnp.where(within & real, jnp.where(array < 0, array + lengths, array), rooms)
    if call.ctx.settings.check or (call.ctx.settings.bounded and is_static(indices)):
        return base.require_at_run_time(call, array, within | ~real, "an index is out of range")
    return array


def _unchecked(call: Call) -> Call:
    return replace(call, ctx=replace(call.ctx, settings=replace(call.ctx.settings, check=False)))


def _gathered(call: Call, data: Tensor, indices: Array, sizes: list[Dim]) -> list[Value]:
    y = sized(run_padded(_unchecked(call), data, indices)[0], sizes)
    # Past the end a gather gives NaN, which is better not left lying in the padding.
    return [sized(y.filled(0), sizes) if isinstance(y, PaddedTensor) and not isinstance(y.array, Wide) else y]


@rule(indexing.gather)
def _gather(call: Call) -> list[Value]:
    x, indices = call.args
    axis, sizes = normalise(call.get("axis"), x.ndim), sizes_of(x)
    places = _resolved(call, indices, [sizes[axis]])
    return _gathered(call, with_padding(x), places, [*sizes[:axis], *sizes_of(indices), *sizes[axis + 1 :]])


def _depth(x: Tensor, indices: Tensor) -> int:
    if not indices.ndim or isinstance(depth := sizes_of(indices)[-1], Size) or not 0 < depth <= x.ndim:
        raise NoRule
    return depth


@rule(indexing.gather_nd)
def _gather_nd(call: Call) -> list[Value]:
    x, indices = call.args
    depth, batch = _depth(x, indices), call.get("batch_dims")
    if varies(*sizes_of(x)[:batch], *sizes_of(indices)[:batch]) or batch + depth > x.ndim:
        raise NoRule
    places = _resolved(call, indices, sizes_of(x)[batch : batch + depth])
    return _gathered(call, with_padding(x), places, [*sizes_of(indices)[:-1], *sizes_of(x)[batch + depth :]])


def _elements(call: Call, x: Tensor, indices: Tensor) -> tuple[Array, list[Dim]]:
    """Indices for GatherElements or ScatterElements, in no more room than the data has, and their sizes."""
    if indices.ndim != x.ndim:
        raise InvalidInput("indices must have the data's rank")
    axis, sizes = normalise(call.get("axis"), x.ndim), sizes_of(indices)
    places = _resolved(call, indices, [sizes_of(x)[axis]])
    for other, (size, length) in enumerate(zip(sizes_of(indices), sizes_of(x), strict=True)):
        if other != axis and varies(size, length):
            if not same(size, length):
                ok = true_size(size) <= true_size(length)
                places = base.require_at_run_time(call, places, ok, "the indices are larger than the data")
            if isinstance(size, Size) and size.bound > padded_size(length):
                sizes[other] = Size(size.value, padded_size(length))
    return base.fitted(places, sizes), sizes


@rule(indexing.gather_elements)
def _gather_elements(call: Call) -> list[Value]:
    return _gathered(call, with_padding(call.args[0]), *_elements(call, *call.args))


def _scattered(call: Call, places: Array, sizes: list[Dim]) -> list[Value]:
    x, _, updates = call.args
    data, updates = (base.filled(x, 1), base.filled(base.matched(call, updates, sizes), 1))
    return [sized(run_padded(_unchecked(call), data, places, updates)[0], sizes_of(x))]


@rule(indexing.scatter_elements)
def _scatter_elements(call: Call) -> list[Value]:
    return _scattered(call, *_elements(call, *call.args[:2]))


@rule(indexing.scatter_nd)
def _scatter_nd(call: Call) -> list[Value]:
    x, indices, _ = call.args
    depth = _depth(x, indices)
    places = _resolved(call, indices, sizes_of(x)[:depth])
    return _scattered(call, places, [*sizes_of(indices)[:-1], *sizes_of(x)[depth:]])


@rule(selection.non_zero, selection.mask_indices)
def _non_zero(call: Call) -> list[Value]:
    if not isinstance(call.args[0], PaddedTensor) or (call.ctx.bound is None and not call.op.pads):
        raise NoRule
    return run_padded(call, call.args[0].filled(0), *[None] * len(call.args[1:]))


@rule(selection.compress)
def _compress(call: Call) -> list[Value]:
    x, condition = call.args
    axis = 0 if x.ndim == 1 and call.get("axis") is None else call.get("axis")
    if call.ctx.bound is None or condition.ndim != 1 or (axis is None and isinstance(x, PaddedTensor)):
        raise NoRule
    condition = traced(untagged(base.filled(condition, False)))
    if not isinstance(x, PaddedTensor):
        return run_padded(call, x, condition)
    axis, sizes = normalise(axis, x.ndim), sizes_of(x)
    real = jnp.arange(condition.size) < true_size(sizes[axis])
    (y,) = run_padded(call, with_padding(x), condition & real)
    return [sized(y.array, [*sizes[:axis], sizes_of(y)[axis], *sizes[axis + 1 :]])]


@rule(non_max_suppression)
def _non_max_suppression(call: Call) -> list[Value]:
    boxes, scores = call.args[:2]
    if call.ctx.bound is None or scores.ndim != 3:
        raise NoRule
    boxes = base.matched(call, boxes, [sizes_of(scores)[0], sizes_of(scores)[2], 4])
    floor = call.get("score_threshold")
    if floor is None and isinstance(scores, PaddedTensor):
        floor = np.array(-np.inf, np.float32)
        scores = PaddedTensor(jnp.maximum(scores.array, jnp.finfo(scores.dtype).min), scores.shape)
    return run_padded(call, with_padding(boxes), base.filled(scores, -np.inf), score_threshold=floor)
