"""MurmurHash3 in its 32-bit form, of text on the host and of numbers anywhere.

The hash takes in a key as little-endian words of four bytes, and then the bytes that are left over.
"""

from collections.abc import Sequence

import numpy as np

from onnx2jax.core import MICROSOFT, Array, Context, Namespace, op
from onnx2jax.core.values import describe, is_text, traced, x64_enabled
from onnx2jax.errors import InvalidInput, Unsupported


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> (32 - bits)


def _scrambled(words: Array) -> Array:
    return _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _with_word(state: Array, words: Array) -> Array:
    return _rotated(state ^ _scrambled(words), 13) * np.uint32(5) + np.uint32(0xE6546B64)


def _finished(state: Array, byte_count: Array) -> Array:
    state = state ^ byte_count
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    return state ^ state >> 16


def _hash_bytes(keys: Sequence[bytes], seed: np.ndarray) -> Array:
    """All keys advance together, word by word. Zeros fill the bytes left over up to one more word."""
    lengths = np.array(list(map(len, keys)), np.int64)
    words = np.frombuffer(b"".join(key + bytes(4 - len(key) % 4) for key in keys), "<u4")
    whole = lengths // 4
    leftovers = np.cumsum(whole + 1) - 1
    state, unfinished = np.full(len(keys), seed), np.arange(len(keys))
    for place in range(whole.max(initial=0)):
        unfinished = unfinished[whole[unfinished] > place]
        at = leftovers[unfinished] - whole[unfinished] + place
        state[unfinished] = _with_word(state[unfinished], words[at])
    return _finished(state ^ _scrambled(words[leftovers]), lengths.astype(np.uint32))


def _words(keys: Array, true_type: np.dtype | None) -> list[Array]:
    """With x64 off, keys of 64 bits arrive with 32, and would hash to something else."""
    if keys.dtype.kind not in "iuf" or keys.dtype.itemsize < 4:
        raise InvalidInput(f"it takes strings, or numbers of 32 or 64 bits, not {describe(keys)}")
    if keys.dtype.itemsize == 8:
        bits = keys.view(np.uint64)
        return [bits.astype(np.uint32), (bits >> 32).astype(np.uint32)]
    low = keys.view(np.uint32)
    if x64_enabled() if true_type is None else true_type.itemsize == 4:
        return [low]
    if true_type is None or true_type.kind == "f":
        raise Unsupported(
            "its keys may have 64 bits, and under a JAX transformation only 32 are at hand. Call the model "
            "outside jit, grad and vmap, or set jax.config.update('jax_enable_x64', True)"
        )
    return [low, (keys >> 31 >> 1).view(np.uint32)]  # the sign, or zeros if there is none


@op("MurmurHash3", domain=MICROSOFT, elementwise=True, steps=True, hashes=True)
def murmur_hash(
    xp: Namespace,
    ctx: Context,
    x: Array,
    *,
    positive: int = 1,
    seed: int = 0,
    key_type: np.dtype | None = None,
) -> Array:
    start = np.array(seed % 2**32, np.uint32)
    if is_text(x):
        hashes = _hash_bytes([key.encode() for key in x.ravel().tolist()], start).reshape(x.shape)
    elif x.dtype.kind == "f" and ctx.settings.precision == "float64":
        raise Unsupported('it hashes the bits of floats, so precision="float64" cannot apply to it')
    else:
        keys = traced(x) if x.dtype == object else x  # those are symbolic sizes
        state, words = xp.full(x.shape, start), _words(keys, key_type)
        for word in words:
            state = _with_word(state, word)
        hashes = _finished(state, np.array(4 * len(words), np.uint32))
    return hashes if positive == 1 else hashes.view(np.int32)
