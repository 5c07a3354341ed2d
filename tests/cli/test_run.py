import json
import os
import zipfile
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
        ("a.npy table.dat", "not a .npy"),
        ("a.npy table.xlsx", "Save it as 'CSV UTF-8'"),
        ("a.npy other.zip", "zip archive of 'notes.txt'"),
        ("a.npy b=[1,", "JSON"),
        ("both.npz -o absent/y.npz", "folder"),
        ("both.npz -o m.onnx", "must end in"),
    ],
)
def test_mistakes(cli, arguments, says):
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-40])
    Path("table.dat").write_text("1,2,3\n")
    for name in ("table.xlsx", "other.zip"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("notes.txt", "")
    np.save("objects.npy", np.array([{}]))
    assert says in cli(f"run m.onnx {arguments}", SUBTRACT, code=2).stderr


def test_a_failed_write_leaves_the_old_file(cli, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    Path("y.npz").write_text("old")
    before = {*os.listdir(), "m.onnx"}
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "cannot write 'y.npz': No space" in cli("run m.onnx both.npz -o y.npz", SUBTRACT, code=1).stderr
    assert (Path("y.npz").read_text(), set(os.listdir())) == ("old", before)


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["s.0", "s.0#2"], ["s.0#3", "s.0", "s.0#2"]),
        (["file", "allow_pickle"], ["s.0", "file", "allow_pickle"]),
        (["y.npy", "y"], ["s.0", "y.npy#2", "y"]),
        (["y\0a", "y\0b"], ["s.0", "y_a", "y_b"]),
        (["/layer/Add_output_0", "y:0"], ["s.0", "layer/Add_output_0", "y:0"]),
        (["//up", "up"], ["s.0", "up#2", "up"]),
        (["../../up", "a/../../b..c/.."], ["s.0", "_/_/up", "a/_/_/b..c/.."]),
        (["C:\\up", "..\\up"], ["s.0", "C__up", ".._up"]),
        (["y" * 65_531, "y" * 65_530], ["s.0", "y" * 65_531, "y" * 65_530]),
    ],
    ids=["item", "keyword", "suffix", "nul", "usual", "absolute", "parent", "windows", "long"],
)
def test_no_output_replaces_another_or_leaves_the_folder(cli, names, keys):
    model = graph("s = SequenceConstruct(a) p = Neg(a) q = Abs(a)", "s, p, q", a="float[2,3]")
    for node, output, name in zip(model.graph.node[1:], model.graph.output[1:], names, strict=True):
        node.output[0] = output.name = name
    result = cli("run m.onnx a.npy -o y.npz --json", model)
    data = json.loads(result.stdout)
    assert list(data["keys"].values()) == keys and list(data["keys"]) == list(data["outputs"])
    assert zipfile.ZipFile("y.npz").namelist() == [f"{key}.npy" for key in keys]
    assert_close([np.load("y.npz")[key] for key in keys], [A, -A, abs(A)])


def test_a_name_that_a_zip_cannot_hold_is_refused(cli):
    model = graph("y = Neg(a)", a="float[2,3]")
    model.graph.node[0].output[0] = model.graph.output[0].name = "ß" * 32_766
    assert "too long for an .npz file" in cli("run m.onnx a.npy -o y.npz", model, code=2).stderr
    assert not Path("y.npz").exists()
    cli("run m.onnx a.npy -o y.npy")
    assert_close(np.load("y.npy"), -A)


@pytest.mark.parametrize(
    ("value", "says"), [("[[1,1e2," + "9" * 30 + "]]", "b[0][2] is a whole"), ('{"p":1}', 'b is {"p": 1}')]
)
def test_json_that_no_tensor_holds(cli, value, says):
    assert says in cli(f"run m.onnx a.npy b={value}", SUBTRACT, code=2).stderr


def test_a_saved_key_finds_its_input_again(cli):
    model = graph('"/layer/t" = Neg(a) y = Abs("/layer/t")', a="float[2,3]")
    text = cli("run m.onnx a.npy --tensor /layer/t -o t.npz", model).stdout
    assert "'/layer/t' is saved as 'layer/t'" in text
    second = graph('y = Neg("/layer/t")', **{'"/layer/t"': "float[2,3]"})
    cli("run m.onnx t.npz -o y.npy", second)
    assert_close(np.load("y.npy"), A)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("run m.onnx a.npy {}", 2),
        ("run m.onnx a.npy b={}", 2),
        ("run m.onnx both.npz {}=1", 2),
        ("run m.onnx both.npz --tensor {}", 2),
        ("run m.onnx both.npz -o {}.npz", 1),
        ("run m.onnx both.npz -o {}/y.npz", 1),
        ("verify m.onnx --shape a={}", 2),
        ("inspect {}.onnx", 1),
    ],
)
def test_a_very_long_name_gets_a_short_error(cli, arguments, code):
    message = cli(arguments.format("7" * 50_000), SUBTRACT, code=code).stderr
    assert message.startswith("error: ") and len(message) < 600


def test_the_longest_name_that_fits_can_be_written(cli):
    name = "y" * (os.pathconf(".", "PC_NAME_MAX") - 4) + ".npy"
    cli(f"run m.onnx both.npz -o {name}", SUBTRACT)
    assert_close(np.load(name), A - B)
