"""What follows a layer's sums: a bias, a residual and an activation, which a native kernel can fuse."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from onnx2jax.core import Array

Activation = Callable[[Array], Array]


class Curve(enum.IntEnum):
    """The activations that the native kernels have, with their parameters `alpha` and `beta`."""

    NONE = 0
    CLIP = 1  # to the range from alpha to beta
    LEAKY = 2  # alpha * x below zero
    SWISH = 3  # x * sigmoid(alpha * x)
    HARD_SWISH = 4  # x * clip(alpha * x + beta, 0, 1)
    GELU = 5
    GELU_BY_TANH = 6


@dataclass(frozen=True)
class KnownActivation:
    """An operator's function with its attributes, and the curve that equals it."""

    function: Callable[..., Array]
    attributes: tuple[tuple[str, object], ...]
    curve: Curve
    alpha: float = 0.0
    beta: float = 0.0
    keeps_slope: bool = field(default=False, kw_only=True)
    """Its slope is the same at its own result, so a gradient need not keep its argument."""

    def __call__(self, x: Array) -> Array:
        return self.function(x, **dict(self.attributes))


def finished(
    y: Array, bias: Array | None, activation: Activation | None, residual: Array | None = None
) -> Array:
    """The terms broadcast as in any sum."""
    for term in (bias, residual):
        y = y if term is None else y + term
    return y if activation is None else activation(y)
