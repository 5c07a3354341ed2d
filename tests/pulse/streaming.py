"""Streaming graphs from text, and the pure step driven by hand against ONNX Runtime."""

import json
import re

import jax
import numpy as np
import onnx

import onnx2jax
from tests.support import INT64_MAX, assert_close, graph, ints, normal, reference, session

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


class SavedStep:
    """A client of a saved step that knows only the file."""

    def __init__(self, model):
        onnx.checker.check_model(model, full_check=True)
        self.session = session(model)
        self.told = json.loads(self.session.get_modelmeta().custom_metadata_map["onnx2jax.stream"])
        graph = model.graph if isinstance(model, onnx.ModelProto) else onnx.load(model).graph
        types = {x.name: x.type.tensor_type for x in graph.input if x.name.startswith("state.")}
        self.start = {
            name: np.zeros(
                [n.dim_value for n in x.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(x.elem_type)
            )
            for name, x in types.items()
        }

    def __call__(self, feeds):
        """The whole outputs, with NaN in the chunks past the end."""
        streamed = {name: port for name, port in self.told["inputs"].items() if port["axis"] is not None}
        name, first = next(iter(streamed.items()))
        length, size = feeds[name].shape[first["axis"]], first["size"]
        steps, chunks = length // size + 1 + self.told["flush_steps"], {}
        for name, port in streamed.items():
            x = np.moveaxis(feeds[name], port["axis"], 0)
            filled = np.full(
                (steps * port["size"], *x.shape[1:]), np.nan if x.dtype.kind == "f" else 99, x.dtype
            )
            filled[: len(x)] = x
            chunks[name] = np.split(np.moveaxis(filled, 0, port["axis"]), steps, port["axis"])
        names, state, rows = [y.name for y in self.session.get_outputs()], self.start, []
        for index in range(steps):
            given = feeds | {name: own[index] for name, own in chunks.items()} | state
            valid = np.array(min(max(length - index * size, 0), size))
            rows.append(dict(zip(names, self.session.run(None, given | {"valid": valid}), strict=True)))
            state = {name: rows[-1][f"next_{name}"] for name in state}
        return [
            rows[-1][name]
            if (axis := port["axis"]) is None
            else np.concatenate([row[name].compress(row[f"{name}.real"], axis) for row in rows], axis)
            for name, port in self.told["outputs"].items()
        ]


def joined(stream, parts):
    """The pieces that `push` and `close` gave, as whole outputs."""
    columns = zip(stream.outputs.values(), zip(*map(jax.tree.leaves, parts), strict=True), strict=True)
    return [ys[-1] if fact.axis is None else np.concatenate(ys, fact.axis) for fact, ys in columns]


def assert_streams(model, delay=None, *, size=4, lengths=(3, 8, 9, 10, 23), axis="T", atol=2e-5, **options):
    stream = onnx2jax.pulsify(onnx2jax.compile(model), axis=axis, size=size, **options)
    if delay is not None:
        assert next(iter(stream.outputs.values())).delay == delay
    saved = SavedStep(stream.to_onnx())
    for length in lengths:
        feeds = feeds_for(stream, length)
        want = reference(model, feeds)
        assert_close(stepped(stream, feeds, [y.shape for y in want]), want, atol=atol)
        assert_close(saved(feeds), want, atol=atol)
    return stream
