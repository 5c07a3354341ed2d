import pytest
from typer.testing import CliRunner

from onnx2jax.cli.app import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in a folder of its own, where `model` is saved as m.onnx."""
    monkeypatch.chdir(tmp_path)

    def run(line, model=None, *, code=0):
        if model is not None:
            (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
