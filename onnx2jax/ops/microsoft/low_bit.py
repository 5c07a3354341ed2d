"""Weights of 2, 4 and 8 bits with a scale for each block. They stay packed until they are used."""

from dataclasses import replace
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, Namespace, normalise, op
from onnx2jax.core.dtypes import is_float, is_half
from onnx2jax.core.labels import Axes, across
from onnx2jax.core.values import PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.kernels import products
from onnx2jax.kernels.halves import as_factor
from onnx2jax.kernels.products import blockwise_product, split_rows
from onnx2jax.ops.quantised.bits import split_words
from onnx2jax.ops.quantised.codes import as_float
from onnx2jax.ops.quantised.quantisers import repeat_blocks
from onnx2jax.ops.tensor.indexing import gather_axes

# bitsandbytes' values for each code: a float of four bits, and the quantiles of a normal distribution.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
]
_BNB4 = {0: np.array([*_FP4, *-_FP4], np.float32), 1: np.array(_NF4, np.float32)}


def _require_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"weights of {bits} bits are not supported, only those of 2, 4 and 8")


def _by_column(xp: Namespace, x: Array | None, *, N: int) -> Array | None:
    """With the output features last, where XLA unpacks and scales a whole vector of them at once."""
    if x is not None and (N < 1 or x.size % N):
        raise InvalidModel(f"a tensor of shape {list(x.shape)} does not fit N={N} features")
    return None if x is None else x.reshape(N, x.size // N).T


ByColumn = Annotated[Array, PackedBy(_by_column)]


@op("MatMulNBits", domain=MICROSOFT, axes=across(-1), learns=("bias",), arithmetic="multiplies")
def matmul_n_bits(
    ctx: Context,
    a: Array,
    b: ByColumn,
    scales: ByColumn,
    zero_points: ByColumn | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` is the least accuracy allowed for `a`, which we never lower."""
    _require_bits(bits)
    if weight_prepacked:
        raise Unsupported("weights in a kernel's layout are not supported; export with weight_prepacked=0")
    if a.shape[-1:] != (K,):
        raise InvalidInput(f"the input's last axis must have K={K} items")
    if b is None or (b.size and scales is None):
        raise InvalidModel("it needs its weights and their scales")
    if not b.size:  # an omitted projection
        y: Array = jnp.zeros((*a.shape[:-1], N), a.dtype)
        return y if bias is None else y + bias
    blocks = -(-K // max(block_size, 1))
    if b.shape[0] * 8 != blocks * block_size * bits or scales.shape[0] != blocks:
        raise InvalidModel(f"the weights or scales are not {blocks} blocks of {block_size} for each feature")
    scales = products.ordered_after(ctx, as_float(jnp, scales), a)
    if zero_points is None:
        zeros: Array = jnp.full((blocks, 1), 2 ** (bits - 1), np.float32)
    else:
        zeros = as_float(jnp, zero_points) if is_float(zero_points.dtype) else split_rows(zero_points, bits)
    if g_idx is None:
        wide = jnp.pad(
            as_factor(ctx, a, a.dtype if is_half(a.dtype) else np.float32),
            [(0, 0)] * (a.ndim - 1) + [(0, blocks * block_size - K)],
        )
        packed = jnp.asarray(b).reshape(blocks, -1, N)
        y = blockwise_product(ctx, wide, packed, scales, zeros[:blocks], bits).astype(a.dtype)
    else:
        zeros, scales = (jnp.take(x, g_idx[:K], 0, mode="fill") for x in (zeros[:blocks], scales))
        y = products.dense(ctx, a, ((split_rows(b, bits)[:K] - zeros) * scales).astype(a.dtype))
    return y if bias is None else y + bias


@op("MatMulBnb4", domain=MICROSOFT, axes=across(-1))
def matmul_bnb4(
    ctx: Context,
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Array:
    """`training_mode` only keeps ONNX Runtime from freeing the weights."""
    if quant_type not in _BNB4 or b.size != (N * K + 1) // 2:
        raise InvalidModel(f"it needs a quant_type of 0 or 1, and {(N * K + 1) // 2} bytes of weights")
    codes = split_words(jnp, b.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]  # the high half comes first
    scales = repeat_blocks(jnp, products.ordered_after(ctx, absmax.ravel(), a), 0, block_size, N * K)
    w = (jnp.take(_BNB4[quant_type], codes, mode="clip") * scales).reshape(N, K).astype(a.dtype)
    return products.dense(ctx, a, w.T if transB else w)


def _rows_picked(call: Call) -> Axes:
    axes = gather_axes(call, call.get("gather_axis"))
    return replace(axes, inputs=[(), axes.inputs[1]])


@op("GatherBlockQuantized", domain=MICROSOFT, axes=_rows_picked, positions=("indices",))
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    gathered, blocked = normalise(gather_axis, data.ndim), normalise(quantize_axis, data.ndim)
    is_packed, size = data.dtype == np.uint8, data.shape[gathered]
    if is_packed:
        _require_bits(bits)
    if scales.ndim != data.ndim or (is_packed and bits < 8 and gathered in (blocked, data.ndim - 1)):
        raise InvalidModel("the scales' rank or the axes do not fit the data")
    valid, rows = (indices >= -size) & (indices < size), (indices % size).ravel()

    def values(x: Array) -> Array:
        return as_float(jnp, split_words(jnp, x, bits) if is_packed else x)

    def picked(parameter: Array) -> Array:
        blocks = rows // (block_size or size) if gathered == blocked else rows
        return jnp.take(parameter, blocks, gathered, mode="clip")  # one item may stand for the whole axis

    def fitted(parameter: Array) -> Array:
        length = codes.shape[blocked]
        if gathered == blocked:
            return parameter
        return repeat_blocks(jnp, parameter, blocked, block_size or length, length)

    codes = values(jnp.take(data, rows, gathered, mode="clip"))
    if zero_points is not None:
        codes -= fitted(values(picked(zero_points))[..., : picked(scales).shape[-1]])
    elif is_packed:
        codes -= 2 ** (bits - 1)
    y = codes * fitted(as_float(jnp, picked(scales)))
    y = y.reshape(*y.shape[:gathered], *indices.shape, *y.shape[gathered + 1 :])
    return jnp.where(valid[(..., *[None] * (data.ndim - gathered - 1))], y, 0).astype(scales.dtype)
