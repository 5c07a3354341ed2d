"""Carries the state of a file that was exported with it. docs/stateful.md has the scheme."""

from onnx2jax.cells.cell import Cell, stateful

__all__ = ["Cell", "stateful"]
