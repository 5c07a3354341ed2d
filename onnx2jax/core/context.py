"""What an operator may know besides its inputs and attributes."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core import flow
from onnx2jax.core.tagged import PaddedTensor, Uncut
from onnx2jax.core.values import Array, Key, NeedsHost, NeedsValue, concrete, is_static
from onnx2jax.errors import InvalidInput

FAILED_CHECK = "onnx2jax check failed: "


@dataclass(frozen=True)
class Settings:
    """The options of `compile` that change how operators are lowered."""

    platform: str = "cpu"
    precision: str = "float32"
    check: bool = False
    bounded: bool = False  # some node has a bound, so the program may call back to raise


class Subgraph(Protocol):
    """A graph attribute, as an operator receives it: a function that has captured its outer values."""

    @property
    def input_count(self) -> int: ...

    @property
    def output_count(self) -> int: ...

    def __call__(
        self, *inputs: object, step: ArrayLike | None = None, live: Array | None = None
    ) -> list[Any]:
        """`step` is the iteration, which gives random operators a key of their own.

        `live` says whether the results count: `vmap` also runs dead branches and finished loops.
        """


@dataclass(frozen=True)
class Context:
    """Passed to an operator that has a parameter named `ctx`.

    Attributes:
        exact: The last bit of the result decides a rounding or a comparison; see `core.rounding`.
        widens: It is int64 arithmetic on run-time values, which keeps 64 bits while x64 is off.
        carried: It gives its codes as floats, which can have a derivative.
        real_count: For a mean along padded axes, how many of the items in each are real.
    """

    settings: Settings
    label: str = ""
    outputs: Sequence[str] = ("",)
    bound: int | None = None
    rng: Key | None = None
    on_host: bool = False
    live: Array | None = None
    exact: bool = False
    widens: bool = False
    carried: bool = False
    real_count: Array | None = None

    def wants(self, index: int) -> bool:
        """Whether anything reads this output. For one that nothing reads, return None or leave it out."""
        return index < len(self.outputs) and bool(self.outputs[index])

    def key(self, seed: float | None) -> Key:
        """This node's random key. A `seed` replaces its names, so nodes with one seed draw alike."""
        assert self.rng is not None
        own = "\0".join(self.outputs).encode() if seed is None else np.float64(seed).tobytes()
        return jax.random.fold_in(self.rng, np.uint32(zlib.crc32(own)))

    def content(self, value: object) -> np.ndarray:
        """An `AsIs` input as a NumPy array, for an operator that runs on the host if it has no bound."""
        if is_static(value):
            return value
        reason = "the size of its result depends on values"
        if not self.on_host:
            raise NeedsHost(reason)
        if (content := concrete(value)) is None:
            raise NeedsValue(value, reason)
        return content

    def guarded(self, value: Any, ok: ArrayLike, message: str) -> Any:
        """`value`, a pytree, once `ok` is true everywhere; otherwise the program raises from a callback."""
        # JAX logs a callback's traceback and then raises it too. For a failed check, once is enough.
        logging.getLogger(jax.pure_callback.__module__).addFilter(_is_news)
        raise_unless = partial(_raise_unless, f"{self.label}: {message}")
        ok = jnp.all(ok) if self.live is None else jnp.all(ok) | ~self.live
        flag = jax.ShapeDtypeStruct((), bool)
        passed = flow.cond(
            ok, lambda: ok, lambda: jax.pure_callback(raise_unless, flag, ok, vmap_method="expand_dims")
        )
        return jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), value)

    def padded(self, array: Array, size: Array, axis: int = 0) -> PaddedTensor:
        """The result whose first `size` items along `axis` are real, cut to this node's bound."""
        shape: list[int | Array] = list(array.shape)
        if self.bound is None:
            shape[axis] = size
            return Uncut(array, shape)
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = (0, self.bound - array.shape[axis], 0)
        array = jax.lax.pad(array, jnp.zeros((), array.dtype), widths)
        message = f"the size of its result exceeds the bound of {self.bound}; raise it in bounds="
        array, shape[axis] = self.guarded((array, size), size <= self.bound, message)
        return PaddedTensor(array, shape)


def _raise_unless(message: str, ok: np.ndarray) -> np.ndarray:
    if not np.all(ok):
        raise InvalidInput(FAILED_CHECK + message)
    return ok


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and FAILED_CHECK in str(record.exc_info[1]))
