"""Rules for JAX's elementwise primitives."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from onnx2jax.core.dtypes import is_float
from onnx2jax.core.registry import OPERATORS
from onnx2jax.ops.math import activations, unary
from onnx2jax.ops.math import arithmetic as ar
from onnx2jax.pulse.saving.jaxprs import Translator, expressed, rule, type_of
from onnx2jax.pulse.saving.nodes import Edge, Function


def named(name: str) -> Function:
    """An operator that has no name of its own in `ops`."""
    return OPERATORS["", name][1].function


_SAME_NAME = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log neg sign sin sinh sqrt tan"
_PLAIN: dict[str, Function] = {
    **{name: named(name.capitalize()) for name in _SAME_NAME.split()},
    "add": ar.add,
    "add_any": ar.add,
    "sub": ar.subtract,
    "mul": ar.multiply,
    "div": ar.div,
    "max": ar.maximum,
    "min": ar.minimum,
    "logistic": activations.sigmoid,
    "tanh": unary.tanh,
    "not": unary.bitwise_not,
    "and": ar.bitwise_and,
    "or": named("BitwiseOr"),
    "xor": named("BitwiseXor"),
}
_ON_TRUTHS: dict[str, Function] = {
    **dict.fromkeys(["and", "min", "mul"], ar.logical_and),
    **dict.fromkeys(["or", "max", "add"], ar.logical_or),
    "xor": named("Xor"),
    "not": unary.logical_not,
}
_COMPARISONS = {"eq": ar.equal, "lt": ar.less, "le": ar.less_equal, "gt": ar.greater, "ge": ar.greater_equal}


def plain(g: Translator, name: str, *inputs: Edge) -> Edge:
    return g.each((_ON_TRUTHS if inputs[0].dtype == bool else _PLAIN)[name], *inputs)


@rule(*_PLAIN)
def _plain(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> Edge:
    return plain(g, eqn.primitive.name, *(g.cast(x, type_of(eqn.outvars[0])[1]) for x in inputs))


@rule(*_COMPARISONS, "ne")
def _compare(g: Translator, eqn: JaxprEqn, a: Edge, b: Edge) -> Edge:
    name = eqn.primitive.name
    if a.dtype == bool:
        a, b = g.cast(a, np.int32), g.cast(b, np.int32)
    y = g.each(_COMPARISONS.get(name, ar.equal), a, b, gives=bool)
    return g.each(unary.logical_not, y) if name == "ne" else y


@rule("select_n")
def _select(g: Translator, eqn: JaxprEqn, which: Edge, y: Edge, *others: Edge) -> Edge:
    for number, case in enumerate(others, 1):
        is_chosen = which
        if which.dtype != bool:
            is_chosen = g.each(ar.equal, which, g.constant(number, which.dtype), gives=bool)
        y = g.where(is_chosen, case, y)
    return y


@rule("convert_element_type")
def _convert(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    return g.cast(x, eqn.params["new_dtype"])


@rule("copy", "stop_gradient", "optimization_barrier", "name", "device_put", "sharding_constraint")
def _unchanged(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge]:
    return list(inputs)


@rule("reduce_precision")
def _reduce_precision(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge | None:
    bits = eqn.params["exponent_bits"], eqn.params["mantissa_bits"]
    kinds = (
        own
        for own in (x.dtype, jnp.float16, jnp.bfloat16)
        if (jnp.finfo(own).nexp, jnp.finfo(own).nmant) == bits
    )
    return next((g.cast(g.cast(x, own), x.dtype) for own in kinds), None)


@rule("clamp")
def _clamp(g: Translator, eqn: JaxprEqn, low: Edge, x: Edge, high: Edge) -> Edge:
    return plain(g, "min", plain(g, "max", x, low), high)


@rule("rem")
def _remainder(g: Translator, eqn: JaxprEqn, a: Edge, b: Edge) -> Edge:
    if is_float(a.dtype):
        return g.each(ar.mod, a, b, fmod=1)
    # ONNX Runtime takes an integer fmod through double.
    return g.each(ar.subtract, a, g.each(ar.multiply, g.each(ar.div, a, b), b))


@rule("pow")
def _power(g: Translator, eqn: JaxprEqn, x: Edge, exponent: Edge) -> Edge:
    return g.each(ar.power, x, g.cast(exponent, x.dtype))


@rule("round")
def _round(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge | list[Edge]:
    if eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return g.each(unary.round_, x)
    return g.traced(
        lambda x: jnp.where(jnp.abs(x - jnp.trunc(x)) >= 0.5, jnp.trunc(x) + jnp.sign(x), jnp.trunc(x)), x
    )


@rule("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(g: Translator, eqn: JaxprEqn, x: Edge, amount: Edge) -> Edge | list[Edge] | None:
    if x.dtype.itemsize > 4:
        return None
    bits, name = 8 * x.dtype.itemsize, eqn.primitive.name

    def shifted(x: jax.Array, amount: jax.Array) -> jax.Array:
        count = jnp.where((amount < 0) | (amount > bits), bits, amount).astype(np.int64)
        factor = jnp.take(2 ** np.arange(bits + 1), count, mode="clip")
        kind = "int" if name == "shift_right_arithmetic" else "uint"
        wide = x.astype(f"{kind}{bits}").astype(np.int64)
        return (wide * factor if name == "shift_left" else wide // factor).astype(x.dtype)

    return g.traced(shifted, x, amount)


@expressed("integer_pow")
def _integer_power(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    count = abs(eqn.params["y"])
    if count > 4 and is_float(x.dtype):
        return jax.lax.pow(x, jnp.asarray(eqn.params["y"], x.dtype))
    y = functools.reduce(jnp.multiply, [x] * count) if count else jnp.ones_like(x)
    return y if eqn.params["y"] >= 0 else 1 / y


def _in_double(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """For a function that is x near 0, where its plain formula cancels."""
    return lambda x: jnp.where(jnp.abs(x) < 1e-8, x, function(x.astype(np.float64)).astype(x.dtype))


def _angle(y: jax.Array, x: jax.Array) -> jax.Array:
    turn = jnp.where(y < 0, -np.pi, np.pi).astype(x.dtype)
    return jnp.where(x == 0, jnp.sign(y) * (np.pi / 2), jnp.arctan(y / x) + jnp.where(x < 0, turn, 0))


_FORMULAS: dict[str, Callable[..., jax.Array]] = {
    "atan2": _angle,
    "cbrt": lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "erfc": lambda x: 1 - jax.lax.erf(x),
    "exp2": lambda x: 2.0**x,
    "expm1": _in_double(lambda x: jnp.exp(x) - 1),
    "is_finite": lambda x: jnp.abs(x.astype(np.float64)) < np.inf,
    "log1p": _in_double(lambda x: jnp.log(1 + x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}


@expressed(*_FORMULAS)
def _by_formula(eqn: JaxprEqn, *inputs: jax.Array) -> jax.Array:
    return _FORMULAS[eqn.primitive.name](*inputs)
