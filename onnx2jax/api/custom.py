"""Operators that users add."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from onnx2jax.core.registry import Function, Operator, op


def custom_name(name: str) -> str:
    """A name of its own, so that no pass or rule takes a user's operator for the built-in one."""
    return f"custom {name}"


def is_custom(operator: Operator) -> bool:
    return operator.name.startswith(custom_name(""))


def register_op(name: str, domain: str = "", since: int = 1) -> Callable[[Function], Function]:
    """Decorates a JAX function as the operator `name`, from version `since` of `domain` on.

    Inputs arrive by position as JAX arrays, or as None where the node omits one. Attributes arrive
    as keyword-only arguments. Return an array, or a tuple with one for each output. Models compiled
    afterwards use the function, also in place of a built-in operator of the same name and version.

    ```python
    @onnx2jax.register_op("Swish", domain="acme")
    def swish(x, *, beta=1.0):
        return x * jax.nn.sigmoid(beta * x)
    ```
    """

    def decorate(function: Function) -> Function:
        @op(custom_name(name), domain="" if domain == "ai.onnx" else domain, since=since, takes_anything=True)
        @wraps(function)
        def listing_outputs(*inputs: Any, **attributes: Any) -> Any:
            result = function(*inputs, **attributes)
            return list(result) if isinstance(result, tuple) else result

        return function

    return decorate
