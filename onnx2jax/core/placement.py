"""Puts host arrays on the device, without a second copy when the device is the CPU."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from onnx2jax.core.values import is_static, narrowed

ALIGNMENT = 64  # XLA uses a host buffer in place only at this alignment
_SMALL = 2**16


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and (array.nbytes <= ALIGNMENT or array.ctypes.data % ALIGNMENT == 0):
        return array
    return _aligned_copy(array)


def private_copy(array: np.ndarray) -> np.ndarray:
    """A copy that its owner's later writes cannot reach; if large, one that XLA need not copy again."""
    return array.copy() if array.nbytes <= _SMALL or array.dtype.hasobject else _aligned_copy(array)


def private_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """If large, XLA need not copy them."""
    if math.prod(shape) * dtype.itemsize <= _SMALL:
        return np.zeros(shape, dtype)
    zeros = aligned_empty(shape, dtype)
    zeros.fill(0)
    return zeros


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def placement_of(values: Iterable[object]) -> Sharding | None:
    """A whole copy on each device that one of these arrays was put on, if any was."""
    for x in values:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            if isinstance(x.sharding, NamedSharding):
                return NamedSharding(x.sharding.mesh, jax.P())
            return x.sharding if len(x.sharding.device_set) == 1 else None
    return None


def to_device(value: Any, device: Sharding | None = None) -> Any:
    """A concrete JAX array, even while a trace is under way. The host array must never change."""
    if not is_static(value):
        return value
    with jax.core.eval_context():
        return jax.device_put(aligned(narrowed(value)), device)
