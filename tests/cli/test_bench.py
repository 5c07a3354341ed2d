import json

import pytest

from onnx2jax.cli import oracle
from onnx2jax.kernels.native.library import available
from tests.support import graph, normal

MODEL = graph("y = Relu(x)", x="float[B,4]")


def test_both_runtimes_are_timed(cli):
    data = json.loads(cli("bench m.onnx --runs 3 --dim B=2 --json", MODEL).stdout)
    assert data["inputs"]["x"]["type"] == "float32[2,4]"
    for figures in (data["onnx2jax"], data["onnxruntime"]):
        assert figures["runs"] == 3 and 0 < figures["min_s"] <= figures["median_s"]


def test_it_works_without_onnx_runtime(cli, monkeypatch):
    monkeypatch.setattr(oracle, "is_installed", lambda: False)
    text = cli("bench m.onnx --runs 1", MODEL).stdout
    assert "median run" in text and "not installed" in text


@pytest.mark.parametrize("kernels", available())
def test_it_and_the_version_say_which_kernels_are_in_use(cli, monkeypatch, kernels):
    monkeypatch.setenv("ONNX2JAX_KERNELS", kernels)
    assert json.loads(cli("bench m.onnx --runs 1 --json", MODEL).stdout)["kernels"] == kernels
    for line in ("bench m.onnx --runs 1", "--version"):
        assert f"CPU kernels: {kernels}" in cli(line).stdout.splitlines()


@pytest.mark.parametrize("line", ["--version", "bench m.onnx", "verify m.onnx"])
def test_an_unknown_choice_of_kernels_is_a_mistake_in_the_command(cli, monkeypatch, line):
    monkeypatch.setenv("ONNX2JAX_KERNELS", "fast")
    model = graph("y = MatMul(x, w)", x="float[64,64]", w=normal(64, 64))
    assert cli(line, model, code=2).stderr.startswith("error: ONNX2JAX_KERNELS must be one of")
