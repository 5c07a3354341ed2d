"""Arithmetic, comparisons and logic between broadcast tensors."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Namespace, op
from onnx2jax.core.derivatives import jvp_of
from onnx2jax.core.dtypes import is_float, is_half, is_integer, require_same_type
from onnx2jax.core.rounding import operand, quotient
from onnx2jax.core.values import AsIs, Single, is_static, to_namespace
from onnx2jax.errors import InvalidInput, InvalidModel


def _binary(name: str, function: str, **traits: object) -> Callable[..., Array]:
    @op(name, elementwise=True, **traits)
    def binary(xp: Namespace, ctx: Context, a: Array, b: Array) -> Array:
        require_same_type(a, b)
        if "arithmetic" in traits:
            a, b = operand(ctx, a), operand(ctx, b)
        return getattr(xp, function)(a, b)

    return binary


add = _binary("Add", "add", arithmetic="adds")
subtract = _binary("Sub", "subtract", arithmetic="adds")
multiply = _binary("Mul", "multiply", arithmetic="multiplies")
less = _binary("Less", "less", steps=True)
less_equal = _binary("LessOrEqual", "less_equal", steps=True)
greater = _binary("Greater", "greater", steps=True)
greater_equal = _binary("GreaterOrEqual", "greater_equal", steps=True)
logical_and = _binary("And", "logical_and")
logical_or = _binary("Or", "logical_or")
bitwise_and = _binary("BitwiseAnd", "bitwise_and")
_binary("Xor", "logical_xor")
_binary("BitwiseOr", "bitwise_or")
_binary("BitwiseXor", "bitwise_xor")


@op("Equal", elementwise=True, steps=True)
def equal(xp: Namespace, a: Array, b: Array) -> Array:
    require_same_type(a, b)
    if object in (a.dtype, b.dtype):
        # `==` calls symbolic dimensions unequal when it cannot tell; `>=` raises instead.
        return np.greater_equal(a, b) & np.greater_equal(b, a)
    return xp.equal(a, b)


def _nonzero(xp: Namespace, ctx: Context, divisor: Array) -> Array:
    if xp is np and np.any(divisor == 0):
        raise InvalidInput("integer division by zero")
    if xp is not np and ctx.checks_values:
        ctx.require(divisor != 0, "integer division by zero")
    return divisor


@op("Div", elementwise=True, arithmetic="no larger", divides=True, singular={"b": 1})
def div(xp: Namespace, ctx: Context, a: Array, b: Array) -> Array:
    require_same_type(a, b)
    if not is_integer(a.dtype):
        return quotient(ctx, a, b)
    b = _nonzero(xp, ctx, b)
    if xp is not np:
        return jax.lax.div(*jnp.broadcast_arrays(a, b))
    # ONNX truncates, and NumPy floors.
    rounds_down = np.not_equal(np.less(a, 0), np.less(b, 0)) & np.not_equal(a % b, 0)
    return a // b + rounds_down.astype(np.result_type(a, b))


@op("Mod", elementwise=True, steps=True, singular={"b": 1})
def mod(xp: Namespace, ctx: Context, a: Array, b: Array, *, fmod: int = 0) -> Array:
    require_same_type(a, b)
    if is_integer(a.dtype):
        b = _nonzero(xp, ctx, b)
    if fmod and object not in (a.dtype, b.dtype):
        return xp.fmod(a, b)
    remainder = xp.mod(a, b)
    if is_float(a.dtype):  # a zero takes the divisor's sign too
        return xp.where(remainder == 0, xp.copysign(xp.zeros_like(remainder), b), remainder)
    return remainder


@op("Pow", elementwise=True, arithmetic="multiplies", singular={"base": 0.5, "exponent": 1})
def power(xp: Namespace, base: Array, exponent: AsIs[Array]) -> Array:
    if is_static(exponent) and exponent.size == 1 and exponent.dtype != object and xp is not np:
        # Products are faster than pow, and have a gradient at zero and below.
        value, shape = float(exponent.item()), (1,) * (exponent.ndim - base.ndim) + base.shape
        if value.is_integer() and abs(value) <= 8 and (value >= 0 or is_float(base.dtype)):
            return jax.lax.integer_pow(base, int(value)).reshape(shape)
        if value == 0.5 and is_float(base.dtype):
            return root(jnp.where(base == -np.inf, np.inf, base)).reshape(shape)
    exponent = to_namespace(xp, exponent)
    if is_float(base.dtype):
        working = np.float32 if is_half(base.dtype) else base.dtype
        return xp.power(base.astype(working), exponent.astype(working)).astype(base.dtype)
    if is_float(exponent.dtype):
        return _integer_power_of_float(xp, base, exponent)
    whole = xp.power(base, xp.abs(exponent).astype(base.dtype))
    return xp.where((exponent < 0) & (xp.abs(base) != 1), xp.zeros_like(whole), whole)


def _integer_power_of_float(xp: Namespace, base: Array, exponent: Array) -> Array:
    """Whole exponents are exact, where a float result would land just below the integer."""
    rough = xp.power(base.astype(float), exponent.astype(float)).astype(base.dtype)
    whole = (exponent == xp.floor(exponent)) & (exponent >= 0) & (exponent < 64)
    return xp.where(whole, xp.power(base, xp.where(whole, exponent, 0).astype(base.dtype)), rough)


@jax.custom_jvp
def root(x: Array) -> Array:
    """A square root with slope 0 at 0, so that the norm of a zero vector has a finite gradient."""
    return jnp.sqrt(x)


@jvp_of(root)
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return root(x), dx * jnp.where(x == 0, 0, 0.5 * jax.lax.rsqrt(jnp.where(x == 0, 1, x)))


@op("Sqrt", elementwise=True, singular={"x": 0.5})
def sqrt(xp: Namespace, x: Array) -> Array:
    return np.sqrt(x) if xp is np else root(x)


def _extreme(tensors: tuple[Array, ...], function: np.ufunc, of_sizes: Callable[..., object]) -> Array:
    require_same_type(*tensors)
    symbolic = any(x.dtype == object for x in tensors)
    return functools.reduce(np.frompyfunc(of_sizes, 2, 1) if symbolic else function, tensors)


@op("Max", elementwise=True, selects=("first", "others"))
def maximum(xp: Namespace, first: Array, *others: Array) -> Array:
    return _extreme((first, *others), xp.maximum, jax.core.max_dim)


@op("Min", elementwise=True, selects=("first", "others"))
def minimum(xp: Namespace, first: Array, *others: Array) -> Array:
    return _extreme((first, *others), xp.minimum, jax.core.min_dim)


@op("Sum", elementwise=True, arithmetic="adds")
def total(xp: Namespace, ctx: Context, first: Array, *others: Array) -> Array:
    require_same_type(first, *others)
    return functools.reduce(lambda a, b: operand(ctx, a) + operand(ctx, b), others, first)


@op("Mean", elementwise=True, upcast=True, divides=True)
def mean(xp: Namespace, ctx: Context, first: Array, *others: Array) -> Array:
    return quotient(ctx, total(xp, ctx, first, *others), 1 + len(others))


@op("Clip", elementwise=True, selects=("x", "min", "max"))
def clip(xp: Namespace, x: Array, min: Single | None = None, max: Single | None = None) -> Array:
    if object in (x.dtype, getattr(min, "dtype", None), getattr(max, "dtype", None)):
        x = x if min is None else maximum(xp, x, min)
        return x if max is None else minimum(xp, x, max)
    if is_float(x.dtype):  # an omitted bound is the type's finite limit, so an infinity is clipped
        largest = xp.asarray(jnp.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    # Selecting keeps NaN, and gives a value on the bound its whole gradient.
    for bound, is_beyond in ((min, xp.less), (max, xp.greater)):
        if bound is not None:
            bound = bound.reshape(()).astype(x.dtype)
            x = xp.where(is_beyond(x, bound), bound, x)
    return x


@op("Where", elementwise=True, moves=("a", "b"))
def where(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    require_same_type(a, b)
    return xp.where(condition, a, b)


@op("BitShift", elementwise=True, arithmetic="multiplies", integers=("x",))
def bit_shift(xp: Namespace, x: Array, amount: Array, *, direction: str) -> Array:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidModel(f"direction must be LEFT or RIGHT, not {direction!r}")
    return xp.left_shift(x, amount) if direction == "LEFT" else xp.right_shift(x, amount)
