"""Fourier transforms, window functions and mel filters. A complex tensor has a last axis of two."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Call, Namespace, along, forwards, normalise, op
from onnx2jax.core.dtypes import from_onnx
from onnx2jax.core.labels import FROM_SIZES, Axes, leading, working_across
from onnx2jax.core.values import Static, is_symbolic, surely_at_most, to_namespace
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.products import unfused
from onnx2jax.ops.math import chirp


def _numbers(x: Array) -> Array:
    """A real or complex array, from ONNX's last axis of one or two."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise InvalidInput("the last axis must have one item (real) or two (complex)")
    return x[..., 0] if x.shape[-1] == 1 else jax.lax.complex(x[..., 0], x[..., 1])


def _parts(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], -1)


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not is_symbolic(size) and size < 1:
            raise InvalidInput(f"{name} must be positive, not {size}")


def _spectrum(signal: Array, length: int, axis: int, onesided: int) -> Array:
    if jnp.iscomplexobj(signal):
        whole = jnp.fft.fft(signal, length, axis)
        return _parts(whole[along(axis, slice(length // 2 + 1))] if onesided else whole)
    half = jnp.fft.rfft(signal, length, axis)
    if onesided:
        return _parts(half)
    # Mirroring halves the work, and keeps a real signal's spectrum exactly symmetric.
    mirrored = jnp.flip(half[along(axis, slice(1, (length + 1) // 2))], axis).conj()
    return _parts(jnp.concatenate([half, mirrored], axis))


def _dft_axes(call: Call) -> Axes | None:
    return working_across(call, [-2 if call.get("axis") is None else call.get("axis"), -1])


@op("DFT", since=20, upcast=True, grows=lambda x, dft_length, *_, **__: [dft_length or 1], axes=_dft_axes)
def dft(
    x: Array,
    dft_length: Static[int] | None = None,
    axis: Static[int] | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    signal, axis = _numbers(x), normalise(-2 if axis is None else axis, x.ndim)
    if axis == signal.ndim:
        raise InvalidModel("the last axis holds real and imaginary parts, and cannot be transformed")
    if dft_length is None:
        dft_length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    _require_positive(dft_length=dft_length)
    if not inverse:
        return _spectrum(signal, dft_length, axis, onesided)
    if onesided:
        return jnp.fft.irfft(signal, dft_length, axis)[..., None]
    return _parts(jnp.fft.ifft(signal, dft_length, axis))


@op("DFT", since=17, upcast=True, grows=lambda x, dft_length, **_: [dft_length or 1], axes=_dft_axes)
def dft_before_opset_20(
    x: Array, dft_length: Static[int] | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


def _frames(signal: Array, length: int, step: int) -> Array:
    """`[batch, samples]` as `[batch, frames, length]`."""
    count = (signal.shape[1] - length) // step + 1
    if not is_symbolic(count) and count < 1:
        raise InvalidInput(f"the signal is shorter than one frame of {length}")
    starts = jnp.arange(count) * step
    frame = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(signal, start, length, 1), out_axes=1)
    return frame(starts)


@op("STFT", upcast=True, ranks={"window": 1}, axes=leading(1), untrained=("window",))
def stft(
    signal: Array,
    frame_step: Static[int],
    window: Array | None = None,
    frame_length: Static[int] | None = None,
    *,
    onesided: int = 1,
) -> Array:
    if signal.ndim not in (2, 3):
        raise InvalidInput("the signal must have the shape [batch, samples, 1 or 2]")
    signal = signal if signal.ndim == 2 else _numbers(signal)  # PyTorch exports rank 2
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.shape[0]
    _require_positive(frame_step=frame_step, frame_length=frame_length)
    if window is not None and window.shape != (frame_length,):
        raise InvalidInput(f"the window must have frame_length = {frame_length} items")
    frames = _frames(signal, frame_length, frame_step)
    frames = frames if window is None else frames * window
    short = frames.dtype == np.float32 and surely_at_most(frame_length, chirp.LONGEST)
    if short and frame_length.bit_count() > 1:  # not a power of two
        matrix = chirp.dft_matrix(frame_length)[:, : frame_length // 2 + 1 if onesided else None]
        return unfused(partial(jnp.tensordot, axes=1, precision="highest"), frames, matrix)
    return _spectrum(frames, frame_length, 2, onesided)


def frame_extent(call: Call) -> int | None:
    """The samples in a frame of an STFT; None if that is the whole signal."""
    window = call.given("window")
    return call.get("frame_length") or (None if window is None else window.shape[0])


def _cosine_sum(
    xp: Namespace, size: int, terms: Sequence[float], *, output_datatype: int = 1, periodic: int = 1
) -> Array:
    if size < 0:
        raise InvalidInput(f"the size is negative: {size}")
    limits.enforce(size, limits.FOLDED_ELEMENTS, "the length of a window")
    with np.errstate(invalid="ignore"):
        angles = math.tau * np.arange(size) / (size if periodic else size - 1)
    window = np.sum([term * np.cos(order * angles) for order, term in enumerate(terms)], 0)
    return to_namespace(xp, window.astype(from_onnx(output_datatype)))


def _window(name: str, *terms: float) -> None:
    @op(name, axes=FROM_SIZES)
    @forwards(to=_cosine_sum)
    def window(xp: Namespace, size: Static[int], **options: int) -> Array:
        return _cosine_sum(xp, size, terms, **options)


_window("HannWindow", 0.5, -0.5)
_window("BlackmanWindow", 0.42, -0.5, 0.08)
_window("HammingWindow", 25 / 46, -21 / 46)


@op("HammingWindow", since=29, axes=FROM_SIZES)
@forwards(to=_cosine_sum)
def hamming_window(
    xp: Namespace, size: Static[int], *, alpha: float = 0.54, beta: float = 0.46, **options: int
) -> Array:
    return _cosine_sum(xp, size, [alpha, -beta], **options)


@op("MelWeightMatrix", axes=FROM_SIZES)
def mel_weight_matrix(
    xp: Namespace,
    num_mel_bins: Static[int],
    dft_length: Static[int],
    sample_rate: Static[int],
    lower_edge_hertz: Static[float],
    upper_edge_hertz: Static[float],
    *,
    output_datatype: int = 1,
) -> Array:
    _require_positive(num_mel_bins=num_mel_bins, dft_length=dft_length, sample_rate=sample_rate)
    count, hertz = dft_length // 2 + 1, np.array([lower_edge_hertz, upper_edge_hertz])
    limits.enforce(count * num_mel_bins, limits.FOLDED_ELEMENTS, "the items of a mel matrix")
    if not all(0 <= (dft_length + 1) * edge // sample_rate < count for edge in hertz):
        raise InvalidInput("the edges must lie between 0 and half of the sample rate")
    low, high = np.log10(1 + hertz / 700)
    mels = np.linspace(low, high, num_mel_bins + 2, endpoint=False)
    corners = np.floor((dft_length + 1) * 700 * (10**mels - 1) / sample_rate)
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(count)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0))
    return to_namespace(xp, weights.astype(from_onnx(output_datatype)))
