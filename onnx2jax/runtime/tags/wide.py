"""Keeps int64 arithmetic exact under a JAX transformation while x64 is off.

JAX can switch x64 on around simple operators, though not around a whole program there. So a chain
of them runs in true int64, and warns only where a result that may be large has to leave the chain.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from onnx2jax.core import Call, Value
from onnx2jax.core.call import SMALL
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.tagged import Tensor, Wide, untagged
from onnx2jax.core.values import NeedsValue, is_static, surely_at_most, warn_narrowed, x64_enabled
from onnx2jax.ops.math.cast import cast_like
from onnx2jax.ops.math.generators import range_
from onnx2jax.ops.math.reductions import arg_max, arg_min, reduce_l2
from onnx2jax.runtime.tags.magnitudes import OFFSET_BITS, bits_of_result, is_open_sum

_WIDER = {np.dtype(np.int32): np.int64, np.dtype(np.uint32): np.uint64}


def apply(call: Call) -> list[Value] | None:
    if x64_enabled() or any(isinstance(x, PaddedTensor) for x in call.args):
        return None
    op, count = call.op, len(call.args)
    if op.function is range_ and call.ctx.bound is None and isinstance(call.args[1], Wide):
        raise NeedsValue(call.args[1])
    if op.function in (arg_max, arg_min) and isinstance(call.args[0], Wide):
        return _arg_extreme(call, call.args[0])
    data = [index for index in op.data_places(count) if call.args[index] is not None]
    operands = [call.args[index] for index in data]
    leaves_integers = op.is_product or op.function is reduce_l2
    if leaves_integers and all(is_integer(x.dtype) for x in operands[:1]):
        warn_narrowed(f"the int64 result of {call.ctx.label}")
    # Past 32 bits, a position is out of range either way.
    positions = op.places(op.positions, count)
    args = [x.saturated() if i in positions and isinstance(x, Wide) else x for i, x in enumerate(call.args)]
    if leaves_integers or not _joins_chain(call, operands):
        return _with_saturated(call, args)
    if op.function is cast_like and call.ctx.widens and args[1].dtype in _WIDER:
        args[1] = np.zeros((), _WIDER[args[1].dtype])
    with jax.enable_x64(True):
        results = call(*(_widened(x) if index in data else x for index, x in enumerate(args)))
    if not any(getattr(y, "dtype", None) in (np.int64, np.uint64) and not is_static(y) for y in results):
        return results
    bits = bits_of_result(call, operands, results[0].dtype)
    return [Wide(y, bits, bits > OFFSET_BITS and is_open_sum(call, operands)) for y in results]


def _joins_chain(call: Call, operands: list[Tensor]) -> bool:
    op = call.op
    if not (op.elementwise or (op.foldable and (op.moves or op.selects or op.arithmetic))):
        return False
    if not (call.ctx.widens or any(isinstance(x, Wide) for x in operands)):
        return False
    if any(not hasattr(x, "dtype") or x.dtype == np.float64 or x.dtype.kind == "T" for x in operands):
        return False
    if op.bounded and not all(x is None or is_static(x) for x in call.args[1:]):
        return False
    if call.attributes.get("to") == TensorProto.DOUBLE or getattr(call.get("like"), "dtype", 0) == np.float64:
        return False
    if all(x is None or is_static(x) for x in call.args) and op.foldable:
        shapes = [x.shape for x in operands]
        size = math.prod(np.broadcast_shapes(*shapes)) if op.elementwise else max(map(math.prod, shapes))
        return not (call.must_fold or surely_at_most(size, SMALL))  # if so, it folds in NumPy
    return True


def _with_saturated(call: Call, args: list[Value]) -> list[Value] | None:
    if all(new is old for new, old in zip(args, call.args, strict=True)):
        return None
    with call.standing_in(args):
        return call(*args)


def _arg_extreme(call: Call, x: Wide) -> list[Value]:
    """JAX cannot lower an int64 argmax here, but a comparison with the extreme keeps its place."""
    is_max = call.op.function is arg_max
    with jax.enable_x64(True):
        hit = x.array == (jnp.max if is_max else jnp.min)(x.array, call.get("axis"), keepdims=True)
    return call((hit if is_max else ~hit).astype(np.int32))


def _widened(value: Tensor) -> Tensor:
    if isinstance(value, Wide):
        return value.array
    value = untagged(value)
    return value if is_static(value) or value.dtype not in _WIDER else value.astype(_WIDER[value.dtype])
