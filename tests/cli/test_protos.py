import json
from pathlib import Path

import numpy as np
import pytest
from onnx.numpy_helper import from_array, from_list, from_optional

from onnx2jax.cli import oracle
from tests.support import assert_close, graph, normal

A, B = normal(2, 3), normal(2, 3, seed=1)
SUBTRACT = graph("y = Sub(a, b)", a="float[2,3]", b="float[2,3]")


def store(**protos):
    Path("set").mkdir(exist_ok=True)
    for name, proto in protos.items():
        Path("set", f"{name}.pb").write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("inputs", ["set", "set/input_0.pb set/input_1.pb"])
@pytest.mark.parametrize(("names", "want"), [(("", "other"), A - B), (("b", "a"), B - A)])
def test_tensors_go_by_name_or_else_by_position(cli, inputs, names, want):
    store(input_0=from_array(A, names[0]), input_1=from_array(B, names[1]))
    cli(f"run m.onnx {inputs} -o y.npy", SUBTRACT)
    assert_close(np.load("y.npy"), want)


def test_the_tenth_input_is_not_the_second(cli):
    names = [f"x{index}" for index in range(11)]
    store(**{f"input_{index}": from_array(np.float32([index])) for index in range(11)})
    model = graph(f"y = Concat<axis=0>({','.join(names)})", **dict.fromkeys(names, "float[1]"))
    cli("run m.onnx set -o y.npy", model)
    assert np.load("y.npy").tolist() == list(range(11))


def test_sequences_and_optional_values(cli):
    body = "t = OptionalGetElement(o) y = SequenceInsert(s, t)"
    model = graph(body, "seq(float[2,3]) y", s="seq(float[2,3])", o="optional(float[2,3])")
    store(input_0=from_list([A]), input_1=from_optional(B), output_0=from_list([A, B]))
    assert json.loads(cli("verify m.onnx set --json", model).stdout)["stored_outputs"]["y"]["ok"]
    store(input_0=from_array(A))
    assert "not the ONNX sequence" in cli("run m.onnx set", code=2).stderr


def test_verify_compares_with_the_stored_outputs(cli):
    store(input_0=from_array(A), input_1=from_array(B), output_0=from_array(A - B))
    assert "match ONNX Runtime and the stored ones" in cli("verify m.onnx set", SUBTRACT).stdout
    cli("bench m.onnx set --runs 1")
    store(output_0=from_array(A + B))
    data = json.loads(cli("verify m.onnx set --json", code=1).stdout)
    assert (data["outputs"]["y"]["ok"], data["stored_outputs"]["y"]["ok"]) == (True, False)
    Path("set/input_1.pb").unlink()
    assert "not the input 'b'" in cli("verify m.onnx set", code=2).stderr


@pytest.mark.parametrize(("installed", "says"), [(True, "cannot load"), (False, "not installed")])
def test_stored_outputs_are_enough(cli, monkeypatch, installed, says):
    monkeypatch.setattr(oracle, "is_installed", lambda: installed)
    model = graph("y = Sub(a, b)", a="float[2,3]", b="float[2,3]")
    model.ir_version = 99
    store(input_0=from_array(A), input_1=from_array(B), output_0=from_array(A - B))
    assert says in cli("verify m.onnx set", model).stdout
    store(output_0=from_array(A + B))
    assert "MISMATCH" in cli("verify m.onnx set", code=1).stdout


def test_mistakes(cli):
    store(input_0=from_array(A), input_2=from_array(B))
    assert "one input too many" in cli("run m.onnx set", SUBTRACT, code=2).stderr
    Path("cut.pb").write_bytes(Path("set/input_0.pb").read_bytes()[:-3])
    assert "truncated" in cli("run m.onnx cut.pb", code=2).stderr
    Path("set").rename("test_data_set_0")
    assert "give one of 'test_data_set_0'" in cli("run m.onnx .", code=2).stderr
