"""What an operator may know besides its inputs and attributes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InvalidInput
from onnx2jax.ops.tagged import Padded, Uncut
from onnx2jax.ops.values import Array

FAILED_CHECK = "onnx2jax check failed: "


@dataclass(frozen=True)
class Settings:
    """The options of `compile` that change how operators are lowered."""

    platform: str = "cpu"
    precision: str = "float32"
    check: bool = False


class Subgraph(Protocol):
    """A graph attribute, as an operator receives it: a function that has captured its outer values."""

    @property
    def input_count(self) -> int: ...

    @property
    def output_count(self) -> int: ...

    def __call__(self, *inputs: Any, step: Any = None) -> list[Any]:
        """`step` is the iteration, which gives random operators a key of their own."""


@dataclass(frozen=True)
class Context:
    """Passed to an operator that has a parameter named `ctx`."""

    settings: Settings
    label: str = ""
    outputs: Sequence[str] = ("",)
    bound: int | None = None
    rng: Any = None
    on_host: bool = False

    def wants(self, index: int) -> bool:
        """Whether anything reads this output. For one that nothing reads, return None or leave it out."""
        return index < len(self.outputs) and bool(self.outputs[index])

    def key(self) -> Array:
        """This node's own random key. The operator must be registered with `random=True`."""
        return jax.random.fold_in(self.rng, np.uint32(zlib.crc32("\0".join(self.outputs).encode())))

    def guarded(self, value: Array, ok: Array, message: str) -> Array:
        """`value`, once `ok` is true everywhere; otherwise the program raises. Costs a host callback."""
        raise_unless = partial(_raise_unless, f"{self.label}: {message}")
        flag = jax.ShapeDtypeStruct((), bool)
        passed = jax.pure_callback(raise_unless, flag, jnp.all(ok), vmap_method="expand_dims")
        return jnp.where(passed, value, jnp.zeros_like(value))

    def padded(self, array: Array, size: Array, axis: int = 0) -> Padded:
        """The result whose first `size` items along `axis` are real, cut to this node's bound."""
        shape = list(array.shape)
        if self.bound is None:
            shape[axis] = size
            return Uncut(array, shape)
        message = f"the size of its result exceeds the bound of {self.bound}; raise it in bounds="
        shape[axis] = self.guarded(size, size <= self.bound, message)
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = (0, self.bound - array.shape[axis], 0)
        return Padded(jax.lax.pad(array, jnp.zeros((), array.dtype), widths), shape)


def _raise_unless(message: str, ok: np.ndarray) -> np.ndarray:
    if not np.all(ok):
        raise InvalidInput(FAILED_CHECK + message)
    return ok
