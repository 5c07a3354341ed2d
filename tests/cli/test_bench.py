import json

from onnx2jax.cli import oracle
from tests.support import graph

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
