"""From a path, bytes, open file or proto to a graph; and every diagnosis of a bad file."""

from onnx2jax.files.importer import Importer, Loaded
from onnx2jax.files.reading import ModelSource, read_model
from onnx2jax.files.skeleton import strip_tensors

__all__ = ["Loaded", "ModelSource", "load"]


def load(source: ModelSource) -> Loaded:
    return Importer(strip_tensors(*read_model(source))).run()
