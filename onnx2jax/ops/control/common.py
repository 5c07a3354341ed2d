"""What the control-flow operators share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InvalidModel, NotStatic
from onnx2jax.ops.tagged import Padded, Uncut, untagged
from onnx2jax.ops.values import Array, concrete, describe, is_static, traced


class Irregular(Exception):
    """The values that a body hands back differ in shape or type from those that it took."""


def single_boolean(condition: Any) -> Array:
    if getattr(condition, "dtype", None) != np.bool_ or np.prod(condition.shape) != 1:
        raise InvalidModel(f"the condition must be a single boolean, not {describe(condition)}")
    return untagged(condition).reshape(())


def decided(condition: Array) -> bool:
    """A condition on the host, between two runs of a body."""
    value = concrete(single_boolean(condition))
    if value is None:
        raise NotStatic(
            "its shapes change from one iteration to the next, or depend on values, so the host must see "
            "its condition. Call the model outside jit and vmap; bounds= helps if only the trips vary."
        )
    return bool(value)


def carriable(values: Sequence[Any]) -> list[Any]:
    """A subgraph's results in the form that `lax.cond` and `lax.scan` can hand on."""
    return [x if isinstance(x, Padded) and not isinstance(x, Uncut) else _strong(untagged(x)) for x in values]


def _strong(value: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), traced(value))


def layout_of(values: Any) -> Any:
    leaves, tree = jax.tree.flatten(values)
    return tree, [(x.shape, x.dtype) for x in leaves]


def stacked(rows: Sequence[Any], index: int) -> Array:
    """One scan output, from iterations that ran one by one."""
    rows = [untagged(row) for row in rows]
    if not all(map(is_static, rows)):
        rows = list(traced(tuple(rows)))
    for row in rows:
        if describe(row) != describe(rows[0]):
            raise InvalidModel(
                f"scan output {index} differs in shape or type between iterations: "
                f"{describe(rows[0])}, then {describe(row)}"
            )
    return np.stack(rows) if is_static(rows[0]) else jnp.stack(rows)
