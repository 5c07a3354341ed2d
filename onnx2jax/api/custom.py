"""Operators that users add."""

from collections.abc import Callable, Sequence
from functools import wraps

import jax.numpy as jnp

from onnx2jax.core import Value, op
from onnx2jax.core.registry import Function, custom_name
from onnx2jax.core.values import describe
from onnx2jax.errors import InvalidInput


def register_op(
    name: str, domain: str = "", since: int = 1, *, elementwise: bool = False
) -> Callable[[Function], Function]:
    """Decorates a JAX function as the operator `name`, from version `since` of `domain` on.

    Inputs arrive by position as JAX arrays. A node may omit one that has a default, which then arrives
    as None. Attributes arrive as keyword-only arguments. Return an array, or a tuple with one for each
    output. Models compiled afterwards use the function, also in place of a built-in operator of the
    same name and version.

    `elementwise` promises that the inputs broadcast together, and that each item of a result depends on one
    item of each, wherever it lies: a value for each channel must be an input, not an attribute. The
    operator then streams, follows a padded axis and keeps its input's layout.

    ```python
    @onnx2jax.register_op("Swish", domain="acme")
    def swish(x, *, beta=1.0):
        return x * jax.nn.sigmoid(beta * x)
    ```
    """
    unknown = "nothing is known of its axes. If it is elementwise, say so in register_op"
    domain = "" if domain == "ai.onnx" else domain

    def decorate(function: Function) -> Function:
        @op(custom_name(name), domain=domain, since=since, elementwise=bool(elementwise), axes=unknown)
        @wraps(function)
        def listing_outputs(*inputs: Value, **attributes: object) -> list[Value]:
            result = function(*inputs, **attributes)
            outputs = list(result) if isinstance(result, tuple | list) else [result]
            if elementwise:
                _require_broadcast(inputs, outputs)
            return outputs

        return function

    return decorate


def _require_broadcast(inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Streams, padding and layout take every result to have all the axes of all the inputs."""
    shape = jnp.broadcast_shapes(*(getattr(x, "shape", ()) for x in inputs))
    if misfits := [y for y in outputs if y is not None and getattr(y, "shape", ()) != shape]:
        raise InvalidInput(
            f"with elementwise=True, each result must have the shape {list(shape)} that the inputs "
            f"broadcast to, unlike {describe(misfits[0])}"
        )
