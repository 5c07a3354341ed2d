"""Property tests of single operators: a seed draws a node, and ONNX Runtime says what it must give."""

import random

import numpy as np
import onnx
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import onnx2jax
from onnx2jax.core.call import Call
from onnx2jax.core.context import Context, Settings
from onnx2jax.core.registry import find
from tests.support import assert_close, reference

FLOATS = ("float32", "float32", "float32", "float16", "float64")
INTEGERS = ("int32", "int64", "int64", "int8", "uint8", "int16", "uint16", "uint32")
NUMBERS = (*FLOATS, *FLOATS, *INTEGERS)
TYPES = (*NUMBERS, "bool")
_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 100.0, -100.0)


def seeded(test):
    """Runs `test(draw)` for a quarter as many seeds as the profile has examples: each one compiles."""

    @settings(max_examples=settings().max_examples // 4, phases=[Phase.generate])
    @given(seed=st.integers(0, 2**32 - 1))
    def for_each_seed(seed):
        test(Draw(seed))

    for_each_seed.with_draw = test
    return for_each_seed


def node_model(kind, inputs, fed, *, opset=21, outputs=1, **attributes):
    """One node, and its feeds. The inputs whose positions are not in `fed` are initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in arrays.items() if int(name[1:]) in fed}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(kind, names, results, **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    stored = [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds]
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=y) for y in results], stored)
    return helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", opset)]), feeds


class Draw(random.Random):
    """Draws the parts of a node."""

    def one_of(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.randint(0, 1)

    def sometimes(self, value, chance=0.5):
        return value if self.random() < chance else None

    def sizes(self, count, least=1, most=3):
        return [self.randint(least, most) for _ in range(count)]

    def shape(self, least_rank=0, most_rank=4, *, empty=0.1, most=4):
        shape = self.sizes(self.randint(least_rank, most_rank), 1, most)
        if shape and self.random() < empty:
            shape[self.randrange(len(shape))] = 0
        return shape

    def broadcast_from(self, shape):
        return [self.one_of(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=1):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - rank * self.flag() for axis in chosen]

    def between(self, low, high, shape, dtype="int64"):
        """Uniform in [low, high)."""
        rng = np.random.default_rng(self.getrandbits(32))
        sample = rng.uniform if np.dtype(dtype).kind == "f" else rng.integers
        return np.asarray(sample(low, high, shape)).astype(dtype)

    def tensor(self, shape, types=("float32",), *, special=0.0):
        """Small values. With the chance `special`, floats include NaN, infinities, zeros and ties."""
        dtype = np.dtype(self.choice(types) if isinstance(types, tuple) else types)
        low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10), "f": (-3, 3)}[dtype.kind]
        x = self.between(low, high, shape, dtype)
        if dtype.kind == "f" and self.random() < special:
            odd = np.array(self.choices(_SPECIAL, k=x.size), dtype).reshape(shape)
            return np.where(self.between(0, 2, shape, bool), odd, x)
        return x

    def agrees(self, kind, *inputs, opset=21, outputs=1, atol=1e-5, **attributes):
        """The node gives ONNX Runtime's answer when compiled and, if it can fold, on the host."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        while inputs[-1] is None:
            inputs = inputs[:-1]
        fed = self.one_of(range(len(inputs)), [0], [0], [i for i in range(len(inputs)) if self.flag()])
        model, feeds = node_model(kind, inputs, fed, opset=opset, outputs=outputs, **attributes)
        with np.printoptions(threshold=24, edgeitems=2):
            self.described = f"{kind}-{opset} {attributes}, fed {list(feeds)}: {inputs}"
        try:
            want = reference(model, feeds)
        except NoKernel:
            reject()
        half = any(np.asarray(x).dtype == np.float16 for x in (*inputs, *want))
        tolerance = {"rtol": 4e-3, "atol": max(atol, 4e-3)} if half else {"atol": atol}
        try:
            assert_close(list(onnx2jax.compile(model).run(feeds).values()), want, **tolerance)
            if (operator := find(kind, "", opset)).foldable:
                ctx = Context(Settings(), outputs=model.graph.node[0].output)
                args = [None if x is None else np.asarray(x) for x in inputs]
                assert_close(Call(operator, args, attributes, ctx, True)()[:outputs], want, **tolerance)
        except Exception as error:
            error.add_note(self.described)
            raise
