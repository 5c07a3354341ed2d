"""The `onnx2jax` command. `app` declares it; the modules that do the work are imported when they run."""

from onnx2jax.cli.app import app


def main() -> None:
    app(prog_name="onnx2jax")
