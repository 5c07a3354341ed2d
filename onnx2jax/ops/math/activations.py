"""Activation functions, with the specification's defaults rather than `jax.nn`'s."""

import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, normalise, op
from onnx2jax.core.dtypes import lowest
from onnx2jax.core.labels import Along, from_axis_on
from onnx2jax.errors import InvalidModel
from onnx2jax.kernels import exponentials


def _from_jax(name: str, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    @op(name, elementwise=True, upcast=True)
    def activation(x: Array) -> Array:
        return function(x)

    return activation


sigmoid = _from_jax("Sigmoid", jax.nn.sigmoid)
softplus = _from_jax("Softplus", jax.nn.softplus)
softsign = _from_jax("Softsign", jax.nn.soft_sign)
mish = _from_jax("Mish", jax.nn.mish)


@op("Relu", elementwise=True, selects=("x",))
def relu(x: Array) -> Array:
    return jax.nn.relu(x)


@op("LeakyRelu", elementwise=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jnp.where(x < 0, alpha * x, x)


@op("PRelu", elementwise=True, arithmetic="multiplies", learns=("slope",))
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x < 0, slope * x, x)


@op("ThresholdedRelu", elementwise=True, steps=True)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@op("Shrink", elementwise=True, steps=True)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)).astype(x.dtype)


@op("Elu", elementwise=True, upcast=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@op("Selu", elementwise=True, upcast=True)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@op("Celu", elementwise=True, upcast=True)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@op("HardSigmoid", elementwise=True, upcast=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@op("HardSwish", elementwise=True, upcast=True)
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Swish", elementwise=True, upcast=True)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * jax.nn.sigmoid(alpha * x)


@op("Affine", elementwise=True)
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@op("ScaledTanh", elementwise=True, upcast=True)
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * jnp.tanh(beta * x)


@op("ParametricSoftplus", elementwise=True, upcast=True)
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * jax.nn.softplus(beta * x)


@op("Gelu", elementwise=True, upcast=True)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise InvalidModel(f"approximate must be none or tanh, not {approximate!r}")
    if approximate == "tanh":
        # 1 + tanh(u) would cancel for negative x; it is twice sigmoid(2 u).
        return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))  # jax.nn's erfc is slower


@op("SwiGLU", elementwise=True, upcast=True)
def swiglu(a: Array, b: Array, *, alpha: float = 1.0) -> Array:
    return swish(a, alpha=alpha) * b


@op("GeGLU", elementwise=True, upcast=True)
def geglu(a: Array, b: Array, *, approximate: str = "none") -> Array:
    return gelu(a, approximate=approximate) * b


# Those that a recurrent layer or a fused operator may name.
BY_NAME: dict[str, Callable[..., Array]] = {
    "Affine": affine,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "Relu": relu,
    "ScaledTanh": scaled_tanh,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": softsign,
    "Tanh": lambda x: jnp.tanh(x),
    "ThresholdedRelu": thresholded_relu,
}


def parameters_of(activation: Callable[..., Array]) -> dict[str, float | None]:
    """In order, each with its default if it has one."""
    _, *names = inspect.signature(activation).parameters
    return dict.fromkeys(names) | (activation.__kwdefaults__ or {})


@op("Softmax", since=13, upcast=True, axes=Along(), ignores=lowest)
def softmax(x: Array, *, axis: int = -1) -> Array:
    return exponentials.softmax(x, normalise(axis, x.ndim))


@op("LogSoftmax", since=13, upcast=True, axes=Along(), ignores=lowest)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    return exponentials.log_softmax(x, normalise(axis, x.ndim))


@op("Hardmax", since=13, axes=Along(), ignores=lowest, steps=True)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = normalise(axis, x.ndim)
    return jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=x.dtype, axis=axis) if x.size else x


def _over_trailing_axes(name: str, function: Callable[[Array], Array]) -> Callable[..., Array]:
    @op(name, upcast=True, axes=from_axis_on(), ignores=lowest, steps=function is hardmax)
    def before_opset_13(x: Array, *, axis: int = 1) -> Array:
        axis = normalise(axis, x.ndim)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)

    return before_opset_13


softmax_before_opset_13 = _over_trailing_axes("Softmax", softmax)
log_softmax_before_opset_13 = _over_trailing_axes("LogSoftmax", log_softmax)
_over_trailing_axes("Hardmax", hardmax)
