"""Recovers the layers that exporters spell out, so that each can have a kernel."""

import math

import numpy as np

from onnx2jax.core import Node
from onnx2jax.ops.internal import dot_product_attention, guard
from onnx2jax.ops.math import activations, arithmetic, linalg, unary
from onnx2jax.ops.math.arithmetic import add, div, multiply
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.reductions import reduce_mean
from onnx2jax.ops.nn.normalisation import layer_normalization
from onnx2jax.ops.tensor.shape import transpose
from onnx2jax.passes.rewrite import Builder, Match, Number, Op, Pattern, Terms, Weight, rewrite

_X = Pattern()


def _power(x: Pattern, exponent: int) -> Pattern:
    return Op(arithmetic.power, x, Number(exponent)) | Terms(multiply, *[x] * exponent)


_BY_ERF = Op(unary.erf, Op(div, _X, Number(math.sqrt(2))) | Terms(multiply, _X, Number(math.sqrt(0.5))))
_CUBIC = Terms(add, _X, Terms(multiply, Number(0.044715), _power(_X, 3)))
_BY_TANH = Op(unary.tanh, Terms(multiply, Number(math.sqrt(2 / math.pi)), _CUBIC))


@rewrite(Terms(multiply, Number(0.5), Terms(add, Number(1), _BY_ERF | _BY_TANH), _X))
def recover_gelu(match: Match, build: Builder) -> None:
    if not build.root.exact:
        build(activations.gelu, match[_X], approximate="tanh" if match[_BY_TANH] else "none")


@rewrite(Terms(multiply, _X, Op(activations.sigmoid, _X)))
def recover_swish(match: Match, build: Builder) -> None:
    if not build.root.exact:
        build(activations.swish, match[_X])


def _has_hard_swish_slope(node: Node, match: Match) -> bool:
    return math.isclose(node.get("alpha"), 1 / 6, rel_tol=1e-6) and node.get("beta") == 0.5


_GATED = Terms(multiply, _X, Op(activations.hard_sigmoid, _X, where=_has_hard_swish_slope))
_RAMP = Op(arithmetic.clip, Terms(add, _X, Number(3)), Number(0), Number(6))


@rewrite(_GATED | Op(div, Terms(multiply, _X, _RAMP), Number(6)))
def recover_hard_swish(match: Match, build: Builder) -> None:
    # The form with a division could be one of integers.
    is_of_floats = match[_GATED] or match.stored.constants[build.root.inputs[1]].dtype == np.float32
    if is_of_floats and not build.root.exact:
        build(activations.hard_swish, match[_X])


def _is_over_last_axis(mean: Node, match: Match) -> bool:
    axes = match.stored.constants.get(mean.input("axes"), mean.get("axes"))
    return mean.get("keepdims") and np.array_equal(axes, [-1])


def _mean(x: Pattern) -> Pattern:
    return Op(reduce_mean, x, where=_is_over_last_axis)


_CENTRED, _EPSILON = Op(arithmetic.subtract, _X, _mean(_X)), Number()
_GAIN, _SHIFT = (Weight(lambda x: x.ndim == 1 and x.size > 1) for _ in range(2))
_DEVIATION = Op(arithmetic.sqrt, Terms(add, _EPSILON, _mean(_power(_CENTRED, 2))))
_NORMALISED = Terms(multiply, _GAIN, Op(div, _CENTRED, _DEVIATION))


@rewrite(Terms(add, _SHIFT, _NORMALISED) | _NORMALISED)
def recover_layer_norm(match: Match, build: Builder) -> None:
    if not build.root.exact and (epsilon := float(match.tensor(_EPSILON))) > 0:
        build(layer_normalization, match[_X], match[_GAIN], match[_SHIFT], epsilon=epsilon)


def _softmax(scores: Pattern) -> Pattern:
    return Op((activations.softmax, activations.softmax_before_opset_13), scores)


_Q, _K, _V, _BIAS = Pattern(), Pattern(), Pattern(), Pattern()
_FACTOR, _DIVISOR = Number(most_axes=1), Number(most_axes=1)
_PRODUCTS = Op(linalg.matmul, _Q, _K)
_SCALED = Terms(multiply, _FACTOR, _PRODUCTS) | Op(div, _PRODUCTS, _DIVISOR) | _PRODUCTS
_SCORES = Terms(add, _SCALED, _BIAS) | _SCALED
_WEIGHTS = _softmax(_SCORES)
# PyTorch's scaled_dot_product_attention replaces NaN, and `guard_unselected` has then guarded the softmax.
_GUARDED = _softmax(Op(guard, _SCORES, Op(unary.is_nan, _WEIGHTS)))
_WITHOUT_NAN = Op(arithmetic.where, Op(unary.is_nan, _WEIGHTS), Number(0, most_axes=1), _GUARDED | _WEIGHTS)
_CAST = Op(cast, _WEIGHTS)


@rewrite(Op(linalg.matmul, _WEIGHTS | _WITHOUT_NAN | _CAST, _V))
def recover_attention(match: Match, build: Builder) -> None:
    factor, divisor = (float(match.tensor(n).item()) if match[n] else 1.0 for n in (_FACTOR, _DIVISOR))
    softmax, keys = match.node(_WEIGHTS), match.graph.producers.get(match[_K])
    axis = softmax.get("axis")
    # Older exporters count the axis from the front, and the transposition of the keys shows their rank.
    is_last = axis == -1 or (keys and keys.is_a(transpose) and len(keys.get("perm") or ()) == axis + 1 > 1)
    # A stored matrix makes a dense layer, whose weights are packed ahead of time.
    if divisor and is_last and match.stored.tensors.keys().isdisjoint((match[_K], match[_V])):
        inputs = (match[operand] for operand in (_Q, _K, _V, _BIAS))
        form = {"flattens": softmax.op.since < 13, "zeroes_nan": bool(match[_WITHOUT_NAN])}
        build(dot_product_attention, *inputs, axis=axis, scale=factor / divisor, **form)
