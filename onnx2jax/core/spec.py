"""The declared type of an input or output."""

from dataclasses import dataclass, replace

import numpy as np

from onnx2jax.core.values import TEXT
from onnx2jax.errors import plain


@dataclass(frozen=True)
class Spec:
    """A declared type. A dimension is a size, a name or None; `shape` is None if the rank is unknown.

    `containers` wraps the tensor, outermost first, in "optional", "sequence" or "map".
    """

    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    containers: tuple[str, ...] = ()

    def within(self, container: str) -> "Spec":
        return replace(self, containers=(container, *self.containers))

    def __repr__(self) -> str:
        dtype = "unknown" if self.dtype is None else "string" if self.dtype == TEXT else self.dtype.name
        shape = ("...",) if self.shape is None else self.shape
        sizes = ("?" if size is None else plain(str(size)) for size in shape)
        return " of ".join([*self.containers, f"{dtype}[{', '.join(sizes)}]"])
