"""Winograd's F(2x2, 3x3): a 3x3 convolution with 16 products for each 2x2 tile, in place of 36.

Larger tiles save more, but lose digits and spread a NaN beyond the outputs that it belongs to.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from onnx2jax.core import Array, Context, Window
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.kernels import products
from onnx2jax.kernels.cpu.products import ByColumns

Line = Sequence[Array]


def fits(window: Window) -> bool:
    return window.kernel == (3, 3) and window.strides == window.dilations == (1, 1)


def convolve(ctx: Context, x: Array, w: Tensor, window: Window) -> Array:
    """`x[batch, height, width, inputs]` with `w[9 * inputs, outputs]`."""
    height, width = window.output_sizes(x.shape[1:3])
    (top, bottom), (left, right) = window.pads
    whole_tiles = replace(window, pads=((top, bottom + height % 2), (left, right + width % 2)))
    # Without the barrier, XLA pads again for each of the 16 reads.
    x = jax.lax.optimization_barrier(whole_tiles.padded(x, (1, 2)))
    tiles = _both_ways(_spread_input, list(Window.of((4, 4), (2, 2)).taps(x, (1, 2))), 4)
    if isinstance(w, ByColumns):
        taps, equation = jnp.split(w.array, 9, 1), "atc,aoc->ato"
    else:
        taps, equation = jnp.split(untagged(w), 9), "atc,aco->ato"
    kernels = _both_ways(_spread_kernel, taps, 3)
    sums = products.einsum(ctx, equation, jnp.stack(tiles).reshape(16, -1, x.shape[-1]), jnp.stack(kernels))
    corners = _both_ways(_collect, list(sums.reshape(16, *tiles[0].shape[:3], -1)), 4)
    y = jnp.stack([jnp.stack(corners[:2], 3), jnp.stack(corners[2:], 3)], 2)
    return y.reshape(x.shape[0], height + height % 2, width + width % 2, -1)[:, :height, :width]


def _both_ways(transform: Callable[[Line], Line], grid: Line, side: int) -> list[Array]:
    """Applies a transform along the rows of a row-major square, then along its columns."""
    rows = [transform(grid[start : start + side]) for start in range(0, side * side, side)]
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [item for row in zip(*columns, strict=True) for item in row]


def _spread_input(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _spread_kernel(g: Line) -> Line:
    return g[0], (g[0] + g[2] + g[1]) / 2, (g[0] + g[2] - g[1]) / 2, g[2]


def _collect(m: Line) -> Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]
