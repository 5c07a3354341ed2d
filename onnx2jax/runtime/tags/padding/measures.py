"""Shape arithmetic on true sizes, followed far enough to give a later operator its bounds."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Call, Namespace, Value
from onnx2jax.core.dtypes import int64, is_integer, require_same_type
from onnx2jax.core.padded import Measured
from onnx2jax.core.rounding import divide_exactly, rounded
from onnx2jax.core.sizes import (
    Dim,
    Size,
    applied,
    assumed,
    chosen,
    equal,
    greatest,
    is_hosted,
    least,
    limits_of,
    product,
    varies,
)
from onnx2jax.core.tagged import Tensor
from onnx2jax.core.values import is_static, is_symbolic, is_text, x64_enabled
from onnx2jax.ops.math import arithmetic, reductions, unary
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.ops.tensor import shape
from onnx2jax.runtime.tags.padding.base import NoRule, rule

_FEW = 256  # more items than any shape or list of pads has
_EXACT_IN_FLOAT32 = 2**24


def follow(call: Call) -> list[Value]:
    function, args = call.op.function, [x for x in call.args if x is not None]
    if any(math.prod(np.shape(x)) > _FEW for x in args):
        raise NoRule
    if function in (cast, cast_like):
        return [_cast(args[0], call(np.zeros((), args[0].dtype))[0].dtype)]
    dtype = next(x.dtype for x in reversed(args) if isinstance(x, Measured))
    if function is arithmetic.where and isinstance(args[0], Measured):
        return [measured(_each(chosen, *args), _type_of(args[1]))]
    if function in _REDUCTIONS:
        return [measured(_reduced(call, _on_items(_REDUCTIONS[function], dtype)), dtype)]
    if function in _COMPARISONS:
        require_same_type(*args)
        return [measured(_each(functools.partial(_compared, _COMPARISONS[function]), *args), bool)]
    if function is arithmetic.clip and not any(call.attributes):
        return [_clipped(dtype, *call.args)]
    if function in _ON_INTEGERS or function in _ON_FLOATS or function is arithmetic.mod:
        require_same_type(*args)
        combine = _remainder(call) if function is arithmetic.mod else _on_items(function, dtype)
        items = (
            functools.reduce(functools.partial(_each, combine), args) if args[1:] else _each(combine, *args)
        )
        return [measured(_items(items), dtype)]
    if (outputs := call.moved(lambda x: _items(x).ravel())) is None:
        raise NoRule
    return [measured(sizes, dtype) for sizes in outputs]


def measured(items: object, dtype: DTypeLike = np.int64) -> Tensor:
    """Sizes as a tensor, which is static if none of them varies. The host settles a condition at once."""
    sizes, dtype = np.array(items, object), np.dtype(dtype)
    if dtype == np.bool_ and is_hosted(*sizes.flat):
        return np.array([bool(size) for size in sizes.flat], bool).reshape(sizes.shape)
    if not varies(*sizes.flat):
        return sizes if is_symbolic(*sizes.flat) else sizes.astype(dtype)
    if is_integer(dtype) and not all(_fits(size, jnp.iinfo(dtype).max) for size in sizes.flat):
        raise NoRule
    return Measured(sizes, dtype)


def _fits(size: Dim, most: int) -> bool:
    return all(is_symbolic(end) or -most - 1 <= end <= most for end in limits_of(size))


@rule(shape.shape_of)
def _shape(call: Call) -> list[Value]:
    return [measured(list(call.args[0].shape[call.get("start") : call.get("end")]))]


@rule(shape.size_of)
def _size(call: Call) -> list[Value]:
    return [measured(product(call.args[0].shape))]


def _items(x: object) -> np.ndarray:
    if isinstance(x, Measured):
        return x.items
    if not is_static(x) or is_text(x):
        raise NoRule
    return (x.astype(int) if x.dtype == np.bool_ else x).astype(object)


def _type_of(x: Tensor) -> np.dtype:
    return np.dtype(np.int64) if x.dtype == object else x.dtype


def _each(function: Callable[..., object], *tensors: object) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(tensors), 1)(*map(_items, tensors)), object)


def _reduced(call: Call, combine: Callable[..., object]) -> np.ndarray:
    """All items in one, which is what exporters do with a shape."""
    sizes = _items(call.args[0])
    (example,) = call(np.ones(sizes.shape, np.int64))
    if example.size != 1:
        raise NoRule
    return np.full(example.shape, functools.reduce(combine, sizes.flat), object)


def _clipped(dtype: np.dtype, x: object, low: object = None, high: object = None) -> Tensor:
    for function, end in ((arithmetic.maximum, low), (arithmetic.minimum, high)):
        x = x if end is None else _each(_on_items(function, dtype), x, _items(end).reshape(()))
    return measured(_items(x), dtype)


def is_whole(size: Any) -> bool:
    """An item of a float tensor may be an integer, or a formula that gives one."""
    return isinstance(size.low, int) if isinstance(size, Size) else is_symbolic(size) or size % 1 == 0


def _as_integer(size: Any) -> Dim:
    return int(size) if isinstance(size, float) else size


def _cast(x: Tensor, dtype: np.dtype) -> Tensor:
    if dtype == np.bool_:
        return measured(_each(lambda size: 1 - _compared(equal, size, 0), x), dtype)
    if dtype in (np.int32, np.int64):
        return measured(
            _each(lambda size: _as_integer(size) if is_whole(size) else in_floats("trunc", size), x), dtype
        )
    is_exact = all(_fits(size, _EXACT_IN_FLOAT32) for size in _items(x).flat)
    if not is_exact or not (dtype == np.float32 or (dtype == np.float64 and x64_enabled())):
        raise NoRule
    if dtype == np.float32 and _type_of(x) == np.float64 and not all(map(is_whole, _items(x).flat)):
        return measured(_each(functools.partial(in_floats, "positive"), x), dtype)
    return measured(_items(x), dtype)


def _compared(comparison: Callable[[Any, Any], Dim], a: Any, b: Any) -> Dim:
    if not varies(a, b):
        return comparison(a, b) * 1
    if not (is_whole(a) and is_whole(b)):
        raise NoRule
    return comparison(_as_integer(a), _as_integer(b))


def _on_items(function: Callable[..., object], dtype: np.dtype) -> Callable[..., Any]:
    def on_floats(*sizes: Any) -> Any:
        if function in _ON_INTEGERS and function is not arithmetic.div and all(map(is_whole, sizes)):
            whole = _ON_INTEGERS[function](*map(_as_integer, sizes))
            if _fits(whole, _EXACT_IN_FLOAT32):
                return whole
        if function not in _ON_FLOATS:
            raise NoRule
        return in_floats(_ON_FLOATS[function], *sizes, dtype=dtype)

    if dtype.kind == "f":
        return on_floats
    if function not in _ON_INTEGERS:
        raise NoRule
    return _ON_INTEGERS[function]


def in_floats(name: str, *sizes: Any, dtype: DTypeLike = np.float32) -> Any:
    """A NumPy function that rounds correctly, so that the host and the program get the same bits."""
    if name == "divide" and limits_of(sizes[1])[0] <= 0 <= limits_of(sizes[1])[1]:
        raise NoRule
    return applied(_float_function(name, np.dtype(dtype)), *sizes)


@functools.cache
def _float_function(name: str, dtype: np.dtype) -> Callable[..., Any]:
    def function(xp: Namespace, *sizes: Any) -> Any:
        numbers = [xp.asarray(size).astype(dtype) for size in sizes]
        result = divide_exactly(*numbers) if name == "divide" and xp is jnp else getattr(xp, name)(*numbers)
        if name in ("floor", "ceil", "round", "trunc"):
            return result.astype(int64(xp))
        return result if xp is np else rounded(result)

    return function


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    if not (assumed(b > 0) or (not varies(b) and b)):
        raise NoRule
    magnitude = b if varies(b) or b > 0 else -b
    quotient = chosen(a < 0, -(-a // magnitude), a // magnitude)
    return quotient if magnitude is b else -quotient


def _remainder(call: Call) -> Callable[[Dim, Dim], Dim]:
    def remainder(a: Dim, b: Dim) -> Dim:
        if not (is_whole(a) and is_whole(b) and assumed(b > 0)):
            raise NoRule
        a, b = _as_integer(a), _as_integer(b)
        return a - b * _truncated_quotient(a, b) if call.get("fmod") else a % b

    return remainder


_ON_INTEGERS: dict[Callable[..., object], Callable[..., Any]] = {
    arithmetic.add: operator.add,
    arithmetic.total: operator.add,
    arithmetic.subtract: operator.sub,
    arithmetic.multiply: operator.mul,
    arithmetic.div: _truncated_quotient,
    arithmetic.minimum: least,
    arithmetic.maximum: greatest,
    arithmetic.logical_and: operator.mul,
    arithmetic.logical_or: greatest,
    unary.logical_not: lambda size: 1 - size,
    unary.negative: operator.neg,
    unary.absolute: lambda size: greatest(size, -size),
}
_ON_FLOATS: dict[Callable[..., object], str] = {
    arithmetic.add: "add",
    arithmetic.subtract: "subtract",
    arithmetic.multiply: "multiply",
    arithmetic.div: "divide",
    arithmetic.minimum: "minimum",
    arithmetic.maximum: "maximum",
    arithmetic.sqrt: "sqrt",
    unary.negative: "negative",
    unary.floor: "floor",
    unary.ceil: "ceil",
    unary.round_: "round",
}
_COMPARISONS: dict[Callable[..., object], Callable[[Any, Any], Any]] = {
    arithmetic.equal: equal,
    arithmetic.less: operator.lt,
    arithmetic.less_equal: operator.le,
    arithmetic.greater: operator.gt,
    arithmetic.greater_equal: operator.ge,
}
_REDUCTIONS: dict[Callable[..., object], Callable[..., object]] = {
    reductions.reduce_sum: arithmetic.add,
    reductions.reduce_product: arithmetic.multiply,
    reductions.reduce_min: arithmetic.minimum,
    reductions.reduce_max: arithmetic.maximum,
}
