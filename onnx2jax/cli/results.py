"""A model's outputs as NumPy arrays, and the files that hold them."""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from onnx2jax.cli.spool import Spool
from onnx2jax.core import Spec
from onnx2jax.core.dtypes import is_float
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.files.saving import replacing

T = TypeVar("T")
_LONGEST_KEY = 2**16 - 1 - len(".npy")  # bytes, by the zip format
# A parent folder, a backslash, a control character, or the colon of a drive. TensorFlow's `y:0` is no path.
_PATH_SYNTAX = re.compile(r"(?<![^/])\.\.(?=/)|[\\\x00-\x1f\x7f]|(?<=^[A-Za-z]):(?!\d+\Z)")


def as_arrays(name: str, value: object, spec: Spec | None = None) -> dict[str, np.ndarray]:
    """A sequence becomes `name.0`, `name.1`, ...; ZipMap's dicts a matrix, labelled by `name.keys`."""
    if value is None:
        return {}
    if not isinstance(value, list | tuple):
        return {name: portable(value, spec)}
    if value and isinstance(value[0], dict):
        rows = np.array([list(row.values()) for row in value], np.float32)
        return {name: rows, f"{name}.keys": np.array(list(value[0]))}
    items = (as_arrays(f"{name}.{index}", item, spec) for index, item in enumerate(value))
    return {key: x for arrays in items for key, x in arrays.items()}


def by_distinct_name(arrays: Mapping[tuple[str, str], T]) -> dict[str, T]:
    """From the name of an array's output and its own. If two collide, a whole output keeps the name."""
    names = _numbered([name for _, name in arrays], [output for output, _ in arrays])
    return dict(zip(names, arrays.values(), strict=True))


def npz_keys(names: Sequence[str]) -> dict[str, str]:
    """The key under which `np.load` finds each name. No key leads out of a folder when it is unzipped."""
    keys = [_PATH_SYNTAX.sub("_", name.lstrip("/")) for name in names]
    return dict(zip(names, _numbered(keys, names), strict=True))


def _numbered(wanted: Sequence[str], owners: Sequence[str]) -> list[str]:
    """Of keys that collide, one that is its owner's name stays, and the others get numbers."""
    keys, reserved, taken = list(wanted), set(wanted), set()
    for index in sorted(range(len(keys)), key=lambda index: owners[index] != keys[index]):
        key = keys[index]
        is_shadowed = key.endswith(".npy") and key.removesuffix(".npy") in reserved  # np.load tries both
        if key in taken or is_shadowed:
            numbered = (f"{key}#{number}" for number in itertools.count(2))
            keys[index] = next(new for new in numbered if reserved.isdisjoint([new, f"{new}.npy"]))
        taken.add(keys[index])
        reserved.add(keys[index])
    return keys


def saved_keys(target: Path | None, names: Sequence[str]) -> dict[str, str]:
    """Where `save` puts each name; nothing unless the target is an .npz file."""
    return npz_keys(names) if target is not None and target.suffix.lower() == ".npz" else {}


def key_lines(keys: Mapping[str, str]) -> list[str]:
    return [f"  {name!r} is saved as {key!r}" for name, key in keys.items() if key != name]


def portable(value: object, spec: Spec | None = None) -> np.ndarray:
    """In the declared type, or in one that `np.load` reads without pickle or ml_dtypes."""
    array = np.asarray(value)
    if array.dtype.kind in "OT":
        return np.array(array.tolist(), str).reshape(array.shape)
    if spec is not None and spec.dtype is not None and array.dtype.kind == spec.dtype.kind in "iu":
        return array.astype(np.promote_types(array.dtype, spec.dtype))
    if array.dtype.isbuiltin == 2:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array


def require_file(target: Path) -> None:
    with writing(target), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        target.lstat()  # a name that is too long fails here, before the work
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise InvalidInput(f"cannot write {str(target)!r}: it must be a file in a folder that exists")


def require_target(target: Path | None, outputs: Sequence[str], *single: str) -> None:
    """Checked before the work starts. `single` lists the suffixes of files that hold one array."""
    if target is None:
        return
    require_file(target)
    if target.suffix.lower() not in (".npz", *single):
        raise InvalidInput(f"the output file must end in {listed(['.npz', *single])}, unlike {str(target)!r}")
    if target.suffix.lower() in single and len(outputs) != 1:
        raise InvalidInput(f"{str(target)!r} can hold one array, not {listed(outputs)}; use .npz or --tensor")
    for name, key in saved_keys(target, outputs).items():
        if len(key.encode()) > _LONGEST_KEY:
            raise InvalidInput(
                f"the name of the output {name[:40]!r}... is too long for an .npz file, which allows "
                f"{_LONGEST_KEY:,} bytes. Shorten it in the model, or save that output alone as .npy"
            )


def save(target: Path, arrays: Mapping[str, np.ndarray | Spool], rate: int | None = None) -> None:
    """The file appears whole or not at all. With a sample rate it is a WAV file."""
    require_target(target, list(arrays), ".npy", ".wav")
    first = next(iter(arrays.values()), None)
    with replacing(target) as file:
        if rate and isinstance(first, Spool):
            first.write_wav(file, rate)
        elif first is not None and target.suffix.lower() == ".npy":
            _write_npy(file, first)
        else:
            _write_npz(file, arrays, target.parent)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """A failure of the disk is reported as one to write the user's file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {str(target)!r}: {error.strerror or error}") from None


def _write_npy(file: IO[bytes], array: np.ndarray | Spool) -> None:
    if isinstance(array, Spool):
        array.write_npy(file)
    else:
        np.lib.format.write_array(file, array)


def _write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray | Spool], folder: Path) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, key in npz_keys(list(arrays)).items():
            with (
                tempfile.TemporaryFile(dir=folder) as staged,  # a spool seeks, which a member of a zip cannot
                archive.open(f"{key}.npy", "w", force_zip64=True) as member,
            ):
                _write_npy(staged, arrays[name])
                staged.seek(0)
                shutil.copyfileobj(staged, member)
