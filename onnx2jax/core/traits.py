"""The facts that an operator states about itself. Passes and rules read these, and never its name."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.dtypes import highest, is_float, lowest
from onnx2jax.core.values import Array

if TYPE_CHECKING:
    from onnx2jax.core.call import Call
    from onnx2jax.core.labels import Axes


def at_least(rank: int) -> range:
    """For `ranks=`: this rank or any higher one."""
    return range(rank, sys.maxsize)


def zero(dtype: np.dtype) -> np.ndarray:
    return np.zeros((), dtype)


@dataclass(frozen=True)
class Monoid:
    """How the results for two parts of an axis combine, and the item that changes no result."""

    combine: Callable[[Array, Array], Array]
    neutral: Callable[[np.dtype], np.ndarray]


SUM = Monoid(jnp.add, zero)
PRODUCT = Monoid(jnp.multiply, lambda dtype: np.ones((), dtype))
MAXIMUM = Monoid(jnp.maximum, lowest)
MINIMUM = Monoid(jnp.minimum, highest)


@dataclass(frozen=True, eq=False, kw_only=True)
class Traits:
    """The keywords of `op`. Inputs go by the names of the function's parameters.

    Attributes:
        elementwise: Inputs broadcast together, and each result depends on one item of each.
        axes: For any other operator, where it puts each axis (see `core.labels`), or why it keeps none.
        monoid: It reduces or accumulates with this.
        ignores: An item that it does not notice along the axes that it works across, if not the monoid's.
        divides: Its last step is a division. With a monoid, that is by the count of items.
        moves: Every output holds items of these inputs, or zeros, at places that their values do not decide.
        selects: Its first output holds items of these inputs, or zeros, chosen by their values.
        arithmetic: It means the same on integers as on floats; and how large a result can get.
        steps: Its result jumps, so the last bit of an input can decide it.
        singular: By input, a value at which it has a finite slope, where it lacks one at others.
        positions: The inputs that are indices or counts.
        sized_by: The input whose values are the sizes of its result.
        learns: The inputs that are trained when they are stored in the file.
        untrained: The inputs that never are, such as statistics and tables.
        gives_codes: Its first output is quantised, and comes as floats if `ctx.carried`.
        hashes: It gives 32 bits that depend on its input's width, which JAX forgets while x64 is off. So it
            takes the attribute `key_type`: the input's type in the file, or None if that is unknown.
        grows: From the inputs and attributes, the shape of a result that can dwarf its inputs.
        upcast: float16 and bfloat16 inputs arrive as float32, and float32 results go back.
        host: Runs in NumPy, outside the compiled program.
        random: Draws on `ctx.key`, so it never folds.
        bounded: The size of its result, or its trip count, can be limited with `bounds=`.
        ranks: By input, the rank that it must have, or `at_least(rank)`.
        integers: The inputs that must be integers, besides the static ones annotated so.
        positive: The attributes that must be 1 or more.
        needs: The inputs that a node must give, although one under another name of the operator need not.
    """

    elementwise: bool = False
    axes: "Callable[[Call], Axes | None] | str" = ""
    monoid: Monoid | None = None
    ignores: Callable[[np.dtype], np.ndarray] | None = None
    divides: bool = False
    moves: tuple[str, ...] = ()
    selects: tuple[str, ...] = ()
    arithmetic: Literal["no larger", "adds", "multiplies"] | None = None
    steps: bool = False
    singular: Mapping[str, float] = field(default_factory=dict)
    positions: tuple[str, ...] = ()
    sized_by: str = ""
    learns: tuple[str, ...] = ()
    untrained: tuple[str, ...] = ()
    gives_codes: bool = False
    hashes: bool = False
    grows: Callable[..., Sequence[int]] | None = None
    upcast: bool = False
    host: bool = False
    random: bool = False
    bounded: bool = False
    ranks: Mapping[str, int | range] = field(default_factory=dict)
    integers: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()

    @property
    def neutral(self) -> Callable[[np.dtype], np.ndarray] | None:
        return self.ignores or (self.monoid.neutral if self.monoid else None)

    def safe_item(self, name: str, dtype: np.dtype) -> float | None:
        """What to put where an input has no real item; None if any finite value will do."""
        if name in self.singular:
            return self.singular[name] if is_float(dtype) else math.ceil(self.singular[name])
        return 0 if name in self.positions else None
