"""Keeps int64 arithmetic exact under a JAX transformation while x64 is off.

JAX can switch x64 on around simple operators, though not around a whole program there. So a chain
of them runs in true int64, and warns only where a result that may be large has to leave the chain.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.call import Call
from onnx2jax.ops.dtypes import is_integer
from onnx2jax.ops.tagged import Padded, Tagged, Wide, untagged
from onnx2jax.ops.values import Role, is_static, warn_narrowed, x64_enabled

_UNKNOWN = 31  # the bits of an integer that JAX handed over
_OFFSET = 24  # adding less than this many bits, or another unknown, is ordinary index arithmetic
_MOVES = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Concat"}
)
_SUMS = frozenset({"ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"})
_PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "CumProd", "ReduceSumSquare", "ReduceL2"})
_INDEXES = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})


def apply(call: Call) -> list[Any] | None:
    if x64_enabled() or any(isinstance(x, Padded) for x in call.args):
        return None
    name = call.op.name
    if name in _INDEXES and isinstance(call.args[1], Wide):
        return call(call.args[0], call.args[1].saturated())  # past 32 bits it is out of range either way
    roles = [call.op.parameter(index).role for index in range(len(call.args))]
    data = [
        role in (Role.ARRAY, Role.AS_IS) and x is not None for role, x in zip(roles, call.args, strict=True)
    ]
    operands = [x for x, is_data in zip(call.args, data, strict=True) if is_data]
    if all(map(is_static, operands)):
        return None
    if name in _PRODUCTS:
        if is_integer(operands[0].dtype):
            warn_narrowed(f"the int64 result of {call.ctx.label}")
        return None
    if not (call.op.elementwise or name in _MOVES or name in _SUMS):
        return None
    if any(is_static(x) and x.dtype.kind in "Of" and x.itemsize == 8 for x in operands):
        return None
    if call.attributes.get("to") == 11 or (name == "CastLike" and not isinstance(call.args[0], Wide)):
        return None
    bits = _bits_of_result(call, operands)
    args = [
        x if isinstance(x, Wide) or not is_data else untagged(x)
        for x, is_data in zip(call.args, data, strict=True)
    ]
    with jax.enable_x64(True):
        (result,) = call(*(_widened(x) if is_data else x for x, is_data in zip(args, data, strict=True)))
    return [Wide(result, bits) if result.dtype.itemsize == 8 else result]


def _widened(value: Any) -> Any:
    if isinstance(value, Tagged):
        return value.array
    wider = {"int32": jnp.int64, "uint32": jnp.uint64}.get(value.dtype.name)
    return value if is_static(value) or wider is None else value.astype(wider)


def _bits(value: Any) -> float:
    if isinstance(value, Wide):
        return value.bits
    if is_static(value):
        return math.log2(max(np.abs(value.astype(float)).max(initial=1), 1))
    return 0 if value.dtype == np.bool_ else min(8 * value.dtype.itemsize, _UNKNOWN)


def _bits_of_result(call: Call, operands: list[Any]) -> float:
    bits = [_bits(x) for x in operands]
    constants = [size for size, x in zip(bits, operands, strict=True) if is_static(x)]
    match call.op.name:
        case "Mul":
            return sum(bits)
        case "Pow" | "ReduceProd":
            return 64
        case "BitShift":
            return 64 if call.attributes["direction"] == "LEFT" else bits[0]
        case "Add" | "Sub" | "Sum":
            return max(bits) + any(size > _OFFSET for size in constants)
        case "Div" if is_static(operands[1]):
            return bits[0] - math.log2(max(np.abs(operands[1].astype(float)).min(initial=np.inf), 1))
        case "Mod":
            return bits[1]
        case "BitwiseAnd" if any(is_static(x) and np.all(x >= 0) for x in operands):
            return min(constants)
        case "Clip" if len(constants) == 2 and max(constants) <= _UNKNOWN:
            return max(constants)
        case "Clip" | "Min" | "Max":  # a bound such as INT64_MAX only ever keeps the other operand
            return max(
                size for size, x in zip(bits, operands, strict=True) if not (is_static(x) and size >= 63)
            )
        case "ReduceSum":
            return max(bits[0], _UNKNOWN)
    return max(bits)
