"""Applies the functions given to `Model.tap`.

They run between stages, in the caller's own trace, so no program holds a function or what it closes over.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import cast

import jax
import numpy as np

from onnx2jax.core import Node, Value
from onnx2jax.core.padded import PaddedTensor, Uncut, fitted, padded_in
from onnx2jax.core.sizes import variables_of
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import Failed, is_top_level, is_tracer, traced
from onnx2jax.runtime.interpreter import Blocked


class Patches(dict[str, Callable[[Value, dict[str, Value]], Value]]):
    """The functions of one call, by tensor. As a dict it stays on the host, and out of every cache key."""

    def unchanged(self) -> "Patches":
        """For a run in which only shapes count."""
        return Patches(dict.fromkeys(self, lambda value, seen: value))


def apply_patch(node: Node, given: Mapping[str, object]) -> dict[str, Value]:
    """The outputs of a `patch` node by name. An exception of the function's own passes as it is."""
    source, functions, size = node.input("x"), node.input("functions"), node.input("size")
    read = [node.inputs[index] for index in node.op.places(["seen"], len(node.inputs))]
    values = cast(Mapping[str, Value], given)
    original, patches = values[source], cast(Patches, given[functions])
    for name in (source, *read):
        if any(map(_is_unasked_padding, padded_in(values[name]))):
            raise Blocked(node, "its size depends on values", name)
    # Under `jit`, arithmetic on a known size would give a tracer, which can size nothing.
    is_known_size = size and not (is_top_level() or is_tracer(original))
    with jax.ensure_compile_time_eval() if is_known_size else contextlib.nullcontext():
        seen = {name: _plain(values[own]) for name, own in zip(node.get("names"), read, strict=True)}
        result = patches[node.get("tensor")](_plain(original), seen)
    outputs = zip(node.outputs, (_padded_like(original, result), cast(Value, Patches())), strict=True)
    return {name: y for name, y in outputs if name}


def _is_unasked_padding(x: PaddedTensor) -> bool:
    return isinstance(x, Uncut) or any(variable.is_hidden for variable in variables_of(x.shape))


def _plain(value: Value) -> Value:
    """With no tag, but for padding whose true sizes are traced."""
    if isinstance(value, Failed):
        raise value.kind(value.message)
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, PaddedTensor):
        return value.trim() if value.is_concrete else value.cleared()
    return untagged(value)


def _padded_like(original: Value, result: Value) -> Value:
    if isinstance(original, tuple) and isinstance(result, tuple):
        return tuple(map(_padded_like, original, result))
    if not isinstance(original, PaddedTensor):
        return result
    assert isinstance(result, np.ndarray | jax.Array)
    return PaddedTensor(fitted(traced(result), original.array.shape), original.shape)
