"""A picture and a recording, for running the examples with no file of your own."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHRASES = ["ɡˈʊd mˈɔːɹnɪŋ ˈɛvɹɪwˌʌn.", "ðɪs ɪz ðə sˈɛkənd sˈɛntəns."]  # noqa: RUF001


def traffic_light() -> Image.Image:
    """Against the sky, in the right half of the picture."""
    picture = Image.new("RGB", (448, 448), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((320, 300, 340, 448), fill="dimgray")
    draw.rounded_rectangle((280, 50, 380, 310), radius=16, fill=(25, 25, 25))
    for y, colour in [(100, "red"), (180, "orange"), (260, "limegreen")]:
        draw.circle((330, y), 32, fill=colour)
    return picture


def speech() -> tuple[np.ndarray, int]:
    """Two phrases in Piper's voice, with two seconds of hiss around each; and the sample rate."""
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text(encoding="utf-8"))
    voice, rate = onnxruntime.InferenceSession(hf_hub_download(*VOICE)), config["audio"]["sample_rate"]
    pieces = [pause := np.zeros(2 * rate)]
    for phrase in PHRASES:
        ids = [config["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{phrase}$")]
        feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
        pieces += [voice.run(None, feeds)[0].ravel(), pause]
    audio = np.concatenate(pieces)
    return audio + np.random.default_rng(0).normal(0, 0.003, len(audio)), rate
