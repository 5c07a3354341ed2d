"""Random graphs with branches, at random chunk sizes and lengths, against the whole-sequence result."""

import math
from random import Random

import jax
import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from tests.pulse.streaming import SavedStep, pads, stepped, streamable
from tests.support import INT64_MAX, assert_close, attributes, ints, normal, reference

REJECTED = (ort.capi.onnxruntime_pybind11_state.Fail, ort.capi.onnxruntime_pybind11_state.InvalidArgument)


class Builder:
    """Layers from `float[1,2,T]` to the same. Chunks must be a multiple of `unit`."""

    def __init__(self, random):
        self.random, self.lines, self.values, self.unit = random, [], {}, 1

    def number(self, low, high):
        return self.random.randint(low, high)

    def node(self, kind, *inputs, **named):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.lines.append(f"t{len(self.lines)} = {kind}{attributes(**named)}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def constant(self, value):
        self.values[name := f"c{len(self.values)}"] = value
        return name

    def stride(self):
        self.unit *= (stride := self.number(1, 3))
        return stride

    def conv(self, x):
        width, group = self.number(1, 4), self.number(1, 2)
        geometry = {"pads": [self.number(0, 5), self.number(0, 5)], "dilations": [self.number(1, 2)]}
        return self.node(
            "Conv",
            x,
            normal(2, 2 // group, width) / 2,
            normal(2),
            strides=[self.stride()],
            group=group,
            **geometry,
        )

    def transposed(self, x):
        width, stride = self.number(1, 5), self.number(1, 3)
        geometry = {
            "pads": [self.number(0, 2), self.number(0, 2)],
            "output_padding": [self.number(0, stride - 1)],
        }
        return self.node("ConvTranspose", x, normal(2, 2, width) / 2, normal(2), strides=[stride], **geometry)

    def pool(self, x):
        width, kind = self.number(2, 4), self.random.choice(["MaxPool", "AveragePool"])
        padding, counted = (
            [self.number(0, width - 1) for _ in "lr"],
            self.number(0, 1) if kind != "MaxPool" else None,
        )
        geometry = {"strides": [self.stride()], "ceil_mode": self.number(0, 1), "count_include_pad": counted}
        return self.node(kind, x, kernel_shape=[width], pads=padding, **geometry)

    def pad(self, x):
        mode = self.random.choice(["constant", "edge", "reflect"])
        return self.node(
            "Pad", x, pads(self.number(-2, 4), self.number(-2, 4)), np.float32(self.number(0, 1)), mode=mode
        )

    def slice(self, x):
        end = self.random.choice([-1, -3, 2**63 - 1])
        return self.node("Slice", x, ints(self.number(0, 3)), ints(end), "v2", ints(self.stride()))

    def concat(self, x):
        return self.node(
            "Concat", normal(1, 2, self.number(1, 5)), x, normal(1, 2, self.number(1, 2)), axis=2
        )

    def resize(self, x):
        scale = self.random.choice([0.5, 2, 3])
        self.unit *= 2 if scale < 1 else 1
        mode, where = (
            self.random.choice(["nearest", "linear"]),
            self.random.choice(["asymmetric", "half_pixel"]),
        )
        return self.node(
            "Resize", x, '""', np.float32([1, 1, scale]), mode=mode, coordinate_transformation_mode=where
        )

    def running(self, x):
        return self.node("Sin", self.node("CumSum", x, "s2", exclusive=self.number(0, 1)))

    def recurrent(self, x):
        frames = self.node("Transpose", x, perm=[2, 0, 1])
        y = self.node("GRU", frames, normal(1, 6, 2), normal(1, 6, 2), normal(1, 12), hidden_size=2)
        return self.node("Transpose", self.node("Squeeze", y, "v1"), perm=[1, 2, 0])

    def positions(self, x):
        return self.node("Range", "s0", self.node("Gather", self.node("Shape", x), "s2"), "s1")

    def sinusoid(self, x):
        return self.node("Add", x, self.node("Sin", self.node("Cast", self.positions(x), to=1)))

    def chunk_numbers(self, x):
        """By division, or by counting where positions start again, as for packed sequences."""
        at, chunk = self.positions(x), np.array(self.number(1, 3))
        if self.number(0, 1):
            return self.node("Div", at, chunk)
        again = self.node("Mod", at, chunk)
        joined = self.node("Concat", self.node("Slice", again, "v0", "v1"), again, axis=0)
        starts = self.node("LessOrEqual", again, self.node("Slice", joined, "v0", "m1"))
        return self.node("Gather", self.node("CumSum", self.node("Cast", starts, to=7), "s0"), at)

    def scores(self, x):
        if self.number(0, 1):
            return self.node("Einsum", x, x, equation="bcq,bck->bqk")
        return self.node("com.microsoft.FusedMatMul", x, x, transA=1, alpha=0.5)

    def relative_scores(self, x):
        """Transformer-XL's, from a table of waves."""
        n = self.node("Shape", x, start=2)
        total = self.node("Squeeze", n)
        apart = self.node("Range", self.node("Sub", total, "s1"), self.node("Neg", total), np.array(-1))
        waves = self.node("Sin", self.node("Mul", self.node("Cast", apart, to=1), normal(2, 1)))
        y = self.node("Pad", self.node("Einsum", x, waves, equation="bcq,cd->bqd"), pads(1, 0))
        y = self.node("Reshape", y, self.node("Concat", "v1", "m1", n, axis=0))
        y = self.node("Slice", y, "v1", "end", "v1")
        y = self.node("Reshape", y, self.node("Concat", "v1", n, "m1", axis=0))
        return self.node("Add", self.scores(x), self.node("Slice", y, "v0", n, "v2"))

    def attention(self, x):
        at = self.chunk_numbers(x)
        gap = self.node("Sub", self.node("Unsqueeze", at, "v1"), at)
        ahead, back = np.array(-self.number(0, 2)), np.array(self.number(0, 3))
        mask = self.node("And", self.node("GreaterOrEqual", gap, ahead), self.node("LessOrEqual", gap, back))
        scores = self.node("Where", mask, self.random.choice([self.scores, self.relative_scores])(x), "never")
        return self.node("Einsum", self.node("Softmax", scores), x, equation="bqk,bck->bcq")

    def padded_attention(self, x):
        """Grouped heads, and keys that data hides from all but their own query."""
        at = self.positions(x)
        column = self.node("Unsqueeze", at, "v1")
        gap, zeros = self.node("Sub", column, at), self.node("Mul", column, "s0")
        real = self.node(
            "Greater", self.node("Sin", self.node("Mul", x, "zero")), np.float32(self.number(-1, 0))
        )
        keys = self.node("GatherND", real, self.node("Concat", zeros, zeros, column, axis=1))
        band = self.node("And", self.node("Greater", gap, "s0"), self.node("Less", gap, "s4"))
        mask = self.node(
            "Or", self.node("Cast", self.node("And", band, keys), to=9), self.node("Equal", gap, "s0")
        )
        heads = self.node("Tile", x, ints(2, 1, 1))
        weights = self.node("Softmax", self.node("Where", mask, self.scores(heads), "never"))
        return self.node("ReduceMean", self.node("Einsum", weights, heads, equation="bqk,bck->bcq"), "v0")

    def branch(self, x):
        width = self.number(1, 5)
        before = self.number(0, width - 1)
        y = self.node("Conv", x, normal(2, 2, width) / 2, pads=[before, width - 1 - before])
        return self.node("Add", self.random.choice([self.running, self.recurrent, self.sinusoid])(y), x)

    def part(self, x, start, end=INT64_MAX, stride=1):
        return self.node("Slice", x, ints(start), ints(end), "v2", ints(stride))

    def length(self, x):
        return self.node("Shape", x, start=2)

    def ends_apart(self, x):
        first, last = self.number(0, 3), self.number(0, 3)
        middle = self.part(x, first, -last or INT64_MAX)
        head = [self.node("Cos", self.part(x, 0, first))] if first else []
        tail = [self.node("Sin", self.part(x, -last))] if last else []
        return self.node(
            "Concat", *head, self.random.choice([self.conv, self.running])(middle), *tail, axis=2
        )

    def from_the_first_frame(self, x):
        return self.node("Sub", x, self.part(x, at := self.number(0, 3), at + 1))

    def assignment(self, x):
        count, stride = self.number(1, 3), self.stride()
        cuts = [(count, INT64_MAX, stride), (0, -count, stride), (0, count, 1), (-count, INT64_MAX, 1)]
        cut = self.random.choice(cuts)
        start, end, stride = map(ints, cut)
        places = self.node("Unsqueeze", self.node("Slice", self.positions(x), start, end, "v0", stride), "v1")
        new = self.node("Sin", self.part(self.random.choice([self.branch, self.activation])(x), *cut))
        old, new = (self.node("Transpose", y, perm=[2, 0, 1]) for y in (x, new))
        y = self.node("ScatterND", old, places, new, reduction=self.random.choice(["none", "mul"]))
        return self.node("Transpose", y, perm=[1, 2, 0])

    def filled_up(self, x):
        """To a multiple of a stride, which is worked out in floats."""
        length, stride = self.length(x), self.stride()
        share = self.node("Div", self.node("Cast", length, to=1), np.float32(stride))
        windows = self.node("Max", self.node("Cast", self.node("Ceil", share), to=7), ints(self.number(1, 3)))
        rest = self.node("Sub", self.node("Mul", windows, ints(stride)), length)
        zeros = self.node("ConstantOfShape", self.node("Concat", ints(1, 2), rest, axis=0))
        return self.node("Concat", x, zeros, axis=2)

    def space_to_batch(self, x):
        block, width = self.number(2, 3), self.number(1, 3)
        before, length = self.number(0, block * (width - 1)), self.length(x)
        rest = self.node("Mod", self.node("Neg", length), ints(block))
        after = self.node("Add", rest, ints(block * (width - 1) - before))
        padded = self.node("Pad", x, self.node("Concat", ints(0, 0, before, 0, 0), after, axis=0))
        phases = self.node("Transpose", self.node("Reshape", padded, ints(2, -1, block)), perm=[2, 0, 1])
        y = self.node("Transpose", self.node("Conv", phases, normal(2, 2, width) / 2), perm=[1, 2, 0])
        return self.node("Slice", self.node("Reshape", y, ints(1, 2, -1)), "v0", length, "v2")

    def activation(self, x):
        return self.node("Sigmoid", x)

    def layers(self, count):
        kinds = [
            self.conv,
            self.transposed,
            self.pool,
            self.pad,
            self.pad,
            self.slice,
            self.concat,
            self.resize,
        ]
        kinds += [self.running, self.recurrent, self.sinusoid, self.attention, self.branch, self.activation]
        kinds += [self.ends_apart, self.from_the_first_frame, self.assignment]
        kinds += [self.filled_up, self.space_to_batch, self.padded_attention]
        names = ["x"]
        for _ in range(count):
            names.append(self.random.choice(kinds)(names[-1]))
        return names[1:]


def whole(model, compiled, x):
    """The result, or None if the input is too short for some layer; ONNX Runtime can crash on those."""
    try:
        if all(y.size for y in jax.tree.leaves(jax.eval_shape(compiled, x))):
            return reference(model, {"x": x})[-1:]
    except (onnx2jax.InvalidInput, *REJECTED):
        pass
    return None


@settings(max_examples=settings().max_examples * 3 // 4)
@given(st.integers(0, 2**32))
def test_random_graphs_stream_like_the_whole_sequence(seed):
    builder = Builder(random := Random(seed))
    layers = builder.layers(random.randint(2, 4))
    model = streamable(" ".join(builder.lines), ", ".join(layers), **builder.values)
    every_layer = onnx2jax.compile(model)
    size = builder.unit * random.randint(1, 3)
    stream = onnx2jax.pulsify(onnx2jax.compile(model, outputs=layers[-1]), axis="T", size=size)
    saved = SavedStep(stream.to_onnx())

    for length in (
        random.randint(1, size),
        *random.sample(range(1, 40), 4),
        40 * math.ceil(builder.unit / 2) + 3,
    ):
        x = normal(1, 2, length)
        if length < stream._plan.timeline.shortest:
            with pytest.raises(onnx2jax.InvalidInput, match="needs at least"):
                stream.scan(x)
        elif want := whole(model, every_layer, x):
            assert_close(stepped(stream, {"x": x}, [want[0].shape]), want, rtol=1e-3, atol=1e-3)
            assert_close(saved({"x": x}), want, rtol=1e-3, atol=1e-3)
            assert stream._plan.output_lengths(length) == [want[0].shape[2]]
