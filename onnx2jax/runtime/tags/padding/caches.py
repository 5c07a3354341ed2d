"""Grows a cache in place, and lets attention read it there, even if the graph repeats or scales it first.

Those copies are still traced. Nothing reads them in the end, so XLA drops them.
"""

import math
from dataclasses import dataclass, replace

from onnx2jax.core import Array, Call, Value
from onnx2jax.core.padded import PaddedTensor, buffer_for, sized, sizes_in, written
from onnx2jax.core.sizes import Dim, padded_size, true_size, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import traced
from onnx2jax.ops.math.arithmetic import multiply
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.tensor import shape


@dataclass(frozen=True)
class _View:
    """A tensor's matrices are those of a cache `[batch, heads, length, size]`, each repeated in turn."""

    cache: PaddedTensor
    is_transposed: bool = False
    factor: Array | None = None

    @property
    def matrix(self) -> tuple[Dim, ...]:
        return self.cache.shape[:1:-1] if self.is_transposed else self.cache.shape[2:]


def _view_of(x: object) -> _View | None:
    if not isinstance(x, PaddedTensor):
        return None
    if isinstance(x.origin, _View):
        return x.origin
    is_cache = x.is_cleared and [varies(size) for size in x.shape] == [False, False, True, False]
    return _View(x) if is_cache and math.prod(x.shape[:2]) else None


def grown_in_place(cache: Tensor, new: Tensor, axis: int) -> Tensor | None:
    sizes = [*new.shape[:axis], cache.shape[axis] + new.shape[axis], *new.shape[axis + 1 :]]
    buffer = None if varies(*new.shape) else buffer_for(cache, axis, sizes[axis])
    if buffer is None or buffer.dtype != new.dtype or buffer.shape != tuple(map(padded_size, sizes)):
        return None
    grown = written(buffer, traced(untagged(new)), true_size(cache.shape[axis]), axis)
    return sized(grown, sizes, is_cleared=True)


def with_origins(call: Call, outputs: list[Value]) -> list[Value]:
    """An operator's results, with what is still known of a cache that it read."""
    x, y = next((x for x in call.args if isinstance(x, PaddedTensor)), None), next(iter(outputs), None)
    if x is None or not (x.is_cleared or x.origin) or not isinstance(y, PaddedTensor) or y is x:
        return outputs
    view = _next_view(call, x, y)
    if view is not None and (y.shape[-2:] != view.matrix or varies(*y.shape[:-2])):
        view = None
    is_cleared = y.is_cleared or (x.is_cleared and call.op.function is shape.transpose)
    if view is None and is_cleared == y.is_cleared:
        return outputs
    return [PaddedTensor(y.array, y.shape, is_cleared=is_cleared, origin=view), *outputs[1:]]


def _next_view(call: Call, x: PaddedTensor, y: PaddedTensor) -> _View | None:
    function, view = call.op.function, _view_of(x)
    if view is None or x.dtype != y.dtype:
        return None
    if function in (shape.reshape, shape.unsqueeze, shape.squeeze, cast):
        return view
    if function is shape.transpose:
        swaps = list(call.get("perm") or ()) == [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        return replace(view, is_transposed=not view.is_transposed) if swaps else None
    if function is shape.expand and x.ndim == y.ndim:
        first = next((axis for axis in range(x.ndim - 2) if x.shape[axis] != y.shape[axis]), x.ndim - 2)
        repeats = math.prod(x.shape[:-2]) // math.prod(view.cache.shape[:2])
        return view if repeats and repeats % math.prod(x.shape[first:-2]) == 0 else None
    if function is multiply and view.factor is None:
        other = call.args[call.args[0] is x]
        if not sizes_in(other) and all(size == 1 for size in other.shape):
            return replace(view, factor=traced(untagged(other)).reshape(()))
    return None


def read_in_place(call: Call) -> Call:
    """A call of recovered attention, on the caches that its keys and values come from."""
    q = call.given("q")
    if q.ndim != 4 or sizes_in(q):
        return call

    def source(x: Tensor) -> _View | None:
        view = _view_of(x)
        fits = view is not None and x.shape[:-2] == q.shape[:2] and view.cache.shape[0] == q.shape[0]
        return view if fits else None

    keys, values = source(call.given("k")), source(call.given("v"))
    changed: dict[str, Tensor] = {}
    if keys and keys.is_transposed:
        sizes = (*keys.cache.shape[:2], *keys.matrix)
        changed["k"] = PaddedTensor(untagged(keys.cache.array).mT, sizes, is_cleared=True)
        changed["q"] = q if keys.factor is None else traced(untagged(q)) * keys.factor
    if values and not values.is_transposed and values.factor is None:
        changed["v"] = values.cache
    return using_buffer(call.replaced(**changed), True) if changed else call


def using_buffer(call: Call, uses_buffer: bool) -> Call:
    return replace(call, ctx=replace(call.ctx, uses_buffer=uses_buffer))


def are_cached_keys(x: Tensor) -> bool:
    """Whether a factor is a cache itself, transposed so that its last axis grows."""
    return isinstance(x, PaddedTensor) and x.is_cleared and x.ndim > 2 and varies(x.shape[-1])
