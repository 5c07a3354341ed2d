"""Estimates how many bits the result of int64 arithmetic needs."""

import math
from collections.abc import Sequence

import numpy as np

from onnx2jax.core import Call, is_custom
from onnx2jax.core.tagged import Tensor, Wide
from onnx2jax.core.values import is_static, is_symbolic
from onnx2jax.ops.math import arithmetic, unary
from onnx2jax.ops.math.cast import cast, cast_like

_UNKNOWN_BITS = 31  # of an integer that JAX handed over
OFFSET_BITS = 24  # adding a constant of fewer is ordinary index arithmetic


def bits_of(value: Tensor) -> float:
    if isinstance(value, Wide):
        return value.bits
    if is_static(value) and value.dtype != object:
        return math.log2(np.abs(value.astype(float)).max(initial=1))
    if value.dtype == np.bool_:
        return 0
    return min(8 * value.dtype.itemsize, _UNKNOWN_BITS + (value.dtype.kind == "u"))


def is_open_sum(call: Call, operands: Sequence[Tensor]) -> bool:
    """Whether the result holds a sum of run-time values, whose growth the estimate leaves out."""
    adds = call.op.arithmetic == "adds" and not call.op.divides
    large = sum(bits_of(x) > OFFSET_BITS for x in operands)
    terms = 2 if call.op.elementwise else 1
    return (adds and large >= terms) or any(isinstance(x, Wide) and x.is_sum for x in operands)


def bits_of_result(call: Call, operands: Sequence[Tensor], dtype: np.dtype) -> float:
    op, bits, scatters = call.op, [bits_of(x) for x in operands], call.get("reduction")
    fixed = [x.astype(float) if is_static(x) and x.dtype != object else None for x in operands]
    constants = [size for size, x in zip(bits, fixed, strict=True) if x is not None]
    from_signed = op.function in (cast, cast_like) and operands[0].dtype.kind == "i"
    if dtype.kind == "u" and (from_signed or op.function in (arithmetic.subtract, unary.bitwise_not)):
        return 64
    match op.function:
        case arithmetic.power if fixed[1] is not None:
            return bits[0] * fixed[1].max(initial=0)
        case arithmetic.power:
            return 64 if bits[0] else 0
        case arithmetic.bit_shift if call.get("direction") == "LEFT":
            return 64 if fixed[1] is None else bits[0] + fixed[1].max(initial=0)
        case arithmetic.bit_shift:
            return bits[0] if fixed[1] is None else max(bits[0] - fixed[1].min(initial=64), 0)
        case arithmetic.div if fixed[1] is not None:
            return max(bits[0] - math.log2(max(np.abs(fixed[1]).min(initial=np.inf), 1)), 0)
        case arithmetic.div:
            return bits[0]
        case arithmetic.mod:
            return bits[1]
        case unary.sign:
            return 0
        case arithmetic.bitwise_and if any(x is not None and np.all(x >= 0) for x in fixed):
            return min(constants)
        case arithmetic.clip if len(constants) == 2 and max(constants) <= _UNKNOWN_BITS and fixed[0] is None:
            return max(constants)
        case arithmetic.clip | arithmetic.minimum | arithmetic.maximum:
            return _bits_within(call, bits, fixed)
    if op.arithmetic == "multiplies" or scatters == "mul":
        return sum(bits) if op.elementwise else 64 * bool(max(bits))
    if op.arithmetic == "adds" and op.elementwise:
        total = float(np.logaddexp2.reduce(bits))
        return total if max(constants, default=0) > OFFSET_BITS else _grown(max(bits), total)
    if (op.arithmetic == "adds" and not op.divides) or scatters == "add":
        terms = math.prod(operands[-1].shape)
        return _grown(max(bits), max(bits) + (_UNKNOWN_BITS if is_symbolic(terms) else math.log2(terms + 1)))
    return 64 if is_custom(op) else max(bits)


def _grown(bits: float, grown: float) -> float:
    """A sum of lengths or of a mask is taken to fit 32 bits: to warn of each would hide the real cases."""
    return grown if bits > _UNKNOWN_BITS + 1 else min(grown, max(bits, _UNKNOWN_BITS))


def _bits_within(call: Call, bits: list[float], fixed: list[np.ndarray | None]) -> float:
    """A positive upper limit or a negative lower one, such as INT64_MAX, never makes a value larger."""
    signs = [1 if call.op.function is arithmetic.minimum else -1] * len(bits)
    if call.op.function is arithmetic.clip:
        signs = [sign for sign, x in zip((0, -1, 1), call.args, strict=False) if x is not None]
    limits = (x is not None and np.all(x * sign > 0) for x, sign in zip(fixed, signs, strict=True))
    return max((size for size, is_limit in zip(bits, limits, strict=True) if not is_limit), default=max(bits))
