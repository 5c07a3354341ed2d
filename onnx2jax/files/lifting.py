"""Reads large weights from a model's file straight into arrays, and leaves protobuf the small rest.

Through protobuf each weight would be copied four times. This walks the wire format only as far as
`ModelProto.graph.initializer[i].raw_data`.
"""

import io
from collections.abc import Callable
from typing import BinaryIO, TypeAlias

import numpy as np

from onnx2jax.core.placement import aligned_empty

Lifted: TypeAlias = dict[int, np.ndarray]
"""The `raw_data` of some initializers of the main graph, by position."""

_SMALLEST = 2**15  # larger than any tensor that the skeleton keeps inline
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def lift_weights(file: BinaryIO) -> tuple[bytes, Lifted]:
    """The serialised model without those weights. A broken one comes back whole, for protobuf to refuse."""
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    lifter = _Lifter(file)
    try:
        return lifter.copy(end, _GRAPH, lifter.graph), lifter.lifted
    except ValueError:
        file.seek(0)
        return file.read(), {}


class _Lifter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._index = file, -1
        self.lifted: Lifted = {}

    def copy(self, end: int, number: int, rewrite: Callable[[int], bytes]) -> bytes:
        """The message up to `end`. `rewrite` reads each field `number`, given its size, and gives another."""
        file, parts = self._file, []
        while file.tell() < end:
            key = self._varint()
            kind = key & 7
            if kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES) or not key >> 3:
                raise ValueError("not a field")
            value = _FIXED_SIZES.get(kind) or self._varint()
            if file.tell() + (0 if kind == _VARINT else value) > end:
                raise ValueError("a field overruns its message")
            if kind == _DELIMITED:
                content = rewrite(value) if key >> 3 == number else file.read(value)
                parts += [_encoded(key), _encoded(len(content)), content]
            else:
                parts += [_encoded(key), _encoded(value) if kind == _VARINT else file.read(value)]
        return b"".join(parts)

    def graph(self, size: int) -> bytes:
        return self.copy(self._file.tell() + size, _INITIALIZER, self._tensor)

    def _tensor(self, size: int) -> bytes:
        self._index += 1
        if size < _SMALLEST:
            return self._file.read(size)
        return self.copy(self._file.tell() + size, _RAW_DATA, self._raw_data)

    def _raw_data(self, size: int) -> bytes:
        if size < _SMALLEST:
            self.lifted.pop(self._index, None)  # of a field given twice, the last counts
            return self._file.read(size)
        self.lifted[self._index] = content = aligned_empty((size,), np.dtype(np.uint8))
        if self._file.readinto(content.data) != size:  # type: ignore[attr-defined]
            raise ValueError("the file has shrunk")
        return b""

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = ord(self._file.read(1) or b"\x80")
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number does not end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
