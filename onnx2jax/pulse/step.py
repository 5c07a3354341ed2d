"""One step while it is traced: the clock, the state, and the few primitives that all rules share."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, spread
from onnx2jax.core.tagged import Permutable, Permuted, Tensor, Wide, as_stored, permuted, untagged
from onnx2jax.core.values import is_static, static, traced
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse import timed
from onnx2jax.pulse.timed import Field, Readable, Signal, Sizes, Span, Spans, StreamTensor, Timed
from onnx2jax.pulse.timeline import Length, Timeline
from onnx2jax.runtime.interpreter import Interpreter

T = TypeVar("T")
Fill = Array | float
Contents = dict[Hashable, np.ndarray | None]  # by a field and its spans


@dataclass
class Slot:
    """A piece of state. A rule reads `value`, and sets it for the next step."""

    initial: Array
    value: Array


@dataclass(frozen=True)
class Clock:
    """`index` counts steps. `total` is the input's length, and lies far ahead until that is known.

    While `priming`, steps before the first are run to get what padding puts before the input.
    """

    index: Array
    total: Array
    priming: bool = False


@dataclass(eq=False)
class Step:
    """With no `buffers`, every slot has its initial value.

    `memo` is filled while `planning`, with what is slow to work out or reads weights. Later traces read it.
    """

    timeline: Timeline
    interpreter: Interpreter
    clock: Clock
    buffers: Mapping[str, Array] | None
    max_context: int | None
    memo: dict[str, Any]
    planning: bool

    def __post_init__(self) -> None:
        self.node = ""
        self.slots: dict[str, Slot] = {}
        self.delays: dict[Length, int] = {}  # the largest at each length, which flushing must cover
        self.counted: set[Length] = set()
        self.rests: dict[Timed, tuple[int, Signal]] = {}  # after this many frames, each is that signal
        self.repeats: dict[Signal, Field] = {}  # how each follows from smaller signals
        self.priming_steps, self.widest = 0, 1
        self.under_way, self.opening_steps = False, 1  # the steps until each reflected start has its frames
        self.layout: list[object] = []  # all that decides which frames the state holds, and in what order
        self._uses = Counter[str]()
        self._histories: dict[tuple[Signal, int, str | None], Array] = {}

    def signal(self, array: Tensor, axis: int, length: Length, delay: int, **facts: Any) -> Signal:
        """A rule's result. It is delayed further if it would run ahead of what is known to exist."""
        x = Signal(traced(array), axis, length, delay, **facts)
        assert x.shape[axis] == x.outer * length.rate, (x.shape, axis, length.rate)
        self.widest = max(self.widest, math.prod(x.shape))
        self.layout.append((self.node, axis, int(delay), Fraction(length.rate, self.timeline.size)))
        self.delays[length] = max(delay, self.delays.get(length, delay))
        return self.delayed(x, length.least_delay)

    def as_signal(self, x: Timed) -> Signal:
        """A tensor with one time axis, with its frames computed and its margins filled in."""
        if isinstance(x, Signal):
            if x.margins is None:
                return x
            frames, delay = self.slide(x, x.length, 1, 1)
            return self.signal(frames, x.axis, x.length, delay, outer=x.outer)
        if len(x.lengths) > 1:
            raise NotStreamable("its input has two time axes, which only attention under a mask may have")
        ((axis, length),) = x.lengths.items()
        delay = length.least_delay
        return self.signal(self.read(x, {axis: Span.step(length, delay)}), axis, length, delay)

    def unmerged(self, x: Timed) -> Signal:
        x = self.as_signal(x)
        if x.outer > 1:
            raise NotStreamable("it works along an axis in which time is merged with an axis before it")
        return x

    def delayed(self, x: Signal, delay: int) -> Signal:
        if delay <= x.delay:
            return x
        frames = self.window(x, Span.step(x.length, delay, x.outer))
        return self.signal(frames, x.axis, x.length, delay, outer=x.outer)

    def key(self, purpose: str) -> str:
        """The name of some state or memo of the current node. Its repeats, as in a loop, are numbered."""
        stem = f"{self.node}: {purpose}"
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem} #{self._uses[stem]}"

    def slot(self, purpose: str, initial: Tensor) -> Slot:
        name, array = self.key(purpose), traced(untagged(initial))
        self.slots[name] = Slot(array, array if self.buffers is None else self.buffers[name])
        return self.slots[name]

    def prime(self, x: Signal | Span) -> None:
        """Says that state depends on all of `x`, even on frames that come before the first step."""
        self.priming_steps = max(self.priming_steps, -(x.delay // x.length.rate))

    def recall(self, purpose: str, work: Callable[[], T]) -> T:
        """`work()`, done while planning alone."""
        key = self.key(purpose)
        if self.planning:
            self.memo[key] = work()
        return self.memo[key]

    def start(self, span: Span) -> Array:
        return self.clock.index * span.length.rate - span.delay

    def end(self, length: Length) -> Array:
        return length.at(self.clock.total, jnp)

    def offsets(self, span: Span) -> Array:
        """The positions of a span's frames, for comparing: they stop moving after some 2**31 frames."""
        return self.start(span) + np.tile(np.arange(span.count, dtype=np.int32), span.outer)

    def positions(self, span: Span) -> Array:
        """The positions of a span's frames, as data; the nearest real one for a frame outside."""
        if any(span.origin.values()):
            raise NotStreamable("the positions that it shifts to its keys depend on the total length")
        if span.at is not None:
            return span.at
        if not span.relative:
            self.counted.add(span.length)
        return jnp.maximum(jnp.minimum(self.offsets(span), self.end(span.length) - 1), 0)

    def real(self, span: Span, *, before: bool = True) -> Array:
        """Which frames lie in the sequence. Without `before`, those ahead of its start may count too."""
        at, end = self.offsets(span), self.end(span.length)
        return (at >= 0) & (at < end) if before and (self.clock.priming or span.delay > 0) else at < end

    def masked(self, x: Signal, fill: Fill = 0, *, before: bool = True, after: bool = True) -> Signal:
        """`x`, with `fill` in the frames before its start and after its end."""
        span = x.span if x.margins is None else Span.step(x.margins.inner, x.delay + x.margins.before)
        if not (after or (before and (self.clock.priming or span.delay > 0))):
            return x
        real = self.real(span, before=before) if after else self.offsets(span) >= 0
        return replace(x, array=select(real, x.axis, x.array, fill))

    def window(self, x: Signal, span: Span, fill: Fill | None = None) -> Tensor:
        """The frames of `span`, from this step and a history that starts out as `fill`, or zeros."""
        assert span.count - span.delay <= x.length.rate - x.delay, "these frames have not come yet"
        if (span.delay, span.count) == (x.delay, x.length.rate):
            return x.array
        stored, axes = _stored(x.array)
        axis, back = axes[x.axis], max(span.delay - x.delay, 0)
        shape = list(stored.shape)
        runs = stored.reshape(*shape[:axis], x.outer, -1, *shape[axis + 1 :]) if x.outer > 1 else stored
        time = axis + (x.outer > 1)
        if back:
            key = x, back, None if fill is None else self.key("fill")  # histories of zeros are shared
            if key not in self._histories:
                self.layout.append(tuple(map(int, axes)))
                self._histories[key] = self._after_history(x, runs, time, back, fill)
            runs = self._histories[key]
        first = back - (span.delay - x.delay)
        shape[axis] = x.outer * span.count
        return permuted(jax.lax.slice_in_dim(runs, first, first + span.count, axis=time).reshape(shape), axes)

    def _after_history(self, x: Signal, frames: Array, axis: int, back: int, fill: Fill | None) -> Array:
        if -x.delay > x.silent or (x.delay < 0 and fill is not None):
            self.prime(x)
        shape = timed.resized(frames.shape, axis, back)
        history = self.slot("history", jnp.full(shape, 0 if fill is None else fill, frames.dtype))
        # Without the barrier, XLA joins them anew for each reader, and copies the old history first.
        joined = jax.lax.optimization_barrier(jnp.concatenate([history.value, frames], axis))
        history.value = jax.lax.slice_in_dim(joined, x.length.rate, None, axis=axis)
        return joined

    def slide(
        self, x: Signal, length: Length, extent: int, stride: int, before: int = 0, fill: Fill | None = None
    ) -> tuple[Tensor, int]:
        """What a sliding window needs for one step's results, and the least delay of those results.

        Result i reads `extent` frames from `i * stride - before`. Outside `x` it meets `fill`, or zeros.
        """
        delay = max(-(-(x.delay + extent - stride - before) // stride), length.least_delay)
        if x.margins and x.margins.before:
            source = x.margins.before * (1 + x.margins.reflect)
            arrives = (source + x.delay) // x.length.rate
            if arrives * length.rate > delay:
                self.opening_steps = max(self.opening_steps, arrives + 1)
                delay = max(delay, 0) if self.under_way and arrives > 0 else arrives * length.rate
        span = Span(x.length, delay * stride + before, (length.rate - 1) * stride + extent, x.outer)
        overruns = not self.timeline.holds((length.values - 1) * stride + extent - before <= x.length.values)
        blank = 0 if fill is None else fill
        if x.margins is None:
            return self.window(self.masked(x, blank, before=before > 0, after=overruns), span, fill), delay
        return select(self.real(span), x.axis, self._with_margins(x, x.margins, span), blank), delay

    def _with_margins(self, x: Signal, margins: timed.Margins, span: Span) -> Permutable:
        at = self.offsets(span)
        nearest = jnp.clip(at, margins.before, margins.before + self.end(margins.inner) - 1)
        back = span.delay + margins.after * (1 + margins.reflect)
        known = Span(x.length, back, x.length.rate - x.delay + back)
        return self.pick(x, known, nearest + (nearest - at) if margins.reflect else nearest)

    def pick(self, x: Signal, span: Span, positions: Array) -> Permutable:
        """The frames at `positions`, which lie within `span` wherever they matter."""
        stored, axes = _stored(self.window(x, span))
        return permuted(jnp.take(stored, positions - self.start(span), axes[x.axis], mode="clip"), axes)

    def read(self, value: object, spans: Spans, done: dict[Hashable, Tensor] | None = None) -> Tensor:
        """The frames of any value, along each of its time axes."""
        if isinstance(value, Signal):
            return self.window(value, spans[value.axis])
        if not isinstance(value, Field):
            return timed.unwrapped(value)
        done, key = {} if done is None else done, (value, *spans.items())
        if key not in done:
            routes = zip(value.operands, value.route(spans), strict=True)
            done[key] = value.compute([self.read(x, own, done) for x, own in routes], spans)
        return done[key]

    def content(self, value: object, spans: Spans, done: Contents | None = None) -> np.ndarray | None:
        """`read` on the host, for a value that follows from positions, constants and weights; else None."""
        if not isinstance(value, Field):
            return value if is_static(value) else value.content() if isinstance(value, Readable) else None
        done, key = {} if done is None else done, (value, *spans.items())
        if key not in done and not value.delays:
            routes = zip(value.operands, value.route(spans), strict=True)
            args = [self.content(x, own, done) for x, own in routes]
            done[key] = computed_on_host(value.operands, args, lambda: value.compute(args, spans))
        return done.get(key)

    def sizes_of(self, value: object) -> np.ndarray:
        """A static input, or one that depends on the length, as `[items, probes]`."""
        probes = len(self.timeline.probes)
        if isinstance(value, Sizes):
            return value.values.reshape(-1, probes)
        items = np.asarray(value) if isinstance(value, int | list | tuple) else static(value)
        return np.broadcast_to(items.reshape(-1, 1), (items.size, probes))

    def whole_shape(self, x: StreamTensor) -> np.ndarray:
        """The shape of a tensor over the whole sequence, as `[axes, probes]`."""
        shape = np.array(self.sizes_of(x.shape), np.int64)
        for axis, length in timed.time_axes(x).items():
            shape[axis] = getattr(x, "outer", 1) * length.values
        return shape

    def as_sizes(self, values: np.ndarray) -> Sizes | np.ndarray:
        constant = self.timeline.constant(values)
        return Sizes(values) if constant is None else np.asarray(constant)


def computed_on_host(
    operands: Sequence[object], contents: Sequence[np.ndarray | None], compute: Callable[[], object]
) -> np.ndarray | None:
    """`compute()`, if each operand has its content and the result is static."""
    if any(content is None and x is not None for x, content in zip(operands, contents, strict=True)):
        return None
    return result if is_static(result := compute()) else None


def as_array(value: Tensor) -> Array:
    """With no tag. Indices worked out from positions fit 32 bits, as the frames that they name do."""
    return value.saturated() if isinstance(value, Wide) else untagged(value)


def select(keep: Array, axis: int, frames: Tensor, fill: Fill) -> Permutable:
    """`frames` where `keep` is true along an axis, else `fill`; in the layout that they have."""
    stored, axes = _stored(frames)
    kept = jnp.where(spread(keep, axes[axis], stored.ndim), stored, jnp.asarray(fill, stored.dtype))
    return permuted(kept, axes)


def _stored(frames: Tensor) -> tuple[Array, tuple[int, ...]]:
    return as_stored(frames if isinstance(frames, Permuted) else traced(untagged(frames)))
