"""Speaks a sentence with Piper, its vocoder cut out of the published voice and streamed to a WAV file.

python examples/stream_vocoder.py speech.wav
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

import onnx2jax

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LATENT, AUDIO = "/Mul_7_output_0", "/dec/Tanh_output_0"  # the vocoder's input and output in the voice
# "This sentence starts to play long before its last word has been computed."
PHONEMES = "ðɪs sˈɛntəns stˈɑːɹts tə plˈeɪ lˈɔŋ bᵻfˌoːɹ ɪts lˈæst wˈɜːd hɐzbɪn kəmpjˈuːɾᵻd."  # noqa: RUF001


def latent_frames(path: str, symbols: dict, phonemes: str) -> np.ndarray:
    """The part of the voice before the vocoder attends to the whole sentence, so it runs once."""
    ids = [symbols[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    encoder = onnx2jax.compile(path, outputs=[LATENT])
    return np.asarray(encoder(input=[ids], input_lengths=[len(ids)], scales=np.float32([0.667, 1, 0.8])))


def speak(path: str, latent: np.ndarray, target: str, rate: int, size: int = 16) -> np.ndarray:
    """Streams the vocoder into `target`, and returns what the whole-sequence run gives."""
    vocoder = onnx2jax.compile(path, inputs=[LATENT], outputs=[AUDIO])
    stream = onnx2jax.pulsify(vocoder, axis={LATENT: 2}, size=size)
    print(stream)
    np.asarray(vocoder(latent))  # this and `open` compile, which is not timed
    live = stream.open()

    start = time.perf_counter()
    whole = np.asarray(vocoder(latent)).ravel()
    whole_time = time.perf_counter() - start

    with soundfile.SoundFile(target, "w", rate, channels=1) as file:
        start, first_time = time.perf_counter(), None
        for at in range(0, latent.shape[2], size):
            file.write(live.push(latent[..., at : at + size]).ravel())
            if file.frames and first_time is None:
                first_time = time.perf_counter() - start
        file.write(live.close().ravel())
        total_time = time.perf_counter() - start

    print(f"{len(whole) / rate:.1f} s of speech in {target}")
    print(f"whole sequence: first audio after {1e3 * whole_time:.0f} ms")
    print(f"streamed:       first audio after {1e3 * (first_time or total_time):.0f} ms", end="")
    print(f", all of it after {1e3 * total_time:.0f} ms")
    return whole


def main(target: str = "speech.wav", phonemes: str = PHONEMES) -> np.ndarray:
    path = hf_hub_download(REPOSITORY, VOICE)
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_text(encoding="utf-8"))
    latent = latent_frames(path, config["phoneme_id_map"], phonemes)
    return speak(path, latent, target, config["audio"]["sample_rate"])


if __name__ == "__main__":
    main(*sys.argv[1:2])
