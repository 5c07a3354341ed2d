"""The operators that passes add for the sake of derivatives."""

from typing import Any

import jax
import numpy as np

from onnx2jax.core.registry import INTERNAL, op
from onnx2jax.core.values import Array, Namespace
from onnx2jax.errors import Unsupported
from onnx2jax.ops.quantised.codes import as_float, stepped


@op("Carry", domain=INTERNAL, elementwise=True)
def carry(xp: Namespace, exact: Array, smooth: Array) -> Array:
    """The values of `exact` as floats, with the derivative of `smooth`."""
    exact = exact if exact.dtype == np.float64 else as_float(xp, exact)
    return stepped(xp, smooth.astype(exact.dtype), exact)


@op("RefuseGradient", domain=INTERNAL, elementwise=True)
def refuse_gradient(xp: Namespace, codes: Array, carrier: Array, *, reader: str) -> Array:
    """`codes`, unless a derivative of their carrier is asked for."""
    if xp is np:
        return codes
    unchanged = jax.custom_jvp(lambda codes, carrier: codes)

    @unchanged.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise Unsupported(
            f"{reader} passes on quantised integers, and no gradient can follow them. Dequantise "
            "before that node, or cut the model after it with compile(..., inputs=)."
        )

    return unchanged(codes, carrier)


@op("Guard", domain=INTERNAL, elementwise=True, moves=("x",))
def guard(xp: Namespace, x: Array, condition: Array, *, when: int) -> Array:
    """`x`, broadcast against `condition`, with a derivative only where that equals `when`."""
    return xp.where(condition == bool(when), x, x if xp is np else jax.lax.stop_gradient(x))
