"""A model's outputs as NumPy arrays, and the files that hold them."""

import contextlib
import itertools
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
_LONGEST_KEY = 16_000  # characters; a zip holds names of 65,535 bytes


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


def by_saved_name(arrays: Mapping[tuple[str, str], T]) -> dict[str, T]:
    """Arrays that go by the name of their output and their own, under keys with which `np.load` finds them.

    Of two that collide, a whole output keeps its name, and the other gets a number.
    """
    keys = [name.replace("\0", "\\x00")[:_LONGEST_KEY] for _, name in arrays]  # a zip ends a name at a NUL
    outputs, reserved, taken = [output for output, _ in arrays], set(keys), set()
    for index in sorted(range(len(keys)), key=lambda index: outputs[index] != keys[index]):
        key = keys[index]
        is_shadowed = key.endswith(".npy") and key.removesuffix(".npy") in reserved  # np.load tries both
        if key in taken or is_shadowed:
            numbered = (f"{key}#{number}" for number in itertools.count(2))
            keys[index] = next(new for new in numbered if reserved.isdisjoint([new, f"{new}.npy"]))
        taken.add(keys[index])
        reserved.add(keys[index])
    return dict(zip(keys, arrays.values(), strict=True))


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
    if target.is_dir() or not target.parent.is_dir():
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


def save(target: Path, arrays: Mapping[str, np.ndarray | Spool], rate: int | None = None) -> None:
    """The file appears whole or not at all. With a sample rate it is a WAV file."""
    require_target(target, list(arrays), ".npy", ".wav")
    first = next(iter(arrays.values()), None)
    with writing(target), replacing(target) as file:
        if rate and isinstance(first, Spool):
            first.write_wav(file, rate)
        elif first is not None and target.suffix.lower() == ".npy":
            _write_npy(file, first)
        else:
            _write_npz(file, arrays, target.parent)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """An error names the user's file, not a temporary one."""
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
        for name, array in arrays.items():
            with (
                tempfile.TemporaryFile(dir=folder) as staged,  # a spool seeks, which a member of a zip cannot
                archive.open(f"{name}.npy", "w", force_zip64=True) as member,
            ):
                _write_npy(staged, array)
                staged.seek(0)
                shutil.copyfileobj(staged, member)
