"""Writes a model back to ONNX with its current weights."""

import contextlib
import errno
import hashlib
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import IO

import jax
import numpy as np
import onnx

from onnx2jax.core import Array
from onnx2jax.core.dtypes import bits_of_type
from onnx2jax.core.placement import ALIGNMENT
from onnx2jax.core.values import concrete
from onnx2jax.errors import InvalidInput, Unsupported, listed
from onnx2jax.files import Loaded
from onnx2jax.files.skeleton import Skeleton, make_stub, mark_trained

STREAM_KEY = "onnx2jax.stream"  # in the metadata of a saved step
PROTOBUF_LIMIT = 2**31 - 2**24  # with room for the tensors' own headers
_LARGEST_INLINE = 1024  # ONNX Runtime wants shapes and scales in the graph itself
_NAME_KEPT = 24  # characters


def refilled(loaded: Loaded, params: Mapping[str, np.ndarray], marked: Container[str] = ()) -> Skeleton:
    """The file with these values. Those `marked` say that they are weights, since they do not look it."""
    proto, stubs = loaded.skeleton.with_stubs()
    arrays = list(loaded.skeleton.arrays)
    for tensor, slot in stubs:
        make_stub(tensor, slot)
        if (name := loaded.slots.get(slot, "")) in params:
            arrays[slot] = params[name]
            mark_trained(tensor, name in marked)
    slotless = params.keys() - loaded.slots.values()
    if lost := [name for name in sorted(slotless) if not np.array_equal(params[name], loaded.tensors[name])]:
        raise Unsupported(f"the file holds {listed(lost)} as a plain attribute, which cannot take new values")
    return Skeleton(proto, arrays)


def write(skeleton: Skeleton, path: str | os.PathLike[str]) -> None:
    """Renaming the model file into place is the one step that changes what a reader sees."""
    target = Path(path)
    # Else the error for a folder would come only after all is written.
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Give a file to save to, not a folder", str(target))
    if not target.parent.exists():
        raise FileNotFoundError(errno.ENOENT, "The folder to save into does not exist", str(target.parent))
    with _naming(target):
        _write(skeleton, target)


def _write(skeleton: Skeleton, target: Path) -> None:
    arrays = skeleton.arrays
    ours = _weights_files(target)
    try:
        with replacing(target) as file:
            if skeleton.proto.ByteSize() + sum(array.nbytes for array in arrays) <= PROTOBUF_LIMIT:
                proto = inline(skeleton)
            else:
                # Named by content, so the file that the old model needs is never changed.
                weights = target.with_name(f"{target.name}.{_digest(arrays)}.data")
                ours |= set() if weights.exists() else {weights}
                proto = _external(skeleton, weights)
            file.write(proto.SerializeToString())
    finally:
        # An interruption can come at any line, so the file itself says which model is in place.
        with contextlib.suppress(OSError):
            for unused in ours - _weights_files(target):
                unused.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `target` only once it is whole."""
    # Only the start of the name, so that this one fits wherever the target's does.
    partial = target.with_name(f".{target.name[:_NAME_KEPT]}.{secrets.token_hex(4)}.partial")
    with _naming(target):
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file() and not target.is_symlink():
                shutil.copymode(target, partial)
            os.replace(partial, target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def _naming(target: Path) -> Iterator[None]:
    """An error names the user's path, not a file of ours and not nothing. Its number gives it its class."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(target)) from None


def _weights_files(target: Path) -> set[Path]:
    """The files that an earlier `save` wrote beside `target`, and that `target` refers to."""
    if not target.is_file() or not target.stat().st_size:
        return set()
    pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{12}\.data")
    beside = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
    if not beside:
        return set()
    with target.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return {path for path in beside if content.find(os.fsencode(path.name)) >= 0}


def _digest(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(_content(array))
    return digest.hexdigest()[:12]


def inline(skeleton: Skeleton) -> onnx.ModelProto:
    proto, stubs = skeleton.with_stubs()
    for tensor, slot in stubs:
        tensor.raw_data = _content(skeleton.arrays[slot])
    return proto


def _external(skeleton: Skeleton, weights: Path) -> onnx.ModelProto:
    """Writes the large tensors to `weights`, and returns the model that refers to them."""
    proto, stubs = skeleton.with_stubs()
    with replacing(weights) as file:
        for tensor, slot in stubs:
            _write_tensor(tensor, _content(skeleton.arrays[slot]), file, weights.name)
    return proto


def _write_tensor(tensor: onnx.TensorProto, content: bytes, file: IO[bytes], location: str) -> None:
    if len(content) <= _LARGEST_INLINE:
        tensor.raw_data = content
        return
    file.write(bytes(-file.tell() % ALIGNMENT))
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": file.tell(), "length": len(content)}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(content)


def on_host(param: Array) -> np.ndarray:
    on_devices = None if isinstance(param, np.ndarray | jax.core.Tracer) else param
    if on_devices is not None and not (on_devices.is_fully_addressable or on_devices.is_fully_replicated):
        raise InvalidInput(
            "the weights are split across processes. Gather them first, with "
            "jax.experimental.multihost_utils.process_allgather(model, tiled=True)."
        )
    if (array := concrete(param)) is None:
        raise InvalidInput("a model cannot be saved inside jit or vmap: its weights are abstract there")
    return array


def _content(array: np.ndarray) -> bytes:
    return array.tobytes() if bits_of_type(array.dtype) >= 8 else onnx.numpy_helper.from_array(array).raw_data
