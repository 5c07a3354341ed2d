"""The rules for every tag but padding, which a padded tensor's array can have in turn."""

from collections.abc import Callable
from typing import Any

from onnx2jax.core import Call, Value
from onnx2jax.core.tagged import LoopIndex, Permuted, Wide
from onnx2jax.runtime.tags import counter, layout, wide

_RULES: dict[type, Callable[[Call], list[Value] | None]] = {
    LoopIndex: counter.apply,
    Wide: wide.apply,
    Permuted: layout.apply,
}


def apply(call: Call) -> list[Any]:
    for kind, rule in _RULES.items():
        applies = any(isinstance(x, kind) for x in call.args) or (kind is Wide and call.ctx.widens)
        if applies and (outputs := rule(call)) is not None:
            return outputs
    return call()
