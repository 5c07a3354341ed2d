"""Holds a stream's output on disk until its length is known, so that memory stays flat."""

import math
from collections.abc import Iterator
from typing import IO

import numpy as np
import soundfile

from onnx2jax.errors import InvalidInput

_BLOCK_BYTES = 2**22
_LARGEST_WAV = 2**32 - 2**16
_MOST_CHANNELS = 64


class Spool:
    """Frames along `axis`, kept in `file` one after another."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], axis: int, dtype: np.dtype) -> None:
        self._file, self._axis, self.dtype = file, axis, dtype
        self._frame, self.frames = (*shape[:axis], *shape[axis + 1 :]), 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._frame[: self._axis], self.frames, *self._frame[self._axis :])

    def append(self, piece: np.ndarray) -> None:
        self._file.write(np.moveaxis(piece, self._axis, 0).astype(self.dtype).tobytes())
        self.frames += piece.shape[self._axis]

    def write_npy(self, target: IO[bytes]) -> None:
        """Each index of the axes before time has a run of its own in the file, filled block by block."""
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(target, header)
        runs, inner = math.prod(self._frame[: self._axis]), math.prod(self._frame[self._axis :])
        origin, done = target.tell(), 0
        for block in self._blocks():
            for index, run in enumerate(block.reshape(len(block), runs, inner).swapaxes(0, 1)):
                target.seek(origin + (index * self.frames + done) * inner * self.dtype.itemsize)
                target.write(run.tobytes())
            done += len(block)

    def require_sound(self) -> None:
        is_sound = self.dtype.kind == "f" or self.dtype == np.int16
        wide = [size for size in self._frame if size != 1]
        if not is_sound or len(wide) > 1 or not 0 < math.prod(wide) <= _MOST_CHANNELS:
            frames = f"{self.dtype}{list(self._frame)}"
            raise InvalidInput(f"the output's frames are {frames}, which is not sound; write a .npy file")

    def write_wav(self, target: IO[bytes], rate: int) -> None:
        """Floats stay floats, so nothing is clipped."""
        channels = math.prod(self._frame)
        subtype, dtype = ("PCM_16", np.int16) if self.dtype == np.int16 else ("FLOAT", np.float32)
        kind = "WAV" if 4 * self.frames * channels < _LARGEST_WAV else "RF64"
        try:
            with soundfile.SoundFile(
                target.fileno(), "w", rate, channels, subtype, format=kind, closefd=False
            ) as wav:
                for block in self._blocks():
                    wav.write(block.reshape(len(block), channels).astype(dtype))
        except soundfile.SoundFileError as error:
            raise OSError(str(error)) from None

    def _blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        size = math.prod(self._frame) * self.dtype.itemsize
        while content := self._file.read(max(_BLOCK_BYTES // max(size, 1), 1) * size):
            yield np.frombuffer(content, self.dtype).reshape(-1, *self._frame)
