"""Attributes that an operator hands on to a shared function."""

from collections.abc import Callable
from typing import Any

from onnx2jax.errors import Unsupported, listed


def only(attributes: dict[str, Any], *, of: Callable[..., Any]) -> dict[str, Any]:
    """`attributes`, provided that each is an optional keyword of the function."""
    if unknown := attributes.keys() - (of.__kwdefaults__ or {}).keys():
        raise Unsupported(f"the attribute {listed(sorted(unknown))} is not supported")
    return attributes
