"""Rules that carry a `Tagged` tensor's fact through an operator, one module per kind of fact.

A rule returns the operator's outputs, or None to let the operator run on plain tensors.
"""

from collections.abc import Callable
from typing import Any

from onnx2jax.core import Call, Value
from onnx2jax.core.tagged import LoopIndex, Measured, PaddedTensor, Permuted, Tagged, Wide
from onnx2jax.runtime.tags import counter, layout, padding, wide

_RULES: dict[type | tuple[type, ...], Callable[[Call], list[Value] | None]] = {
    (PaddedTensor, Measured): padding.apply,
    LoopIndex: counter.apply,
    Wide: wide.apply,
    Permuted: layout.apply,
}


def propagate(call: Call) -> list[Any]:
    tagged = [x for x in call.args if isinstance(x, Tagged)]
    if tagged or call.ctx.widens:
        for kind, rule in _RULES.items():
            applies = any(isinstance(x, kind) for x in tagged) or (kind is Wide and call.ctx.widens)
            if applies and (outputs := rule(call)) is not None:
                return outputs
    return call()
