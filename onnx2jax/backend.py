"""The `onnx.backend` interface, through which the standard's test suite runs."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx.backend.base import BackendRep

from onnx2jax.api.model import Model, compile
from onnx2jax.api.outputs import Outputs
from onnx2jax.api.signature import bind
from onnx2jax.errors import InvalidInput

__all__ = ["prepare", "run_model", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model, device: object) -> None:
        self._model, self._device = model, device

    def run(self, inputs: object, **kwargs: Any) -> Outputs:
        if not isinstance(inputs, Mapping):
            inputs = bind(self._model.inputs, inputs if isinstance(inputs, list | tuple) else [inputs], {})
        with jax.default_device(self._device):
            outputs = self._model.run(inputs, **kwargs)
        return Outputs(outputs, map(_to_numpy, outputs.values()))


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """`options` are those of `compile`."""
    if not supports_device(device):
        raise InvalidInput(f"JAX has no device {device!r} here")
    platform, _, index = device.lower().partition(":")
    # ONNX's test runner passes its tolerances along.
    options = {"platform": platform} | {k: v for k, v in options.items() if k not in ("rtol", "atol")}
    chosen = jax.devices(platform)[int(index or 0)]
    with jax.default_device(chosen):
        return _Prepared(compile(model, **options), chosen)


def run_model(model: onnx.ModelProto, inputs: object, device: str = "CPU", **options: Any) -> Any:
    return prepare(model, device, **options).run(inputs)


def supports_device(device: str) -> bool:
    platform, _, index = device.lower().partition(":")
    try:
        return platform in ("cpu", "cuda", "tpu") and 0 <= int(index or 0) < len(jax.devices(platform))
    except (RuntimeError, ValueError):
        return False


def _to_numpy(value: object) -> object:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return np.asarray(value) if isinstance(value, jax.Array) else value
