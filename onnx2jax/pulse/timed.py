"""The values of a graph that depend on time. Any other value is what the interpreter makes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, TypeGuard, TypeVar

import numpy as np

from onnx2jax.core import Array, Operator, Value
from onnx2jax.core.tagged import Holder, Tagged, Tensor, untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.timeline import Length

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Span:
    """The `count` frames from `t * rate - delay`, in step t; or, with `at`, the frames at those positions.

    `relative` says that what is computed on it stays the same when all positions move on by a step.
    With an `origin`, `at` counts from a place that depends on the total length; it has that at some probes.
    """

    length: Length
    delay: int
    count: int
    outer: int = 1
    at: Array | None = None
    relative: bool = False
    origin: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def step(cls, length: Length, delay: int, outer: int = 1) -> "Span":
        return cls(length, delay, length.rate, outer)

    @classmethod
    def over(cls, length: Length, positions: Array, origin: Mapping[int, int] | None = None) -> "Span":
        return cls(length, 0, len(positions), at=positions, origin=origin or {})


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
class Signal(Holder):
    """This step's frames of a tensor with one time axis. Frames outside the sequence hold anything.

    Attributes:
        outer: Time is merged with an axis before it, so the axis holds this many runs of frames.
        silent: The sequence starts with this many zeros, which a history need not be primed with.
    """

    axis: int
    length: Length
    delay: int
    outer: int = 1
    silent: int = 0
    margins: Margins | None = None

    @property
    def span(self) -> Span:
        return Span.step(self.length, self.delay, self.outer)

    @property
    def lengths(self) -> dict[int, Length]:
        return {self.axis: self.length}

    @property
    def delays(self) -> dict[int, int]:
        return {self.axis: self.delay}


@dataclass(frozen=True, eq=False)
class Field:
    """A tensor that is computed only once a reader says which frames it wants.

    It either depends on position alone, and so has no delay, or has two time axes, as attention scores do.
    Only as an operand of such scores may it have one time axis and a delay; see `framewise.unrepeated`.

    Attributes:
        op: The operator that makes it.
        shape: With one step's frames along each time axis.
        compute: Its frames, from those of its operands and the span of each time axis.
        route: From those spans, the spans of each operand's time axes.
        delays: By time axis, the delay of the signals that go into it.
        counted: The time axes along which it varies; along the others it is a broadcast.
        normalised: For a softmax over time, that axis.
        undefined: From the spans, which items differ from the model's, so that a mask must hide them.
    """

    op: Operator
    shape: tuple[int, ...]
    dtype: np.dtype
    lengths: Mapping[int, Length]
    compute: Callable[[list[Any], Spans], Tensor]
    operands: Sequence[Any] = ()
    route: Callable[[Spans], Sequence[Spans]] = lambda spans: ()
    delays: Mapping[int, int] = field(default_factory=dict)
    counted: frozenset[int] = frozenset()
    normalised: int | None = None
    undefined: Callable[[Spans], np.ndarray] | None = None
    outer: ClassVar[int] = 1

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Sizes(Holder):
    """Shape arithmetic that depends on the total length. `values` has one more axis, for the probes."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values[..., -1])
        self.values = values


@dataclass(frozen=True, eq=False)
class Due:
    """When a running value is final: each item from its step in `steps`, and once all `ends` have ended.

    `baked` names a slice of several first frames that went into it, which may be a baked-in length.
    """

    steps: np.ndarray
    ends: tuple[Span, ...] = ()
    baked: str = ""


@dataclass(frozen=True, eq=False)
class Running(Holder):
    """A summary of the frames so far, which is right only after the last. `source` names its node.

    If it only repeats the first or the last frame of a signal, `edge` has that signal and 0 or -1.
    If it follows from frames at either end alone, `due` says when it is right.
    """

    source: str
    edge: tuple[Signal, int] | None = None
    due: Due | None = None


@dataclass(frozen=True, eq=False)
class Pending(Holder):
    """A tensor whose size is no `Length`. Only some operators make up for that; any other gets `refusal`."""

    refusal: NotStreamable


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


Timed: TypeAlias = Signal | Field
StreamTensor: TypeAlias = Tensor | Timed | Sizes | Running | Pending
StreamValue: TypeAlias = "Value | StreamTensor | Stacked | tuple[StreamValue, ...]"
"""What a graph's edge holds in a stream."""


def depends_on_time(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(depends_on_time, value))
    return isinstance(value, Timed | Sizes | Running | Stacked | Pending)


def unwrapped(value: object) -> Any:
    """A value with no time axis as the interpreter takes it, and a running one as it stands."""
    if type(value) is tuple:  # a sequence, and not a packed weight's named tuple
        return tuple(map(unwrapped, value))
    return value.array if isinstance(value, Readable | Running) else value


def time_axes(value: object) -> Mapping[int, Length]:
    return value.lengths if isinstance(value, Timed) else {}


def is_positional(value: object) -> TypeGuard[Field]:
    return isinstance(value, Field) and not value.delays


def resized(shape: Sequence[int], axis: int | None, size: T) -> tuple[int | T, ...]:
    return tuple(size if index == axis else own for index, own in enumerate(shape))
