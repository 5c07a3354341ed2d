"""Follows a loop's counter through affine index arithmetic, so that `x[i : i + 1]` has a fixed size."""

import numpy as np
from onnx import TensorProto

from onnx2jax.core import Call, Value
from onnx2jax.core.tagged import LoopIndex, untagged
from onnx2jax.core.values import fits_32_bits, is_static
from onnx2jax.ops.math.arithmetic import add, multiply, subtract
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.unary import negative


def _is_affine(call: Call, moving: list[int]) -> bool:
    if call.op.function is multiply:
        return len(moving) == 1
    if call.op.function is cast:
        return call.get("to") in (TensorProto.INT32, TensorProto.INT64)
    moved = call.op.places(call.op.moves, len(call.args))
    return call.op.function in (add, subtract, negative) or set(moving).issubset(moved)


def apply(call: Call) -> list[Value] | None:
    moving = [index for index, x in enumerate(call.args) if isinstance(x, LoopIndex)]
    if not _is_affine(call, moving):
        return None
    if not all(isinstance(x, LoopIndex) or is_static(x) or x is None for x in call.args):
        return None
    # Counters of two nested loops move apart, so their ends say nothing about their sum.
    if len(loops := {call.args[index].loop for index in moving}) > 1:
        return None
    first, *others = call(*(x.first if isinstance(x, LoopIndex) else x for x in call.args))
    last = call(*(x.last if isinstance(x, LoopIndex) else x for x in call.args))[0]
    if others or not (is_static(first) and is_static(last) and first.dtype in (np.int32, np.int64, object)):
        return None
    if not all(end.dtype == object or fits_32_bits(end.astype(np.int64)) for end in (first, last)):
        return None
    return [LoopIndex(call(*map(untagged, call.args))[0], first, last, loops.pop())]
