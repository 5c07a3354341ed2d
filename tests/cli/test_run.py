import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support import assert_close, graph, ints, normal

A, B = normal(2, 3), normal(2, 3, seed=1)
SUBTRACT = graph("y = Sub(a, b)", a="float[2,3]", b="float[2,3]")


@pytest.fixture(autouse=True)
def _files(cli):
    np.save("a.npy", A.astype(np.float64))
    np.save("b=1.npy", np.asfortranarray(B))
    np.savez_compressed("both.npz", b=B, a=A)
    np.savez("plain.npz", A, B)


@pytest.mark.parametrize("inputs", ["a.npy ./b=1.npy", "-i b=b=1.npy a.npy", "both.npz", "plain.npz"])
def test_ways_to_give_inputs(cli, inputs):
    cli(f"run m.onnx {inputs} -o y.npz", SUBTRACT)
    assert_close(np.load("y.npz")["y"], A - B)


def test_values_on_the_command_line_and_an_inner_tensor(cli):
    model = graph("t = Add(x, n) y = Neg(t)", x="int64[2]", n="int64")
    result = cli("run m.onnx x=[1,2] n=3 --tensor t -o t.npy --json", model)
    assert json.loads(result.stdout)["outputs"] == {"t": {"dtype": "int64", "shape": [2]}}
    assert_close(np.load("t.npy"), ints(4, 5))


def test_text_maps_and_sequences_are_saved_without_pickle(cli):
    body = """file = ai.onnx.ml.ZipMap<classlabels_strings=["p","q","r"]>(a) s = SequenceConstruct(a, a)
        t = StringConcat(words, words) h = Cast<to=16>(a)"""
    cli(
        'run m.onnx a.npy words=["é"] -o y.npz',
        graph(body, "file, s, t, h", a="float[2,3]", words="string[1]"),
    )
    saved = dict(np.load("y.npz"))
    assert_close([saved["file"], saved["s.1"]], [A, A])
    assert_close(saved["h"], A, rtol=1e-2)
    assert (saved["file.keys"].tolist(), saved["t"].tolist()) == (["p", "q", "r"], ["éé"])


def test_a_sound_file_takes_the_shape_of_its_input(cli):
    soundfile.write("x.wav", A[0] / 8, 8000, "FLOAT")
    cli("run m.onnx x.wav -o y.npy", graph("y = Neg(x)", x="float[B,1,T]"))
    assert_close(np.load("y.npy"), -A[None, :1] / 8)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("a.npy", "'b' is missing"),
        ("a.npy a.npy a.npy", "too many"),
        ("both.npz a=a.npy", "twice"),
        ("c=a.npy both.npz", "no input 'c'"),
        ("a.npy absent.npy", "cannot read 'absent.npy'"),
        ("a.npy cut.npy", "truncated"),
        ("cut.npz", "truncated"),
        ("a.npy objects.npy", "pickled"),
        ("a.npy table.csv", "not a .npy"),
        ("a.npy b=[1,", "JSON"),
        ("both.npz -o absent/y.npz", "folder"),
        ("both.npz -o m.onnx", "must end in"),
    ],
)
def test_mistakes(cli, arguments, says):
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-40])
    Path("table.csv").write_text("1,2,3\n")
    np.save("objects.npy", np.array([{}]))
    assert says in cli(f"run m.onnx {arguments}", SUBTRACT, code=2).stderr


def test_a_failed_write_leaves_the_old_file(cli, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    Path("y.npz").write_text("old")
    before = {*os.listdir(), "m.onnx"}
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space" in cli("run m.onnx both.npz -o y.npz", SUBTRACT, code=1).stderr
    assert (Path("y.npz").read_text(), set(os.listdir())) == ("old", before)


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["s.0", "s.0#2"], ["s.0#3", "s.0", "s.0#2"]),
        (["file", "allow_pickle"], ["s.0", "file", "allow_pickle"]),
        (["y.npy", "y"], ["s.0", "y.npy#2", "y"]),
        (["y\0a", "y\0b"], ["s.0", "y\\x00a", "y\\x00b"]),
        (["y" * 70_000, "y" * 70_001], ["s.0", "y" * 16_000, "y" * 16_000 + "#2"]),
    ],
    ids=["item", "keyword", "suffix", "nul", "long"],
)
def test_no_output_replaces_another(cli, names, keys):
    model = graph("s = SequenceConstruct(a) p = Neg(a) q = Abs(a)", "s, p, q", a="float[2,3]")
    for node, output, name in zip(model.graph.node[1:], model.graph.output[1:], names, strict=True):
        node.output[0] = output.name = name
    result = cli("run m.onnx a.npy -o y.npz --json", model)
    assert list(json.loads(result.stdout)["outputs"]) == keys
    assert_close([np.load("y.npz")[key] for key in keys], [A, -A, abs(A)])
