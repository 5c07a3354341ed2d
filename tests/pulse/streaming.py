"""Streaming graphs from text, and the pure step driven by hand against ONNX Runtime."""

import re

import jax
import numpy as np

import onnx2jax
from tests.support import INT64_MAX, assert_close, graph, ints, normal, reference

COMMON = {
    **{f"k{width}": normal(2, 2, width) / width for width in range(1, 8)},
    **{f"s{n}": np.array(n) for n in range(9)},
    **{f"v{n}": ints(n) for n in range(9)},
    **{f"m{n}": ints(-n) for n in range(1, 5)},
    "end": ints(INT64_MAX),
    "yes": np.array(True),
    "zero": np.float32(0),
    "one": np.float32(1),
    "never": np.float32(-np.inf),
    "row": normal(1, 2),
}
POSITIONS = "dims = Shape(x) n = Gather(dims, s2) at = Range(s0, n, s1) "


def streamable(body, outputs="y", x="float[1,2,T]", **values):
    """A model that has those of the `COMMON` constants that its text names."""
    words = set(re.findall(r"\w+", body))
    return graph(body, outputs, x=x, **{k: v for k, v in COMMON.items() if k in words} | values)


def pads(before, after):
    return ints(0, 0, before, 0, 0, after)


def feeds_for(stream, length):
    return {
        name: normal(*fact.shape_with(length), seed=name).astype(fact.dtype)
        for name, fact in stream.inputs.items()
    }


def stepped(stream, feeds, shapes):
    """Outputs of these shapes from `step`, with NaN in the chunks past the end."""
    streamed = {name: fact for name, fact in stream.inputs.items() if fact.axis is not None}
    state = stream.init({name: x for name, x in feeds.items() if name not in streamed})
    name, first = next(iter(streamed.items()))
    length, rows = feeds[name].shape[first.axis], []
    facts = list(zip(stream.outputs.values(), shapes, strict=True))
    needed = [length // first.size + 3, *((s[f.axis] + f.delay) // f.size + 1 for f, s in facts if f.size)]
    for index in range(max(needed)):
        chunk = {name: np.full(fact.shape, np.nan, fact.dtype) for name, fact in streamed.items()}
        for name, fact in streamed.items():
            part = fact.frames(feeds[name], index * fact.size, (index + 1) * fact.size)
            fact.frames(chunk[name], 0, part.shape[fact.axis])[...] = part
        state, y = stream.step(state, chunk, valid=min(max(length - index * first.size, 0), first.size))
        rows.append(jax.tree.leaves(y))
    return [
        ys[-1] if f.axis is None else f.frames(np.concatenate(ys, f.axis), f.delay, f.delay + shape[f.axis])
        for (f, shape), ys in zip(facts, zip(*rows, strict=True), strict=True)
    ]


def joined(stream, parts):
    """The pieces that `push` and `close` gave, as whole outputs."""
    columns = zip(stream.outputs.values(), zip(*map(jax.tree.leaves, parts), strict=True), strict=True)
    return [ys[-1] if fact.axis is None else np.concatenate(ys, fact.axis) for fact, ys in columns]


def assert_streams(model, delay=None, *, size=4, lengths=(3, 8, 9, 10, 23), axis="T", atol=2e-5, **options):
    stream = onnx2jax.pulsify(onnx2jax.compile(model), axis=axis, size=size, **options)
    if delay is not None:
        assert next(iter(stream.outputs.values())).delay == delay
    for length in lengths:
        feeds = feeds_for(stream, length)
        want = reference(model, feeds)
        assert_close(stepped(stream, feeds, [y.shape for y in want]), want, atol=atol)
    return stream
