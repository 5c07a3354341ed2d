"""Mathematical functions of one tensor."""

import jax
import jax.numpy as jnp

from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, Namespace


def _unary(name: str, function: str) -> None:
    @op(name, elementwise=True)
    def unary(xp: Namespace, x: Array) -> Array:
        return getattr(xp, function)(x)


for _name in "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor".split():  # noqa: SIM905
    _unary(_name, _name.lower())
for _name in "IsNaN Log Log1p Reciprocal Round Sign Sin Sinh Tan Tanh".split():  # noqa: SIM905
    _unary(_name, _name.lower())
_unary("Neg", "negative")
_unary("Not", "logical_not")
_unary("BitwiseNot", "invert")


@op("Erf", elementwise=True, upcast=True)
def erf(x: Array) -> Array:
    return jax.scipy.special.erf(x).astype(x.dtype)


@op("IsInf", elementwise=True)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return jnp.isinf(x) & jnp.where(x > 0, bool(detect_positive), bool(detect_negative))
