"""The light operators between the heavy ones, in as few nodes as simple algebra allows."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnx2jax.core.call import SMALL
from onnx2jax.core.dtypes import is_float
from onnx2jax.ops.math import arithmetic as ar
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.unary import logical_not
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.ops.tensor.shape import concat, expand, reshape, transpose
from onnx2jax.ops.tensor.slicing import slice_
from onnx2jax.pulse.saving.nodes import Edge, Function, Pool, Shape
from onnx2jax.pulse.timed import resized

_IDENTITIES: dict[Function, int] = {ar.add: 0, ar.multiply: 1, ar.logical_and: 1, ar.logical_or: 0}
_ASSOCIATIVE = (*_IDENTITIES, ar.minimum, ar.maximum)


def working_type(dtype: np.dtype) -> np.dtype:
    """A type that holds the same values, and for which ONNX Runtime has every common kernel."""
    if dtype.itemsize < 4:
        return np.dtype(np.float32 if is_float(dtype) else np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def unbroadcast(x: Edge) -> Edge:
    """The smallest tensor at hand that broadcasts to `x`."""
    while sources := x.operands(expand) or x.operands(reshape):
        if x.operands(reshape) and _significant(sources[0].shape) != _significant(x.shape):
            break
        x = sources[0]
    return x


def content_of(x: Edge) -> np.ndarray | None:
    content = unbroadcast(x).content
    return None if content is None else np.broadcast_to(content.reshape(_significant(content.shape)), x.shape)


def _significant(shape: Shape) -> Shape:
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def _is_lossless(source: np.dtype, target: np.dtype) -> bool:
    return np.can_cast(source, target) and (source.itemsize < target.itemsize or source == np.bool_)


class Glue(Pool):
    def cast(self, x: Edge, dtype: DTypeLike) -> Edge:
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if (source := unbroadcast(x)) is not x:
            return self.broadcast(self.cast(source, dtype), x.shape)
        if (before := x.operands(cast)) and _is_lossless(before[0].dtype, x.dtype):
            return self.cast(before[0], dtype)
        if dtype == np.int32 and (parts := x.operands(ar.where)) and not (parts[1].bound or parts[2].bound):
            return self.broadcast(self.where(parts[0], *(self.cast(y, dtype) for y in parts[1:])), x.shape)
        return self.one(cast, x.shape, dtype, x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, x: Edge, shape: Sequence[int]) -> Edge:
        x, shape = (x.operands(reshape) or [x])[0], tuple(map(int, shape))
        if x.shape == shape:
            return x
        if (source := unbroadcast(x)).size == 1 < x.size:
            return self.broadcast(self.reshape(source, ()), shape)
        return self.one(reshape, shape, x.dtype, x, self.integers(shape))

    def broadcast(self, x: Edge, shape: Sequence[int]) -> Edge:
        """An elementwise reader looks through it, so it is often never written."""
        x, shape = unbroadcast(x), tuple(map(int, shape))
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        x = self.reshape(x, x.shape[max(x.ndim - len(shape), 0) :])
        return self.one(expand, shape, x.dtype, x, self.integers(shape))

    def transpose(self, x: Edge, axes: Sequence[int]) -> Edge:
        shape, order = tuple(x.shape[axis] for axis in axes), [int(axis) for axis in axes]
        if x.node and x.operands(transpose) and isinstance(before := x.node.attributes["perm"], list):
            x, order = x.node.reads[0], [before[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.one(transpose, shape, x.dtype, x, perm=order)

    def slice(self, x: Edge, ranges: Sequence[range]) -> Edge:
        """`ranges` has the items to take along each axis."""
        shape = tuple(map(len, ranges))
        axes = [axis for axis, items in enumerate(ranges) if items != range(x.shape[axis])]
        if not axes:
            return x
        if not all(shape):
            return self.constant(np.zeros(shape, x.dtype))
        if x.node and x.operands(concat) and isinstance(axis := x.node.attributes["axis"], int):
            start, items = 0, ranges[axis]
            for part in x.node.reads:
                if all(0 <= at - start < part.shape[axis] for at in (items[0], items[-1])):
                    within = range(items.start - start, items.stop - start, items.step)
                    return self.slice(part, [*ranges[:axis], within, *ranges[axis + 1 :]])
                start += part.shape[axis]
        taken = [ranges[axis] for axis in axes]
        ends = [items.stop if items.stop >= 0 else -(2**63) for items in taken]
        bounds = [items.start for items in taken], ends, axes, [items.step for items in taken]
        return self.one(slice_, shape, x.dtype, x, *map(self.integers, bounds))

    def slice_along(self, x: Edge, axis: int, items: range) -> Edge:
        return self.slice(x, [items if own == axis else range(size) for own, size in enumerate(x.shape)])

    def concat(self, parts: Sequence[Edge], axis: int) -> Edge:
        first, *others = [x for x in parts if x.size] or parts
        shape = resized(first.shape, axis, sum(x.shape[axis] for x in parts))
        return self.one(concat, shape, first.dtype, first, *others, axis=int(axis)) if others else first

    def gather(self, x: Edge, indices: Edge, axis: int) -> Edge:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if indices.content is not None and indices.ndim == 1 and indices.size:
            items = range(first := int(indices.content[0]), first + indices.size)
            if first >= 0 and items.stop <= x.shape[axis] and np.array_equal(indices.content, items):
                return self.slice_along(x, axis, items)
        return self.one(gather, shape, x.dtype, x, indices, axis=axis)

    def where(self, condition: Edge, a: Edge, b: Edge) -> Edge:
        shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
        condition, a, b = map(self._least, (condition, a, b))
        if a is b or condition.is_all(1) or condition.is_all(0):
            return self.broadcast(b if condition.is_all(0) else a, shape)
        if negated := condition.operands(logical_not):
            return self.broadcast(self.where(negated[0], b, a), shape)
        if a.dtype == bool and b.is_all(0):
            return self.broadcast(self.each(ar.logical_and, condition, a), shape)
        working = np.dtype(np.int64) if a.dtype == np.uint64 else working_type(a.dtype)
        y = self._each(ar.where, working, [condition, self.cast(a, working), self.cast(b, working)])
        return self.broadcast(self.cast(y, a.dtype), shape)

    def each(
        self, function: Function, *inputs: Edge, gives: DTypeLike | None = None, **attributes: int
    ) -> Edge:
        """An elementwise operator on inputs of one type, which its result has too by default."""
        shape, dtype = np.broadcast_shapes(*(x.shape for x in inputs)), inputs[0].dtype
        working = dtype if dtype == np.bool_ else working_type(dtype)
        operands = [self.cast(self._least(x), working) for x in inputs]
        y = None if is_float(dtype) else self._regrouped(function, operands)
        y = y or self._each(function, working if gives is None else gives, operands, **attributes)
        return self.broadcast(self.cast(y, dtype if gives is None else gives), shape)

    def _least(self, x: Edge) -> Edge:
        x = unbroadcast(x)
        if x.content is not None and 1 < x.size <= SMALL:
            first = x.content.ravel()[:1]
            if x.content.tobytes() == first.tobytes() * x.size:
                return self.constant(first.reshape(()))
        return x

    def _each(self, function: Function, dtype: DTypeLike, inputs: Sequence[Edge], **attributes: int) -> Edge:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.one(function, shape, dtype, *inputs, **attributes)

    def _regrouped(self, function: Function, inputs: Sequence[Edge]) -> Edge | None:
        """Position arithmetic, with its constants joined. It relies on positions never overflowing."""
        a, b = inputs[0], inputs[-1]
        if function in _ASSOCIATIVE and len(inputs) == 2 and a.content is not None and b.content is None:
            return self.each(function, b, a)
        if a.content is not None or b.content is None:
            return None
        if function is ar.subtract:
            return self.each(ar.add, a, self.constant(np.negative(b.content)))
        if function in _IDENTITIES and b.is_all(_IDENTITIES[function]):
            return a
        factors = [a, b] if b.is_all(1) else a.operands(ar.multiply)
        if function in (ar.div, ar.mod) and factors[1:] == [b] and np.all(b.content > 0):
            return factors[0] if function is ar.div else self.constant(0, a.dtype)
        raised = a.operands(ar.maximum) if function is ar.minimum else []
        if len(raised) == 2 and raised[1].ndim == b.ndim == 0:
            return self._each(ar.clip, a.dtype, [*raised, b])
        inner = a.operands(function) if function in _ASSOCIATIVE else []
        if len(inner) == 2 and inner[1].content is not None:
            return self.each(function, inner[0], self.each(function, inner[1], b))
        return None


def is_prefix(mask: Edge) -> bool:
    """Whether a vector of truths is sure to have its true items first, as `start + arange(n) < end` has."""
    mask = (mask.operands(reshape) or [mask])[0]
    if mask.size == 1:
        return True
    if not (sides := mask.operands(ar.less)) or sides[1].size != 1 or is_float(sides[0].dtype):
        return False
    start, *steps = unbroadcast(sides[0]).operands(ar.add) or [mask]
    return start.size == 1 and all(
        x.content is not None and np.all(np.diff(x.content.ravel()) > 0) for x in steps
    )
