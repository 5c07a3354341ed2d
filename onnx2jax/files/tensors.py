"""Decodes stored tensors, checking their size before anything is allocated."""

import math

import numpy as np
import onnx

from onnx2jax.core.dtypes import bits_of_type, from_onnx
from onnx2jax.core.placement import aligned
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidModel
from onnx2jax.files.external import ExternalData


def decode(
    tensor: onnx.TensorProto, external: ExternalData | None = None, raw: np.ndarray | None = None
) -> np.ndarray:
    """A read-only array. `raw` is the tensor's `raw_data`, if that was lifted out of it."""
    if tensor.data_type == tensor.UNDEFINED:
        raise InvalidModel(f"tensor {tensor.name!r} has no element type")
    shape, dtype = tuple(tensor.dims), from_onnx(tensor.data_type)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a dimension is negative")
        if dtype == TEXT:
            array = np.array([text(item) for item in tensor.string_data], TEXT).reshape(shape)
        else:
            array = aligned(_numbers(tensor, external, raw))
    except (ValueError, TypeError, AssertionError, OverflowError) as error:
        raise InvalidModel(
            f"tensor {tensor.name!r} does not hold the {dtype}{list(shape[:64])} that it declares: {error}"
        ) from None
    array.flags.writeable = False
    return array


def _numbers(tensor: onnx.TensorProto, external: ExternalData | None, raw: np.ndarray | None) -> np.ndarray:
    shape, dtype = tuple(tensor.dims), from_onnx(tensor.data_type)
    bits = bits_of_type(dtype)
    size = -(-math.prod(shape) * bits // 8)
    if tensor.data_location == tensor.EXTERNAL and external is not None:
        content = external.read(tensor, size)
    elif tensor.HasField("raw_data"):
        content = np.frombuffer(tensor.raw_data, np.uint8) if raw is None else raw
    else:
        items = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        if size > 16 * len(items) or tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its data is missing or short")
        if bits == 6 and not all(0 <= item < 2**6 for item in items):
            raise ValueError("an item has more than 6 bits")
        tensor.ClearField("segment")  # `to_array` refuses one even if it is the whole tensor
        return onnx.numpy_helper.to_array(tensor) if size else np.empty(shape, dtype)
    if content.size != size:
        raise ValueError(f"it has {content.size:,} bytes, not {size:,}")
    if bits >= 8:
        return content.view(dtype).reshape(shape)
    packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=content.tobytes())
    return onnx.numpy_helper.to_array(packed)


def densify(sparse: onnx.SparseTensorProto, external: ExternalData) -> np.ndarray:
    values, indices = decode(sparse.values, external), decode(sparse.indices, external)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        if flat.shape != values.shape or flat.min(initial=0) < 0:
            raise ValueError("its indices do not fit its values")
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"sparse tensor {sparse.values.name!r} is broken: {error}") from None
    return dense


def text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")
