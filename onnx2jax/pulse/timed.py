"""The values of a graph that depend on time. Any other value is what the interpreter makes it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from onnx2jax.core.registry import Operator
from onnx2jax.core.tagged import Tagged, untagged
from onnx2jax.core.values import Array
from onnx2jax.pulse.timeline import Length


@dataclass(frozen=True, eq=False)
class Span:
    """The `count` frames from `t * rate - delay`, in step t; or, with `at`, the frames at those positions.

    `relative` says that what is computed on it stays the same when all positions move on by a step.
    """

    length: Length
    delay: int
    count: int
    outer: int = 1
    at: Any = None
    relative: bool = False

    @classmethod
    def step(cls, length: Length, delay: int, outer: int = 1) -> "Span":
        return cls(length, delay, length.rate, outer)

    @classmethod
    def over(cls, length: Length, positions: Any) -> "Span":
        return cls(length, 0, len(positions), at=positions)


Spans = Mapping[int, Span]


@dataclass(frozen=True)
class Margins:
    """Edge or reflect padding that is yet to be filled in.

    A reflected margin comes from frames that arrive after it, so it waits for the operator that
    reads a window, which has those frames in its history anyway. `inner` is the length without it,
    and `after` the most frames that it adds at the end.
    """

    reflect: bool
    before: int
    inner: Length
    after: int


@dataclass(frozen=True, eq=False)
class Signal:
    """This step's frames of a tensor with one time axis. Frames outside the sequence hold anything finite.

    Attributes:
        outer: Time is merged with an axis before it, so the axis holds this many runs of frames.
        silent: The sequence starts with this many zeros, which a history need not be primed with.
    """

    array: Any
    axis: int
    length: Length
    delay: int
    outer: int = 1
    silent: int = 0
    margins: Margins | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def span(self) -> Span:
        return Span.step(self.length, self.delay, self.outer)

    @property
    def lengths(self) -> dict[int, Length]:
        return {self.axis: self.length}

    @property
    def delays(self) -> dict[int, int]:
        return {self.axis: self.delay}

    def replace(self, **changes: Any) -> "Signal":
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, eq=False)
class Field:
    """A tensor that is computed only once a reader says which frames it wants.

    It either depends on position alone, and so has no delay, or has two time axes, as attention scores do.

    Attributes:
        op: The operator that makes it.
        shape: With one step's frames along each time axis.
        compute: Its frames, from those of its operands and the span of each time axis.
        route: From those spans, the spans of each operand's time axes.
        delays: By time axis, the delay of the signals that go into it.
        counted: The time axes along which it varies; along the others it is a broadcast.
        normalised: For a softmax over time, that axis.
    """

    op: Operator
    shape: tuple[int, ...]
    dtype: np.dtype
    lengths: Mapping[int, Length]
    compute: Callable[[Sequence[Any], Spans], Any]
    operands: Sequence[Any] = ()
    route: Callable[[Spans], Sequence[Spans]] = lambda spans: ()
    delays: Mapping[int, int] = field(default_factory=dict)
    counted: frozenset[int] = frozenset()
    normalised: int | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Sizes:
    """Shape arithmetic that depends on the total length. `values` has one more axis, for the probes."""

    values: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]

    @property
    def ndim(self) -> int:
        return self.values.ndim - 1

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype


@dataclass(frozen=True, eq=False)
class Running:
    """A summary of the frames so far, which is right only after the last. `source` names its node.

    If it only repeats the first or the last frame of a signal, `edge` has that signal and 0 or -1.
    """

    value: Any
    source: str
    edge: tuple[Signal, int] | None = None

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence with one item for each frame, which lie along the first axis of `frames`."""

    frames: Signal


@dataclass(frozen=True, eq=False)
class Readable(Tagged):
    """A weight, or what follows from weights, while a stream is planned. `content` gives it on the host."""

    content: Callable[[], np.ndarray | None]

    def plain(self) -> Array:
        return untagged(self.array)


Timed = Signal | Field


def depends_on_time(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(depends_on_time, value))
    return isinstance(value, Signal | Field | Sizes | Running | Stacked)


def unwrapped(value: Any) -> Any:
    """A value with no time axis as the interpreter takes it, and a running one as it stands."""
    return (
        value.array if isinstance(value, Readable) else value.value if isinstance(value, Running) else value
    )


def time_axes(value: Any) -> Mapping[int, Length]:
    return value.lengths if isinstance(value, Timed) else {}


def is_positional(value: Any) -> TypeGuard[Field]:
    return isinstance(value, Field) and not value.delays


def shape_on(value: Any, spans: Spans) -> tuple[int, ...]:
    sizes = {axis: span.outer * span.count for axis, span in spans.items()}
    return tuple(sizes.get(axis, size) for axis, size in enumerate(value.shape))
