"""Small graphs whose sizes vary, and the ways to run one with padding."""

from dataclasses import dataclass, field

import jax
import numpy as np
import onnx

import onnx2jax
from onnx2jax.runtime import programs
from tests.support import assert_close, graph, normal, reference

KEY = jax.random.key(1)
ROOMS = {"B": 4, "T": 16, "S": 12, "P": 8}
SIZES = [
    {"B": 2, "T": 11, "S": 7, "P": 5},
    {"B": 4, "T": 16, "S": 12, "P": 8},
    {"B": 3, "T": 10, "S": 9, "P": 2},
    {"B": 3, "T": 13, "S": 8, "P": 3},
]


@dataclass
class Varying:
    """`inputs` gives a shape, such as "B,2,T", or a shape and a function from the sizes to the input."""

    body: str
    inputs: dict
    stored: dict = field(default_factory=dict)
    outputs: str = "y"
    opset: int = 21

    def shape(self, name):
        given = self.inputs[name]
        return list(filter(None, (given if isinstance(given, str) else given[0]).split(",")))

    def feeds(self, sizes):
        feeds = {}
        for seed, (name, given) in enumerate(self.inputs.items()):
            shape = [sum(int(sizes.get(part, part)) for part in size.split("_")) for size in self.shape(name)]
            x = normal(*shape, seed=seed)
            feeds[name] = x if isinstance(given, str) else np.asarray(given[1](x, sizes))
        return feeds

    def model(self):
        types = {
            name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in self.feeds(SIZES[0]).items()
        }
        declared = {
            name: onnx.TensorProto.DataType.Name(code).lower()
            + (f"[{','.join(self.shape(name))}]" * bool(self.shape(name)))
            for name, code in types.items()
        }
        used = {name: x for name, x in self.stored.items() if name in self.body and name not in declared}
        return graph(self.body, self.outputs, opset=self.opset, **declared, **used)

    def rooms(self):
        """A dimension such as `P_T` is the sum of its parts."""
        names = {size for name in self.inputs for size in self.shape(name) if not size.isdigit()}
        return {name: sum(ROOMS.get(part) or int(part) for part in name.split("_")) for name in names}

    def padded(self, sizes):
        """With NaN, or a number that is no index, in the padding."""
        rooms, feeds = self.rooms(), {}
        for name, x in self.feeds(sizes).items():
            labels = self.shape(name)
            widths = [(0, rooms.get(label, size) - size) for label, size in zip(labels, x.shape, strict=True)]
            fill = {"f": np.nan, "b": True}.get(x.dtype.kind, 99)
            shape = [
                np.int32(size) if label in rooms else size
                for label, size in zip(labels, x.shape, strict=True)
            ]
            is_padded = not rooms.keys().isdisjoint(labels)
            feeds[name] = onnx2jax.Padded(np.pad(x, widths, constant_values=fill), shape) if is_padded else x
        return feeds


def trimmed(outputs):
    is_padded = lambda y: isinstance(y, onnx2jax.Padded)  # noqa: E731
    return jax.tree.map(lambda y: y.trim() if is_padded(y) else y, list(outputs.values()), is_leaf=is_padded)


def forbid_exact_programs(monkeypatch):
    """A bucket that gives way to an exact program is still right, so only this shows it."""

    def count(self, request, cause):
        assert cause is None, cause

    monkeypatch.setattr(programs.Programs, "_count", count)


def exact_results(proto, feeds):
    return list(onnx2jax.compile(proto, buckets=False).run(feeds, rng=KEY).values())


def assert_buckets_are_invisible(case, atol=1e-4, oracle=reference, sizes=SIZES):
    proto = case.model()
    model = onnx2jax.compile(proto, buckets={name: [room] for name, room in case.rooms().items()})
    for feeds in map(case.feeds, sizes):
        assert_close(list(model.run(feeds, rng=KEY).values()), oracle(proto, feeds), atol=atol)


def assert_padded_inputs_are_exact(case, atol=1e-4):
    proto = case.model()
    run = jax.jit(onnx2jax.compile(proto).run)
    for sizes in SIZES:
        assert_close(trimmed(run(case.padded(sizes))), reference(proto, case.feeds(sizes)), atol=atol)


def assert_padding_has_no_gradient(case):
    model, sizes = onnx2jax.compile(case.model()), SIZES[0]

    def loss(model, floats, feeds):
        given = {
            name: onnx2jax.Padded(x, feeds[name].shape) if isinstance(feeds[name], onnx2jax.Padded) else x
            for name, x in floats.items()
        }
        arrays = (getattr(y, "array", y) for y in model.run(feeds | given).values())
        return sum(jax.numpy.sin(y).sum() for y in arrays if y.dtype.kind == "f")

    def gradients(feeds):
        arrays = {name: getattr(x, "array", x) for name, x in feeds.items()}
        floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(model, floats, feeds))

    for got, want in zip(gradients(case.padded(sizes)), gradients(case.feeds(sizes)), strict=True):
        widths = [(0, room - size) for room, size in zip(got.shape, want.shape, strict=True)]
        assert_close(got, np.pad(want, widths) if widths else want, rtol=1e-3, atol=1e-3)
