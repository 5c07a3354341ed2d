"""Sound files as a model's input."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from onnx2jax.cli.terminal import note
from onnx2jax.core import Spec
from onnx2jax.errors import InvalidInput

_UNKNOWN_SIZE = 2**31 - 2**16  # from here up: what recorders declare when they write to a pipe


class Recording:
    def __init__(self, path: Path) -> None:
        self.path, self._name = path, repr(str(path))
        try:
            info = soundfile.info(path)
        except (soundfile.SoundFileError, TypeError) as error:
            reason = getattr(error, "error_string", error)
            raise InvalidInput(
                f"{self._name} is not a .npy, .npz, picture or readable WAV file, and its name does not end "
                f"in .pb, .json or .csv. As sound: {reason}"
            ) from None
        self.frames, self.channels, self.rate = int(info.frames), int(info.channels), int(info.samplerate)
        if not self.frames:
            raise InvalidInput(f"{self._name} holds no samples, or its recorder never finished its header")
        sizes = re.search(r"data : (\d+) \(should be (\d+)\)", info.extra_info)
        if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
            note(f"warning: {self._name} is truncated; the {self.frames:,} frames that it has are used")

    def whole(self, spec: Spec) -> np.ndarray:
        """Time goes along the last symbolic axis or, with none, the longest."""
        shape = spec.shape or (None,)
        symbolic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        longest = max(range(len(shape)), key=lambda axis: size if isinstance(size := shape[axis], int) else 0)
        is_batch = symbolic == [0] and shape[longest] not in (1, 2, shape[0])  # as in [batch, 16000]
        axis = symbolic[-1] if symbolic and not is_batch else longest
        return np.concatenate(list(self.blocks(spec, axis, self.frames)), axis)

    def blocks(self, spec: Spec, axis: int, frames: int) -> Iterator[np.ndarray]:
        """In the shape of an input whose time axis is `axis`; floats run from -1 to 1."""
        others = [size if isinstance(size, int) else 1 for size in spec.shape or (None,)]
        del others[axis]
        channels = int(np.prod(others))
        if channels not in (1, self.channels):
            raise InvalidInput(f"{self._name} has {self.channels} channel(s), which do not fit {spec}")
        if channels != self.channels:
            note(f"note: the model takes one channel, so the {self.channels} of {self._name} are averaged")
        try:
            for block in soundfile.blocks(self.path, frames, dtype="float32", always_2d=True):
                samples = block if channels == self.channels else block.mean(1)
                if spec.dtype == np.int16:
                    samples = np.clip(np.rint(samples * 2**15), -(2**15), 2**15 - 1).astype(np.int16)
                yield np.moveaxis(samples.reshape(len(block), *others), 0, axis)
        except soundfile.SoundFileError as error:
            raise InvalidInput(f"{self._name} is damaged: {error}") from None

    def require_rate(self, metadata: dict[str, str]) -> None:
        """Some exporters record the rate that the model was trained at."""
        wanted = metadata.get("sample_rate", "")
        if wanted.isdecimal() and int(wanted) != self.rate:
            raise InvalidInput(
                f"{self._name} is at {self.rate} Hz, but the model takes {wanted} Hz; resample it"
            )
