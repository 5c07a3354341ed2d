"""The matrix of a short Fourier transform, with the systematic rounding that ONNX Runtime has.

At a length that is not a power of two it uses Bluestein's algorithm, with angles rounded to float32.
That is off by about 5e-6, which matters to a graph that takes the phase of each bin, as iSTFT vocoders
do: where an exact transform gives 0, their `atan(imag / real)` is NaN, or on the other side of its cut.
"""

import numpy as np

LONGEST = 32
"""The error grows with the length, and past this a fast transform beats the matrix."""


def dft_matrix(length: int) -> np.ndarray:
    """`[sample, bin, real and imaginary]`, in float32."""
    size, samples = 1 << (2 * length - 2).bit_length(), np.arange(length, dtype=np.float32)
    chirp = _turned(-np.float32(np.pi) * samples * samples / np.float32(length))
    kernel, impulses = np.zeros(size, np.complex64), np.zeros((length, size), np.complex64)
    kernel[np.arange(length)] = kernel[-np.arange(length)] = chirp.conj()
    impulses[:, :length] = np.diag(chirp)
    # A forward transform, read backwards, is the inverse.
    convolved = _radix_2(_radix_2(impulses) * _radix_2(kernel))[:, -np.arange(length)] / size
    matrix = convolved * chirp
    return np.stack([matrix.real, matrix.imag], -1).astype(np.float32)


def _turned(angles: np.ndarray) -> np.ndarray:
    return np.exp(1j * angles.astype(np.float64)).astype(np.complex64)


def _radix_2(x: np.ndarray) -> np.ndarray:
    size = x.shape[-1]
    if size == 1:
        return x
    even, odd = (np.tile(_radix_2(x[..., start::2]), 2) for start in (0, 1))
    angles = np.arange(size, dtype=np.float32) * (np.float32(-2 * np.pi) / np.float32(size))
    return even + odd * _turned(angles)
