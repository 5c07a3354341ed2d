import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

from onnx2jax.cli import spool
from onnx2jax.cli.audio import Recording
from onnx2jax.core.spec import Spec
from tests.pulse.streaming import SavedStep
from tests.support import assert_close, graph, normal, reference

SOUND = normal(9001, 2) / 8
STEREO = Spec(np.dtype(np.float32), (1, 2, "T"))


def conv(inputs, outputs, stride=1):
    body = f"y = Conv<pads=[1,1], strides=[{stride}]>(x, w)"
    return graph(body, x=f"float[1,{inputs},T]", w=normal(outputs, inputs, 3))


@pytest.mark.parametrize(
    ("kind", "subtype", "error"),
    [("WAV", "PCM_16", 1e-4), ("WAVEX", "PCM_24", 1e-6), ("RF64", "FLOAT", 0), ("WAV", "PCM_U8", 1e-2)],
)
def test_sample_formats(kind, subtype, error, tmp_path):
    soundfile.write(tmp_path / "take.WAV", SOUND, 48000, subtype, format=kind)
    assert_close(Recording(tmp_path / "take.WAV").whole(STEREO), SOUND.T[None], atol=error)


@pytest.mark.parametrize("data_size", [SOUND.nbytes, 2**32 - 1])
def test_extra_chunks_and_the_length_that_a_pipe_leaves(data_size, tmp_path):
    def chunk(name, content, size=None):
        return name + struct.pack("<I", size or len(content)) + content + bytes(len(content) % 2)

    layout = chunk(b"fmt ", struct.pack("<HHIIHH", 3, 2, 8000, 64000, 8, 32))
    body = (
        chunk(b"JUNK", bytes(27))
        + layout
        + chunk(b"bext", bytes(602))
        + chunk(b"data", SOUND.tobytes(), data_size)
    )
    body += chunk(b"LIST", b"INFO" + chunk(b"ISFT", b"rec\0")) * (data_size == SOUND.nbytes)
    (tmp_path / "x.wav").write_bytes(chunk(b"RIFF", b"WAVE" + body))
    assert_close(Recording(tmp_path / "x.wav").whole(STEREO), SOUND.T[None])


def test_a_truncated_recording_is_not_taken_for_whole(tmp_path, capsys):
    soundfile.write(path := tmp_path / "x.wav", SOUND, 8000)
    path.write_bytes(path.read_bytes()[:4044])
    assert Recording(path).frames == 1000 and "truncated" in capsys.readouterr().err


@pytest.mark.parametrize(("channels", "stride"), [(2, 3), (1, 1)])
def test_wav_to_wav_equals_the_whole_model(cli, channels, stride):
    soundfile.write("x.wav", SOUND, 48000, "FLOAT")
    model = conv(channels, channels, stride)
    notes = cli("stream m.onnx x.wav -o y.wav", model).stderr
    x = SOUND.T if channels == 2 else SOUND.mean(1)[None]
    y, rate = soundfile.read("y.wav", dtype="float32", always_2d=True)
    assert_close(y.T[None], reference(model, {"x": x[None]})[0])
    assert (rate, "averaged" in notes) == (48000 // stride, channels == 1)


def test_fixed_inputs_and_outputs_with_no_time_axis(cli, monkeypatch):
    monkeypatch.setattr(spool, "_BLOCK_BYTES", 100)
    weights = {"w": normal(1, 3, 2), "r": normal(1, 3, 3)}
    body = "s, h = RNN<hidden_size=3>(x, w, r, , , start) y = Transpose<perm=[3,1,0,2]>(s)"
    model = graph(body, "y, h", x="float[T,B,2]", start="float[1,B,3]", **weights)
    feeds = {"x": normal(150, 2, 2), "start": normal(1, 2, 3)}
    for name, x in feeds.items():
        np.save(name, x)
    cli("stream m.onnx x.npy start.npy --axis T --size 2 --dim B=2 -o y.npz", model)
    assert_close(list(np.load("y.npz").values()), reference(model, feeds))


def test_memory_does_not_grow_with_the_file(cli):
    np.save("x.npy", np.ones(2**23, np.float32))
    model = graph("y = Neg(x)", x="float[1,T]")
    np.save("short.npy", np.ones(9, np.float32))
    cli("stream m.onnx short.npy --size 4096 -o y.npy", model)  # imports, which are not the stream's
    tracemalloc.start()
    try:
        cli("stream m.onnx x.npy --size 4096 -o y.npy")
        assert tracemalloc.get_traced_memory()[1] < Path("x.npy").stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert np.load("y.npy").sum() == -(2**23)


@pytest.mark.parametrize(
    ("arguments", "model", "code", "says"),
    [
        ("mono.wav -o y.wav", conv(2, 2), 2, "1 channel"),
        ("mono.wav -o y.wav", conv(1, 80), 2, "not sound"),
        ("x=[[1,2],[3]] -o y.npy", conv(1, 1), 2, "must be an array"),
        ("x.npy -o y.wav", conv(1, 1), 2, "--rate"),
        ("x.npy -o y.npy", conv(2, 1), 2, "must be float32[1, 2, time]"),
        ("x.npy -o y.npy --size 4", conv(1, 1, 3), 1, "multiples of 3"),
        ("x.npy -o y.npy", graph("y = Neg(x)", x="float[1,H,W]"), 2, "--axis"),
        ("x.npy -o y.npy", graph("y = Softmax(x)", x="float[1,T]"), 1, "Softmax"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_write_nothing(cli, arguments, model, code, says):
    soundfile.write("mono.wav", SOUND[:, 0], 8000)
    np.save("x.npy", SOUND[:, 0])
    assert says in cli(f"stream m.onnx {arguments}", model, code=code).stderr
    assert {path.name for path in Path().iterdir()} == {"m.onnx", "mono.wav", "x.npy"}


def test_a_sample_rate_that_the_model_records_is_enforced(cli):
    soundfile.write("x.wav", SOUND[:, 0], 44100)
    (model := conv(1, 1)).metadata_props.add(key="sample_rate", value="16000")
    assert "takes 16000 Hz" in cli("stream m.onnx x.wav -o y.wav", model, code=2).stderr


def test_no_output_replaces_another(cli):
    np.save("x.npy", x := normal(5))
    model = graph("y = Neg(x) z = Abs(x)", "y, z", x="float[T]")
    model.graph.node[1].output[0] = model.graph.output[1].name = "y.npy"
    cli("stream m.onnx x.npy --axis T -o y.npz", model)
    assert_close([np.load("y.npz")[key] for key in ("y", "y.npy#2")], [-x, abs(x)])


def test_save_writes_a_step_that_onnx_runtime_runs(cli):
    model = conv(2, 2, 3)
    report = json.loads(cli("stream m.onnx --size 6 --save step.onnx --json", model).stdout)
    step, feeds = SavedStep("step.onnx"), {"x": normal(1, 2, 20)}
    assert_close(step(feeds), reference(model, feeds))
    assert (report["outputs"], report["flush_steps"]) == (step.told["outputs"], step.told["flush_steps"])


@pytest.mark.parametrize("options", ["", "--save m.onnx", "--save no/s.onnx", "--save s.onnx -o y.npy"])
def test_a_mistaken_save_writes_nothing(cli, options):
    cli(f"stream m.onnx {options}", model := conv(1, 1, 1), code=2)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {
        "m.onnx": model.SerializeToString()
    }
