"""Pack and Unpack: small codes side by side in storage words, least significant first."""

import numpy as np
import onnx

from onnx2jax.core import Array, Namespace, forwards, normalise, op
from onnx2jax.core.dtypes import from_onnx
from onnx2jax.core.labels import Along
from onnx2jax.core.values import Static
from onnx2jax.errors import InvalidInput, InvalidModel


def split_words(xp: Namespace, words: Array, bits: int) -> Array:
    """The uint8 fields of each word along the last axis, low ones first. `bits` divides a word."""
    shifts = np.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    fields = (words[..., None] >> shifts) & np.asarray(2**bits - 1, words.dtype)
    return fields.astype(np.uint8).reshape(*words.shape[:-1], words.shape[-1] * len(shifts))


def _in_groups(xp: Namespace, x: Array, size: int, count: int | None = None) -> Array:
    """The last axis as `count` groups (by default, as many as it takes), filled up with zeros."""
    count = -(-x.shape[-1] // size) if count is None else count
    x = x[..., : count * size]
    filled = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * size - x.shape[-1])])
    return filled.reshape(*x.shape[:-1], count, size)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _join_bits(xp: Namespace, bits: Array, dtype: np.dtype | type) -> Array:
    size = 8 * np.dtype(dtype).itemsize
    return xp.sum(_in_groups(xp, bits, size).astype(dtype) << np.arange(size, dtype=dtype), -1, dtype)


def _spelling(
    *, bits: int | None = None, group_size: int | None = None, radix: int | None = None
) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return 2**bits, 1, bits
    radix, group_size = radix or 0, group_size or 0
    if bits is None and 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63:
        return radix, group_size, (radix**group_size - 1).bit_length()
    raise InvalidModel(
        "it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size "
        "with radix ** group_size below 2 ** 63"
    )


def _rebased(xp: Namespace, digits: Array, base: int, new_base: int, count: int) -> Array:
    """A number's digits in another base, by long multiplication: 63 bits need no 64-bit type."""
    columns = [xp.zeros(digits.shape[:-1], np.int32)] * count
    for index in reversed(range(digits.shape[-1])):
        carry = digits[..., index].astype(np.int32)
        for place in range(count):
            carry, columns[place] = xp.divmod(columns[place] * base + carry, new_base)
    return xp.stack(columns, -1).astype(np.uint8)


@op("Pack", axes=Along())
@forwards(to=_spelling)
def pack(
    xp: Namespace, x: Array, *, axis: int = -1, output_type: int = onnx.TensorProto.UINT8, **spelling: int
) -> Array:
    radix, group_size, width = _spelling(**spelling)
    if x.dtype != np.uint8 or from_onnx(output_type) not in (np.uint8, np.uint32):
        raise InvalidModel("it packs uint8 codes into uint8 or uint32 words")
    groups = _in_groups(xp, xp.moveaxis(x, normalise(axis, x.ndim), -1), group_size)
    octets = _rebased(xp, groups, radix, 256, -(-width // 8))
    stream = _joined(split_words(xp, octets, 1)[..., :width])
    return xp.moveaxis(_join_bits(xp, stream, from_onnx(output_type)), -1, axis)


@op("Unpack", axes=Along())
@forwards(to=_spelling)
def unpack(xp: Namespace, x: Array, count: Static[int], *, axis: int = -1, **spelling: int) -> Array:
    radix, group_size, width = _spelling(**spelling)
    if x.dtype not in (np.uint8, np.uint32):
        raise InvalidModel("it unpacks uint8 or uint32 words")
    words, groups = xp.moveaxis(x, normalise(axis, x.ndim), -1), -(-count // group_size)
    if count < 0 or words.shape[-1] != -(-groups * width // (8 * x.dtype.itemsize)):
        raise InvalidInput(f"{words.shape[-1]} words do not hold {count} codes")
    if group_size == 1 and 8 % width == 0:
        codes = split_words(xp, words, width)
    else:
        octets = _join_bits(xp, _in_groups(xp, split_words(xp, words, 1), width, groups), np.uint8)
        codes = _joined(_rebased(xp, octets, 256, radix, group_size))
    return xp.moveaxis(codes[..., :count], -1, axis)
