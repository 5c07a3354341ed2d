"""Mathematical functions of one tensor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Namespace, op


def _unary(name: str, function: str = "", **traits: object) -> Callable[..., Array]:
    @op(name, elementwise=True, **traits)
    def unary(xp: Namespace, x: Array) -> Array:
        return getattr(xp, function or name.lower())(x)

    return unary


asinh, atan, cos, sin = map(_unary, ("Asinh", "Atan", "Cos", "Sin"))
ceil, floor, round_ = (_unary(_name, steps=True) for _name in ("Ceil", "Floor", "Round"))
for _name in ("Acos", "Asin", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Tan"):
    _unary(_name, singular={"x": 0.5})
_unary("Acosh", singular={"x": 1.5})
absolute = _unary("Abs", arithmetic="adds")
exp = _unary("Exp", singular={"x": 0.5})
log = _unary("Log", singular={"x": 0.5})
reciprocal = _unary("Reciprocal", singular={"x": 0.5})
tanh = _unary("Tanh")
sign = _unary("Sign", steps=True)
is_nan = _unary("IsNaN")
negative = _unary("Neg", "negative", arithmetic="adds")
logical_not = _unary("Not", "logical_not")
bitwise_not = _unary("BitwiseNot", "invert", arithmetic="adds", integers=("x",))


@op("Erf", elementwise=True, upcast=True)
def erf(x: Array) -> Array:
    return jax.scipy.special.erf(x).astype(x.dtype)


@op("IsInf", elementwise=True)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return jnp.isinf(x) & jnp.where(x > 0, bool(detect_positive), bool(detect_negative))
