"""Sizes that depend on the total length, as their values at the probes."""

from typing import Any

import numpy as np

from onnx2jax.core.values import static
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Sizes, time_axes
from onnx2jax.pulse.timeline import Length


def sizes_of(step: Step, value: Any) -> np.ndarray:
    """A static input, or one that depends on the length, as `[items, probes]`."""
    probes = len(step.timeline.probes)
    if isinstance(value, Sizes):
        return value.values.reshape(-1, probes)
    items = np.asarray(value) if isinstance(value, int | list | tuple) else static(value)
    return np.broadcast_to(items.reshape(-1, 1), (items.size, probes))


def fixed(step: Step, values: np.ndarray, what: str) -> int:
    if (value := step.timeline.constant(values)) is None:
        raise NotStreamable(f"{what} depends on the total length")
    return int(value)


def dimension(step: Step, values: np.ndarray) -> int | Length:
    size = step.timeline.constant(values)
    return step.timeline.length(values) if size is None else int(size)


def whole_shape(step: Step, x: Any) -> np.ndarray:
    """The shape of a tensor over the whole sequence, as `[axes, probes]`."""
    shape = np.array(sizes_of(step, list(x.shape)), np.int64)
    for axis, length in time_axes(x).items():
        shape[axis] = getattr(x, "outer", 1) * length.values
    return shape


def as_sizes(step: Step, values: np.ndarray) -> Any:
    constant = step.timeline.constant(values)
    return Sizes(values) if constant is None else np.asarray(constant)
