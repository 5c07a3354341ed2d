"""What an operator may know besides its inputs and attributes."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core.checks import Checks, enforce
from onnx2jax.core.padded import PaddedTensor, Uncut, fitted
from onnx2jax.core.sizes import Dim, Size, Variable, is_hosted, surely
from onnx2jax.core.values import (
    Array,
    Key,
    NeedsHost,
    NeedsValue,
    concrete,
    is_static,
    surely_at_most,
    x64_enabled,
)
from onnx2jax.errors import InvalidInput


@dataclass(frozen=True)
class Settings:
    """The options of `compile` that change how operators are lowered."""

    platform: str = "cpu"
    precision: str = "float32"
    check: bool = False

    @property
    def float_type(self) -> np.dtype:
        """The type that stands for float32, for an operator whose results are that whatever its inputs."""
        return np.dtype(np.float64 if self.precision == "float64" else np.float32)

    def require_x64(self) -> None:
        if self.precision == "float64" and not x64_enabled():
            raise InvalidInput(
                'precision="float64" needs jax.config.update("jax_enable_x64", True), or a '
                "`with jax.enable_x64(True)` around `compile` and every call"
            )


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
        pads: With no bound, a result whose size depends on values is padded to the most that it can hold.
        true_sizes: For an operator that runs on padded tensors, the sizes that its rule tells it, by name.
        real_mask: For the same, True at the real items of its first input.
        uses_buffer: For the same, its keys are a cache's buffer, which it writes and reads in place.
        is_portable: No native kernel may be used.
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
    pads: bool = False
    checks: Checks | None = None
    true_sizes: Mapping[str, Dim | Array] = field(default_factory=dict)
    real_mask: Array | None = None
    uses_buffer: bool = False
    is_portable: bool = False

    @property
    def is_bucketed(self) -> bool:
        return self.checks is not None and self.checks.is_bucketed

    @property
    def checks_values(self) -> bool:
        """Whether to test indices and divisors. A bucketed program traces some that an exact one folds."""
        return self.settings.check or (
            self.checks is not None and self.is_bucketed and self.checks.are_at_hand
        )

    def true_size(self, name: str, unpadded: Any) -> Any:
        size = self.true_sizes.get(name, unpadded)
        return size.value if isinstance(size, Size) else size

    def wants(self, index: int) -> bool:
        """Whether anything reads this output. For one that nothing reads, return None or leave it out."""
        return index < len(self.outputs) and bool(self.outputs[index])

    def key(self, seed: float | tuple[str, ...] | None) -> Key:
        """This node's random key. A `seed` replaces its names, so nodes with one seed draw alike.

        A pass may give other names as the seed, to draw as the node with those outputs does.
        """
        assert self.rng is not None
        source = tuple(self.outputs) if seed is None else seed
        own = "\0".join(source).encode() if isinstance(source, tuple) else np.float64(source).tobytes()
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

    def require(self, ok: ArrayLike | Size, message: str) -> None:
        """Refuses the input unless `ok` is true everywhere, as early as that can be known."""
        if isinstance(ok, int | Size) and (is_hosted(ok) or surely(ok)):
            if not (surely(ok) or ok):
                raise InvalidInput(message)
            return
        flag = jnp.all(ok.value if isinstance(ok, Size) else ok)
        flag, message = flag if self.live is None else flag | ~self.live, f"{self.label}: {message}"
        if self.checks is not None and self.checks.are_at_hand:
            self.checks.flags.append(flag)
            self.checks.messages.append(message)
        else:
            enforce(flag[None], [message])

    def room(self, most: int) -> int | None:
        """The length to pad a result of at most `most` items to. With None, the host works it out."""
        return most if self.bound is None and self.pads else self.bound

    def padded(self, array: Array, size: Array, most: int, axis: int = 0) -> PaddedTensor:
        """The result whose first `size` items along `axis` are real. It has `most` at the very most."""
        shape: list[Dim | Array] = list(array.shape)
        if (room := self.room(most)) is None:
            shape[axis] = size
            return Uncut(array, shape)
        if self.bound is not None and not surely_at_most(most, self.bound):
            message = f"the size of its result exceeds the bound of {self.bound}; raise it in bounds="
            self.require(size <= room, message)
            size = jnp.minimum(size, room)
        array = fitted(array, [*array.shape[:axis], room, *array.shape[axis + 1 :]])
        shape[axis] = Variable(0, room, size, is_hidden=self.bound is None).size
        return PaddedTensor(array, shape)
