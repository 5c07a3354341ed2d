"""The files and values that a command line gives as a model's inputs."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from onnx2jax.api.model import Model, program_of
from onnx2jax.cli import protos
from onnx2jax.cli.audio import Recording
from onnx2jax.cli.literals import as_tensor, parse_json
from onnx2jax.cli.options import Given
from onnx2jax.cli.pictures import read_picture
from onnx2jax.cli.results import npz_keys
from onnx2jax.cli.tables import Table
from onnx2jax.core import Spec
from onnx2jax.core.names import did_you_mean
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.files.reading import HEAD, PICTURE, failed_download

_Found = list[tuple[str | None, object]]
"""Sources, each with its input's name if it has one. A function reads its source once the name is known."""

_TABLES = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SUFFIXES = (".npy", ".npz", ".wav", ".pb", ".json", ".png", ".jpg", ".jpeg", *_TABLES)


def find_inputs(model: Model, given: Given) -> dict[str, object]:
    """By input: a value, the `Path` of an .npy file, or a `Recording`. Unnamed files go in order."""
    reader = _Reader(model, given)
    found: dict[str, object] = {}
    unnamed: list[object] = []
    for name, source in (pair for entry in given.entries for pair in reader.sources(entry)):
        if name is None:
            unnamed.append(source)
        elif name in found:
            raise InvalidInput(f"the input {name!r} is given twice")
        else:
            found[name] = source
    free = [name for name in model.inputs if name not in found]
    if len(unnamed) > len(free):
        raise InvalidInput(f"too many inputs are given; the model takes {listed(model.inputs)}")
    found |= dict(zip(free, unnamed, strict=False))
    for source in found.values():
        if isinstance(source, Recording):
            source.require_rate(model.metadata)
    if unknown := [name for name in found if name not in reader.specs]:
        hint = did_you_mean(unknown, reader.specs)
        raise InvalidInput(f"the model has no input {listed(unknown)}; it takes {listed(model.inputs)}{hint}")
    return {name: reader.for_input(name, source) for name, source in found.items()}


def whole(source: object, spec: Spec | None) -> object:
    """All of what `find_inputs` found, in memory."""
    if isinstance(source, Recording):
        return source.whole(spec or Spec(None, None))
    return np.array(mapped(source)) if isinstance(source, Path) else source


def read_inputs(model: Model, given: Given) -> dict[str, object]:
    sources = find_inputs(model, given)
    return {name: whole(source, model.inputs.get(name)) for name, source in sources.items()}


def stored_outputs(model: Model, given: Given) -> dict[str, object]:
    """Those in the folder of test data, if one is given."""
    for folder in _folders(given):
        with _reading(folder):
            return protos.read_folder(folder, "output", model.outputs)
    return {}


def mapped(path: Path) -> np.ndarray:
    with _reading(path):
        return np.load(path, mmap_mode="r")


class _Reader:
    def __init__(self, model: Model, given: Given) -> None:
        self._model, self._given = model, given
        self.specs = {**model.inputs, **program_of(model).optional_inputs}
        if len(folders := _folders(given)) > 1:
            raise InvalidInput(f"give one folder of test data at a time, not {listed(map(str, folders))}")

    def sources(self, entry: str) -> _Found:
        """What one argument gives."""
        name, text = _split(entry, self.specs)
        if name is not None and not _is_path(text):
            return [(name, _literal(text))]
        path = Path(os.path.expanduser(text))  # a shell leaves the ~ of x=~/file
        with _reading(path):
            return self._folder(name, path) if path.is_dir() else self._file(name, path)

    def for_input(self, name: str, source: object) -> object:
        """A source, as far as its reading depends on the input that takes it."""
        if callable(source):
            return source(name)
        if isinstance(source, list | dict | int | float | str) and not self.specs[name].containers:
            return as_tensor(name, source, self.specs[name])
        declared = program_of(self._model).loaded.skeleton.proto.graph.input
        key_type = next((x.type.map_type.key_type for x in declared if x.name == name), None)
        if isinstance(source, dict) and key_type and key_type != onnx.TensorProto.STRING:
            try:
                return {int(key): item for key, item in source.items()}  # JSON has only text for keys
            except ValueError:
                raise InvalidInput(f"the keys of {name!r} must be integers, not {listed(source)}") from None
        return source

    def _folder(self, name: str | None, path: Path) -> _Found:
        if name is not None:
            raise InvalidInput(f"{str(path)!r} is a folder. Give it without a name, or give a file in it")
        return list(protos.read_folder(path, "input", self.specs).items())

    def _file(self, name: str | None, path: Path) -> _Found:
        """Arrays, pictures and sound are known by their content, and the rest by their suffix."""
        with path.open("rb") as file:
            head, suffix = file.read(HEAD), path.suffix.lower()
        if problem := failed_download(head) if head else "is empty":
            raise InvalidInput(f"{str(path)!r} {problem}")
        if suffix in _WORKBOOKS:
            raise InvalidInput(f"{str(path)!r} is a spreadsheet's own file. Save it as 'CSV UTF-8'")
        if head.startswith(b"\x93NUMPY"):
            return [(name, path)]
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return self._archive(name, path)
        if suffix == ".pb":
            name = name or protos.stored_name(path, self.specs)
            return [(name, lambda own: protos.read_proto(path, self.specs[own]))]
        if suffix == ".json":
            return self._json(name, path)
        if suffix in _TABLES:
            table = Table(path, self._given.decimal)
            columns = table.named_columns(self._model.inputs) if name is None else {}
            return list(columns.items()) or [(name, lambda own: table.matrix(own, self.specs[own]))]
        if re.match(PICTURE, head, re.DOTALL):
            pixels, metadata = self._given.pixels, self._model.metadata
            return [(name, lambda own: read_picture(path, self.specs[own], pixels, metadata))]
        return [(name, Recording(path))]

    def _archive(self, name: str | None, path: Path) -> _Found:
        with np.load(path) as archive:
            arrays = dict(archive)
        if others := [key for key, x in arrays.items() if not isinstance(x, np.ndarray)]:
            raise InvalidInput(f"{str(path)!r} is a zip archive of {listed(others, 3)}, not an .npz file")
        if name is None and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]:
            return [(None, array) for array in arrays.values()]  # np.savez(file, a, b)
        renamed = {key: own for own, key in npz_keys(list(self.specs)).items() if own not in arrays}
        return _by_name(name, path, {renamed.get(key, key): array for key, array in arrays.items()})

    def _json(self, name: str | None, path: Path) -> _Found:
        try:
            value = parse_json(path.read_bytes(), repr(str(path)))
        except ValueError as error:
            raise InvalidInput(f"{str(path)!r} is not valid JSON: {error}") from None
        wanted = self._model.inputs.values() if name not in self.specs else [self.specs[name or ""]]
        takes_a_map = any(spec.containers[:1] == ("map",) for spec in wanted)
        if not isinstance(value, dict) or (takes_a_map and self.specs.keys().isdisjoint(value)):
            return [(name, value)]
        return _by_name(name, path, value)


def _by_name(name: str | None, path: Path, values: Mapping[str, object]) -> _Found:
    """All of a file's values, or the one for the input `name`."""
    if name is None:
        return list(values.items())
    if name not in values and len(values) != 1:
        raise InvalidInput(f"{str(path)!r} has no array {name!r}; it holds {listed(values)}")
    return [(name, values[name] if name in values else next(iter(values.values())))]


def _folders(given: Given) -> list[Path]:
    return [Path(path) for path in map(os.path.expanduser, given.entries) if os.path.isdir(path)]


def _split(entry: str, names: Mapping[str, Spec]) -> tuple[str | None, str]:
    """Both names and paths may hold '='."""
    name = max((name for name in names if entry.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in entry and not _is_path(entry, by_suffix=False):
        name = entry.partition("=")[0]
    return (None, entry) if name is None else (name, entry[len(name) + 1 :])


def _is_path(text: str, *, by_suffix: bool = True) -> bool:
    looks_like_one = by_suffix and text.lower().endswith(_SUFFIXES)
    return looks_like_one or os.path.exists(os.path.expanduser(text))


def _literal(text: str) -> object:
    try:
        return parse_json(text, "the value of an input")
    except ValueError:
        raise InvalidInput(f'{text!r} is neither a file nor a JSON value such as 3, [1,2] or ["a"]') from None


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
