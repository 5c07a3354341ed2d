import importlib
from pathlib import Path

import numpy as np
import soundfile

from tests.support import downloaded


def test_the_streamed_and_the_saved_vocoder_write_the_whole_sequence_audio(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    streaming, saving = map(importlib.import_module, ["stream_vocoder", "save_vocoder"])
    downloaded(streaming.REPOSITORY, streaming.VOICE)
    path, symbols, _ = streaming.voice()
    latent = streaming.latent_frames(path, symbols, streaming.PHONEMES[:12])
    for example in (streaming, saving):  # the text encoder takes longest to compile
        monkeypatch.setattr(example, "latent_frames", lambda *_: latent)

    whole = streaming.main(str(tmp_path / "streamed.wav"))
    saving.main(str(tmp_path / "step.onnx"), str(tmp_path / "saved.wav"))

    assert "delay 2582" in capsys.readouterr().out
    assert np.abs(whole).max() > 0.05
    for name in ("streamed.wav", "saved.wav"):
        np.testing.assert_allclose(soundfile.read(tmp_path / name)[0], whole, atol=2e-4)
