"""The clock in a stream's state: the frames taken so far, and the input's length once it has ended."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array
from onnx2jax.pulse.step import Clock
from onnx2jax.pulse.timeline import Length

INT32_MAX = 2**31 - 1
_OPEN = INT32_MAX  # in place of the length, while it is not known
_SPOILT = -1  # in its place, after a step that began between two chunks


@dataclass(frozen=True)
class StepCounter:
    """Counts in frames, so that a state means the same at any chunk size.

    It stops at step `horizon`, short of overflow. That changes no mask, which only compares it with the end.
    """

    size: int
    horizon: int
    reserve: int  # the steps that are kept back for flushing

    @classmethod
    def covering(cls, size: int, delays: Mapping[Length, int]) -> "StepCounter":
        lags = ((abs(delay) + int(np.abs(n.offsets).max())) // n.rate + 1 for n, delay in delays.items())
        reserve = 2 + max(lags)
        return cls(size, INT32_MAX // max(length.rate for length in delays) - 2 * reserve, reserve)

    @property
    def last_open_step(self) -> int:
        return self.horizon - self.reserve

    @property
    def endless(self) -> int:
        """The length that a step assumes until the input ends."""
        return self.horizon * self.size

    def start(self) -> Array:
        return jnp.array([0, _OPEN], np.int32)

    def is_between_chunks(self, frames: Array) -> Array:
        return (frames % self.size != 0) & (frames < self.last_open_step * self.size)

    def tick(self, count: Array, valid: Array) -> tuple[Clock, Array]:
        """The clock of a step that takes `valid` frames, and the count after it."""
        is_open = count[1] == _OPEN
        index = jnp.minimum(count[0] // self.size, jnp.where(is_open, self.last_open_step, self.horizon))
        valid = jnp.clip(valid, 0, self.size).astype(np.int32)
        total = jnp.where(is_open & (valid < self.size), index * self.size + valid, count[1])
        if self.size > 1:
            total = jnp.where(self.is_between_chunks(count[0]), _SPOILT, total)
        return Clock(index, jnp.minimum(total, self.endless)), jnp.stack([(index + 1) * self.size, total])

    def last_clock(self, count: Array) -> Clock:
        """That of the step which gave this count."""
        return Clock(count[0] // self.size - 1, jnp.minimum(count[1], self.endless))
