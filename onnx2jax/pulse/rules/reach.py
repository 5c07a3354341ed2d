"""Which frames of an input a step needs, from a sample of the frames that each result reads."""

import math
from dataclasses import dataclass

import numpy as np

from onnx2jax.pulse.timed import Span
from onnx2jax.pulse.timeline import Length

Reads = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some results, with the first frame and the last frame that each reads."""


@dataclass(frozen=True)
class Periodic:
    """A position for each result. Past those that were sampled, it repeats, `shift` further each `period`."""

    sample: np.ndarray
    period: int
    shift: int

    @classmethod
    def of(cls, sample: np.ndarray, results: Length, frames: Length) -> "Periodic | None":
        """None unless the later half keeps pace with the input in a pattern that repeats."""
        tail, unit = sample[len(sample) // 2 :], results.rate // math.gcd(results.rate, frames.rate)
        for period in range(unit, len(tail) // 2 + 1, unit):
            shift = period * frames.rate // results.rate
            if np.all(tail[period:] - tail[:-period] == shift):
                return cls(sample, period, shift)
        return None

    def at(self, rows: np.ndarray) -> np.ndarray:
        repeats = np.maximum((rows - len(self.sample)) // self.period + 1, 0)
        return self.sample[rows - repeats * self.period] + repeats * self.shift


def covering_reads(results: Length, first: Periodic, last: Periodic) -> Reads:
    """Enough results to meet every phase of the patterns at every place in a step."""
    rows = np.arange(len(first.sample) + math.lcm(results.rate, first.period, last.period))
    return rows, first.at(rows), last.at(rows)


@dataclass(frozen=True)
class Reach:
    """Results have `delay`, and read the `count` frames of their input from `t * rate - back`."""

    delay: int
    back: int
    count: int

    @classmethod
    def of(cls, reads: Reads, results: Length, frames: Length, delays: tuple[int, int]) -> "Reach":
        """`delays` has the least delay of the results, and the delay of the input."""
        rows, first, last = reads
        arrives = (last + delays[1]) // frames.rate
        delay = max(int((arrives * results.rate - rows).max()), delays[0], results.least_delay)
        origins = (rows + delay) // results.rate * frames.rate
        back = int((origins - first).max())
        return cls(delay, back, back + int((last - origins).max()) + 1)

    def span(self, frames: Length, *, relative: bool = False) -> Span:
        return Span(frames, self.back, self.count, relative=relative)
