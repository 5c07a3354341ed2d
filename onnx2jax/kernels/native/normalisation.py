"""Native layer normalisation, in one pass over memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.kernels.native.primitive import Form, Shape, are_plain
from onnx2jax.kernels.normalisation import normalise_layer
from onnx2jax.kernels.variants import NATIVE

_Rows = tuple[Array, Array, Array | None]
"""The rows, their scale and their bias."""


@dataclass(frozen=True)
class RowNormalisation(Form[_Rows]):
    epsilon: float

    def result(self, operands: _Rows) -> tuple[Shape, DTypeLike]:
        return operands[0].shape, np.float32

    def portable(self, operands: _Rows) -> Array:
        x, scale, bias = operands
        return normalise_layer(self.ctx, x, [1], scale, bias, self.epsilon)

    def native(self, operands: _Rows) -> Array:
        return self.call("normalisation", operands[0].shape, *operands, epsilon=self.epsilon)


def _has_rows(x: Array, axes: Sequence[int], scale: Array, bias: Array | None, epsilon: float) -> bool:
    terms = [term for term in (scale, bias) if term is not None]
    fit = all(term.shape == x.shape[axes[0] :] and term.dtype == x.dtype == np.float32 for term in terms)
    return fit and are_plain(x, terms)


@normalise_layer.variant(NATIVE, when=_has_rows)
def _by_rows(
    ctx: Context, x: Array, axes: Sequence[int], scale: Array, bias: Array | None, epsilon: float
) -> Array:
    if ctx.real_mask is not None:
        return normalise_layer.portable(ctx, x, axes, scale, bias, epsilon)
    form = RowNormalisation(ctx.settings, float(epsilon))
    rows = x.reshape(-1, scale.size)
    return form((rows, scale.ravel(), None if bias is None else bias.ravel())).reshape(x.shape)
