"""Softmax, attention, GELU and layer norm as PyTorch's two exporters spell them, and near misses."""

import math

import numpy as np

from tests.graphs.patterns.plain import LAST_SIZE, NO_SIZES
from tests.graphs.patterns.registry import pattern


def _hidden_keys(builder, scores, *, whole_rows):
    """Booleans that broadcast to `scores`. With `whole_rows`, a row may have no key left."""
    shape = scores.shape[-2:] if builder.chance(0.6) else scores.shape
    hidden = np.broadcast_to(~np.tri(*shape[-2:], dtype=bool), shape).copy()
    if builder.chance(0.5):
        hidden[..., 1:] = builder.data.random_sample(hidden[..., 1:].shape) < 0.4
    hidden[..., -1, :] |= whole_rows
    if builder.chance(0.5):
        return builder.stored(hidden, bool)
    given = builder.input(shape, bool)
    for feed in builder.case.feeds:
        feed[given.name] = hidden & (feed[given.name] | hidden.all(-1, keepdims=True))
    return given


def _masked(builder, scores, fill, *, whole_rows):
    """The scores with `fill` added, or put in their place, where a key is hidden."""
    hidden = _hidden_keys(builder, scores, whole_rows=whole_rows)
    if builder.chance(0.35):
        return builder.op("Where", hidden, fill, scores)
    if hidden.name in builder.case.stored:
        mask = builder.stored(np.where(builder.case.stored[hidden.name], fill, 0))
    else:
        mask = builder.op("Where", hidden, builder.literal(fill), builder.literal(0))
    masked = builder.commuted("Add", scores, mask)

    def unabsorbed():
        """The fill absorbs a small step. A softmax ignores a shift, so this moves each row back to 0."""
        start = builder.anchor(masked)
        peak = builder.op("Max", builder.op("ReduceMax", start, axes=[scores.rank - 1]), _lowest(scores))
        step = builder.op("Sub", scores, builder.anchor(scores))
        return builder.op("Add", builder.op("Sub", start, peak), step)

    builder.stand_in(masked, unabsorbed)
    return masked


def _lowest(x):
    return float(np.finfo(x.dtype).min)


def _masked_softmax(builder, scores):
    last = scores.rank - 1
    if builder.chance(0.35):
        with builder.unbounded(), builder.exact():
            masked = _masked(builder, scores, -np.inf, whole_rows=True)
        with builder.unbounded():
            weights = builder.op("Softmax", masked, axis=last)
        undefined = builder.op("IsNaN", weights)
        if builder.chance(0.4):
            undefined = builder.commuted("Or", undefined, builder.mask(scores))
        return builder.op("Where", undefined, 0, weights)
    # Only in float32 does the lowest number absorb a score however precisely it is added.
    whole_rows = scores.dtype == np.float32 and builder.chance(0.6)
    fill = _lowest(scores) if scores.dtype == np.float32 else -1e4
    with builder.unbounded(), builder.exact():
        masked = _masked(builder, scores, fill, whole_rows=whole_rows)
        if builder.chance(0.5):
            masked = builder.op("Div", masked, 3) if builder.chance(0.5) else builder.op("Mul", masked, 0.3)
    return builder.op("Softmax", masked, axis=last)


@pattern(frequency=2)
def masked_softmax(builder):
    return _masked_softmax(builder, builder.operand(ranks=(2, 3, 4)))


@pattern()
def softmax(builder):
    x = builder.operand(known=NO_SIZES)
    if builder.chance(0.5):
        x = builder.op(builder.choice("Mul", "Div"), x, builder.choice(0.3, 7))
    return builder.op(builder.choice("Softmax", "LogSoftmax"), x, axis=builder.axis(x))


@pattern()
def spelled_log_softmax(builder):
    x = builder.operand()
    axis = builder.axis(x)
    peak = builder.op("ReduceMax", x, axes=[builder.usually(axis, builder.axis(x))])
    shifted = builder.op("Sub", x, peak)
    total = builder.op("ReduceSum", builder.op("Exp", shifted), axes=[axis])
    with builder.unbounded():
        logarithm = builder.op("Log", total)
    return builder.op("Sub", shifted, logarithm)


@pattern(frequency=2)
def attention(builder):
    x = builder.operand(ranks=(3,))
    batch, length, depth = x.shape
    heads, width = builder.choice(1, 2, 2), builder.choice(2, 4)

    def project(perm):
        y = builder.op("MatMul", x, builder.weight(depth, heads * width, terms=depth))
        if heads == 1:
            return builder.op("Transpose", y, perm=[0, 2, 1]) if perm[-1] == 1 else y
        return builder.op("Transpose", builder.reshape(y, batch, length, heads, width), perm=perm)

    queries, keys, values = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
    scale = builder.usually(1 / math.sqrt(width), 1, -0.5, 0.1)
    scaling = builder.choice("both", "queries", "product", "quotient")
    if scaling == "both":  # scaled_dot_product_attention
        queries, keys = (builder.op("Mul", y, math.sqrt(abs(scale))) for y in (queries, keys))
    elif scaling == "queries":
        queries = builder.commuted("Mul", queries, scale)
    scores = builder.op("MatMul", queries, keys)
    if scaling == "product":
        scores = builder.commuted("Mul", scores, scale)
    elif scaling == "quotient":
        scores = builder.op("Div", scores, 1 / scale)

    if builder.chance(0.6):
        weights = _masked_softmax(builder, scores)
    else:
        if builder.chance(0.3):
            scores = builder.op("Add", scores, builder.weight(length, length))
        weights = builder.op("Softmax", scores, axis=scores.rank - builder.usually(1, 2))
    y = builder.op("MatMul", weights, values)
    if heads > 1 and builder.chance(0.7):
        y = builder.reshape(builder.op("Transpose", y, perm=[0, 2, 1, 3]), batch, length, heads * width)
    return y


def _gate(builder, x, curve):
    """x * (1 + curve) / 2, with the half where either exporter or a model's own code puts it."""
    shifted = builder.commuted("Add", curve, builder.usually(1, 1.02, 0))
    half = builder.usually(0.5, 0.51, 1)
    x = builder.partner(x) if builder.chance(0.1) else x
    order = builder.choice("last", "curve", "input")
    if order == "last":
        return builder.commuted("Mul", builder.commuted("Mul", x, shifted), half)
    if order == "curve":
        return builder.commuted("Mul", x, builder.commuted("Mul", shifted, half))
    return builder.commuted("Mul", builder.commuted("Mul", x, half), shifted)


@pattern()
def erf_gelu(builder):
    x = builder.operand(known=NO_SIZES)
    root = builder.usually(math.sqrt(2), 1.41, 2)
    scaled = builder.op("Div", x, root) if builder.chance(0.7) else builder.commuted("Mul", x, 1 / root)
    return _gate(builder, x, builder.op("Erf", scaled))


@pattern()
def tanh_gelu(builder):
    x = builder.operand(known=NO_SIZES)
    if builder.chance(0.5):
        cube = builder.op("Pow", x, builder.usually(3, 2))
    else:
        cube = builder.commuted("Mul", x, builder.op("Mul", x, x))
    inner = builder.commuted("Add", x, builder.commuted("Mul", cube, builder.usually(0.044715, 0.045)))
    scaled = builder.commuted("Mul", inner, builder.usually(math.sqrt(2 / math.pi), 0.8))
    return _gate(builder, x, builder.op("Tanh", scaled))


@pattern(frequency=2)
def layer_norm(builder):
    x = builder.operand(ranks=(2, 3, 4), known=LAST_SIZE)
    last = -1 if builder.opset >= 11 else x.rank - 1
    gain, offset = builder.weight(x.shape[-1]), builder.weight(x.shape[-1])
    epsilon = builder.usually(1e-5, 1e-3, 0.5) if x.dtype == np.float32 else 1e-2
    if builder.opset >= 17 and builder.chance(0.25):
        return builder.op("LayerNormalization", x, gain, offset, epsilon=epsilon)
    axes = builder.usually([last], [x.rank - 2], [x.rank - 2, x.rank - 1]) if x.size else [last]
    centred = builder.op("Sub", x, builder.op("ReduceMean", x, axes=axes))
    spread = builder.usually(centred, x)
    square = builder.op("Pow", spread, 2) if builder.chance(0.7) else builder.op("Mul", spread, spread)
    variance = builder.op("ReduceMean", square, axes=builder.usually(axes, [last]))
    deviation = builder.op("Sqrt", builder.commuted("Add", variance, epsilon))
    if builder.chance(0.7):
        y = builder.op("Div", centred, deviation)
    else:
        y = builder.commuted("Mul", centred, builder.op("Reciprocal", deviation))
    y = builder.commuted("Mul", y, gain) if builder.chance(0.8) else y
    return builder.commuted("Add", y, offset) if builder.chance(0.8) else y
