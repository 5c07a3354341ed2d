"""Saves one step of Piper's vocoder as an ONNX file, and plays a sentence through it with ONNX Runtime.

python examples/save_vocoder.py vocoder_step.onnx speech.wav
"""

import json
import sys
from collections.abc import Iterator

import numpy as np
import onnxruntime
import soundfile
from stream_vocoder import AUDIO, LATENT, PHONEMES, latent_frames, voice

import onnx2jax

TYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32}  # those of this step's state


def save_step(path: str, step_file: str, size: int = 16) -> None:
    vocoder = onnx2jax.compile(path, inputs=[LATENT], outputs=[AUDIO])
    onnx2jax.pulsify(vocoder, axis={LATENT: 2}, size=size).save(step_file)


def play(step_file: str, latent: np.ndarray) -> Iterator[np.ndarray]:
    """The samples that each step completes. This needs neither onnx2jax nor JAX."""
    session = onnxruntime.InferenceSession(step_file, providers=["CPUExecutionProvider"])
    told = json.loads(session.get_modelmeta().custom_metadata_map["onnx2jax.stream"])
    assert told["version"] == 1
    size, length = told["inputs"][LATENT]["size"], latent.shape[2]
    parts = [x for x in session.get_inputs() if x.name.startswith("state.")]
    state = {x.name: np.zeros(x.shape, TYPES[x.type]) for x in parts}
    wanted = [AUDIO, f"{AUDIO}.real", *(f"next_{name}" for name in state)]
    for start in range(0, length + told["flush_steps"] * size, size):
        frames = latent[..., start : start + size]
        valid = frames.shape[2]  # fewer than `size` ends the stream
        chunk = np.pad(frames, [(0, 0), (0, 0), (0, size - valid)])
        audio, real, *after = session.run(wanted, {LATENT: chunk, "valid": np.array(valid), **state})
        state = dict(zip(state, after, strict=True))
        yield audio.ravel()[real]


def main(step_file: str = "vocoder_step.onnx", target: str = "speech.wav") -> None:
    path, symbols, rate = voice()
    save_step(path, step_file)
    with soundfile.SoundFile(target, "w", rate, channels=1) as file:
        for samples in play(step_file, latent_frames(path, symbols, PHONEMES)):
            file.write(samples)
        print(f"{file.frames / rate:.1f} s of speech in {target}, from {step_file}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
