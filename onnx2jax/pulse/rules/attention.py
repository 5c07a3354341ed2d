"""Attention under a mask becomes a history of keys and values.

Scores have two time axes, so they stay a `Field` until a product sums over the keys. Only then is
the mask's band known, and with it the frames to compute.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Call
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import axes_of
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import activations, arithmetic, linalg
from onnx2jax.ops.microsoft.fused import fused_matmul
from onnx2jax.ops.nn.attention import attention, attention_axes
from onnx2jax.ops.tensor import indexing
from onnx2jax.pulse.dispatch import op, rule
from onnx2jax.pulse.framewise import SharedAxis, routes, shared_axes, unrepeated
from onnx2jax.pulse.rules.bounds import HIDDEN
from onnx2jax.pulse.rules.masks import Factor, Mask, Sees
from onnx2jax.pulse.rules.reach import sample_rows
from onnx2jax.pulse.rules.shapes import distances
from onnx2jax.pulse.step import Step, select
from onnx2jax.pulse.timed import (
    Field,
    Signal,
    Sizes,
    Span,
    Spans,
    StreamValue,
    Timed,
    is_positional,
    time_axes,
)
from onnx2jax.runtime.tags import propagate


@rule(activations.softmax, activations.softmax_before_opset_13)
def softmax(step: Step, call: Call) -> Field | None:
    (x,), axes = call.args, axes_of(call)
    if axes is None or len(time_axes(x)) != 2 or len(axes.mixed) != 1:
        return None
    queries, keys = sorted(x.lengths, key=lambda axis: axis in axes.mixed)

    def compute(operands: Sequence[Tensor], spans: Spans) -> Tensor:
        scores = select(step.real(spans[keys]), keys, operands[0], -np.inf)
        return call(select(step.real(spans[queries]), queries, scores, 0))[0]

    delays = {axis: x.delays.get(axis, length.least_delay) for axis, length in x.lengths.items()}
    made = replace(x, op=call.op, undefined=None, compute=compute, operands=[x], route=lambda spans: [spans])
    return replace(made, delays=delays, counted=frozenset(delays), normalised=keys)


def _band(
    step: Step,
    call: Call,
    factors: Sequence[Factor],
    shared: Sequence[SharedAxis],
    sees: Sees,
    floor: float | None = None,
) -> tuple[Span, Span]:
    """The queries that a step answers, and the keys that they need. Each pair has the queries first."""
    queries, keys = (time.length for time in shared)
    delays = shared[0].least_delay, shared[1].least_delay
    why = f"max_context bounds the history of {call.ctx.label}"
    if step.max_context is not None and step.timeline.longest is not None:
        step.timeline.limit(keys, step.max_context, why)
    reach, relative, bounded = step.recall("band", Mask(step, factors, delays, sees, floor).reach)
    if bounded and step.max_context is not None:
        step.timeline.limit(keys, step.max_context, why)
    step.widest = max(step.widest, int(np.prod(factors[0][0].shape)) * reach.count // keys.rate)
    return Span(queries, reach.delay, queries.rate, relative=relative), reach.span(keys, relative=relative)


@rule(linalg.matmul, linalg.einsum, linalg.gemm, fused_matmul)
def weighted_sum(step: Step, call: Call) -> Signal | None:
    """A product that sums over one time axis and keeps another."""
    if any(isinstance(x, Sizes) for x in call.args) or (axes := axes_of(call)) is None:
        return None
    args = [step.unmerged(x) if isinstance(x, Signal) else x for x in call.args]
    shared, result = shared_axes(step, args, axes), axes.of_output(0)
    pairs = [(index, x) for index, x in enumerate(args) if isinstance(x, Field) and len(x.lengths) == 2]
    kept, summed = ([label for label in shared if (label in result) == keep] for keep in (True, False))
    if len(kept) != 1 or len(summed) != 1 or not pairs:
        return None
    labels, args = [*kept, *summed], [unrepeated(step, x) for x in args]
    factors = [(x, [list(axes.inputs[index]).index(label) for label in labels]) for index, x in pairs]
    times = [shared[label] for label in labels]
    queries, keys = _band(step, call, factors, times, lambda low, high: (low != 0) | (high != 0))
    frames = []
    for x, spans in zip(args, routes(args, axes, {kept[0]: queries, summed[0]: keys}), strict=True):
        y, key_axes = step.read(x, spans), [axis for axis, span in spans.items() if span is keys]
        frames.append(select(step.real(keys), key_axes[0], y, 0) if key_axes else y)
    y = propagate(replace(call, args=frames))[0]
    return step.signal(y, result.index(kept[0]), queries.length, queries.delay)


@rule(indexing.scatter_nd)
def assigned_whole(step: Step, call: Call) -> StreamValue:
    """`mask[..., :T] = other`, as older versions of transformers put padding into a causal mask."""
    x, indices, updates = call.args
    lengths, depth = time_axes(x), indices.shape[-1]
    if len(lengths) != 2 or not is_positional(indices) or call.get("reduction") != "none":
        return None
    old, new, grid = (step.whole_shape(y) for y in (x, updates, indices))
    if old.shape != new.shape or indices.ndim != depth + 1:
        return None
    if not step.timeline.holds((old == new).all(0) & (old[:depth] == grid[:-1]).all(0)):
        return None
    return updates if step.recall("in place", lambda: _name_themselves(step, indices)) else None


def _name_themselves(step: Step, indices: Field) -> bool:
    rows = sample_rows(step, indices)
    content = step.content(indices, {axis: Span.over(n, rows) for axis, n in indices.lengths.items()})
    places = [rows if axis in indices.lengths else np.arange(n) for axis, n in enumerate(indices.shape[:-1])]
    return content is not None and np.array_equal(content, np.stack(np.meshgrid(*places, indexing="ij"), -1))


@rule(attention)
def fused_attention(step: Step, call: Call) -> Signal:
    if any(call.ctx.outputs[1:]) or any(x is not None for x in call.args[4:]):
        raise NotStreamable("there is no rule for it with a cache, or with another output than the first")
    if not all(list(time_axes(x)) == [x.ndim - 2] for x in call.args[:3]):
        raise NotStreamable("there is no rule for it unless its queries, keys and values all lie along time")
    q, k, v = (step.unmerged(x) for x in call.args[:3])
    mask = _whole_mask(step, call, q, k)
    axes = attention_axes(replace(call, args=[q, k, v, mask]), "key")
    shared = shared_axes(step, [q, k, v, mask], axes) if axes else {}
    if shared.keys() != {"query", "key"}:
        raise NotStreamable("its mask has time on another axis than those of the queries and the keys")
    unseen, hidden = (HIDDEN, -np.inf) if is_float(mask.dtype) else (0, False)
    floor = float(jnp.finfo(mask.dtype).min) if is_float(mask.dtype) else None
    pair, times = (mask.ndim - 2, mask.ndim - 1), (shared["query"], shared["key"])
    queries, keys = _band(step, call, [(mask, pair)], times, lambda _, high: ~(high <= unseen), floor)
    visible = select(step.real(keys), pair[1], step.read(mask, {pair[0]: queries, pair[1]: keys}), hidden)
    real = {x: _real_window(step, x, keys) for x in dict.fromkeys((k, v))}
    frames = step.window(q, queries), real[k], real[v]
    unbanded = call.replaced(is_causal=0, left_window_size=-1, right_window_size=-1)
    y = unbanded(*frames, jnp.asarray(untagged(visible)))[0]
    return step.signal(y, q.axis, queries.length, queries.delay)


def _real_window(step: Step, x: Signal, keys: Span) -> Tensor:
    """With zeros outside the sequence, since a weight of zero does not hide a NaN."""
    if (smaller := unrepeated(step, x)) is x:
        return step.window(step.masked(x), keys)
    return select(step.real(keys), x.axis, step.read(smaller, {x.axis: keys}), 0)


def _whole_mask(step: Step, call: Call, q: Signal, k: Signal) -> Field:
    """`attn_mask`, with what the attributes hide."""
    given, ahead = call.get("attn_mask"), distances(step, call, q.length, k.length)
    if given is not None and not (isinstance(given, Timed) and given.ndim - 1 in given.lengths):
        raise NotStreamable("its mask has the length baked in")
    left, right = call.get("left_window_size"), 0 if call.get("is_causal") else call.get("right_window_size")
    run = partial(op, step, call)
    band = run(arithmetic.less_equal, ahead, np.array(right if right >= 0 else 2**31 - 1))
    if left >= 0:
        band = run(arithmetic.logical_and, band, run(arithmetic.greater_equal, ahead, np.array(-left)))
    if given is None:
        return band
    if given.dtype == bool:
        return run(arithmetic.logical_and, band, given)
    if not is_float(given.dtype):
        raise NotStreamable("there is no rule for a mask that is neither boolean nor float")
    return run(arithmetic.where, band, given, np.array(-np.inf, given.dtype))
