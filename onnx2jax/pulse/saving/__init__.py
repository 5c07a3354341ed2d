"""One step of a stream as an ONNX file, which needs nothing of onnx2jax to run.

The untuned step is traced with each operator call marked (`marking`, `spellings`). Marked calls become
single nodes, and the primitives between them are translated (`jaxprs` and its rules, through `glue`).
"""

from onnx2jax.pulse.saving.model import save, to_proto

__all__ = ["save", "to_proto"]
