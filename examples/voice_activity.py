"""Finds the speech in a recording with Silero's voice detector, in one `lax.scan`.

The file was exported for one frame at a time, with its state as an input and an output.

python examples/voice_activity.py recording.wav
"""

import sys

import hub_models
import jax
import numpy as np
import samples
import soundfile

import onnx2jax

RATE, HOP, CONTEXT = 16000, 512, 64


def frames(audio: np.ndarray, rate: int) -> np.ndarray:
    """[frames, 1, 576] at 16 kHz: each hop, after the end of the one before."""
    length = len(audio) * RATE // rate
    audio = np.fft.irfft(np.fft.rfft(audio), length) * RATE / rate
    audio = np.pad(np.float32(audio), (CONTEXT, -length % HOP))
    return np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + HOP)[::HOP, None]


def speech_probabilities(model, frames):
    cell = onnx2jax.stateful(model, fixed={"sr": RATE})
    return jax.lax.scan(cell.step, cell.init(), frames)[1].ravel()


def main(path: str | None = None) -> list[list[float]]:
    audio, rate = soundfile.read(path) if path else samples.speech()
    mono = audio.mean(1) if audio.ndim == 2 else audio
    probabilities = speech_probabilities(onnx2jax.compile(hub_models.silero_vad()), frames(mono, rate))

    edges = np.flatnonzero(np.diff(np.pad(np.asarray(probabilities) > 0.5, 1)))
    spans = (edges.reshape(-1, 2) * HOP / RATE).tolist()
    for start, end in spans:
        print(f"speech from {start:.2f} s to {end:.2f} s")
    return spans


if __name__ == "__main__":
    main(*sys.argv[1:2])
