"""Turns a model of whole sequences into an exact streaming one. docs/streaming.md has the scheme."""

from onnx2jax.pulse.stream import Stream, pulsify

__all__ = ["Stream", "pulsify"]
