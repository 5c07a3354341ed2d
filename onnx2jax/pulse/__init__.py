"""Turns a model of whole sequences into an exact streaming one. docs/architecture.md has the scheme."""

from onnx2jax.pulse.stream import Stream, pulsify

__all__ = ["Stream", "pulsify"]
