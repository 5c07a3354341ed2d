"""Follows a loop's counter through affine index arithmetic, so that `x[i : i + 1]` has a fixed size."""

from typing import Any

import numpy as np
from onnx import TensorProto

from onnx2jax.core.call import Call
from onnx2jax.core.tagged import Swept, untagged
from onnx2jax.core.values import fits_32_bits, is_static

_AFFINE = frozenset(
    {"Add", "Sub", "Neg", "Mul", "Cast", "Identity", "Unsqueeze", "Squeeze", "Reshape", "Concat"}
)


def apply(call: Call) -> list[Any] | None:
    swept = sum(isinstance(x, Swept) for x in call.args)
    if call.op.name not in _AFFINE or (call.op.name == "Mul" and swept > 1):
        return None
    if call.op.name in ("Unsqueeze", "Squeeze", "Reshape") and not isinstance(call.args[0], Swept):
        return None
    if not all(isinstance(x, Swept) or is_static(x) or x is None for x in call.args):
        return None
    # Counters of two nested loops move apart, so their ends say nothing about their sum.
    if len({id(x.loop) for x in call.args if isinstance(x, Swept)}) > 1:
        return None
    if call.op.name == "Cast" and call.get("to") not in (TensorProto.INT32, TensorProto.INT64):
        return None
    (first,) = call(*(x.first if isinstance(x, Swept) else x for x in call.args))
    (last,) = call(*(x.last if isinstance(x, Swept) else x for x in call.args))
    if not (is_static(first) and is_static(last) and first.dtype in (np.int32, np.int64, object)):
        return None
    if not all(end.dtype == object or fits_32_bits(end.astype(np.int64)) for end in (first, last)):
        return None
    loop = next(x.loop for x in call.args if isinstance(x, Swept))
    return [Swept(call(*map(untagged, call.args))[0], first, last, loop)]
