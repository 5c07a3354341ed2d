"""DequantizePacked: GGUF's block formats. A decoder takes `[blocks, bytes]` and gives each block's values."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, op
from onnx2jax.core.dtypes import available
from onnx2jax.core.labels import RESHAPES
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported

Decoder = Callable[[Array], Array]
_FORMATS: dict[str, tuple[int, int, Decoder]] = {}

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_TWICE_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)], np.float32)


def _format(name: str, items: int, size: int) -> Callable[[Decoder], Decoder]:
    """Registers a format whose blocks hold `items` values in `size` bytes."""

    def decorate(decoder: Decoder) -> Decoder:
        _FORMATS[f"gguf:{name}"] = items, size, decoder
        return decoder

    return decorate


def _half(b: Array, start: int) -> Array:
    return b[:, start : start + 2].view(np.float16).astype(np.float32)


def _planes(b: Array, bits: int, run: int) -> Array:
    """For each run of bytes, the lowest field of every byte, then the next field, and so on."""
    runs = b.reshape(len(b), -1, 1, run).astype(np.int32)
    return ((runs >> np.arange(0, 8, bits, dtype=np.int32)[:, None]) & (2**bits - 1)).reshape(len(b), -1)


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    """A block's codes, in as many equal parts as it has scales."""
    parts = codes.reshape(*scales.shape, -1).astype(np.float32) * scales[..., None]
    return parts if minima is None else parts - minima[..., None]


def _five_bits(b: Array) -> Array:
    return _planes(b[:, 4:], 4, 16) | _planes(b[:, :4], 1, 1) << 4


_format("q1_0", 128, 18)(lambda b: _scaled(2 * _planes(b[:, 2:], 1, 1) - 1, _half(b, 0)))
_format("q2_0", 64, 18)(lambda b: _scaled(_planes(b[:, 2:], 2, 1) - 1, _half(b, 0)))
_format("q4_0", 32, 18)(lambda b: _scaled(_planes(b[:, 2:], 4, 16) - 8, _half(b, 0)))
_format("q4_1", 32, 20)(lambda b: _scaled(_planes(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2)))
_format("q5_0", 32, 22)(lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _half(b, 0)))
_format("q5_1", 32, 24)(lambda b: _scaled(_five_bits(b[:, 4:]), _half(b, 0), -_half(b, 2)))
_format("q8_0", 32, 34)(lambda b: _scaled(b[:, 2:].view(np.int8), _half(b, 0)))
_format("q8_1", 32, 36)(lambda b: _scaled(b[:, 4:].view(np.int8), _half(b, 0)))
_format("q8_k", 256, 292)(lambda b: _scaled(b[:, 4:260].view(np.int8), b[:, :4].view(np.float32)))
_format("tq2_0", 256, 66)(lambda b: _scaled(_planes(b[:, :64], 2, 32) - 1, _half(b, 64)))
_format("iq4_nl", 32, 18)(lambda b: _scaled(jnp.take(_NONLINEAR, _planes(b[:, 2:], 4, 16)), _half(b, 0)))


@_format("q2_k", 256, 84)
def _q2_k(b: Array) -> Array:
    scales, minima = jnp.split(_planes(b[:, :16], 4, 16), 2, 1)
    return _scaled(_planes(b[:, 16:80], 2, 32), scales * _half(b, 80), minima * _half(b, 82))


@_format("q3_k", 256, 110)
def _q3_k(b: Array) -> Array:
    codes = _planes(b[:, 32:96], 2, 32) | _planes(b[:, :32], 1, 32) << 2
    scales = _planes(b[:, 96:104], 4, 8) | _planes(b[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, (scales - 32) * _half(b, 108))


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Four scales and four minima have a byte each, whose spare bits top up the nibbles of the others."""
    scales, minima = (
        jnp.concatenate([whole & 63, nibbles | whole >> 6 << 4], 1)
        for whole, nibbles in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(codes, scales * _half(b, 0), minima * _half(b, 2))


@_format("q4_k", 256, 144)
def _q4_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _planes(b[:, 16:], 4, 32))


@_format("q5_k", 256, 176)
def _q5_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _planes(b[:, 48:], 4, 32) | _planes(b[:, 16:48], 1, 32) << 4)


@_format("q6_k", 256, 210)
def _q6_k(b: Array) -> Array:
    codes = _planes(b[:, :128], 4, 64) | _planes(b[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, b[:, 192:208].view(np.int8) * _half(b, 208))


@_format("iq4_xs", 256, 136)
def _iq4_xs(b: Array) -> Array:
    scales = _planes(b[:, 4:8], 4, 1) | _planes(b[:, 2:4], 2, 1) << 4
    return _scaled(jnp.take(_NONLINEAR, _planes(b[:, 8:], 4, 16)), (scales - 32) * _half(b, 0))


@_format("tq1_0", 256, 54)
def _tq1_0(b: Array) -> Array:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""

    def digits(run: Array, count: int) -> Array:
        shifted = run[:, None] * (3 ** np.arange(count)).astype(np.uint8)[:, None]
        return (shifted.astype(np.int32) * 3 >> 8).reshape(len(b), -1)

    codes = jnp.concatenate([digits(b[:, :32], 5), digits(b[:, 32:48], 5), digits(b[:, 48:52], 4)], 1)
    return _scaled(codes - 1, _half(b, 52))


@_format("mxfp4", 32, 17)
def _mxfp4(b: Array) -> Array:
    halved_scales = np.ldexp(1.0, np.arange(256) - 128).astype(np.float32)
    return _scaled(jnp.take(_TWICE_FP4, _planes(b[:, 1:], 4, 16)), jnp.take(halved_scales, b[:, :1]))


@_format("nvfp4", 64, 36)
def _nvfp4(b: Array) -> Array:
    """Scales are float8e4m3 without a sign; the code that would be NaN is 0."""
    sizes = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    halved_scales = np.array([*sizes, 0, *sizes, 480], np.float32) / 2
    return _scaled(jnp.take(_TWICE_FP4, _planes(b[:, 4:], 4, 8)), jnp.take(halved_scales, b[:, :4]))


@op("DequantizePacked", grows=lambda x, *, shape, **_: shape, axes=RESHAPES)
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    if format not in _FORMATS:
        raise Unsupported(f"the format {format!r} is not supported; these are: {', '.join(sorted(_FORMATS))}")
    items, size, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % items:
        raise InvalidModel(f"the last axis of {list(shape)} does not hold whole blocks of {items}")
    if x.dtype != np.uint8 or x.shape != (math.prod(shape) // items * size,):
        raise InvalidInput(f"the input must be a vector of {math.prod(shape) // items * size} bytes")
    values = decode(x.reshape(-1, size)) if x.size else x
    return values.reshape(shape).astype(available(jnp, output_dtype))
