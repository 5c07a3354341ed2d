"""How long each tensor is, as a function of the input's length, and which input lengths work.

A length is worked out at many input lengths at once, the *probes*: every short one, and a long run
far out. So the rules compute lengths with the operators' ordinary formulas, on vectors.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnx2jax.core import Array, Namespace
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.refusals import BAKED, Misfit

_SHORT = 2048  # a formula may bend up to here, and two chunks further
_FAR = 2**20
_LONGEST_PERIOD = 1024


@dataclass(frozen=True, eq=False)
class Length:
    """An input of `k * size + r` frames gives `k * rate + offsets[r]`. `values` has that at each probe."""

    rate: int
    offsets: np.ndarray
    values: np.ndarray

    def at(self, total: Array, xp: Namespace = np) -> Array:
        size = len(self.offsets)
        if not self.rate % size and np.all(np.diff(self.offsets) == self.rate // size):
            return total * (self.rate // size) + int(self.offsets[0])
        return total // size * self.rate + xp.asarray(self.offsets.astype(np.int32))[total % size]

    def frames(self, total: int) -> int:
        return int(self.at(np.array(total, np.int64)))

    @property
    def least_delay(self) -> int:
        """With less, a step would give frames that do not exist if the input ends right after it."""
        return -int(self.offsets.min())


class Timeline:
    """The probes, and what the graph has asked of the input's length so far."""

    def __init__(self, size: int, tried: int | None = None) -> None:
        """`tried` is one more probe, at which `misrounding_node` says whether floats go wrong."""
        self.size = size
        self._near = np.arange(1, 2 * size + _SHORT)
        ladder = np.geomspace(self._near[-1] + 1, _FAR, 64).astype(np.int64)
        self._far = -(-_FAR // size) * size + np.arange(max(3 * size, 2 * _LONGEST_PERIOD) + 1)
        self.probes = np.concatenate([self._near, ladder, *([[tried]] if tried else []), self._far])
        self._leftovers = self.probes % size
        self.fits = np.ones(size, bool)  # by the frames left over after the last whole chunk
        self.shortest = 0
        self.longest: int | None = None
        self.why_longest = ""
        self.latest_ends = np.full(size, 2**31 - 1)  # like `fits`; see `limit_ends`
        self.rounding_node, self.misrounding_node, self._tried = "", "", tried
        self._lengths: dict[tuple[int, bytes], Length] = {}

    def length(self, values: np.ndarray) -> Length:
        """The length that has these values at the probes. Where short inputs differ, they are ruled out."""
        values = np.broadcast_to(values, self.probes.shape).astype(np.int64)
        far, size = values[-len(self._far) :], self.size
        rate = int(far[size] - far[0])
        for factor in range(1, len(far) // (2 * size) + 1):
            growth = far[factor * size :] - far[: -factor * size]
            if growth[0] > 0 and np.all(growth == growth[0]):
                if factor > 1:
                    raise Misfit("its result does not grow by the same count in every step", factor)
                offsets = far[:size] - self._far[0] // size * rate
                steady = self.probes // size * rate + offsets[self._leftovers]
                if self.settles(np.maximum(steady, 0) == np.maximum(values, 0)):
                    return self._lengths.setdefault((rate, offsets.tobytes()), Length(rate, offsets, steady))
                break
        raise NotStreamable("there is no rule for a size that does not grow steadily with the total length")

    def strided(self, source: Length, stride: int, counts: np.ndarray) -> Length:
        """The length of a result that takes one frame in `stride`, and has `counts` frames in all."""
        if (rate := source.rate) % stride:
            reason = f"its stride of {stride} does not divide the {rate} frames that reach it in a step"
            raise Misfit(reason, stride // math.gcd(rate, stride))
        return self.length(counts)

    def holds(self, truths: np.ndarray) -> bool:
        """Whether something is true at every input length that works."""
        return bool(np.all(truths | ~self._usable))

    def sample(self, values: np.ndarray) -> np.ndarray:
        """The values at the longest probe that works."""
        return values[..., np.flatnonzero(self._usable)[-1]]

    def constant(self, values: np.ndarray) -> np.ndarray | None:
        """The value that all lengths give, or None. The probes are the last axis."""
        last = self.sample(values)
        return last if self.holds(values == last[..., None]) else None

    def settles(self, truths: np.ndarray) -> bool:
        """Whether something is true for all but short inputs. If so, those are ruled out."""
        failing = np.flatnonzero(~truths.reshape(-1, len(self.probes)).all(0) & self._usable)
        if failing.size and failing[-1] + 1 < len(self._near):
            self.shortest = int(self.probes[failing[-1] + 1])
            return True
        return not failing.size

    def settled(self, values: np.ndarray) -> np.ndarray | None:
        """As `constant`, but it rules out the short inputs that give another value."""
        last = self.sample(values)
        return last if self.settles(values == last[..., None]) else None

    def most(self, values: np.ndarray) -> int | None:
        """The greatest value at any length that works; None if there is no bound."""
        is_far = self.probes >= self._far[0]
        near, far = values[self._usable & ~is_far], values[self._usable & is_far]
        return int(near.max()) if near.size and far.max() <= near.max() else None

    def fixed(self, values: np.ndarray, what: str) -> int:
        if (value := self.settled(values)) is None:
            raise NotStreamable(f"{what} depends on the total length")
        return int(value)

    def dimension(self, values: np.ndarray) -> int | Length:
        size = self.settled(values)
        return self.length(values) if size is None else int(size)

    def require(self, truths: np.ndarray, reason: str) -> None:
        """Rules out the input lengths at which the whole model would fail."""
        far = truths[-len(self._far) :]
        self.fits = self.fits & far[: self.size]
        if not self.fits.any() or not self.holds(truths | (self.probes < self._far[0])):
            raise NotStreamable(reason)
        if (failing := np.flatnonzero(~truths & self._usable)).size:
            self.shortest = int(self.probes[failing[-1] + 1])

    def require_frames(self, length: Length, count: int) -> None:
        self.shortest = max(self.shortest, self._most_input(length, count - 1) + 1)
        if self.shortest > _FAR:
            raise NotStreamable(BAKED)

    def limit(self, length: Length, most: int, why: str) -> None:
        """Ends the stream where a tensor would get more than `most` frames."""
        longest = self._most_input(length, most)
        if self.longest is None or longest < self.longest:
            self.longest, self.why_longest = longest, why

    @property
    def far(self) -> slice:
        """The probes of the long run."""
        return slice(-len(self._far), None)

    def limit_ends(self, proven: np.ndarray, agrees: np.ndarray, node: str) -> None:
        """Rules out ending where `node` may round a length wrongly. The stream may still run on past there.

        It `agrees` with exact arithmetic at these probes. For each far one, that is `proven` up to some
        length, among those with the same frames left over.
        """
        latest = np.full(self.size, 2**31 - 1)
        np.minimum.at(latest, self._leftovers[self.far], np.minimum(proven, 2**31 - 1).astype(np.int64))
        latest = np.maximum(latest, self._near[-1])
        wrong = ~agrees & self._usable
        np.minimum.at(latest, self._leftovers[wrong], self.probes[wrong] - 1)
        if self._tried in self.probes[wrong] and not self.misrounding_node:
            self.misrounding_node = node
        if latest.min() < self.latest_ends.min():
            self.rounding_node = node
        self.latest_ends = np.minimum(self.latest_ends, latest)

    def surely_ends(self, total: int) -> bool:
        return not self.rounding_node or total <= self.latest_ends[total % self.size]

    def most_frames(self, length: Length) -> int | None:
        return None if self.longest is None else length.frames(self.longest)

    def _most_input(self, length: Length, most: int) -> int:
        return int(((most - length.offsets) // length.rate * self.size + np.arange(self.size)).max())

    @property
    def _usable(self) -> np.ndarray:
        return self.fits[self._leftovers] & (self.probes >= self.shortest)
