"""Finds and maps a model's external data, never outside the model's own folder or hub cache."""

import mmap
import os
from pathlib import Path

import numpy as np
import onnx

from onnx2jax.core.placement import ALIGNMENT, aligned_empty
from onnx2jax.errors import InvalidModel
from onnx2jax.files.hub import Downloaded
from onnx2jax.files.reading import HEAD, failed_download


class ExternalData:
    def __init__(self, model: Path | Downloaded | None) -> None:
        self._from_hub = model if isinstance(model, Downloaded) else None
        path = model.local if isinstance(model, Downloaded) else model
        self._model = path and path.absolute()
        self._files: dict[str, tuple[Path, np.ndarray]] = {}

    def read(self, tensor: onnx.TensorProto, size: int) -> np.ndarray:
        """The tensor's `size` bytes: mapped where XLA can use them in place, otherwise read once."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or 0) or size
        except ValueError:
            offset = length = -1
        if offset < 0 or length != size:
            raise InvalidModel(f"tensor {tensor.name!r} needs {size:,} bytes, but its record is {fields}")
        if location not in self._files:
            self._files[location] = self._open(location)
        path, content = self._files[location]
        if offset + size > content.size:
            raise InvalidModel(
                f"the weights file {location!r} is truncated: it has {content.size:,} bytes, and tensor "
                f"{tensor.name!r} ends at {offset + size:,}. Download it again."
            )
        if offset % ALIGNMENT == 0:
            return content[offset : offset + size]
        # Copying from the map would leave its pages resident beside the copy.
        copy = aligned_empty((size,), np.dtype(np.uint8))
        with path.open("rb") as file:
            file.seek(offset)
            file.readinto(copy.data)
        return copy

    def _open(self, location: str) -> tuple[Path, np.ndarray]:
        try:
            path = self.locate(location)
            with path.open("rb") as file:
                head = file.read(HEAD)
                if problem := failed_download(head):
                    raise InvalidModel(f"the weights file {location!r} {problem}")
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if head else b""
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InvalidModel(f"cannot read the weights file {location!r}: {error}") from None
        return path, np.frombuffer(content, np.uint8)

    def locate(self, location: str) -> Path:
        """The file itself, with no link left in its path."""
        if self._model is None:
            raise InvalidModel(
                f"the weights are in the external file {location!r}. Pass the model's path, not its "
                "content, so that the file can be found beside it."
            )
        relative = Path(os.path.normpath(location.replace("\\", "/")))
        outside = InvalidModel(
            f"the weights file {location!r} lies outside the model's folder, where a model may not "
            "read. Put the file itself, not a link to it, beside the model."
        )
        if relative.is_absolute() or relative.parts[:1] == ("..",):
            raise outside
        if self._from_hub:
            self._from_hub.fetch_beside(relative)
        folders = [self._model.parent.resolve(), self._model.resolve().parent]
        for folder in folders:
            path = (folder / relative).resolve()
            if not any(path.is_relative_to(root) for root in (*folders, *_hub_blobs(folders[0]))):
                raise outside
            if path.is_file():
                return path
        raise InvalidModel(
            f"the weights file {location!r} is missing from {str(self._model.parent)!r}. "
            "Download it too, and keep its name."
        )


def _hub_blobs(folder: Path) -> list[Path]:
    """In a Hugging Face cache, `snapshots/<revision>/...` links into `blobs/`, which may link on into the
    `blobs/` that all repositories share."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    caches = [repository.parent for repository in repositories if "--" in repository.name]
    return [home / "blobs" for home in (*repositories, *caches)]
