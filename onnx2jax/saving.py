"""Writes a model back to ONNX with its current weights."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx2jax.errors import InvalidInput
from onnx2jax.loading import Loaded
from onnx2jax.ops.values import concrete
from onnx2jax.placement import ALIGNMENT

PROTOBUF_LIMIT = 2**31 - 2**24  # with room for the tensors' own headers
_LARGEST_INLINE = 1024  # ONNX Runtime wants shapes and scales in the graph itself


def to_proto(loaded: Loaded, params: Mapping[str, Any]) -> onnx.ModelProto:
    proto, stubs = loaded.skeleton.with_stubs()
    arrays = _current_arrays(loaded, params)
    for tensor, slot in stubs:
        tensor.raw_data = _content(arrays[slot])
    return proto


def save(loaded: Loaded, params: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Renaming the model file into place is the one step that changes what a reader sees."""
    target = Path(path)
    arrays = _current_arrays(loaded, params)
    if loaded.skeleton.proto.ByteSize() + sum(array.nbytes for array in arrays) <= PROTOBUF_LIMIT:
        with replacing(target) as file:
            file.write(to_proto(loaded, params).SerializeToString())
        return
    proto, stubs = loaded.skeleton.with_stubs()
    # The weights are named by content, so the file that the old model needs is never overwritten.
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(_content(array))
    weights = target.with_name(f"{target.name}.{digest.hexdigest()[:12]}.data")
    existed = weights.exists()
    written = False
    try:
        with replacing(target) as model_file:
            with replacing(weights) as file:
                for tensor, slot in stubs:
                    _write_tensor(tensor, _content(arrays[slot]), file, weights.name)
            model_file.write(proto.SerializeToString())
        written = True
    finally:
        if not written and not existed:
            weights.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `target` only once it is whole."""
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _write_tensor(tensor: onnx.TensorProto, content: bytes, file: IO[bytes], location: str) -> None:
    if len(content) <= _LARGEST_INLINE:
        tensor.raw_data = content
        return
    file.write(bytes(-file.tell() % ALIGNMENT))
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": file.tell(), "length": len(content)}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(content)


def _current_arrays(loaded: Loaded, params: Mapping[str, Any]) -> list[np.ndarray]:
    arrays = list(loaded.skeleton.arrays)
    for slot, name in loaded.slots.items():
        if name in params:
            if (array := concrete(params[name])) is None:
                raise InvalidInput(
                    "a model cannot be saved inside jit or vmap: its weights are abstract there"
                )
            arrays[slot] = array.astype(arrays[slot].dtype, copy=False)
    return arrays


def _content(array: np.ndarray) -> bytes:
    return ir.Tensor(array).tobytes()
