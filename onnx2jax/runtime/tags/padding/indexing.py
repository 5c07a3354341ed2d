"""Rules for gathers, scatters and selections, with padded data or padded indices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value, normalise, normalise_all
from onnx2jax.core.dtypes import int64, require_integers
from onnx2jax.core.padded import Measured, PaddedTensor, filled, fitted, sized, with_padding
from onnx2jax.core.sizes import Dim, Size, assumed, least, padded_size, product, true_size, varies
from onnx2jax.core.tagged import Permuted, Tensor, Wide, untagged
from onnx2jax.core.values import is_static, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.tensor import indexing, selection
from onnx2jax.ops.vision.suppression import non_max_suppression
from onnx2jax.runtime.tags.padding import base, shapes
from onnx2jax.runtime.tags.padding.base import NoRule, harmless, rule, run_padded


def _resolved(call: Call, indices: Tensor, sizes: Sequence[Dim]) -> Array:
    """Indices into the whole array. One that is padding, or past the true size, is past its end too.

    `sizes` are those of the indexed axes: one for all the indices, or one for each of their last axis.
    """
    array = with_padding(indices)
    require_integers("indices", array)
    if is_static(array) and not varies(*sizes):
        return array
    is_known = is_static(array) or isinstance(array, Measured)
    if is_known and array.dtype != object and math.prod(array.shape):  # an exact program checks these
        columns = (array.items if isinstance(array, Measured) else array).reshape(-1, len(sizes)).T
        for column, size in zip(columns, sizes, strict=True):
            for index in column if column.dtype == object else (int(column.min()), int(column.max())):
                call.ctx.require((index >= -size) * (index < size), "an index is out of range")
        if is_static(array) and array.min() >= 0:
            return array
    array = array.saturated() if isinstance(array, Wide) else traced(untagged(array)).astype(int64())
    shape = (len(sizes),) if array.ndim else ()
    lengths = jnp.array(list(map(true_size, sizes)), array.dtype).reshape(shape)
    rooms = jnp.array(list(map(padded_size, sizes)), array.dtype).reshape(shape)
    within = (array >= -lengths) & (array < lengths)
    real = indices.mask() if isinstance(indices, PaddedTensor) else np.True_
    if call.ctx.checks_values and not is_known:
        call.ctx.require(within | ~real, "an index is out of range")
    return jnp.where(within & real, jnp.where(array < 0, array + lengths, array), rooms)


def _unchecked(call: Call) -> Call:
    return replace(call, ctx=replace(call.ctx, settings=replace(call.ctx.settings, check=False), checks=None))


def _gathered(call: Call, data: Tensor, indices: Array, sizes: list[Dim]) -> list[Value]:
    y = sized(run_padded(_unchecked(call), data, indices)[0], sizes)
    # Past the end a gather gives NaN, which is better not left lying in the padding.
    return [sized(harmless(call, y, 0), sizes)]


@rule(indexing.gather)
def _gather(call: Call) -> list[Value]:
    x, indices = call.args
    axis, sizes = normalise(call.get("axis"), x.ndim), list(x.shape)
    places = _resolved(call, indices, [sizes[axis]])
    return _gathered(call, with_padding(x), places, [*sizes[:axis], *indices.shape, *sizes[axis + 1 :]])


def _depth(x: Tensor, indices: Tensor) -> int:
    if not indices.ndim or isinstance(depth := indices.shape[-1], Size) or not 0 < depth <= x.ndim:
        raise NoRule
    return depth


@rule(indexing.gather_nd)
def _gather_nd(call: Call) -> list[Value]:
    x, indices = call.args
    depth, batch = _depth(x, indices), call.get("batch_dims")
    if batch + depth > x.ndim or batch >= indices.ndim:
        raise NoRule
    indices = base.matched(call, indices, [*x.shape[:batch], *indices.shape[batch:]])
    places = _resolved(call, indices, x.shape[batch : batch + depth])
    return _gathered(call, with_padding(x), places, [*indices.shape[:-1], *x.shape[batch + depth :]])


def _elements(call: Call, x: Tensor, indices: Tensor) -> tuple[Array, list[Dim]]:
    """Indices for GatherElements or ScatterElements, in no more room than the data has, and their sizes."""
    if indices.ndim != x.ndim:
        raise InvalidInput("indices must have the data's rank")
    axis, sizes = normalise(call.get("axis"), x.ndim), list(indices.shape)
    places = _resolved(call, indices, [x.shape[axis]])
    for other, (size, length) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis and varies(size, length):
            call.ctx.require(size <= length, "the indices are larger than the data")
            sizes[other] = least(size, padded_size(length))
    return fitted(places, sizes), sizes


@rule(indexing.gather_elements)
def _gather_elements(call: Call) -> list[Value]:
    return _gathered(call, with_padding(call.args[0]), *_elements(call, *call.args))


def _scattered(call: Call, places: Array, sizes: list[Dim]) -> list[Value]:
    x, _, updates = call.args
    data, updates = harmless(call, x), filled(base.matched(call, updates, sizes), 1)
    return [sized(run_padded(_unchecked(call), data, places, updates)[0], list(x.shape))]


@rule(indexing.scatter_elements)
def _scatter_elements(call: Call) -> list[Value]:
    return _scattered(call, *_elements(call, *call.args[:2]))


@rule(indexing.scatter_nd)
def _scatter_nd(call: Call) -> list[Value]:
    x, indices, _ = call.args
    depth = _depth(x, indices)
    places = _resolved(call, indices, x.shape[:depth])
    return _scattered(call, places, [*indices.shape[:-1], *x.shape[depth:]])


def _require_room(call: Call) -> None:
    if call.ctx.bound is None and not call.ctx.pads:
        raise NoRule  # the host runs it


@rule(indexing.reverse_sequence)
def _reverse_sequence(call: Call) -> list[Value]:
    x, batch_axis, time_axis = call.args[0], call.get("batch_axis"), call.get("time_axis")
    normalise_all((batch_axis, time_axis), x.ndim)
    lengths = traced(untagged(filled(base.matched(call, call.args[1], [x.shape[batch_axis]]), 0)))
    if varies(x.shape[time_axis]):
        call.ctx.require(lengths <= true_size(x.shape[time_axis]), "a length exceeds that of the input")
    return [sized(run_padded(call, with_padding(x), lengths)[0], x.shape)]


@rule(selection.non_zero)
def _non_zero(call: Call) -> list[Value]:
    _require_room(call)
    return run_padded(call, filled(call.args[0], 0))


@rule(selection.at_most)
def _at_most(call: Call) -> list[Value]:
    """As an exact program, which knows these sizes, needs no bound for them."""
    if not (isinstance(call.args[0], Measured) and call.args[0].is_hosted):
        raise NoRule
    return [call.args[0]]


@rule(selection.compress)
def _compress(call: Call) -> list[Value]:
    x, condition = call.args
    axis = call.get("axis")
    if condition.ndim != 1 or not isinstance(x, PaddedTensor | jax.Array | np.ndarray | Permuted):
        raise NoRule
    x, axis = (shapes.reshaped(x, [product(x.shape)]), 0) if axis is None else (x, normalise(axis, x.ndim))
    sizes = list(x.shape)
    if is_static(condition):
        if not assumed(sizes[axis] >= condition.size):
            raise NoRule(*filter(varies, [sizes[axis]]))
        (y,) = run_padded(call, with_padding(x), axis=axis)
    else:
        _require_room(call)
        condition = traced(untagged(filled(condition, False)))
        real = jnp.arange(condition.size) < true_size(sizes[axis])
        (y,) = run_padded(call, with_padding(x), condition & real, axis=axis)
    return [sized(with_padding(y), [*sizes[:axis], y.shape[axis], *sizes[axis + 1 :]])]


@rule(selection.unique)
def _unique(call: Call) -> list[Value]:
    """The padding repeats the first item, so only the count of that one is too high."""
    x = call.args[0]
    _require_room(call)
    if not isinstance(x, PaddedTensor) or (call.get("axis") is not None and x.ndim > 1):
        raise NoRule
    length = product(x.shape)
    flat = shapes.reshaped(x, [length])
    values, firsts, inverse, counts = run_padded(call, filled(flat, untagged(with_padding(flat))[:1]))
    counts = counts.array.at[inverse[0]].add(true_size(length) - padded_size(length))
    found = [least(values.shape[0], length)]
    return [
        sized(values.array, found),
        sized(firsts.array, found),
        sized(inverse, [length]),
        sized(counts, found),
    ]


@rule(non_max_suppression)
def _non_max_suppression(call: Call) -> list[Value]:
    boxes, scores = call.args[:2]
    _require_room(call)
    if scores.ndim != 3:
        raise NoRule
    boxes = base.matched(call, boxes, [scores.shape[0], scores.shape[2], 4])
    floor = call.get("score_threshold")
    if floor is None and isinstance(scores, PaddedTensor):
        floor = np.array(-np.inf, np.float32)
        scores = PaddedTensor(jnp.maximum(untagged(scores.array), jnp.finfo(scores.dtype).min), scores.shape)
    return run_padded(call, with_padding(boxes), filled(scores, -np.inf), score_threshold=floor)
