"""The files and values that a command line gives as a model's inputs."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnx2jax.api.model import Model
from onnx2jax.cli.audio import Recording
from onnx2jax.core import Spec
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.files.reading import HEAD, failed_download


def find_inputs(model: Model, entries: Sequence[str]) -> dict[str, object]:
    """By input: a value, the `Path` of an .npy file, or a `Recording`. Unnamed files go in order."""
    specs = model.inputs
    found: dict[str, object] = {}
    unnamed: list[object] = []
    for name, source in (pair for entry in entries for pair in _sources(entry, specs)):
        if name is None:
            unnamed.append(source)
        elif name in found:
            raise InvalidInput(f"the input {name!r} is given twice")
        else:
            found[name] = source
    free = [name for name in specs if name not in found]
    if len(unnamed) > len(free):
        raise InvalidInput(f"too many inputs are given; the model takes {listed(specs)}")
    found |= dict(zip(free, unnamed, strict=False))
    for source in found.values():
        if isinstance(source, Recording):
            source.require_rate(model.metadata)
    return found


def whole(source: object, spec: Spec | None) -> object:
    """All of what `find_inputs` found, in memory."""
    if isinstance(source, Recording):
        return source.whole(spec or Spec(None, None))
    return np.array(mapped(source)) if isinstance(source, Path) else source


def read_inputs(model: Model, entries: Sequence[str]) -> dict[str, object]:
    sources = find_inputs(model, entries)
    return {name: whole(source, model.inputs.get(name)) for name, source in sources.items()}


def mapped(path: Path) -> np.ndarray:
    with _reading(path):
        return np.load(path, mmap_mode="r")


def _sources(entry: str, specs: Mapping[str, Spec]) -> list[tuple[str | None, object]]:
    """What one argument gives, each with its input's name if it has one."""
    name, text = _split(entry, specs)
    if name is not None and not _is_path(text):
        return [(name, _literal(text))]
    content = _open(Path(text))
    if not isinstance(content, dict):
        return [(name, content)]
    if name is None:
        in_order = list(content) == [f"arr_{index}" for index in range(len(content))]  # np.savez(file, a, b)
        return [(None if in_order else key, array) for key, array in content.items()]
    if name not in content and len(content) != 1:
        raise InvalidInput(f"{text!r} has no array {name!r}; it holds {listed(content)}")
    return [(name, content[name] if name in content else content.popitem()[1])]


def _split(entry: str, names: Mapping[str, Spec]) -> tuple[str | None, str]:
    """Both names and paths may hold '='."""
    name = max((name for name in names if entry.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in entry and not _is_path(entry, by_suffix=False):
        name = entry.partition("=")[0]
    return (None, entry) if name is None else (name, entry[len(name) + 1 :])


def _is_path(text: str, *, by_suffix: bool = True) -> bool:
    looks_like_one = by_suffix and text.lower().endswith((".npy", ".npz", ".wav"))
    return looks_like_one or os.path.exists(os.path.expanduser(text))


def _literal(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise InvalidInput(f'{text!r} is neither a file nor a JSON value such as 3, [1,2] or ["a"]') from None


def _open(path: Path) -> Path | dict[str, np.ndarray] | Recording:
    """By content, since a file's name can mislead."""
    path = Path(os.path.expanduser(path))  # a shell leaves the ~ of x=~/file
    with _reading(path):
        with path.open("rb") as file:
            head = file.read(HEAD)
        if problem := failed_download(head) if head else "is empty":
            raise InvalidInput(f"{str(path)!r} {problem}")
        if head.startswith(b"PK"):
            with np.load(path) as archive:
                return dict(archive)
        return path if head.startswith(b"\x93NUMPY") else Recording(path)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "is truncated or damaged"
        if "object" in str(error).lower():
            cause = "holds pickled Python objects, which are not read; save text with dtype=str"
        raise InvalidInput(f"{str(path)!r} {cause} ({error})") from None
