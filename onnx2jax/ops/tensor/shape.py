"""Operators that read or rearrange a shape, and leave the items as they are."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Context, Namespace, along, normalise, normalise_all, op, values
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.labels import FROM_SIZES, RESHAPES, Along, Axes, across, leading, new_axes, working_across
from onnx2jax.core.values import AsIs, Shaped, Static, is_empty, is_symbolic, rank_of
from onnx2jax.errors import InvalidInput, InvalidModel

Untagged = Array | tuple[Array, ...] | dict[object, object]
"""A tensor, a sequence or a map."""


@op("Identity", axes=across(), moves=("x",))
def identity(xp: Namespace, x: AsIs[Untagged]) -> Untagged:
    return x


@op("Shape", axes=FROM_SIZES)
def shape_of(xp: Namespace, x: Shaped[Array], *, start: int = 0, end: int | None = None) -> Array:
    return values.sizes_array(x.shape[start:end])


@op("Size", axes=FROM_SIZES)
def size_of(xp: Namespace, x: Shaped[Array]) -> Array:
    return values.sizes_array(math.prod(x.shape))


@op("Reshape", axes=RESHAPES, moves=("x",), sized_by="shape")
def reshape(xp: Namespace, x: Array, shape: Static[list[int]], *, allowzero: int = 0) -> Array:
    if any(not is_symbolic(size) and size < -1 for size in shape):
        raise InvalidInput(f"the shape {shape} has a negative size")
    if not allowzero:
        shape = [x.shape[normalise(axis, x.ndim)] if size == 0 else size for axis, size in enumerate(shape)]
    if not x.size and -1 in shape and 0 in shape:  # ONNX Runtime leaves the zeros out of the count
        rest = math.prod(size for size in shape if size not in (0, -1))
        shape = [math.prod(filter(None, x.shape)) // rest if size == -1 else size for size in shape]
    return x.reshape(shape)


@op("Flatten", axes=RESHAPES, moves=("x",))
def flatten(xp: Namespace, x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else normalise(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def reducing_given_axes(call: Call) -> Axes | None:
    """For an operator whose empty `axes` does not mean all: Squeeze then lets the sizes decide which go."""
    return Along("axes", reduces=True)(call) if call.get("axes") else None


@op("Squeeze", axes=reducing_given_axes, moves=("x",))
def squeeze(xp: Namespace, x: Array, axes: Static[list[int]] | None = None) -> Array:
    if axes:
        return x.squeeze(tuple({normalise(axis, x.ndim) for axis in axes}))
    if is_symbolic(*x.shape):
        raise InvalidInput("with no axes given, the result's rank depends on a symbolic dimension")
    return x.squeeze()


@op("Unsqueeze", axes=lambda call: new_axes(call, call.get("axes")), moves=("x",))
def unsqueeze(xp: Namespace, x: Array, axes: Static[list[int]]) -> Array:
    return xp.expand_dims(x, normalise_all(axes, x.ndim + len(axes)))


def _transpose_axes(call: Call) -> Axes:
    labels = range(call.rank("x"))
    return Axes([labels], [normalise_all(call.get("perm") or labels[::-1], len(labels))])


@op("Transpose", axes=_transpose_axes, moves=("x",))
def transpose(xp: Namespace, x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return xp.transpose(x, perm)


def _expanded(x: Array, shape: Sequence[int]) -> tuple[int, ...]:
    if any(not is_symbolic(size) and size < 0 for size in shape):
        raise InvalidInput(f"the shape {list(shape)} has a negative size")
    return jnp.broadcast_shapes(x.shape, tuple(shape))


@op("Expand", grows=_expanded, axes=RESHAPES, moves=("x",), sized_by="shape")
def expand(xp: Namespace, x: Array, shape: Static[list[int]]) -> Array:
    return xp.broadcast_to(x, _expanded(x, shape))


def _tiled(x: Array, repeats: Sequence[int]) -> list[int]:
    if len(repeats) != x.ndim:
        raise InvalidInput(f"repeats must have one item for each axis, not {len(repeats)}")
    return [size * count for size, count in zip(x.shape, repeats, strict=True)]


def _tile_axes(call: Call) -> Axes | None:
    return working_across(call, [axis for axis, count in enumerate(call.get("repeats")) if count != 1])


@op("Tile", grows=_tiled, axes=_tile_axes, moves=("x",))
def tile(xp: Namespace, x: Array, repeats: Static[list[int]]) -> Array:
    return xp.tile(x, repeats) if repeats else x


def joining(call: Call, places: Sequence[int]) -> Axes:
    """For an operator that joins the inputs at `places` along its `axis`, and skips the empty ones."""
    labels = range(max(rank_of(call.args[index]) for index in places))
    inputs = [labels if i in places and not is_empty(x) else () for i, x in enumerate(call.args)]
    return Axes(inputs, [labels], {normalise(call.get("axis"), len(labels))})


@op("Concat", axes=lambda call: joining(call, range(len(call.args))), moves=("first", "others"))
def concat(xp: Namespace, first: Array, *others: Array, axis: int) -> Array:
    require_same_type(first, *others)
    # ONNX Runtime skips an empty tensor whatever its other sizes are, and exported caches rely on it.
    parts = [x for x in (first, *others) if x.size != 0] or [first, *others]
    return xp.concatenate(parts, normalise(axis, parts[0].ndim))


@op("Split", axes=Along(), moves=("x",))
def split_(
    xp: Namespace,
    ctx: Context,
    x: Array,
    split: Static[list[int]] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Array]:
    axis, count = normalise(axis, x.ndim), len(ctx.outputs)
    length = x.shape[axis]
    if not split:
        if num_outputs is None and length % count != 0:
            raise InvalidInput(f"a length of {length} does not split into {count} equal parts")
        part = -(-length // count)
        split = [part] * (count - 1) + [length - part * (count - 1)]
    if len(split) != count or num_outputs not in (None, count):
        raise InvalidModel(f"it has {count} outputs, but makes {num_outputs or len(split)} parts")
    return pieces(x, split, axis)


def pieces(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise InvalidInput(f"the parts {list(sizes)} do not add up to the length {x.shape[axis]}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[along(axis, slice(start, stop))] for start, stop in bounds]


def _is_depth_innermost(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise InvalidModel(f"mode must be DCR or CRD, not {mode!r}")
    return mode == "DCR"


@op("DepthToSpace", ranks={"x": 4}, positive=("blocksize",), axes=leading(1), moves=("x",))
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if _is_depth_innermost(mode):
        x = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@op("SpaceToDepth", ranks={"x": 4}, positive=("blocksize",), axes=leading(1), moves=("x",))
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if _is_depth_innermost(mode) else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height // blocksize, width // blocksize)
