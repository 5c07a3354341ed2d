"""The static values that a stage is traced with, and that so belong to its cache key."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeGuard

import jax
import numpy as np

from onnx2jax.core import Node, Settings
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.values import Role, is_host_only, is_static, is_tracer
from onnx2jax.passes.analysis.static import StaticFacts
from onnx2jax.runtime.interpreter import Blocked, Interpreter

# A larger input is data: what a shape needs of it is computed on the device, in a stage of its own.
_LARGEST_HOSTED_INPUT = 2**16


class Known(dict[str, np.ndarray]):
    """Static values by name, hashed by content so that they can be part of a stage's cache key."""

    def content(self) -> tuple[object, ...]:
        return tuple(
            (name, x.dtype, x.shape, tuple(x.flat) if x.dtype.kind in "OT" else x.tobytes())
            for name, x in self.items()
        )

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.content())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self.content() == other.content()


def can_be_known(value: object) -> TypeGuard[np.ndarray]:
    return is_static(value) and not is_host_only(value)


def _as_hosted(value: object) -> object:
    if isinstance(value, jax.Array) and (is_tracer(value) or not value.is_fully_addressable):
        return value
    if not (isinstance(value, jax.Array) or can_be_known(value)):
        return value
    small = value.size <= _LARGEST_HOSTED_INPUT
    return np.asarray(value) if small else jax.ShapeDtypeStruct(value.shape, value.dtype)


def _is_readable(node: Node, index: int, values: Mapping[str, object]) -> bool:
    name = node.inputs[index]
    if name and node.op.parameter(index).role is Role.SHAPED:
        return hasattr(values.get(name), "shape") and not isinstance(values[name], PaddedTensor)
    return not name or is_static(values.get(name))


def hosted_values(
    static: StaticFacts, constants: Mapping[str, np.ndarray], settings: Settings, inputs: Mapping[str, object]
) -> Known:
    """What shapes and branches need of concrete inputs, worked out in NumPy before any tracing."""
    if not static.hosted:
        return Known()
    prelude = static.prelude
    values = {name: _as_hosted(inputs[name]) for name in prelude.inputs}
    values |= {name: constants[name] for name in prelude.captures}
    interpreter = Interpreter(settings, static.required)
    for node in prelude.nodes:
        if all(_is_readable(node, index, values) for index in range(len(node.inputs))):
            with suppress(Blocked):
                values |= interpreter.apply(node, values)
    found = {name: values.get(name) for name in static.hosted}
    return Known({name: np.array(x) for name, x in found.items() if can_be_known(x)})
