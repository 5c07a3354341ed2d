"""The geometry that convolutions and pools share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onnx2jax.core.call import Call
from onnx2jax.core.sizes import Dim, greatest, surely
from onnx2jax.core.values import Array, is_symbolic
from onnx2jax.errors import InvalidInput, InvalidModel

Ints = Sequence[int] | None


@dataclass(frozen=True)
class Window:
    """A kernel that slides over spatial axes, with the padding before and after each."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @classmethod
    def of(
        cls, kernel: Sequence[int], strides: Ints = None, dilations: Ints = None, pads: Ints = None
    ) -> "Window":
        """From ONNX's attributes, with explicit padding."""
        rank = len(kernel)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        if not rank or (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise InvalidModel(f"strides, dilations and pads do not fit a kernel of {rank} axes")
        if min(*kernel, *strides, *dilations) < 1:
            raise InvalidModel("kernel sizes, strides and dilations must be positive")
        sides = tuple(zip(pads[:rank], pads[rank:], strict=True))
        return cls(tuple(kernel), tuple(strides), tuple(dilations), sides)

    @classmethod
    def declared_by(cls, call: Call, kernel: Sequence[int]) -> "Window":
        return cls.of(kernel, call.get("strides"), call.get("dilations"), call.get("pads"))

    @property
    def onnx_pads(self) -> list[int]:
        return [int(pair[side]) for side in (0, 1) for pair in self.pads]

    def with_pads(self, axis: int, pads: tuple[int, int]) -> "Window":
        return replace(self, pads=(*self.pads[:axis], pads, *self.pads[axis + 1 :]))

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True))

    def require_axes(self, sizes: Sequence[Dim]) -> None:
        if len(sizes) != len(self.kernel):
            raise InvalidInput(f"the input must have rank {len(self.kernel) + 2}")

    def auto_padded(self, sizes: Sequence[Dim], auto_pad: str) -> "Window":
        """The window for an input of these spatial sizes."""
        self.require_axes(sizes)
        if auto_pad in ("NOTSET", ""):
            return self
        totals: list[Dim] = [0] * len(sizes)
        if auto_pad != "VALID":
            by_axis = zip(sizes, self.strides, self.extents, strict=True)
            totals = [greatest((-(-n // step) - 1) * step + span - n, 0) for n, step, span in by_axis]
        return replace(self, pads=tuple(split_padding(total, auto_pad) for total in totals))

    def output_sizes(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        self.require_axes(sizes)
        by_axis = zip(sizes, self.pads, self.extents, self.strides, strict=True)
        counts = tuple((size + sum(pad) - extent) // stride + 1 for size, pad, extent, stride in by_axis)
        if any(not is_symbolic(count) and surely(count < 1) for count in counts):
            raise InvalidInput(f"the input is smaller than the window, which spans {list(self.extents)}")
        return counts

    def spanned_sizes(self, counts: Sequence[int]) -> list[int]:
        """The sizes that this many windows cover, less the padding."""
        self.require_axes(counts)
        by_axis = zip(counts, self.pads, self.extents, self.strides, strict=True)
        return [(count - 1) * stride + extent - sum(pad) for count, pad, extent, stride in by_axis]

    def padded(self, x: Array, axes: Sequence[int], fill: ArrayLike = 0) -> Array:
        widths = dict(zip(axes, self.pads, strict=True))
        config = [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
        return jax.lax.pad(x, jnp.asarray(fill, x.dtype), config)

    def taps(self, x: Array, axes: Sequence[int], fill: ArrayLike = 0) -> Iterator[Array]:
        """For each position in the kernel, in row-major order, the items that it meets."""
        counts = self.output_sizes([x.shape[axis] for axis in axes])
        x = self.padded(x, axes, fill)
        for position in itertools.product(*map(range, self.kernel)):
            starts, stops, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
            by_axis = zip(axes, position, self.dilations, self.strides, counts, strict=True)
            for axis, offset, gap, stride, count in by_axis:
                starts[axis], steps[axis] = offset * gap, stride
                stops[axis] = starts[axis] + (count - 1) * stride + 1
            yield jax.lax.slice(x, starts, stops, steps)


def split_padding(total: Any, auto_pad: str) -> tuple[Any, Any]:
    """SAME_UPPER puts the odd item last, and the other modes first."""
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidModel(f"there is no auto_pad {auto_pad!r}")
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
