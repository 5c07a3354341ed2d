"""From a path, bytes, open file or proto to a graph; and every diagnosis of a bad file."""

from pathlib import Path

from onnx2jax.files.hub import hub_file
from onnx2jax.files.importer import Importer, Loaded
from onnx2jax.files.opsets import read_opsets
from onnx2jax.files.reading import ModelSource, read_model
from onnx2jax.files.skeleton import strip_tensors
from onnx2jax.files.upgrading import upgrade

__all__ = ["Loaded", "ModelSource", "load", "local_path"]


def load(source: ModelSource) -> Loaded:
    skeleton = strip_tensors(*read_model(source))
    written = read_opsets(skeleton.proto.opset_import)
    upgrade(skeleton.proto)
    loaded = Importer(skeleton).run()
    loaded.written_opsets = written
    return loaded


def local_path(path: Path) -> Path:
    """For a model on the hub, its copy in the cache, with its external data beside it."""
    if (remote := hub_file(path)) is None:
        return path
    downloaded = remote.download()
    proto, lifted, _ = read_model(downloaded.local)
    strip_tensors(proto, lifted, downloaded)  # which fetches each file as a tensor names it
    return downloaded.local
