"""ONNX's own test data: `.pb` files that hold one value each, and folders of them."""

import re
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx2jax.core import Spec
from onnx2jax.errors import Error, InvalidInput, listed
from onnx2jax.files.external import ExternalData
from onnx2jax.files.tensors import decode

_Proto = onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto | onnx.MapProto
_TYPES: dict[str, type[_Proto]] = {
    "tensor": onnx.TensorProto,
    "sequence": onnx.SequenceProto,
    "optional": onnx.OptionalProto,
    "map": onnx.MapProto,
}


def read_proto(path: Path, spec: Spec) -> object:
    """A file does not say which kind of value it holds, so the model's declaration does."""
    proto = _parse(path, _kind(spec))
    try:
        match proto:
            case onnx.TensorProto():
                return decode(proto, ExternalData(path))
            case onnx.SequenceProto():
                return numpy_helper.to_list(proto)
            case onnx.OptionalProto():
                return numpy_helper.to_optional(proto)
            case onnx.MapProto():
                return numpy_helper.to_dict(proto)
    except (Error, ValueError, TypeError, LookupError, onnx.checker.ValidationError) as error:
        raise InvalidInput(f"{str(path)!r} is damaged: {error}") from None
    raise InvalidInput(
        f"{str(path)!r} is truncated, or is not the ONNX {_kind(spec)} that the model declares"
    )


def stored_name(path: Path, specs: Mapping[str, Spec]) -> str | None:
    """The name that the file gives its value, if that is one of `specs`."""
    for kind in dict.fromkeys(map(_kind, specs.values())):
        proto = _parse(path, kind)
        if proto is not None and proto.name in specs:
            return proto.name
    return None


def read_folder(folder: Path, side: str, specs: Mapping[str, Spec]) -> dict[str, object]:
    """Each `input_N.pb` or `output_N.pb`, under the name that it stores, or else the Nth of `specs`."""
    matches = (re.fullmatch(r"(input|output)_(\d+)\.pb", path.name) for path in sorted(folder.iterdir()))
    files = [match for match in matches if match]
    if not files:
        inner = sorted(str(path) for path in folder.glob("test_data_set_*"))
        hint = f"; give one of {listed(inner)}" if inner else ""
        raise InvalidInput(f"the folder {str(folder)!r} holds no input_0.pb or output_0.pb{hint}")
    values, by_position = {}, dict(enumerate(specs))
    for path, position in ((folder / match[0], int(match[2])) for match in files if match[1] == side):
        name = stored_name(path, specs) or by_position.get(position)
        if name is None or name in values:
            raise InvalidInput(f"{str(path)!r} is one {side} too many; the model has {listed(specs)}")
        values[name] = read_proto(path, specs[name])
    return values


def _kind(spec: Spec) -> str:
    return spec.containers[0] if spec.containers else "tensor"


def _parse(path: Path, kind: str) -> _Proto | None:
    """None for a message of another type, which protobuf would parse as one with unknown fields."""
    try:
        proto = _TYPES[kind].FromString(path.read_bytes())
    except DecodeError:
        return None
    size = proto.ByteSize()
    proto.DiscardUnknownFields()
    return proto if proto.ByteSize() == size else None
