"""Keeps int64 arithmetic exact under a JAX transformation while x64 is off.

JAX can switch x64 on around simple operators, though not around a whole program there. So a chain
of them runs in true int64, and warns only where a result that may be large has to leave the chain.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from onnx2jax.core.call import SMALL, Call
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.tagged import Padded, Wide, untagged
from onnx2jax.core.values import (
    NeedsValue,
    Role,
    is_static,
    is_symbolic,
    surely_at_most,
    warn_narrowed,
    x64_enabled,
)

_UNKNOWN = 31  # the bits of an integer that JAX handed over
_OFFSET = 24  # adding a constant of fewer bits is ordinary index arithmetic
_SUMS = frozenset({"Add", "Sub", "Sum", "ReduceSum", "ReduceL1", "CumSum"})
_GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
_SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND"})
_CHAINS = (
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Concat", "Split"}
    | {"Slice", "Tile", "Pad", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceSumSquare"}
    | {"CumProd", *_SUMS, *_GATHERS, *_SCATTERS}
)
PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "ReduceL2"})
# Inputs that are positions: past 32 bits, they are out of range either way.
_POSITIONS = dict.fromkeys(_GATHERS | _SCATTERS | {"Trilu", "SequenceAt"}, (1,)) | {
    "Slice": (1, 2),
    "OneHot": (0,),
    "Loop": (0,),
}


def apply(call: Call) -> list[Any] | None:
    if x64_enabled() or any(isinstance(x, Padded) for x in call.args):
        return None
    name, positions = call.op.name, _POSITIONS.get(call.op.name, ())
    if name == "Range" and call.ctx.bound is None and isinstance(call.args[1], Wide):
        raise NeedsValue(call.args[1])
    if name in ("ArgMax", "ArgMin") and isinstance(call.args[0], Wide):
        return _arg_extreme(call, call.args[0])
    data = [
        index
        for index, x in enumerate(call.args)
        if x is not None
        and index not in positions
        and call.op.parameter(index).role in (Role.ARRAY, Role.AS_IS)
    ]
    operands = [call.args[index] for index in data]
    if name in PRODUCTS and all(is_integer(x.dtype) for x in operands[:1]):
        warn_narrowed(f"the int64 result of {call.ctx.label}")
    if not _joins_chain(call, operands):
        return _with_saturated(call, positions)
    args = [x.saturated() if i in positions and isinstance(x, Wide) else x for i, x in enumerate(call.args)]
    if name == "CastLike" and call.op.widens and args[1].dtype in _WIDER:
        args[1] = np.zeros((), _WIDER[args[1].dtype])
    with jax.enable_x64(True):
        results = call(*(_widened(x) if index in data else x for index, x in enumerate(args)))
    if not any(getattr(y, "dtype", None) in (np.int64, np.uint64) and not is_static(y) for y in results):
        return results
    is_sum = (
        name in _SUMS and len([x for x in operands if _bits(x) > _OFFSET]) >= min(len(operands), 2)
    ) or any(isinstance(x, Wide) and x.is_sum for x in operands)
    bits = _bits_of_result(call, operands, results[0].dtype)
    return [Wide(y, bits, is_sum and bits > _OFFSET) for y in results]


_WIDER = {np.dtype(np.int32): np.int64, np.dtype(np.uint32): np.uint64}


def _joins_chain(call: Call, operands: list[Any]) -> bool:
    if not (call.op.elementwise or (call.op.name in _CHAINS and not call.op.domain)):
        return False
    if not (call.op.widens or any(isinstance(x, Wide) for x in operands)):
        return False
    if any(not hasattr(x, "dtype") or x.dtype == np.float64 or x.dtype.kind == "T" for x in operands):
        return False
    if call.op.name == "Slice" and not all(x is None or is_static(x) for x in call.args[1:]):
        return False
    if call.attributes.get("to") == TensorProto.DOUBLE or getattr(call.get("like"), "dtype", 0) == np.float64:
        return False
    if all(x is None or is_static(x) for x in call.args) and call.op.foldable:
        shapes = [x.shape for x in operands]
        size = math.prod(np.broadcast_shapes(*shapes)) if call.op.elementwise else max(map(math.prod, shapes))
        return not (call.must_fold or surely_at_most(size, SMALL))  # if so, it folds in NumPy
    return True


def _with_saturated(call: Call, positions: tuple[int, ...]) -> list[Any] | None:
    if not any(isinstance(x, Wide) and index in positions for index, x in enumerate(call.args)):
        return None
    args = [x.saturated() if i in positions and isinstance(x, Wide) else x for i, x in enumerate(call.args)]
    try:
        return call(*args)
    except NeedsValue as need:
        original = next(
            (old for old, new in zip(call.args, args, strict=True) if new is need.value), need.value
        )
        raise NeedsValue(original, need.reason) from None


def _arg_extreme(call: Call, x: Wide) -> list[Any]:
    """JAX cannot lower an int64 argmax here, but a comparison with the extreme keeps its place."""
    is_max = call.op.name == "ArgMax"
    with jax.enable_x64(True):
        hit = x.array == (jnp.max if is_max else jnp.min)(x.array, call.get("axis", 0), keepdims=True)
    return call((hit if is_max else ~hit).astype(np.int32))


def _widened(value: Any) -> Any:
    if isinstance(value, Wide):
        return value.array
    value = untagged(value)
    return value if is_static(value) or value.dtype not in _WIDER else value.astype(_WIDER[value.dtype])


def _bits(value: Any) -> float:
    if isinstance(value, Wide):
        return value.bits
    if is_static(value) and value.dtype != object:
        return math.log2(np.abs(value.astype(float)).max(initial=1))
    if value.dtype == np.bool_:
        return 0
    return min(8 * value.dtype.itemsize, _UNKNOWN + (value.dtype.kind == "u"))


def _bits_of_result(call: Call, operands: list[Any], dtype: np.dtype) -> float:
    name, bits = call.op.name, [_bits(x) for x in operands]
    fixed = [x.astype(float) if is_static(x) and x.dtype != object else None for x in operands]
    constants = [size for size, x in zip(bits, fixed, strict=True) if x is not None]
    wraps = name in ("Sub", "BitwiseNot") or (name.startswith("Cast") and operands[0].dtype.kind == "i")
    if (dtype.kind == "u" and wraps) or call.attributes.get("reduction") == "mul":
        return 64
    match name:
        case "Mul" | "PRelu":
            return sum(bits)
        case "Pow" if fixed[1] is not None:
            return bits[0] * fixed[1].max(initial=0)
        case "Pow" | "ReduceProd" | "CumProd" | "ReduceSumSquare":
            return 64 if bits[0] else 0
        case "BitShift" if call.attributes["direction"] == "LEFT":
            return 64 if fixed[1] is None else bits[0] + fixed[1].max(initial=0)
        case "BitShift":
            return bits[0] if fixed[1] is None else max(bits[0] - fixed[1].min(initial=64), 0)
        case "Add" | "Sub" | "Sum":
            total = float(np.logaddexp2.reduce(bits))
            return total if max(constants, default=0) > _OFFSET else _grown(max(bits), total)
        case "ReduceSum" | "ReduceL1" | "CumSum" | "Scatter" | "ScatterElements" | "ScatterND":
            terms = math.prod(operands[-1].shape)
            return _grown(max(bits), max(bits) + (_UNKNOWN if is_symbolic(terms) else math.log2(terms + 1)))
        case "Div" if fixed[1] is not None:
            return max(bits[0] - math.log2(max(np.abs(fixed[1]).min(initial=np.inf), 1)), 0)
        case "Div":
            return bits[0]
        case "Mod":
            return bits[1]
        case "Sign":
            return 0
        case "BitwiseAnd" if any(x is not None and np.all(x >= 0) for x in fixed):
            return min(constants)
        case "Clip" if len(constants) == 2 and max(constants) <= _UNKNOWN and fixed[0] is None:
            return max(constants)
        case "Clip" | "Min" | "Max":
            return _bits_within(call, bits, fixed)
    return max(bits)


def _grown(bits: float, grown: float) -> float:
    """A sum of lengths or of a mask is taken to fit 32 bits: to warn of each would hide the real cases."""
    return grown if bits > _UNKNOWN + 1 else min(grown, max(bits, _UNKNOWN))


def _bits_within(call: Call, bits: list[float], fixed: list[np.ndarray | None]) -> float:
    """A positive upper limit or a negative lower one, such as INT64_MAX, never makes a value larger."""
    signs = [1 if call.op.name == "Min" else -1] * len(bits)
    if call.op.name == "Clip":
        signs = [sign for sign, x in zip((0, -1, 1), call.args, strict=False) if x is not None]
    triples = zip(bits, fixed, signs, strict=True)
    return max(
        (size for size, x, sign in triples if x is None or not np.all(x * sign > 0)), default=max(bits)
    )
