"""Conv and ConvTranspose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import jax

from onnx2jax.core.context import Context
from onnx2jax.core.labels import leading
from onnx2jax.core.registry import op
from onnx2jax.core.tagged import Permutable
from onnx2jax.core.values import Array, Namespace, PackedBy
from onnx2jax.core.windows import Ints, Window, split_padding
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import windows
from onnx2jax.kernels.windows import Filters


def pack_kernel(
    xp: Namespace, ctx: Context, w: Array, *, group: int = 1, strides: Ints = None, dilations: Ints = None
) -> Filters:
    if w.ndim < 3 or group < 1 or w.shape[0] % group:
        raise InvalidModel(f"a kernel of shape {list(w.shape)} does not fit {group} groups")
    return windows.pack_filters(ctx, xp, w, Window.of(w.shape[2:], strides, dilations), group)


@op("Conv", axes=leading(1), arithmetic="multiplies", learns=("w", "b"))
def conv(
    ctx: Context,
    x: Permutable,
    w: Annotated[Filters, PackedBy(pack_kernel)],
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Permutable:
    window = Window.of(w.shape[2:], strides, dilations, pads).auto_padded(x.shape[2:], auto_pad)
    _check(x, w.shape[1] * group, window, kernel_shape)
    window.output_sizes(x.shape[2:])
    return windows.convolve(ctx, x, w, b, window, group)


def _check(x: Array, channels: int, window: Window, kernel_shape: Ints) -> None:
    if kernel_shape and tuple(kernel_shape) != window.kernel:
        raise InvalidModel(f"kernel_shape is {kernel_shape}, but the weights have {list(window.kernel)}")
    if x.ndim != len(window.kernel) + 2 or x.shape[1] != channels:
        raise InvalidInput(f"the input must have rank {len(window.kernel) + 2} and {channels} channels")


def pack_transposed_kernel(
    xp: Namespace, ctx: Context, w: Array, *, group: int = 1, strides: Ints = None, dilations: Ints = None
) -> Filters:
    if w.ndim < 3 or group < 1 or w.shape[0] % group:
        raise InvalidModel(f"a kernel of shape {list(w.shape)} does not fit {group} groups")
    inputs, outputs, *sizes = w.shape
    # As an ordinary convolution's kernel: inputs and outputs swapped in each group, and mirrored.
    swapped = (
        w.reshape(group, inputs // group, outputs, *sizes).swapaxes(1, 2).reshape(-1, inputs // group, *sizes)
    )
    mirrored = xp.flip(swapped, tuple(range(2, w.ndim)))
    packed = windows.pack_mirrored(ctx, xp, mirrored, Window.of(sizes, strides, dilations), group)
    return Filters(packed, w.shape, "transposed")


def transposed_window(
    window: Window, sizes: Sequence[Any], auto_pad: str, output_padding: Ints, output_shape: Ints
) -> Window:
    """The window whose pads are what is cropped from each end of the full transposed convolution."""
    extras = output_padding or [0] * len(sizes)
    crops = window.pads if auto_pad in ("NOTSET", "") else ((0, 0),) * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (
            output_shape[-len(sizes) :]
            if output_shape
            else [n * s for n, s in zip(sizes, window.strides, strict=True)]
        )
        geometry = zip(sizes, window.strides, window.extents, extras, wanted, strict=True)
        totals = [
            (size - 1) * stride + extent + extra - goal for size, stride, extent, extra, goal in geometry
        ]
        # A given shape that is larger than the full result is filled at the end.
        beyond = [jax.core.min_dim(total, 0) if output_shape else 0 for total in totals]
        halves = [split_padding(jax.core.max_dim(total, 0), auto_pad) for total in totals]
        crops = tuple((before, after + more) for (before, after), more in zip(halves, beyond, strict=True))
    return replace(window, pads=tuple((a, b - extra) for (a, b), extra in zip(crops, extras, strict=True)))


@op("ConvTranspose", axes=leading(1), arithmetic="multiplies", learns=("w", "b"))
def conv_transpose(
    ctx: Context,
    x: Permutable,
    w: Annotated[Filters, PackedBy(pack_transposed_kernel)],
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Permutable:
    window = Window.of(w.shape[2:], strides, dilations, pads)
    _check(x, w.shape[0], window, kernel_shape)
    window = transposed_window(window, x.shape[2:], auto_pad, output_padding, output_shape)
    return windows.convolve_transposed(ctx, x, w.array, b, window, group)
