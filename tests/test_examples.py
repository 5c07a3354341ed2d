import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.support import downloaded

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports an example; `needs` is a file on Hugging Face, whose absence skips the test."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def load(name, *needs):
        if needs:
            downloaded(*needs)
        return importlib.import_module(name)

    return load


def test_the_quickstart_learns_xor(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "after learning XOR: [0.0, 1.0, 1.0, 0.0]" in printed


def test_sentence_search_ranks_by_meaning(example):
    search = example("sentence_search", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert search.main()[0].startswith("Leaves turn sunlight")


def test_fine_tuning_raises_held_out_accuracy_in_onnx_runtime(example, tmp_path):
    fine_tune = example("fine_tune", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    before, after = fine_tune.main(str(tmp_path / "tuned.onnx"), steps=5)
    assert before < 0.7 and after > 0.85


def test_adapters_raise_the_four_bit_models_held_out_accuracy(example):
    lora = example("lora", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    third_layer = "/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    before, after = lora.main(steps=10, pattern="*.2.attention.self.value", output=third_layer)
    assert after > before + 0.2


def test_saliency_and_grad_cam_lie_on_the_object(example, tmp_path):
    saliency = example("saliency", "microsoft/resnet-50", "model.safetensors")
    assert "traffic light" in saliency.main(target=str(tmp_path / "map.png"), copies=2)

    _, *maps = np.split(np.asarray(Image.open(tmp_path / "map.png").convert("L")), 3, axis=1)
    for heat in maps:
        assert heat[:, 140:190].mean() > 2 * heat[:, :112].mean()


def test_the_surrogate_recovers_the_spring_within_its_error_bars(example):
    surrogate = example("surrogate")
    peak, errors = surrogate.main(runs=60)
    assert np.all(errors < 0.05) and np.all(np.abs(peak - surrogate.TRUTH) < 3 * errors)


def test_voice_activity_finds_both_phrases(example, tmp_path):
    samples = example("samples")
    voice_activity = example("voice_activity", *samples.VOICE)
    audio, rate = samples.speech()
    soundfile.write(tmp_path / "stereo.wav", np.stack([audio, audio], axis=1), rate)

    first, second = voice_activity.main(str(tmp_path / "stereo.wav"))
    times = [first[0], second[0] - first[1], len(audio) / rate - second[1]]
    np.testing.assert_allclose(times, 2, atol=0.3)  # the pauses


def test_generated_text_follows_each_prompt_until_it_stops_and_compiles_once(example):
    generate_text = example("generate_text", "distilbert/distilgpt2", "model.safetensors")
    prompts = ["Monday, Tuesday, Wednesday,", "The capital of the United Kingdom is the city of"]
    generate = generate_text.generator(rows=2, width=12, count=8, stop=".")

    days, city = generate(prompts, temperature=0)
    assert days.startswith(" Thursday, Friday") and city.startswith(" London") and "." not in city
    assert generate(prompts[::-1], temperature=0) == [city, days]
    assert generate(prompts, temperature=2) != [days, city]
    assert generate_text.decode._cache_size() == 1
