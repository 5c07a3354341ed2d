"""The parts of an operator's signature that it hands on to a shared function, or does not implement."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from onnx2jax.core.registry import Function
from onnx2jax.errors import Unsupported, listed


def _declare(function: Any, added: list[Parameter]) -> Any:
    """Puts `added` into the signature that the registry reads, in place of any `**attributes`."""
    own = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
    function.__signature__ = inspect.Signature(sorted(own + added, key=lambda p: p.kind))
    return function


def forwards(to: Callable[..., object]) -> Callable[[Function], Function]:
    """Says that an operator's `**attributes` are the keyword-only parameters of `to`."""
    keywords = [p for p in inspect.signature(to).parameters.values() if p.kind is p.KEYWORD_ONLY]
    return lambda function: _declare(function, keywords)


def lacks(*inputs: str, **defaults: int) -> Callable[[Function], Function]:
    """Adds last inputs that a node must omit, and attributes that it must leave at their defaults."""
    added = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in inputs]
    added += [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]

    def decorate(function: Function) -> Function:
        own = inspect.signature(function).parameters.values()
        taken = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in own)

        @functools.wraps(function)
        def checked(*args: object, **attributes: object) -> object:
            if given := [name for name, x in zip(inputs, args[taken:], strict=False) if x is not None]:
                raise Unsupported(f"the input {listed(given)} is not supported")
            for name, default in defaults.items():
                if (value := attributes.pop(name, default)) != default:
                    raise Unsupported(f"the attribute {name!r} is supported only at {default}, not {value!r}")
            return function(*args[:taken], **attributes)

        return _declare(checked, added)

    return decorate
