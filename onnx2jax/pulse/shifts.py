"""Items that were moved about between two time axes, and where they have come to rest.

They stream if the item at `(query, key)` came from `(query, key - query)`, give or take the direction
and an origin. A step then computes the source at just the distances that its keys have from its queries.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_static
from onnx2jax.errors import NotStreamable
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Field, Span, Spans

_PROBES = 16  # of each kind: the shortest inputs, and others at random
_NEAR_THE_ENDS = 8
_EVERY_DISTANCE = 1024  # at one probe of about this many queries, whole rows and columns are looked at


@dataclass(frozen=True)
class Move:
    """`whole` is the result's shape, as `[axes, probes]`. `back` tells where items were before, at a probe.

    Places are `[axes, items]`. One outside the input stands for an item that did not come from it.
    """

    whole: np.ndarray
    back: Callable[[np.ndarray, int], np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class Moved(Field):
    """The items of `source` after some moves. Its axes may have any size, so it cannot be read as it is."""

    source: Field
    moves: tuple[Move, ...]
    label: str

    @classmethod
    def by(cls, step: Step, call: Call, x: Field, move: Move) -> "Moved":
        source, moves, label = (
            (x.source, x.moves, x.label) if isinstance(x, Moved) else (x, (), call.ctx.label)
        )
        for length in source.lengths.values():
            step.timeline.require_frames(length, 1)
        rate = min(length.rate for length in source.lengths.values())
        shape = tuple(rate if size is None else int(size) for size in map(step.timeline.constant, move.whole))
        facts = call.op, shape, x.dtype, x.lengths, lambda *_: _refuse(label)
        return cls(
            *facts, delays=dict.fromkeys(x.lengths, 0), source=source, moves=(*moves, move), label=label
        )

    @property
    def whole(self) -> np.ndarray:
        return self.moves[-1].whole


@dataclass(frozen=True)
class _Shift:
    """Along `axes` lie the queries and the keys, and along `source_axes` the queries and the distances.

    Attributes:
        others: For each place on the remaining axes, that in the source; both as flat indices.
        sign: Whether the source counts distances up or down.
        origin: By probe, where the source has the distance 0.
        ahead: If given, items of keys further ahead than this came from somewhere else.
    """

    axes: Sequence[int]
    source_axes: Sequence[int]
    others: np.ndarray
    sign: int
    origin: Mapping[int, int]
    ahead: int | None


def _refuse(label: str) -> NoReturn:
    raise NotStreamable(
        f"{label} moves items along one of two time axes, and the only rule for that is "
        "a shift from relative positions to keys"
    )


def settled(step: Step, x: Moved) -> Field:
    shift, source = step.recall("shift", lambda: _find_shift(step, x)), x.source
    (queries, keys), (rows, columns) = shift.axes, shift.source_axes
    lengths = {queries: source.lengths[rows], keys: step.timeline.length(x.whole[keys])}
    longest = [step.timeline.most_frames(length) or 2**31 for length in lengths.values()]
    bounds = 1 - longest[0], longest[1] - 1 if shift.ahead is None else shift.ahead

    def distances(spans: Spans) -> np.ndarray:
        pair = spans[queries], spans[keys]
        if all(span.at is None and span.outer == 1 for span in pair):
            query, key = (np.arange(span.count) - span.delay for span in pair)
        elif all(is_static(span.at) and not any(span.origin.values()) for span in pair):
            query, key = (np.asarray(span.at) for span in pair)
        else:
            _refuse(x.label)
        return key - query[:, None]

    def needed(spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The source's columns, and which of them each query has for each key."""
        wanted = shift.sign * distances(spans).clip(*bounds)  # no table has the others, and none counts
        return np.arange(wanted.min(), wanted.max() + 1), wanted - wanted.min()

    def route(spans: Spans) -> list[Spans]:
        span = Span.over(source.lengths[columns], needed(spans)[0], origin=shift.origin)
        return [{rows: spans[queries], columns: span}]

    def compute(operands: Sequence[Tensor], spans: Spans) -> Array:
        scores, (taken, places) = untagged(operands[0]), needed(spans)
        xp = np if is_static(scores) else jnp
        scores = xp.moveaxis(scores, (rows, columns), (-2, -1)).reshape(-1, len(places) * len(taken))
        if not np.array_equal(shift.others, np.arange(len(scores))):
            scores = xp.take(scores, shift.others, 0)
        y = xp.take(scores, places + len(taken) * np.arange(len(places))[:, None], 1, mode="clip")
        return xp.moveaxis(y.reshape(*np.delete(x.shape, shift.axes), *places.shape), (-2, -1), shift.axes)

    def undefined(spans: Spans) -> np.ndarray:
        lost = np.expand_dims(distances(spans) > shift.ahead, tuple(range(x.ndim - 2)))
        return np.moveaxis(lost, (-2, -1), shift.axes)

    # With a delay, the check on masks goes through this tensor, even if it follows from positions.
    delays = {queries: source.delays.get(rows, lengths[queries].least_delay)}
    return Field(
        x.op,
        tuple(lengths[axis].rate if axis in lengths else size for axis, size in enumerate(x.shape)),
        x.dtype,
        dict(sorted(lengths.items())),
        compute,
        [source],
        route,
        delays if source.delays or shift.ahead is not None else {},
        frozenset(lengths),
        undefined=None if shift.ahead is None else undefined,
    )


def _find_shift(step: Step, x: Moved) -> _Shift:
    timeline = step.timeline
    varying = [axis for axis, size in enumerate(x.whole) if timeline.constant(size) is None]
    orders = itertools.product(itertools.permutations(varying), itertools.permutations(x.source.lengths))
    for axes, source_axes in orders if len(varying) == 2 else ():
        queries = x.source.lengths[source_axes[0]]
        same = timeline.holds(x.whole[axes[0]] == queries.values)
        extra = timeline.constant(x.whole[axes[1]] - queries.values)
        if not same or extra is None or source_axes[1] in x.source.delays:
            continue
        if shift := _fitted(step, x, axes, source_axes, int(extra)):
            return shift
    _refuse(x.label)


def _probes(step: Step, x: Moved) -> list[int]:
    """Some input lengths that work, by their index. The last is the longest."""
    timeline = step.timeline
    works = timeline.fits[timeline.probes % timeline.size] & (timeline.probes >= timeline.shortest)
    usable = np.flatnonzero(works & np.all([move.whole.min(0) > 0 for move in x.moves], 0))
    if not usable.size:
        _refuse(x.label)
    sizes, firsts = np.unique(x.whole.sum(0)[usable], return_index=True)
    spread = firsts[np.searchsorted(sizes, np.geomspace(sizes[0], sizes[-1], _PROBES).astype(np.int64))]
    drawn = np.random.default_rng(0).choice(usable, _PROBES)
    return np.unique([*usable[firsts[:_PROBES]], *usable[spread], *drawn, usable[-1]]).tolist()


def _fitted(
    step: Step, x: Moved, axes: Sequence[int], source_axes: Sequence[int], extra: int
) -> _Shift | None:
    """The shift along these axes, if a sample of items bears it out. Keys outnumber queries by `extra`."""
    shapes = [step.whole_shape(x.source), *(move.whole for move in x.moves[:-1])]
    rest, source_rest = (*np.delete(x.shape, axes), 1), (*np.delete(x.source.shape, source_axes), 1)
    order = np.argsort([*np.delete(np.arange(x.ndim), axes), *axes])

    def came_from(probe: int, *place: np.ndarray | int) -> np.ndarray:
        """From an item's place on the other axes, its query and its key: those in the source, or -1."""
        other, *pair = np.broadcast_arrays(*place)
        at, found = np.stack([*np.unravel_index(other, rest)[:-1], *pair])[order], np.ones(len(other), bool)
        for move, before in zip(x.moves[::-1], shapes[::-1], strict=True):
            moved = move.back(at, probe)
            at = moved.clip(0, before[:, probe, None] - 1)
            found &= (at == moved).all(0)
        other = np.ravel_multi_index((*np.delete(at, source_axes, 0), 0 * other), source_rest)
        return np.where(found, [other, *at[list(source_axes)]], -1)

    probes, every = _probes(step, x), np.arange(math.prod(rest))
    last = x.whole[axes[0]] - 1
    others = came_from(probes[-1], every, last[probes[-1]], 0)[0]
    sign = int(np.diff(came_from(probes[-1], 0, last[probes[-1]], np.arange(2))[2])[0])
    origin, ahead = {}, None
    for probe, grid in _grids(probes, x.whole[list(axes)]):
        other, query, key = (np.resize(own, max(grid[0].size, len(every))) for own in (every, *grid))
        origin[probe] = int(came_from(probe, every[:1], last[probe], 0)[2, 0] + sign * last[probe])
        found = came_from(probe, other, query, key)
        lost = ((found != [others[other], query, origin[probe] + sign * (key - query)]) | (found < 0)).any(0)
        if abs(sign) != 1 or np.any(lost & (key - query <= extra)):
            return None
        ahead = extra if lost.any() else ahead
    return _Shift(axes, source_axes, others, sign, origin, ahead)


def _grids(probes: Sequence[int], sizes: np.ndarray) -> Iterator[tuple[int, Sequence[np.ndarray]]]:
    """Probes, with queries and keys to look at. `sizes` has the counts of both at each probe."""
    for probe in probes:
        yield probe, np.meshgrid(*map(_sample, sizes[:, probe]))
    probe = min(probes, key=lambda probe: abs(sizes[0, probe] - _EVERY_DISTANCE))
    queries, keys = sizes[:, probe]
    yield probe, np.meshgrid(np.arange(queries), [0, keys - 1])
    yield probe, np.meshgrid([0, queries - 1], np.arange(keys))


def _sample(size: int) -> np.ndarray:
    ends = np.arange(_NEAR_THE_ENDS)
    return np.unique(np.clip([*ends, size // 3, size // 2, *(size - 1 - ends)], 0, size - 1))
