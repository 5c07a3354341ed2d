"""ONNX element types as NumPy types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike

from onnx2jax.core.tagged import Tensor
from onnx2jax.core.values import TEXT, Namespace, is_empty, warn_narrowed, x64_enabled
from onnx2jax.errors import InvalidModel


def from_onnx(code: int) -> np.dtype:
    if code == onnx.TensorProto.STRING:
        return TEXT
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise InvalidModel(
            f"{code} is not an ONNX element type that onnx {onnx.__version__} knows. "
            "If the model is newer than that, upgrade onnx."
        ) from None


def available(xp: Namespace, dtype: Any) -> np.dtype:
    """The type that stands for `dtype`, or for an ONNX type code, in `xp`: narrower with x64 off."""
    dtype = from_onnx(dtype) if isinstance(dtype, int) else np.dtype(dtype)
    if xp is np or x64_enabled():
        return dtype
    if dtype == np.float64:
        warn_narrowed("a float64 tensor")
    return jax.dtypes.canonicalize_dtype(dtype)


def int64(xp: Namespace = jnp) -> np.dtype:
    """The type of indices and counts."""
    return available(xp, np.int64)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind != "T" and jnp.issubdtype(dtype, jnp.floating)


def is_integer(dtype: np.dtype) -> bool:
    """Symbolic dimensions count as integers."""
    return dtype.kind == "O" or (dtype.kind != "T" and jnp.issubdtype(dtype, jnp.integer))


def is_half(dtype: DTypeLike) -> bool:
    return dtype in (jnp.float16, jnp.bfloat16)


def lowest(dtype: np.dtype) -> np.ndarray:
    """The identity of a maximum."""
    if dtype == np.bool_:
        return np.array(False)
    return np.array(-np.inf if is_float(dtype) else jnp.iinfo(dtype).min, dtype)


def highest(dtype: np.dtype) -> np.ndarray:
    """The identity of a minimum."""
    if dtype == np.bool_:
        return np.array(True)
    return np.array(np.inf if is_float(dtype) else jnp.iinfo(dtype).max, dtype)


def require_same_type(*tensors: Tensor) -> None:
    """ONNX never promotes, so mixed types mean a broken graph."""
    types = {np.dtype(np.int64) if x.dtype == object else x.dtype for x in tensors}
    if len(types) > 1:
        raise InvalidModel(f"the inputs must have one type, not {' and '.join(sorted(map(str, types)))}")


def require_integers(name: str, tensor: Tensor) -> None:
    """An empty tensor passes whatever its type: exporters write one for an input that they omit."""
    if not is_integer(tensor.dtype) and not is_empty(tensor):
        raise InvalidModel(f"{name} must be integers, not {tensor.dtype}")


def bits_of_type(dtype: np.dtype) -> int:
    """In a file, types of fewer than 8 are packed."""
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 8 * dtype.itemsize
    return (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).bits
