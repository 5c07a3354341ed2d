import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnx2jax.cli import cache
from tests.support import graph, normal


@pytest.fixture
def options(monkeypatch, tmp_path):
    """JAX's options as a command finds them, apart from those of this process."""
    values = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}
    stand_in = type("Config", (), {"values": values, "update": values.__setitem__})
    monkeypatch.setattr(cache, "jax", type("Jax", (), {"config": stand_in}))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return values


def test_a_second_command_reads_the_cache_and_replaces_what_was_cut_short(tmp_path):
    model = graph("y = MatMul(x, w)", x="float[64,64]", w=normal(64, 64))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    environment = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}
    command = [sys.executable, "-m", "onnx2jax", "bench", tmp_path / "m.onnx", "--runs=1", "--json"]
    options = {"cwd": Path(__file__).parents[2], "env": environment | {"XDG_CACHE_HOME": str(tmp_path)}}

    def bench(*more):
        run = subprocess.run([*command, *more], capture_output=True, text=True, check=True, **options)
        assert not run.stderr
        return json.loads(run.stdout)

    assert bench()["cached_programs"] == 0
    entries = list((tmp_path / "onnx2jax/jax").iterdir())
    for entry in entries:
        os.truncate(entry, entry.stat().st_size // 2)
    assert entries and bench()["cached_programs"] == 0
    assert bench()["cached_programs"] > 0
    assert [row["name"] for row in bench("--profile")["profile"]["nodes"] if row["onnx2jax_s"]] == ["y"]


@pytest.mark.parametrize(
    "given", [{"jax_enable_compilation_cache": False}, {"jax_compilation_cache_dir": "a"}]
)
def test_the_users_choice_stands(options, given, tmp_path):
    options.update(given)
    cache.use_cache()
    assert options.items() >= given.items() and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_no_failure(options, tmp_path):
    (tmp_path / "onnx2jax").write_text("a file")
    cache.use_cache()
    assert options["jax_compilation_cache_dir"] is None


def test_the_oldest_programs_go_when_the_folder_is_full(options, tmp_path, monkeypatch):
    folder = tmp_path / "onnx2jax/jax"
    folder.mkdir(parents=True)
    for age, name in enumerate(["new-cache", "old-cache", "notes"]):
        (folder / name).write_bytes(bytes(8))
        os.utime(folder / name, (100 - age, 100 - age))
    monkeypatch.setattr(cache, "MOST_BYTES", 10)
    cache.use_cache()
    assert sorted(path.name for path in folder.iterdir()) == ["new-cache", "notes"]
