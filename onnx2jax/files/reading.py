"""Reads a model's bytes, and says what they are when they are not ONNX."""

import contextlib
import io
import os
import re
from pathlib import Path
from typing import IO, BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnx2jax import limits
from onnx2jax.errors import InvalidInput, InvalidModel, ModelNotFound
from onnx2jax.files.hub import Downloaded, address_meant, hub_file
from onnx2jax.files.lifting import Lifted, lift_weights

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto

HEAD = 512
_PROTOBUF_LIMIT = 2**31
_EXPORT = "Export the model to ONNX first."
PICTURE = (
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|P[1-6]\s+[#\d]"
    rb"|.{4}(ftyp(avif|heic|mif1)|jP  )"
)
_AN_INPUT = "Give the .onnx file first, and its inputs after it."
_MAGIC = {
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Unpack it, or export the model to ONNX.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"BZh": "is compressed with bzip2. Unpack it first.",
    rb"\xfd7zXZ": "is compressed with xz. Unpack it first.",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first.",
    rb"GGUF": f"is a GGUF file. {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 file, such as a Keras model. {_EXPORT}",
    rb"\x93NUMPY": f"is a NumPy array, not a model. {_AN_INPUT}",
    PICTURE: f"is a picture, not a model. {_AN_INPUT}",
    rb"RIFF.{4}WAVE|fLaC|OggS": f"is a sound file, not a model. {_AN_INPUT}",
    rb"\x80[\x02-\x05]": f"is a Python pickle, such as a PyTorch checkpoint. {_EXPORT}",
    rb".{4}ORTM": "is in ONNX Runtime's own .ort format. Use the .onnx file that it was converted from.",
    rb".{4}TFL3": f"is a TensorFlow Lite model. {_EXPORT}",
    rb'.{7}\0\{"': f"is a safetensors file, which has weights and no graph. {_EXPORT}",
    rb".{257}ustar": "is a tar archive. Unpack it first.",
}


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Lifted, Path | Downloaded | None]:
    """A proto that we may change, the weights lifted out of it, and where its external data lies."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        if not proto.HasField("graph"):
            raise InvalidModel("the model is empty: it has no graph")
        return proto, {}, None
    if isinstance(source, bytes | bytearray | memoryview):
        return *_parse(io.BytesIO(bytes(source)), "the data"), None
    if isinstance(source, str | os.PathLike):
        if remote := hub_file(Path(source)):
            downloaded = remote.download()
            return *_read_path(downloaded.local), downloaded
        return *_read_path(Path(source)), Path(source)
    if hasattr(source, "read"):
        name = getattr(source, "name", None)
        beside = Path(name) if isinstance(name, str | os.PathLike) and os.path.isfile(name) else None
        return *_parse(io.BytesIO(_read_stream(source)), repr(str(beside)) if beside else "the file"), beside
    raise InvalidInput(f"a model is a path, bytes, an open file or a ModelProto, not {type(source).__name__}")


def failed_download(head: bytes) -> str | None:
    """What a file's first bytes are, if they are what a download leaves in place of the content."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the content. Run `git lfs pull`, or download the file itself."
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        return "is an HTML page. Download from the raw link (on Hugging Face: /resolve/, not /blob/)."
    if text.startswith((b"<?xml ", b'{"error"', b"entry not found", b"404: not found", b"invalid username")):
        return f"is a server's error message, {head[:120].decode(errors='replace')!r}. Download it again."
    return None


def _read_path(path: Path) -> tuple[onnx.ModelProto, Lifted]:
    name = repr(str(path))
    try:
        if path.is_dir():
            inside = sorted(child.name for child in path.glob("*.onnx"))
            raise InvalidModel(f"{name} is a folder; give a file in it" + (f": {inside}" if inside else ""))
        with path.open("rb") as file:
            return _parse(file if file.seekable() else io.BytesIO(file.read()), name)
    except FileNotFoundError:
        hint = ". Download it first" if path.parts[0] in ("http:", "https:") else ""
        if address := address_meant(path):
            hint = f". For a model on Hugging Face, give {address!r}"
        raise ModelNotFound(f"there is no file {name}{hint}") from None
    except (OSError, ValueError) as error:
        raise InvalidModel(f"cannot read {name}: {error}") from None


def _read_stream(stream: IO[bytes]) -> bytes:
    try:
        if not isinstance(stream.read(0), str):
            return stream.read()
    except (OSError, ValueError) as error:
        raise InvalidModel(f"cannot read the open file: {error}") from None
    raise InvalidInput("the file is open in text mode; open it with 'rb'")


def _parse(file: BinaryIO, name: str) -> tuple[onnx.ModelProto, Lifted]:
    head, size, complaint = file.read(HEAD), file.seek(0, io.SEEK_END), ""
    if size < _PROTOBUF_LIMIT:
        rest, lifted = lift_weights(file)
        try:
            proto = onnx.ModelProto.FromString(rest)
            if proto.HasField("graph"):
                return proto, lifted
        except DecodeError as error:
            complaint = str(error)
        if value := _stored_value(file):
            raise InvalidModel(f"{name} is an ONNX {value}, not a model. {_AN_INPUT}")
    raise InvalidModel(f"{name} {_diagnose(head, size, complaint)}")


def _stored_value(file: BinaryIO) -> str | None:
    """What a file of ONNX test data holds. A tensor starts with the same byte as a model."""
    file.seek(0)
    content = file.read()
    for kind, proto in (("tensor", onnx.TensorProto()), ("sequence or optional value", onnx.SequenceProto())):
        with contextlib.suppress(DecodeError):
            proto.ParseFromString(content)
            proto.DiscardUnknownFields()
            has_type = proto.HasField("data_type" if kind == "tensor" else "elem_type")
            if has_type and proto.ByteSize() == len(content):
                return kind
    return None


def _diagnose(head: bytes, size: int, complaint: str) -> str:
    if not size:
        return "is empty. Download it again."
    if download := failed_download(head):
        return download
    if known := next((text for magic, text in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None):
        return known
    if "depth" in complaint.lower():
        return f"is past the limit on subgraph nesting, which is {limits.SUBGRAPH_DEPTH}."
    if not any(head):
        return "starts with zeros, as a download that never finished does. Download it again."
    if head[0] == 0x08:  # the tag of ir_version, with which every exporter begins
        if size >= _PROTOBUF_LIMIT:
            return "is over protobuf's limit of 2 GB. Export it again with external data."
        return f"starts as ONNX, but is truncated or damaged ({size:,} bytes). Download it again."
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        start = head[:60].decode(errors="replace")
        return f"is text, not an ONNX model. It starts with {start!r}. {_AN_INPUT}"
    return (
        "is not an ONNX model, or is damaged. If it holds a model's weights, give the .onnx file beside it."
    )
