"""Turn an ONNX file into a JAX function."""

import importlib
from typing import TYPE_CHECKING, Any

from onnx2jax.errors import (
    Error,
    InvalidInput,
    InvalidModel,
    NotStatic,
    NotStreamable,
    PrecisionWarning,
    RecompileWarning,
    Unsupported,
)

if TYPE_CHECKING:
    from onnx2jax.api.custom import register_op
    from onnx2jax.api.model import Model, compile
    from onnx2jax.api.outputs import Outputs, Padded
    from onnx2jax.cells import Cell, stateful
    from onnx2jax.pulse import Stream, pulsify

__all__ = [
    "Cell",
    "Error",
    "InvalidInput",
    "InvalidModel",
    "Model",
    "NotStatic",
    "NotStreamable",
    "Outputs",
    "Padded",
    "PrecisionWarning",
    "RecompileWarning",
    "Stream",
    "Unsupported",
    "compile",
    "pulsify",
    "register_op",
    "stateful",
]

# Imported on first use, so that `onnx2jax --help` does not wait for JAX.
_HOMES = {
    "Cell": "cells",
    "Model": "api.model",
    "Outputs": "api.outputs",
    "Padded": "api.outputs",
    "Stream": "pulse",
    "compile": "api.model",
    "pulsify": "pulse",
    "register_op": "api.custom",
    "stateful": "cells",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("onnx2jax.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnx2jax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"onnx2jax.{_HOMES[name]}"), name)
    return globals()[name]


def _unpickle(version: int, content: object) -> "Model":
    """Pickles name this function, so it keeps its name and its place."""
    from onnx2jax.api.model import Model
    from onnx2jax.api.pickling import unpickled

    return Model(*unpickled(version, content))


def __dir__() -> list[str]:
    return [*__all__, "backend"]
