"""Operators that users add."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from onnx2jax.core.registry import Function, custom_name, op


def register_op(
    name: str, domain: str = "", since: int = 1, *, elementwise: bool = False
) -> Callable[[Function], Function]:
    """Decorates a JAX function as the operator `name`, from version `since` of `domain` on.

    Inputs arrive by position as JAX arrays, or as None where the node omits one. Attributes arrive
    as keyword-only arguments. Return an array, or a tuple with one for each output. Models compiled
    afterwards use the function, also in place of a built-in operator of the same name and version.

    `elementwise` promises that the inputs broadcast together, and that each item of a result depends on one
    item of each. The operator then streams, follows a padded axis and keeps its input's layout.

    ```python
    @onnx2jax.register_op("Swish", domain="acme")
    def swish(x, *, beta=1.0):
        return x * jax.nn.sigmoid(beta * x)
    ```
    """

    unknown = "nothing is known of its axes. If it is elementwise, say so in register_op"
    traits = {"elementwise": bool(elementwise), "axes": unknown, "takes_anything": True}

    def decorate(function: Function) -> Function:
        @op(custom_name(name), domain="" if domain == "ai.onnx" else domain, since=since, **traits)
        @wraps(function)
        def listing_outputs(*inputs: Any, **attributes: Any) -> Any:
            result = function(*inputs, **attributes)
            return list(result) if isinstance(result, tuple) else result

        return function

    return decorate
