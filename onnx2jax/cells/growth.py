"""Which axis of a state grows. Declared names cannot tell: exporters make them up."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import jax
import numpy as np

from onnx2jax.api.signature import Specs
from onnx2jax.cells.layout import Carried, Decoder, size_of
from onnx2jax.core import Array, Graph
from onnx2jax.errors import Error, Unsupported
from onnx2jax.ops.microsoft.group_query import group_query_attention
from onnx2jax.ops.microsoft.sparse_attention import sparse_attention
from onnx2jax.ops.tensor.shape import concat

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Probe: TypeAlias = Callable[[Mapping[str, Array | jax.ShapeDtypeStruct]], Shapes]
"""The shapes of a model's outputs for some inputs."""


def with_growing_axes(
    carried: Mapping[str, Carried],
    graph: Graph,
    inputs: Specs,
    decoder: Decoder,
    dims: Mapping[str, int],
    probe: Probe,
) -> dict[str, Carried]:
    """The usual spellings are read off the graph, which saves tracing it."""
    carried = {name: replace(x, axis=_plain_axis(graph, name, x, dims)) for name, x in carried.items()}
    unclear = {name: x for name, x in carried.items() if x.axis is None and _open_axes(x, dims)}
    if not unclear:
        return carried
    feeds = _smallest_step(inputs, decoder, dims)
    try:
        shapes = probe(feeds)
    except Error:  # it needs longer inputs. If the state grows all the same, a step says so
        return carried
    for name, x in unclear.items():
        shape = shapes[x.output or ""]
        grown = [axis for axis in _open_axes(x, dims) if len(shape) == len(x.shape) and shape[axis] > 1]
        if len(grown) > 1:
            raise Unsupported(
                f"the state {name!r} goes from {list(feeds[name].shape)} to {list(shape)} in a step, and "
                "only one axis may grow. Give the sizes of the others in dims="
            )
        carried[name] = replace(x, axis=grown[0] if grown else None)
    return carried


def _open_axes(x: Carried, dims: Mapping[str, int]) -> list[int]:
    sizes = () if x.is_held else x.shape
    return [axis for axis, size in enumerate(sizes) if not isinstance(size, int) and size not in dims]


def _plain_axis(graph: Graph, name: str, x: Carried, dims: Mapping[str, int]) -> int | None:
    node = graph.producers.get(x.output or "")
    if node is None or name not in node.inputs or not x.shape:
        return None
    if node.is_a(group_query_attention, sparse_attention) and len(x.shape) == 4:  # the size may be fixed
        return None if node.get("sliding_window_cache") else 2
    axis = node.get("axis") % len(x.shape) if node.is_a(concat) else None
    return axis if axis in _open_axes(x, dims) else None


def _smallest_step(
    inputs: Specs, decoder: Decoder, dims: Mapping[str, int]
) -> dict[str, Array | jax.ShapeDtypeStruct]:
    """A past of one item, and one item more."""
    shapes = {name: [size_of(size, dims) for size in spec.shape or ()] for name, spec in inputs.items()}
    if decoder.mask:
        shapes[decoder.mask][-1:] = [2]
    feeds: dict[str, Array | jax.ShapeDtypeStruct] = {
        name: jax.ShapeDtypeStruct(shapes[name], jax.dtypes.canonicalize_dtype(spec.dtype or np.float32))
        for name, spec in inputs.items()
        if spec.dtype is None or spec.dtype.kind != "T"
    }
    if decoder.switch:
        feeds[decoder.switch] = np.ones(shapes[decoder.switch], bool)
    return feeds
