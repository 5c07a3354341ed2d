"""Conv and ConvTranspose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import jax

from onnx2jax.core import Array, Context, Namespace, forwards, op
from onnx2jax.core.labels import leading
from onnx2jax.core.tagged import Permutable
from onnx2jax.core.values import PackedBy
from onnx2jax.core.windows import Ints, Window, split_padding
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import windows
from onnx2jax.kernels.windows import Filters

CONV_TRAITS = {"arithmetic": "multiplies", "learns": ("w", "b")}


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The attributes that all convolutions share."""

    auto_pad: str = "NOTSET"
    dilations: Ints = None
    group: int = 1
    kernel_shape: Ints = None
    pads: Ints = None
    strides: Ints = None

    def declared(self, shape: Sequence[int], channels: int, kernel: tuple[int, ...]) -> Window:
        """The window before `auto_pad`, if an input of this channels-first shape fits the weights."""
        window = Window.of(kernel, self.strides, self.dilations, self.pads)
        if self.kernel_shape and tuple(self.kernel_shape) != kernel:
            raise InvalidModel(f"kernel_shape is {self.kernel_shape}, but the weights have {list(kernel)}")
        if len(shape) != len(kernel) + 2 or shape[1] != channels:
            raise InvalidInput(f"the input must have rank {len(kernel) + 2} and {channels} channels")
        return window

    def window(self, shape: Sequence[int], weights: tuple[int, ...]) -> Window:
        """For an ordinary convolution, from the shapes of its input and its weights."""
        _require_groups(weights, self.group)
        window = self.declared(shape, weights[1] * self.group, weights[2:])
        window = window.auto_padded(shape[2:], self.auto_pad)
        window.output_sizes(shape[2:])  # refuses an input smaller than the window
        return window


def _require_groups(shape: Sequence[int], group: int) -> None:
    if len(shape) < 3 or group < 1 or shape[0] % group:
        raise InvalidModel(f"a kernel of shape {list(shape)} does not fit {group} groups")


def pack_kernel(
    xp: Namespace, ctx: Context, w: Array, *, group: int = 1, strides: Ints = None, dilations: Ints = None
) -> Filters:
    _require_groups(w.shape, group)
    return windows.pack_filters(ctx, xp, w, Window.of(w.shape[2:], strides, dilations), group)


PackedFilters = Annotated[Filters, PackedBy(pack_kernel)]


@op("Conv", axes=leading(1), **CONV_TRAITS)
@forwards(to=Geometry)
def conv(ctx: Context, x: Permutable, w: PackedFilters, b: Array | None = None, **given: Any) -> Permutable:
    geometry = Geometry(**given)
    return windows.convolve(ctx, x, w, b, geometry.window(x.shape, w.shape), geometry.group)


def pack_transposed_kernel(
    xp: Namespace, ctx: Context, w: Array, *, group: int = 1, strides: Ints = None, dilations: Ints = None
) -> Filters:
    _require_groups(w.shape, group)
    inputs, outputs, *sizes = w.shape
    # As an ordinary convolution's kernel: inputs and outputs swapped in each group, and mirrored.
    swapped = w.reshape(group, inputs // group, outputs, *sizes).swapaxes(1, 2)
    mirrored = xp.flip(swapped.reshape(-1, inputs // group, *sizes), tuple(range(2, w.ndim)))
    packed = windows.pack_mirrored(ctx, xp, mirrored, Window.of(sizes, strides, dilations), group)
    return replace(packed, shape=w.shape)


def transposed_window(
    window: Window, sizes: Sequence[int], auto_pad: str, output_padding: Ints, output_shape: Ints
) -> Window:
    """The window whose pads are what is cropped from each end of the full transposed convolution."""
    extras = output_padding or [0] * len(sizes)
    crops = window.pads if auto_pad in ("NOTSET", "") else ((0, 0),) * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
        axes = zip(sizes, window.strides, window.extents, extras, wanted[-len(sizes) :], strict=True)
        totals = [(size - 1) * stride + extent + extra - goal for size, stride, extent, extra, goal in axes]
        # A given shape that is larger than the full result is filled at the end.
        beyond = [jax.core.min_dim(total, 0) if output_shape else 0 for total in totals]
        halves = [split_padding(jax.core.max_dim(total, 0), auto_pad) for total in totals]
        crops = tuple((before, after + more) for (before, after), more in zip(halves, beyond, strict=True))
    return replace(window, pads=tuple((a, b - extra) for (a, b), extra in zip(crops, extras, strict=True)))


@op("ConvTranspose", axes=leading(1), **CONV_TRAITS)
@forwards(to=Geometry)
def conv_transpose(
    ctx: Context,
    x: Permutable,
    w: Annotated[Filters, PackedBy(pack_transposed_kernel)],
    b: Array | None = None,
    *,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **given: Any,
) -> Permutable:
    geometry = Geometry(**given)
    window = geometry.declared(x.shape, w.shape[0], w.shape[2:])
    window = transposed_window(window, x.shape[2:], geometry.auto_pad, output_padding, output_shape)
    return windows.convolve_transposed(ctx, x, w, b, window, geometry.group)
