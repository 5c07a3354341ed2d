"""Arithmetic on the sizes of axes, each of which is fixed or depends on values."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from onnx2jax.core import Array
from onnx2jax.core.tagged import Size

Dim: TypeAlias = int | Size


def varies(*sizes: Dim | Array) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def padded_size(size: Dim) -> int:
    return size.bound if isinstance(size, Size) else size


def true_size(size: Dim | Array) -> int | Array:
    return size.value if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for every input."""
    return true_size(a) is true_size(b) if varies(a, b) else bool(a == b)


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    long = [size for size in sizes if not same(size, 1)]
    varying = [size for size in long if isinstance(size, Size)]
    if not varying or len(varying) < len(long):
        return next((size for size in long if not varies(size)), 1)
    bounds = [size.bound for size in varying]
    if all(same(size, varying[0]) for size in varying):
        return Size(varying[0].value, functools.reduce(jax.core.min_dim, bounds))
    value = functools.reduce(lambda a, b: jnp.where(a == 1, b, a), [size.value for size in varying])
    return Size(value, functools.reduce(jax.core.max_dim, bounds))


def broadcast_dims(*shapes: Sequence[Dim]) -> list[Dim]:
    rank = max(map(len, shapes))
    columns = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes), strict=True)
    return [broadcast_size(column) for column in columns]


def affine(size: Dim, scale: int, offset: int) -> Dim:
    """`size * scale + offset`, and no less than 0."""
    if scale == 1 and offset == 0:
        return size
    bound = jax.core.max_dim(padded_size(size) * scale + offset, 0)
    return Size(jnp.maximum(size.value * scale + offset, 0), bound) if isinstance(size, Size) else bound


def product(sizes: Sequence[Dim]) -> Dim:
    varying = [size for size in sizes if isinstance(size, Size)]
    factor = math.prod(size for size in sizes if not isinstance(size, Size))
    if len(varying) > 1:
        value = math.prod(size.value for size in varying)
        varying = [Size(jnp.asarray(value), math.prod(map(padded_size, varying)))]
    return affine(varying[0], factor, 0) if varying else factor
