"""Shape arithmetic on true sizes, followed far enough to give a later operator its bounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Call, Value
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.tagged import Measured, Size, Tensor
from onnx2jax.core.values import is_static, sizes_array
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.reductions import reduce_product
from onnx2jax.ops.tensor import shape
from onnx2jax.runtime.tags.padding.base import NoRule, rule, sizes_of
from onnx2jax.runtime.tags.padding.dims import Dim, padded_size, product, same, true_size, varies

_RULES: dict[Callable[..., object], Callable[[Call], list[Value]]] = {}
_measure_rule = keyed_by_function(_RULES)


def follow(call: Call) -> list[Value]:
    if call.op.function in _RULES:
        return _RULES[call.op.function](call)
    if (outputs := call.moved(lambda x: _items(x).ravel())) is None:
        raise NoRule
    return [measured(sizes, _type(call)) for sizes in outputs]


def measured(items: object, dtype: DTypeLike = np.int64) -> Tensor:
    """Sizes as a tensor, which is static if none of them varies."""
    sizes = np.asarray(items, object)
    if not varies(*sizes.flat):
        fixed = sizes_array(sizes)
        return fixed if fixed.dtype == object else fixed.astype(dtype)
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    limits = jnp.iinfo(narrow)
    if any(isinstance(size, int) and not limits.min <= size <= limits.max for size in sizes.flat):
        raise NoRule
    values = jnp.stack([jnp.asarray(true_size(size)).astype(narrow) for size in sizes.flat])
    return Measured(values.reshape(sizes.shape), sizes, np.dtype(dtype))


@rule(shape.shape_of)
def _shape(call: Call) -> list[Value]:
    return [measured(sizes_of(call.args[0])[call.get("start") : call.get("end")])]


@rule(shape.size_of)
def _size(call: Call) -> list[Value]:
    return [measured(product(sizes_of(call.args[0])))]


def _items(x: object) -> np.ndarray:
    if isinstance(x, Measured) and is_integer(x.dtype):
        return x.items
    if not (is_static(x) and is_integer(x.dtype)):
        raise NoRule
    return x.astype(object)


def _type(call: Call) -> np.dtype:
    return next(x.onnx_type for x in call.args if isinstance(x, Measured))


@_measure_rule(cast)
def _cast(call: Call) -> list[Value]:
    (example,) = call(np.array(0))
    x = call.args[0]
    if example.dtype == np.float32 and all(0 <= padded_size(size) <= 2**24 for size in _items(x).flat):
        return [Measured(x.array.astype(np.float32), x.items, example.dtype)]  # for a Range of floats
    if example.dtype not in (np.int32, np.int64):
        raise NoRule
    return [measured(_items(x), example.dtype)]


@_measure_rule(reduce_product)
def _reduce_product(call: Call) -> list[Value]:
    sizes = _items(call.args[0])
    (example,) = call(np.ones(sizes.shape, np.int64))
    if example.size != 1 or not all(map(_is_size, sizes.flat)):
        raise NoRule
    return [measured(np.full(example.shape, product(list(sizes.flat)), object), _type(call))]


def _is_size(item: Dim) -> bool:
    return bool(padded_size(item) >= 0)


@_measure_rule(arithmetic.equal)
def _equal(call: Call) -> list[Value]:
    """Exporters compare a shape with -1 before they expand to it."""

    def equal(a: Dim, b: Dim) -> bool:
        if varies(a, b) and not same(a, b) and _is_size(a) and _is_size(b):
            raise NoRule
        return same(a, b)

    return [np.asarray(np.frompyfunc(equal, 2, 1)(*map(_items, call.args)), bool)]


def _arithmetic(function: Callable[..., object], combine: Callable[[Dim, Dim], Dim]) -> None:
    def on_items(a: Dim, b: Dim) -> Dim:
        if varies(a, b) and not (_is_size(a) and _is_size(b)):
            raise NoRule
        return combine(a, b)

    @_measure_rule(function)
    def on_tensors(call: Call) -> list[Value]:
        if len(call.args) != 2:
            raise NoRule
        return [measured(np.frompyfunc(on_items, 2, 1)(*map(_items, call.args)), _type(call))]


def _combined(function: Callable[..., Array], a: Dim, b: Dim, bound: int) -> Dim:
    """`bound` is the result for the padded sizes, and so the result itself if neither varies."""
    if not varies(a, b):
        return bound
    if bound > np.iinfo(int64()).max:
        raise NoRule
    return Size(function(true_size(a), true_size(b)), bound)


def _least(a: Dim, b: Dim) -> Dim:
    varying, other = (a, b) if varies(a) else (b, a)
    if isinstance(varying, Size) and not varies(other) and padded_size(other) >= varying.bound:
        return varying
    return _combined(jnp.minimum, a, b, jax.core.min_dim(padded_size(a), padded_size(b)))


def _greatest(a: Dim, b: Dim) -> Dim:
    return _combined(jnp.maximum, a, b, jax.core.max_dim(padded_size(a), padded_size(b)))


def _quotient(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size) or b <= 0 or padded_size(a) < 0:
        raise NoRule
    return a if b == 1 else _combined(jnp.floor_divide, a, b, padded_size(a) // b)


def _times(a: Dim, b: Dim) -> Dim:
    bound = padded_size(a) * padded_size(b)
    return b if same(a, 1) else a if same(b, 1) else _combined(jnp.multiply, a, b, bound)


def _plus(a: Dim, b: Dim) -> Dim:
    bound = padded_size(a) + padded_size(b)
    return b if same(a, 0) else a if same(b, 0) else _combined(jnp.add, a, b, bound)


_arithmetic(arithmetic.add, _plus)
_arithmetic(arithmetic.multiply, _times)
_arithmetic(arithmetic.div, _quotient)
_arithmetic(arithmetic.minimum, _least)
_arithmetic(arithmetic.maximum, _greatest)
