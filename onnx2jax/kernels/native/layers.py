"""What products and convolutions share: the layouts of their weights, and their fused finish."""

import abc
import enum
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from onnx2jax.core import Array
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.placement import aligned_empty
from onnx2jax.core.tagged import Tagged
from onnx2jax.kernels.finishing import Activation, Curve, KnownActivation, finished
from onnx2jax.kernels.native.primitive import Form, Jvp, Shape

_PANEL = 16  # columns


class WeightOrder(enum.IntEnum):
    BY_ROWS = 0
    BY_COLUMNS = 1
    IN_PANELS = 2
    TURNED_PANELS = 3  # those of the transposition


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Panels(Tagged):
    """A weight matrix in the order that a kernel reads it: `[groups, panels, words, 16 columns, terms]`.

    A word of 32 bits holds the terms of as many neighbouring rows as fit. Each group of columns fills whole
    panels and words, with zeros.
    """

    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    @classmethod
    def of(cls, w: Array, groups: int = 1) -> "Panels":
        """`w` is `[..., columns]`. Its rows may have several axes, which saves a copy of filters."""
        (*outer, inner, width), terms = w.shape, 4 // w.itemsize
        by_group = np.reshape(w, (*outer, inner, groups, width // groups))
        if inner % terms or width // groups % _PANEL:
            ends = [0] * len(outer) + [-inner % terms, 0, -(width // groups) % _PANEL]
            by_group = np.pad(by_group, [(0, end) for end in ends])
        split = by_group.reshape(*outer, -1, terms, groups, by_group.shape[-1] // _PANEL, _PANEL)
        ordered = np.moveaxis(split, (-3, -2, -4), (0, 1, -1))
        array = aligned_empty(ordered.shape, w.dtype)
        if terms == 1 and ordered.strides[-2] == 4:  # NumPy moves a whole line faster than its 16 items
            array[..., 0].view("V64")[...] = ordered[..., 0].view("V64")
        else:
            array[...] = ordered
        return cls(array.reshape(*array.shape[:2], -1, _PANEL, terms), w.size // width, width)

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def ndim(self) -> int:
        return 2

    def plain(self) -> Array:
        groups, panels = self.array.shape[:2]
        by_group = self.array.transpose(2, 4, 0, 1, 3).reshape(-1, groups, panels * _PANEL)
        return by_group[: self.rows, :, : self.columns // groups].reshape(self.shape)


Weights = Array | Panels
Layer = tuple[Array, Weights, Array | None, Array | None]
"""The input, the weights, a bias for each feature, and a residual with the result's shape."""


@dataclass(frozen=True)
class FusedLayer(Form[Layer]):
    """Sums of products, and their finish. `is_bare` says that there is no bias, residual or activation."""

    activation: KnownActivation | None = field(default=None, kw_only=True)
    is_bare: bool = field(default=True, kw_only=True)

    @abc.abstractmethod
    def sums(self, x: Array, w: Weights) -> Array:
        """The portable form of what comes before the finish."""

    def fused(
        self, x: Array, w: Weights, bias: Array | None, activation: Activation | None, residual: Array | None
    ) -> Array:
        """The layer with as much of its finish as the kernel can take. The terms broadcast as in any sum."""
        if is_half(x.dtype):
            return finished(self.bare(x.astype(np.float32), w).astype(x.dtype), bias, activation, residual)
        shape, _ = self.result((x, w, None, None))
        # The kernel adds one term for each feature and one for each item. XLA adds what is left.
        by_feature = by_item = left = None
        for term in (term for term in (bias, residual) if term is not None):
            fits = term.dtype == np.float32 and 0 < term.ndim <= len(shape)
            if fits and term.size == term.shape[-1] == shape[-1]:
                by_feature = term.ravel() if by_feature is None else by_feature + term.ravel()
            elif fits and term.shape == shape and by_item is None:
                by_item = term
            else:
                left = term if left is None else left + term
        inner = activation if left is None and isinstance(activation, KnownActivation) else None
        is_bare = inner is None and by_feature is None and by_item is None
        y = replace(self, activation=inner, is_bare=is_bare)((x, w, by_feature, by_item))
        return finished(y, left, None if inner else activation)

    def bare(self, x: Array, w: Weights) -> Array:
        return replace(self, activation=None, is_bare=True)((x, w, None, None))

    def by_row(self, operands: Layer) -> tuple[int, ...]:
        return 0, 3

    @property
    def is_bilinear(self) -> bool:
        return self.is_bare

    def portable(self, operands: Layer) -> Array:
        x, w, bias, residual = operands
        return finished(self.sums(x, w), bias, self.activation, residual)

    def derivative(self, operands: Layer, along: Jvp[Layer]) -> tuple[Array, Array]:
        if self.activation is None:
            return self(operands), along(lambda own: finished(self.bare(*own[:2]), own[2], None, own[3]))[1]
        linear = replace(self, activation=None, is_bare=operands[2] is None and operands[3] is None)
        sums, tangent = along(linear)
        if not self.activation.keeps_slope:
            return jax.jvp(jax.checkpoint(self.activation), (sums,), (tangent,))
        y = self(operands)
        return y, jax.jvp(self.activation, (y,), (tangent,))[1]


def curve_of(activation: KnownActivation | None) -> dict[str, object]:
    """A kernel's attributes for the activation."""
    if activation is None:
        return {"curve": Curve.NONE, "alpha": 0.0, "beta": 0.0}
    return {"curve": activation.curve, "alpha": float(activation.alpha), "beta": float(activation.beta)}
