"""A few copies of one frame, as many as the total length leaves room for: what fills the last window."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx2jax.core.tagged import Tensor
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Pending, Running, unwrapped

_NO_RULE = "there is no rule for a tensor whose size varies with the total length but does not grow with it"


@dataclass(frozen=True, eq=False)
class Filler(Pending):
    """`frame`, repeated along `axis`. `counts` says how often, at each probe."""

    frame: Tensor | Running
    axis: int
    counts: np.ndarray

    @classmethod
    def of(cls, frame: Tensor | Running, axis: int, counts: np.ndarray) -> "Filler":
        refusal = NotStreamable(f"{_NO_RULE}, except to join it to the end of a sequence")
        return cls(unwrapped(frame), refusal, frame, axis, counts)


def made(step: Step, sizes: np.ndarray, make: Callable[[np.ndarray], Tensor | Running]) -> Filler | None:
    """`make(sizes)`, if one of the sizes varies within bounds, and the others are fixed."""
    varying = [axis for axis, size in enumerate(sizes) if step.timeline.settled(size) is None]
    if len(varying) != 1 or step.timeline.most(counts := sizes[varying[0]]) is None:
        return None
    step.timeline.require(counts >= 0, "its shape has a negative size")
    fixed = [1 if axis in varying else step.timeline.fixed(size, "a size") for axis, size in enumerate(sizes)]
    frame = make(np.array(fixed))
    axis = varying[0] + frame.ndim - len(sizes)
    return Filler.of(frame, axis, counts) if frame.shape[axis] == 1 else None
