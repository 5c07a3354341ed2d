"""Long attention a piece at a time, so that its scores stay in the cache and need no fresh pages."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context
from onnx2jax.core.values import is_symbolic
from onnx2jax.kernels.attention import Scoring, attend, visible_keys
from onnx2jax.kernels.products import is_on_mesh

_MOST_SCORES = 2**21  # in one go
_PIECE = 2**19
_FEWEST_QUERIES = 128  # XLA rearranges the keys and values for each piece

Tensors = dict[str, Array]
"""The query, key and value, and any bias, mask and sink, all of one rank."""


def _is_long(query: Array, key: Array, value: Array, scoring: Scoring) -> bool:
    """On a mesh, a loop over an axis would gather it if it is split."""
    tensors = [x for x in (query, key, value, scoring.bias, scoring.mask) if x is not None]
    if any(is_on_mesh(x) or x.ndim > query.ndim or any(map(is_symbolic, x.shape)) for x in tensors):
        return False
    if query.ndim != 4 and (scoring.band or scoring.lengths is not None or scoring.sink is not None):
        return False
    are_matrices = query.ndim == key.ndim == value.ndim >= 2
    return are_matrices and math.prod(query.shape[:-1]) * key.shape[-1] > _MOST_SCORES


@attend.variant("cpu", when=_is_long)
def in_pieces(ctx: Context, query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    mask = visible_keys(scoring, query.shape[-2], key.shape[-1])
    sink = None if scoring.sink is None else scoring.sink.reshape(-1, 1, 1)
    given = {"query": query, "key": key, "value": value, "bias": scoring.bias, "mask": mask, "sink": sink}
    tensors = {
        name: x.reshape((1,) * (query.ndim - x.ndim) + x.shape) for name, x in given.items() if x is not None
    }

    def whole(part: Tensors) -> Array:
        bias, mask, sink = map(part.get, ("bias", "mask", "sink"))
        plain = replace(scoring, bias=bias, mask=mask, sink=sink, band=None, lengths=None)
        return attend.portable(ctx, part["query"], part["key"], part["value"], plain)

    jax.eval_shape(whole, tensors)  # the parts of tensors that do not fit might broadcast
    return _split(jax.checkpoint(whole), tensors)  # a gradient would keep the scores of all pieces


def _split(whole: Callable[[Tensors], Array], tensors: Tensors, axis: int = 0) -> Array:
    """Loops over parts of this axis, and of those after it while a part is too large."""
    query = tensors["query"]
    scores = math.prod(query.shape[:-1]) * tensors["key"].shape[-1]
    if scores <= _PIECE:
        return whole(tensors)
    if axis == query.ndim - 2:
        count = min(-(-scores // _PIECE), query.shape[-2] // _FEWEST_QUERIES)
        return _by_queries(whole, tensors, count) if count > 1 else whole(tensors)
    # Heads may share keys, so a part takes whole groups.
    cut = {name: x.shape[axis] for name, x in tensors.items() if x.shape[axis] > 1}
    units = math.gcd(*cut.values()) if "query" in cut else 1
    count = next((n for n in range(1, units) if units % n == 0 and scores <= n * _PIECE), units)
    return _mapped(lambda part: _split(whole, part, axis + 1), tensors, cut, axis, count)


def _by_queries(whole: Callable[[Tensors], Array], tensors: Tensors, count: int) -> Array:
    """The last query is repeated to fill the last part."""
    axis, queries = tensors["query"].ndim - 2, tensors["query"].shape[-2]
    widths = [(0, 0)] * axis + [(0, -queries % count), (0, 0)]
    filled = {
        name: jnp.pad(x, widths, "edge")
        for name, x in tensors.items()
        if name not in ("key", "value") and x.shape[-2] > 1
    }
    return _mapped(whole, tensors | filled, filled, axis, count)[..., :queries, :]


def _mapped(
    function: Callable[[Tensors], Array], tensors: Tensors, cut: Collection[str], axis: int, count: int
) -> Array:
    """`function` of `count` equal parts, joined. The tensors that are not `cut` go whole into each."""
    if count == 1:
        return function(tensors)

    def in_parts(x: Array) -> Array:
        parts = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return jnp.moveaxis(parts, axis, 0)

    y = jax.lax.map(lambda part: function(tensors | part), {name: in_parts(tensors[name]) for name in cut})
    y = jnp.moveaxis(y, 0, axis)
    return y.reshape(*y.shape[:axis], count * y.shape[axis + 1], *y.shape[axis + 2 :])
