"""Holds the tensors that operators make on the host to their limits.

A small file can grow a constant step by step, and a real model can join gigabytes of weights. What
tells them apart is how much data lies behind a result, so each large one is remembered with its sources.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from onnx2jax import limits
from onnx2jax.core.context import Context, Settings
from onnx2jax.core.values import is_static, is_text

NOTABLE = 2**16
"""A tensor of at most this many items is not accounted for."""
_PER_CHARACTER = 4  # items: text is copied several times on its way through an operator

T = TypeVar("T")


@dataclass(frozen=True)
class _Made:
    sources: dict[int, int]
    """By id, the sizes of the weights and inputs that it comes from."""
    model: Settings
    """Each model has settings of its own, and so a total of its own."""
    charge: int
    """Its bytes, unless its sources account for them or it is a view."""


# Arrays cannot be hashed, so they go by id. An entry goes with its array, before the id can be used again.
_MADE: dict[int, _Made] = {}


def made_on_host(ctx: Context, make: Callable[[], T], items: int, operands: Sequence[object]) -> T:
    """The result of `make`, which has about `items` items, if the limits allow it."""
    arrays = list(filter(is_static, operands))
    sizes = {id(x): _size(x) for x in arrays}
    size = items * max((sizes[id(x)] // x.size for x in arrays if is_text(x) and x.size), default=1)
    largest = max(sizes.values(), default=0)
    if max(size, largest) <= NOTABLE and not any(map(is_text, arrays)):
        return make()
    sources = _sources(sizes)
    backed = limits.FOLDED_GROWTH * sum(sources.values())
    most, what = max(limits.FOLDED_ELEMENTS + backed, largest), "the items of a constant folded on the host"
    limits.enforce(size, most, what)
    result = make()
    for y in filter(is_static, jax.tree.leaves(result)):
        if id(y) not in sizes and id(y) not in _MADE and (own := _size(y)) > NOTABLE:
            limits.enforce(own, most, what)  # the length of text is known only now
            is_view = 0 in y.strides or any(np.may_share_memory(x, y) for x in arrays)
            _record(y, _Made(sources, ctx.settings, 0 if is_view or own <= backed else max(y.nbytes, own)))
    return result


def _sources(sizes: Mapping[int, int]) -> dict[int, int]:
    """A large operand is a source, unless it was made here: then it stands for its own sources."""
    sources = {key: size for key, size in sizes.items() if size > NOTABLE and key not in _MADE}
    for key in filter(_MADE.__contains__, sizes):
        sources |= _MADE[key].sources
    return sources


def _record(array: np.ndarray, made: _Made) -> None:
    _MADE[id(array)] = made
    weakref.finalize(array, _MADE.pop, id(array), None)
    total = sum(other.charge for other in _MADE.copy().values() if other.model is made.model)
    limits.enforce(total, limits.FOLDED_BYTES, "the bytes of all constants folded on the host")


def joined(ctx: Context, join: Callable[[Sequence[np.ndarray]], np.ndarray], parts: Sequence[Any]) -> Any:
    """Static parts as one tensor. Numbers that a loop on the host has computed are data, not constants."""
    if ctx.on_host and not is_text(parts[0]):
        return join(parts)
    return made_on_host(ctx, lambda: join(parts), sum(x.size for x in parts), parts)


def _size(x: np.ndarray) -> int:
    if not is_text(x) or not x.size:
        return x.size
    distinct = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]  # of a broadcast
    characters = int(np.strings.str_len(distinct).sum()) * (x.size // distinct.size)
    return x.size + _PER_CHARACTER * characters
