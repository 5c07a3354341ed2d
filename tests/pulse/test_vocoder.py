import importlib
from pathlib import Path

import numpy as np
import soundfile

from tests.support import downloaded


def test_the_streamed_vocoder_writes_the_whole_sequence_audio(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("stream_vocoder")
    downloaded(example.REPOSITORY, example.VOICE)

    whole = example.main(str(tmp_path / "speech.wav"), example.PHONEMES[:12])

    assert "delay 2582" in capsys.readouterr().out
    assert np.abs(whole).max() > 0.05
    np.testing.assert_allclose(soundfile.read(tmp_path / "speech.wav")[0], whole, atol=2e-4)
