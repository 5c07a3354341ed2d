"""Puts back together an operator that an exporter spelled out, where the whole is more accurate."""

from onnx2jax.ops.math import arithmetic, reductions, unary
from onnx2jax.passes.rewrite import Builder, Match, Op, Pattern, rewrite

_X = Pattern()
_SHIFTED = Op(arithmetic.subtract, _X, Op(reductions.reduce_max, _X, shared=True), shared=True)
_TOTAL = Op(reductions.reduce_sum, Op(unary.exp, _SHIFTED, shared=True), shared=True)


@rewrite(Op(unary.log, _TOTAL))
def restore_log_sum_exp(match: Match, build: Builder) -> None:
    """As a log-softmax spells it, the logarithm rounds a confident score to 0."""
    total = match.node(_TOTAL)
    build(reductions.reduce_log_sum_exp, match[_SHIFTED], *total.inputs[1:], **total.attributes)
