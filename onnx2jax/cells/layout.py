"""What a cell carries, and which inputs it makes itself."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from onnx2jax.api.signature import Specs
from onnx2jax.core import Graph, Node, Spec
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidInput, Unsupported, listed
from onnx2jax.ops.microsoft.group_query import group_query_attention
from onnx2jax.ops.microsoft.sparse_attention import sparse_attention
from onnx2jax.ops.tensor.shape import identity

Declared: TypeAlias = int | str | None
"""A dimension, as a file gives it."""

LENGTH = "cache length"
"""In a state, the true size of the axes that grow; -1 once a step has failed."""


@dataclass(frozen=True)
class Carried:
    """An input that is state.

    Attributes:
        output: Its next value, if the file gives one.
        axis: The one that grows.
        is_held: It is a cache of cross-attention, which a step only reads.
    """

    dtype: np.dtype
    shape: tuple[Declared, ...]
    output: str | None
    axis: int | None = None
    is_held: bool = False

    def sizes(self, dims: Mapping[str, int], length: int) -> tuple[int, ...]:
        """At the start. A held cache is empty, unless `dims` has its length."""
        return tuple(
            length if axis == self.axis else size_of(size, dims, 0 if self.is_held and axis else 1)
            for axis, size in enumerate(self.shape)
        )

    def spec(self, length: int | None) -> Spec:
        shape = (length if axis == self.axis else size for axis, size in enumerate(self.shape))
        return Spec(self.dtype, tuple(shape))


@dataclass(frozen=True)
class Decoder:
    """The names of the inputs that have their usual meaning beside a growing cache; "" for one it lacks.

    Attributes:
        batch: The first dimension of the tokens. It is called "batch" if the file gives it no name.
        counts_mask: The graph reads only how many ones each row of the mask has.
    """

    tokens: str = ""
    mask: str = ""
    positions: str = ""
    cache_positions: str = ""
    switch: str = ""
    batch: Declared = None
    counts_mask: bool = False

    @property
    def optional(self) -> tuple[str, ...]:
        return self.mask, self.positions, self.cache_positions


@dataclass(frozen=True)
class Layout:
    """`inputs` and `outputs` are those of a step. `context` is 0 if nothing grows."""

    carried: Mapping[str, Carried]
    inputs: Specs
    outputs: tuple[str, ...]
    decoder: Decoder
    dims: Mapping[str, int]
    context: int

    @property
    def growing(self) -> dict[str, int]:
        """The axis of each cache. The mask's history is one too."""
        return {name: x.axis for name, x in self.carried.items() if x.axis is not None}


def size_of(size: Declared, dims: Mapping[str, int], default: int = 1) -> int:
    return size if isinstance(size, int) else dims.get(size or "", default)


def find_decoder(graph: Graph, inputs: Specs, state: Iterable[str]) -> Decoder:
    """Beside `decoder_input_ids`, a plain `attention_mask` is the encoder's."""
    others = inputs.keys() - set(state)

    def first(*names: str) -> str:
        return next((name for name in names if name in others), "")

    def shape(name: str) -> tuple[Declared, ...]:
        return inputs[name].shape or (None, None)

    own = "decoder_" if first("decoder_input_ids", "decoder_inputs_embeds") else ""
    tokens = first(f"{own}input_ids", f"{own}inputs_embeds")
    mask = first("decoder_attention_mask", f"{own}attention_mask")
    positions = first("decoder_position_ids", f"{own}position_ids")
    cache_positions, switch = first("cache_position"), first("use_cache_branch")
    usual = mask, positions, cache_positions, switch
    if not tokens and any(usual):
        tokens = first(*(name for name in inputs if name not in usual and len(inputs[name].shape or ()) > 1))
    if not tokens or len(shape(tokens)) < 2:
        return Decoder()
    if positions and len(shape(positions)) != 2:  # those are the caller's to give
        positions = ""
    batch, counts_mask = shape(tokens)[0] or "batch", any(map(_attends_by_length, graph.nodes))
    return Decoder(tokens, mask, positions, cache_positions, switch, batch, counts_mask)


def _attends_by_length(node: Node) -> bool:
    """Only `attention_bias`, GroupQueryAttention's eleventh input, could tell where the mask has zeros."""
    return node.is_a(sparse_attention) or (node.is_a(group_query_attention) and not any(node.inputs[10:11]))


def find_carried(
    graph: Graph, inputs: Specs, pairs: Mapping[str, str], *, is_merged: bool
) -> dict[str, Carried]:
    """The state, before it is known what grows."""
    carried = {}
    for name, spec in inputs.items():
        node = graph.producers.get(pairs.get(name, ""))
        is_unchanged = name not in pairs or (node and node.is_a(identity) and node.inputs == (name,))
        # A merged decoder gives these in its first step, and dummies from then on.
        is_held = bool(re.match("past.*(encoder|cross)", name) and (is_unchanged or is_merged))
        if name in pairs or is_held:
            carried[name] = Carried(*_tensor_type(name, spec), pairs.get(name), is_held=is_held)
    return carried


def _tensor_type(name: str, spec: Spec) -> tuple[np.dtype, tuple[Declared, ...]]:
    if spec.containers or spec.dtype == TEXT:
        raise Unsupported(f"the state {name!r} is a {spec}; a cell carries only tensors of numbers")
    if spec.dtype is None or spec.shape is None:
        raise InvalidInput(
            f"the file does not say what type or rank the state {name!r} has; declare it there"
        )
    return spec.dtype, spec.shape


def with_history(
    carried: Mapping[str, Carried], inputs: Specs, decoder: Decoder, dims: Mapping[str, int]
) -> dict[str, Carried]:
    """Adds the mask. It and the caches get the tokens' batch, whatever the exporter has called theirs."""

    def with_batch(x: Carried) -> Carried:
        is_cache = x.is_held or x.axis not in (None, 0)
        is_open = is_cache and not isinstance(x.shape[0], int) and x.shape[0] not in dims
        return replace(x, shape=(decoder.batch, *x.shape[1:])) if is_open else x

    carried = {name: with_batch(x) for name, x in carried.items()}
    if decoder.mask:
        dtype, shape = _tensor_type(decoder.mask, inputs[decoder.mask])
        if len(shape) != 2:
            raise Unsupported(
                f"{decoder.mask!r} is a {inputs[decoder.mask]}, and a cell keeps the history only of a mask "
                "of [batch, tokens]. Export the model with such a mask"
            )
        carried[decoder.mask] = Carried(dtype, (decoder.batch, shape[1]), None, axis=1)
    return carried


def context_for(carried: Mapping[str, Carried], dims: Mapping[str, int], max_context: int | None) -> int:
    """A buffer of fixed size needs no `max_context`."""
    lengths = {name: size_of(x.shape[x.axis], dims, 0) for name, x in carried.items() if x.axis is not None}
    if not lengths:
        return 0
    most = min(filter(None, lengths.values()), default=None)
    if (context := max_context or most) is None:
        raise InvalidInput(
            f"the state {listed(lengths, 3)} grows with each step, so give max_context, the most items that "
            "it may hold. If it keeps a fixed size after all, give that in dims="
        )
    if most is not None and context > most:
        raise InvalidInput(f"max_context is {context}, but the cache has room for only {most}")
    return context
