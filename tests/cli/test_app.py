import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import graph

COMMANDS = ["inspect", "run", "verify", "bench", "stream"]


def test_help_imports_neither_jax_nor_onnx():
    command = [sys.executable, "-X", "importtime", "-m", "onnx2jax", "--help"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"jax", "onnx", "numpy"}
    assert all(name in result.stdout for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_examples_and_one_message_for_a_broken_model(cli, command):
    assert f"onnx2jax {command} " in cli(f"{command} --help").stdout.partition("Examples")[2]
    Path("m.onnx").write_text("<html>")
    result = cli(f"{command} m.onnx --json" + " -o y.npy" * (command == "stream"), code=1)
    assert result.stderr.startswith("error: 'm.onnx' is an HTML page") and result.stderr.count("\n") == 1
    assert json.loads(result.stdout)["type"] == "InvalidModel"


@pytest.mark.parametrize(
    "line",
    [
        "inspect absent.onnx",
        "run",
        "verify m.onnx --dim n",
        "verify m.onnx --dim k=2",
        "bench m.onnx --runs 0",
    ],
)
def test_mistakes_exit_with_2(cli, line):
    assert "rror" in cli(line, graph("y = Neg(x)", x="float[n]"), code=2).stderr
