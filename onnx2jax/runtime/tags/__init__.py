"""Rules that carry a `Tagged` tensor's fact through an operator, one module per kind of fact.

A rule returns the operator's outputs, or None to let the operator run on plain tensors.
"""

from typing import Any

from onnx2jax.core import Call
from onnx2jax.core.padded import sizes_in
from onnx2jax.runtime.tags import padding, unpadded


def propagate(call: Call) -> list[Any]:
    return padding.apply(call) if any(map(sizes_in, call.args)) else unpadded.apply(call)
