"""Rules for the primitives that move items: shapes, slices, gathers and scatters."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from onnx2jax.core import spread
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse.saving.glue import working_type
from onnx2jax.pulse.saving.jaxprs import Translator, expressed, rule, type_of
from onnx2jax.pulse.saving.marking import written
from onnx2jax.pulse.saving.nodes import Edge, Shape
from onnx2jax.pulse.timed import resized

_REDUCTIONS = {"scatter": "none", **{f"scatter-{name}": name for name in ("add", "mul", "min", "max")}}


def _shape(eqn: JaxprEqn) -> Shape:
    return type_of(eqn.outvars[0])[0]


@rule("reshape", "squeeze")
def _reshape(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return g.reshape(x if order is None else g.transpose(x, order), _shape(eqn))


@rule("broadcast_in_dim")
def _broadcast(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    axes = eqn.params["broadcast_dimensions"]
    sizes, x = dict(zip(axes, x.shape, strict=True)), g.transpose(x, np.argsort(axes).tolist())
    aligned = [sizes.get(axis, 1) for axis in range(min(sizes, default=0), len(_shape(eqn)))]
    return g.broadcast(g.reshape(x, aligned) if sizes else x, _shape(eqn))


@rule("transpose")
def _transpose(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    return g.transpose(x, eqn.params["permutation"])


@rule("slice")
def _slice(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    starts, stops, steps = (eqn.params[key] for key in ("start_indices", "limit_indices", "strides"))
    return g.slice(x, list(map(range, starts, stops, steps or [1] * x.ndim)))


@rule("rev")
def _reverse(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    steps = (-1 if axis in eqn.params["dimensions"] else 1 for axis in range(x.ndim))
    return g.slice(x, [range(size)[::step] for size, step in zip(x.shape, steps, strict=True)])


@rule("concatenate", "stack")
def _concatenate(g: Translator, eqn: JaxprEqn, *parts: Edge) -> Edge:
    if (axis := eqn.params.get("axis")) is None:
        return g.concat(parts, eqn.params["dimension"])
    return g.concat([g.reshape(x, resized(_shape(eqn), axis, 1)) for x in parts], axis)


@rule("split", "unstack")
def _split(g: Translator, eqn: JaxprEqn, x: Edge) -> list[Edge]:
    axis = eqn.params["axis"]
    ends = itertools.pairwise(itertools.accumulate(eqn.params.get("sizes", [1] * x.shape[axis]), initial=0))
    parts = (g.slice_along(x, axis, range(*pair)) for pair in ends)
    return [g.reshape(part, type_of(y)[0]) for part, y in zip(parts, eqn.outvars, strict=True)]


@rule("tile")
def _tile(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    y = g.cast(x, working_type(x.dtype))
    return g.cast(g.one(shape.tile, _shape(eqn), y.dtype, y, g.integers(eqn.params["reps"])), x.dtype)


@rule("iota")
def _iota(g: Translator, eqn: JaxprEqn) -> Edge:
    sizes, axis = _shape(eqn), eqn.params["dimension"]
    return g.broadcast(
        g.constant(spread(np.arange(sizes[axis]), axis, len(sizes)), eqn.params["dtype"]), sizes
    )


@rule("pad")
def _pad(g: Translator, eqn: JaxprEqn, x: Edge, fill: Edge) -> Edge:
    def padded(x: Edge, widths: Sequence[Sequence[int]]) -> Edge:
        sizes = tuple(size + max(a, 0) + max(b, 0) for size, (a, b) in zip(x.shape, widths, strict=True))
        if sizes != x.shape:
            pads = g.integers(np.transpose(widths).clip(0).ravel().tolist())
            x = g.one(slicing.pad, sizes, x.dtype, x, pads, g.cast(fill, x.dtype))
        return g.slice(x, [range(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(sizes, widths, strict=True)])

    if not x.size:
        return g.broadcast(fill, _shape(eqn))
    y, widths = g.cast(x, working_type(x.dtype)), []
    for axis, (before, after, between) in enumerate(eqn.params["padding_config"]):
        widths.append((before, after - between))
        if between:
            apart = g.reshape(y, (*y.shape[: axis + 1], 1, *y.shape[axis + 1 :]))
            apart = padded(apart, [(0, between * (own == axis + 1)) for own in range(apart.ndim)])
            y = g.reshape(apart, resized(y.shape, axis, y.shape[axis] * (between + 1)))
    return g.cast(padded(y, widths), x.dtype)


def _clamped(start: jax.Array, last: int) -> jax.Array:
    return lax.clamp(np.int64(0), start.astype(np.int64), np.int64(last))


def _take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    sizes = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return written(indexing.gather, sizes, x.dtype, x, indices, axis=axis)


@expressed("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, x: jax.Array, *starts: jax.Array) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, _shape(eqn), strict=True)):
        if size != x.shape[axis]:
            x = _take(x, _clamped(start, x.shape[axis] - size) + np.arange(size), axis)
    return x


@dataclass(frozen=True)
class _Windows:
    """Windows of a tensor, as places along one axis into which all that they cut across are merged.

    Attributes:
        order: The tensor's axes, with the merged ones together.
        labels: The axes of what is taken at `places`: the tensor's by number, and the batch's below 0.
        inside: By batch item, whether its window lay within the tensor.
    """

    merged: jax.Array
    axis: int
    order: list[int]
    places: jax.Array
    labels: list[int]
    inside: jax.Array

    @classmethod
    def of(
        cls,
        x: jax.Array,
        starts: Mapping[int, jax.Array],
        batch: Shape,
        sizes: Sequence[int],
        dropped: Sequence[int],
    ) -> "_Windows":
        cut = [a for a in range(x.ndim) if a in starts or a in dropped or sizes[a] != x.shape[a]] or [0]
        before, after = range(cut[0]), [a for a in range(cut[0], x.ndim) if a not in cut]
        kept, order = [a for a in cut if a not in dropped], [*before, *cut, *after]
        strides = {a: math.prod(x.shape[b] for b in cut if b > a) for a in cut}
        first, inside = jnp.zeros(batch, np.int64), jnp.ones(batch, bool)
        for a, start in starts.items():
            within = _clamped(start, x.shape[a] - sizes[a])
            first, inside = first + within * strides[a], inside & (within == start.astype(np.int64))
        offsets = sum(np.ix_(*(np.arange(sizes[a]) * strides[a] for a in kept)))
        merged = x.transpose(order).reshape(*x.shape[: cut[0]], -1, *(x.shape[a] for a in after))
        places = first.reshape(batch + (1,) * len(kept)) + offsets
        return cls(merged, cut[0], order, places, [*before, *range(-len(batch), 0), *kept, *after], inside)

    def scattered(
        self, x: jax.Array, updates: jax.Array, labels: Sequence[int], reduction: str, drops: bool
    ) -> jax.Array:
        """ScatterND would be shorter, but ONNX Runtime's threads race there on a repeated place."""
        axis, places, merged = self.axis, self.places, self.merged.astype(working_type(x.dtype))
        count = merged.shape[axis]
        if drops:  # into one more row
            inside = self.inside.reshape(self.inside.shape + (1,) * (places.ndim - self.inside.ndim))
            places = jnp.where(inside, places, count)
            merged = jnp.pad(merged, [(0, int(own == axis)) for own in range(merged.ndim)])
        updates = updates.astype(merged.dtype).transpose([labels.index(own) for own in self.labels])
        updates = updates.reshape(resized(merged.shape, axis, places.size))
        places = jnp.broadcast_to(spread(places.ravel(), axis, merged.ndim), updates.shape)
        inputs = merged, places, updates
        y = written(
            indexing.scatter_elements, merged.shape, merged.dtype, *inputs, axis=axis, reduction=reduction
        )
        y = lax.slice_in_dim(y, 0, count, axis=axis).reshape([x.shape[a] for a in self.order])
        return y.transpose(np.argsort(self.order)).astype(x.dtype)


def _starts(
    indices: jax.Array, axes: Sequence[int], own: Sequence[int], theirs: Sequence[int]
) -> dict[int, jax.Array]:
    """By axis, where the windows start. The axes `own` go along with the axes `theirs` of the indices."""
    starts = {
        axis: lax.index_in_dim(indices, item, indices.ndim - 1, False) for item, axis in enumerate(axes)
    }
    along = (lax.broadcasted_iota(np.int64, indices.shape[:-1], axis) for axis in theirs)
    return starts | dict(zip(own, along, strict=True))


def _labels(rank: int, window_places: Sequence[int], x: jax.Array, dropped: Sequence[int]) -> list[int]:
    """Those of a gather's result or a scatter's updates."""
    axes, batch = (a for a in range(x.ndim) if a not in dropped), itertools.count(len(window_places) - rank)
    return [next(axes if place in window_places else batch) for place in range(rank)]


@expressed("gather")
def _gather(eqn: JaxprEqn, x: jax.Array, indices: jax.Array) -> jax.Array:
    dims = eqn.params["dimension_numbers"]
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    starts = _starts(
        indices, dims.start_index_map, dims.operand_batching_dims, dims.start_indices_batching_dims
    )
    windows = _Windows.of(x, starts, indices.shape[:-1], eqn.params["slice_sizes"], dropped)
    labels = _labels(len(_shape(eqn)), dims.offset_dims, x, dropped)
    y = _take(windows.merged, windows.places, windows.axis).transpose(
        [windows.labels.index(a) for a in labels]
    )
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return y
    inside = lax.broadcast_in_dim(windows.inside, y.shape, [place for place, a in enumerate(labels) if a < 0])
    return jnp.where(inside, y, jnp.asarray(eqn.params["fill_value"], y.dtype))


@rule(*_REDUCTIONS)
def _scatter(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge] | None:
    dims, reduction = eqn.params["dimension_numbers"], _REDUCTIONS[eqn.primitive.name]
    if reduction == "none" and eqn.params["update_jaxpr"] is not None:
        return None

    def scatter(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
        labels = _labels(updates.ndim, dims.update_window_dims, x, dropped)
        sizes = [1 if a in dropped else updates.shape[labels.index(a)] for a in range(x.ndim)]
        batched = dims.operand_batching_dims, dims.scatter_indices_batching_dims
        starts = _starts(indices, dims.scatter_dims_to_operand_dims, *batched)
        drops = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        windows = _Windows.of(x, starts, indices.shape[:-1], sizes, dropped)
        return windows.scattered(x, updates, labels, reduction, drops)

    return g.traced(scatter, *inputs) if inputs[2].size else [inputs[0]]


@expressed("dynamic_update_slice")
def _dynamic_update(eqn: JaxprEqn, x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    moving = {axis: start for axis, start in enumerate(starts) if update.shape[axis] != x.shape[axis]}
    if not (moving and update.size):
        return update if update.size else x
    return _Windows.of(x, moving, (), update.shape, ()).scattered(
        x, update, range(x.ndim), "none", drops=False
    )
