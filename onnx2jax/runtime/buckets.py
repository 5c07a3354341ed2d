"""Decides which sizes of a stage's inputs to pad, and to what."""

import bisect
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral

import numpy as np

from onnx2jax.core import Spec
from onnx2jax.errors import InvalidInput, listed

Ladder = tuple[int, ...]
"""The sizes that an axis is padded to, in rising order."""

LARGEST_OPEN = 2**24  # float32 holds every whole number up to here
_AUTOMATIC: Ladder = (2, *sorted(factor << shift for factor in (4, 6) for shift in range(28)))
_DOUBLING: Ladder = tuple(2 << shift for shift in range(30))
_REMEMBERED_CALLS = 8


@dataclass(eq=False)
class Buckets:
    """The `buckets=` of one model, with the ladders that the user gave by input and axis."""

    ladders: Mapping[tuple[str, int], Ladder]
    _warned: threading.Lock = field(default_factory=threading.Lock)

    @property
    def has_warned(self) -> bool:
        return self._warned.locked()

    def claim_warning(self) -> bool:
        """True once, whatever the number of threads."""
        return self._warned.acquire(blocking=False)

    @classmethod
    def of(cls, option: bool | Iterable[tuple[str, object]], specs: Mapping[str, Spec]) -> "Buckets | None":
        if isinstance(option, bool):
            return cls({}) if option else None
        axes = {
            (name, axis): size
            for name, spec in specs.items()
            for axis, size in enumerate(spec.shape or ())
            if isinstance(size, str)
        }
        if unknown := [name for name, _ in option if name not in axes.values()]:
            known = listed(dict.fromkeys(axes.values()))
            raise InvalidInput(
                f"buckets= names {listed(unknown)}, but the inputs' named dimensions are {known}"
            )
        ladders = {name: _ladder(name, sizes) for name, sizes in option}
        return cls({place: ladders[name] for place, name in axes.items() if name in ladders})


def _ladder(name: str, given: object) -> Ladder:
    sizes = list(given) if np.iterable(given) else []
    if not sizes or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and 0 < int(n) < 2**30 for n in sizes
    ):
        raise InvalidInput(f"the buckets for {name!r} must be a list of positive integers, not {given!r}")
    own = sorted(set(map(int, sizes)))
    return (*own, *(size for size in _AUTOMATIC if size > own[-1]))


@dataclass(frozen=True)
class SizeSlot:
    """One of the numbers that a stage is traced with: the length of an axis, or a known item."""

    is_axis: bool
    ladder: Ladder | None = None

    def bucket(self, size: int) -> tuple[int, int] | None:
        """The least and the greatest size that share a program with this one."""
        ladder = self.ladder or _AUTOMATIC
        if (index := bisect.bisect_left(ladder, abs(size))) == len(ladder):
            return None
        low, high = max(ladder[index - 1] + 1 if index else 0, 2), ladder[index]
        return (low, high) if size > 0 else (-high, -low)


@dataclass(frozen=True)
class Range:
    """The values that a variable can take. An open one has no bucket, as it sizes no tensor."""

    low: int
    high: int
    is_open: bool = False


@dataclass(frozen=True)
class Sizing:
    """The calls that one program serves: each slot has a fixed number, or a variable plus a number."""

    slots: tuple[tuple[int | None, int], ...]
    ranges: tuple[Range, ...]

    @cached_property
    def largest(self) -> list[int]:
        """The most that each slot can hold."""
        return [n if variable is None else self.ranges[variable].high + n for variable, n in self.slots]

    def values(self, sizes: Sequence[int]) -> tuple[int, ...] | None:
        """Those of the variables, if these sizes fit."""
        values: dict[int, int] = {}
        for (variable, number), size in zip(self.slots, sizes, strict=True):
            if size - number != (0 if variable is None else values.setdefault(variable, size - number)):
                return None
        found = tuple(values[index] for index in range(len(self.ranges)))
        fits = all(own.low <= n <= own.high for own, n in zip(self.ranges, found, strict=True))
        return found if fits else None


@dataclass(eq=False)
class SizeHistory:
    """The sizes that calls of one form have had, and where padding them has failed."""

    slots: Sequence[SizeSlot]
    first: Sequence[int]
    varied: set[int] = field(default_factory=set)
    recent: dict[tuple[int, ...], None] = field(default_factory=dict)
    need_room: set[frozenset[int]] = field(default_factory=set)
    """The known items, by shared variable, that turned out to size a tensor."""
    refusals: dict[tuple[int, object], str] = field(default_factory=dict)
    """By slot and bucket, the node that padding did not pass."""

    def observe(self, sizes: tuple[int, ...]) -> None:
        self.varied.update(index for index, size in enumerate(sizes) if size != self.first[index])
        self.recent = dict.fromkeys([*self.recent, sizes][-_REMEMBERED_CALLS:])

    def refusal(self, index: int, size: int) -> str | None:
        return self.refusals.get((index, self.slots[index].bucket(size))) if self.refusals else None

    def refuse(self, sizing: Sizing, variables: Sequence[int], sizes: Sequence[int], label: str) -> None:
        """From now on these variables get buckets, if any had none, and else exact sizes in these buckets."""
        unbucketed = [variable for variable in variables if sizing.ranges[variable].is_open]
        for variable in unbucketed or variables:
            group = frozenset(index for index, (own, _) in enumerate(sizing.slots) if own == variable)
            if unbucketed:
                self.need_room.add(group)
            else:
                self.refusals |= {(index, self.slots[index].bucket(sizes[index])): label for index in group}

    def sizing(self, sizes: Sequence[int]) -> Sizing:
        """Sizes that move together share a variable, as a cache and its mask do."""
        padded = [index for index, size in enumerate(sizes) if self._is_padded(index, size)]
        padded.sort(key=lambda i: (self.slots[i].ladder is None, not self.slots[i].is_axis, abs(sizes[i])))
        groups: list[list[int]] = []
        for index in padded:
            if group := next((own for own in groups if self._move_together(own[0], index)), None):
                group.append(index)
            else:
                groups.append([index])
        groups.sort()
        slots: list[tuple[int | None, int]] = [(None, size) for size in sizes]
        for variable, group in enumerate(groups):
            for index in group:
                slots[index] = variable, sizes[index] - sizes[group[0]]
        computed = [sizes[group[0]] for group in groups if frozenset(group) in self.need_room]
        return Sizing(
            tuple(slots), tuple(self._range(group, sizes, max(computed, default=0)) for group in groups)
        )

    def _is_padded(self, index: int, size: int) -> bool:
        """A size of 1 broadcasts, and one of 0 is skipped, so each is a case of its own."""
        slot = self.slots[index]
        is_wanted = index in self.varied or slot.ladder is not None
        return is_wanted and abs(size) > 1 and slot.bucket(size) is not None and not self.refusal(index, size)

    def _move_together(self, leader: int, other: int) -> bool:
        if self.slots[other].ladder not in (None, self.slots[leader].ladder):
            return False
        # An axis of 0 or 1 is a case of its own, such as the empty cache before a prompt.
        axes = [index for index in (leader, other) if self.slots[index].is_axis]
        pairs = {(row[leader], row[other]) for row in self.recent if all(row[index] > 1 for index in axes)}
        gaps = {b - a for a, b in pairs}
        return gaps == {0} or (len(gaps) == 1 and len(pairs) > 1 and self.slots[other].ladder is None)

    def _range(self, group: Sequence[int], sizes: Sequence[int], computed: int) -> Range:
        """Beside a longer computed length, such as a duration, an axis costs little and gets few buckets."""
        size, axes = sizes[group[0]], [index for index in group if self.slots[index].is_axis]
        if not axes and frozenset(group) not in self.need_room and abs(size) <= LARGEST_OPEN:
            return Range(2, LARGEST_OPEN, True) if size > 0 else Range(-LARGEST_OPEN, -2, True)
        slot = self.slots[group[0]]
        is_minor = slot.is_axis and slot.ladder is None and size < computed
        bucket = (SizeSlot(True, _DOUBLING) if is_minor else slot).bucket(size)
        assert bucket is not None
        return Range(max([bucket[0], *(2 + size - sizes[index] for index in axes)]), bucket[1])
