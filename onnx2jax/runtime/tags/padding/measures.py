"""Shape arithmetic on true sizes, followed far enough to give a later operator its bounds."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import int64, is_integer
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.tagged import Measured, Size
from onnx2jax.core.values import Value, is_static, sizes_array
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.reductions import reduce_product
from onnx2jax.ops.tensor import shape
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    affine,
    padded_size,
    rule,
    same,
    sizes_of,
    true_size,
    varies,
)

_RULES: dict[Callable[..., object], Callable[[Call], list[Value]]] = {}
_measure_rule = keyed_by_function(_RULES)


def follow(call: Call) -> list[Value]:
    if call.op.function in _RULES:
        return _RULES[call.op.function](call)
    if (outputs := call.moved(lambda x: _items(x).ravel())) is None:
        raise NoRule
    return [measured(sizes, _type(call)) for sizes in outputs]


def measured(sizes: Any, dtype: Any = np.int64) -> Any:
    """Sizes as a tensor, which is static if none of them varies."""
    sizes = np.asarray(sizes, object)
    if not varies(*sizes.flat):
        fixed = sizes_array(sizes)
        return fixed if fixed.dtype == object else fixed.astype(dtype)
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    limits = jnp.iinfo(narrow)
    if any(isinstance(size, int) and not limits.min <= size <= limits.max for size in sizes.flat):
        raise NoRule
    values = jnp.stack([jnp.asarray(true_size(size)).astype(narrow) for size in sizes.flat])
    return Measured(values.reshape(sizes.shape), sizes, np.dtype(dtype))


def product(sizes: list[Dim]) -> Dim:
    varying, factor = [s for s in sizes if varies(s)], math.prod(s for s in sizes if not varies(s))
    if len(varying) > 1:
        varying = [Size(math.prod(map(true_size, varying)), math.prod(map(padded_size, varying)))]
    return affine(varying[0], factor, 0) if varying else factor


@rule(shape.shape_of)
def _shape(call: Call) -> list[Any]:
    return [measured(sizes_of(call.args[0])[call.get("start") : call.get("end")])]


@rule(shape.size_of)
def _size(call: Call) -> list[Any]:
    return [measured(product(sizes_of(call.args[0])))]


def _items(x: Any) -> np.ndarray:
    if isinstance(x, Measured) and is_integer(x.dtype):
        return x.items
    if not (is_static(x) and is_integer(x.dtype)):
        raise NoRule
    return x.astype(object)


def _type(call: Call) -> np.dtype:
    return next(x.onnx_type for x in call.args if isinstance(x, Measured))


@_measure_rule(cast)
def _cast(call: Call) -> list[Any]:
    (example,) = call(np.array(0))
    x = call.args[0]
    if example.dtype == np.float32 and all(0 <= padded_size(size) <= 2**24 for size in _items(x).flat):
        return [Measured(x.array.astype(np.float32), x.items, example.dtype)]  # for a Range of floats
    if example.dtype not in (np.int32, np.int64):
        raise NoRule
    return [measured(_items(x), example.dtype)]


@_measure_rule(reduce_product)
def _reduce_product(call: Call) -> list[Any]:
    sizes = _items(call.args[0])
    (example,) = call(np.ones(sizes.shape, np.int64))
    if example.size != 1 or not all(map(_is_size, sizes.flat)):
        raise NoRule
    return [measured(np.full(example.shape, product(list(sizes.flat)), object), _type(call))]


def _is_size(item: Dim) -> bool:
    return bool(padded_size(item) >= 0)


@_measure_rule(arithmetic.equal)
def _equal(call: Call) -> list[Any]:
    """Exporters compare a shape with -1 before they expand to it."""

    def equal(a: Dim, b: Dim) -> bool:
        if varies(a, b) and not same(a, b) and _is_size(a) and _is_size(b):
            raise NoRule
        return same(a, b)

    return [np.asarray(np.frompyfunc(equal, 2, 1)(*map(_items, call.args)), bool)]


def _arithmetic(
    function: Callable[..., object], fixed: Callable[[Any, Any], Any], varying: Callable[[Dim, Dim], Dim]
) -> None:
    def apply(a: Dim, b: Dim) -> Dim:
        if not varies(a, b):
            return fixed(a, b)
        if not (_is_size(a) and _is_size(b)):
            raise NoRule
        return varying(a, b)

    @_measure_rule(function)
    def on_sizes(call: Call) -> list[Any]:
        if len(call.args) != 2:
            raise NoRule
        return [measured(np.frompyfunc(apply, 2, 1)(*map(_items, call.args)), _type(call))]


def _bounded(function: Callable[[Any, Any], Any], a: Dim, b: Dim, bound: Any) -> Size:
    if bound > np.iinfo(int64()).max:
        raise NoRule
    return Size(function(true_size(a), true_size(b)), bound)


def _least(a: Dim, b: Dim) -> Dim:
    varying, other = (a, b) if varies(a) else (b, a)
    if not varies(other) and other >= varying.bound:
        return varying
    return _bounded(jnp.minimum, a, b, jax.core.min_dim(padded_size(a), padded_size(b)))


def _quotient(a: Dim, b: Dim) -> Dim:
    if varies(b) or b <= 0 or padded_size(a) < 0:
        raise NoRule
    return a if b == 1 else _bounded(jnp.floor_divide, a, b, padded_size(a) // b) if varies(a) else a // b


def _times(a: Dim, b: Dim) -> Dim:
    return (
        b
        if same(a, 1)
        else a
        if same(b, 1)
        else _bounded(jnp.multiply, a, b, padded_size(a) * padded_size(b))
    )


def _plus(a: Dim, b: Dim) -> Dim:
    return b if same(a, 0) else a if same(b, 0) else _bounded(jnp.add, a, b, padded_size(a) + padded_size(b))


_arithmetic(arithmetic.add, operator.add, _plus)
_arithmetic(arithmetic.multiply, operator.mul, _times)
_arithmetic(arithmetic.div, _quotient, _quotient)
_arithmetic(arithmetic.minimum, jax.core.min_dim, _least)
_arithmetic(
    arithmetic.maximum,
    jax.core.max_dim,
    lambda a, b: _bounded(jnp.maximum, a, b, max(padded_size(a), padded_size(b))),
)
