"""Makes up the inputs that the user does not give, by what their names suggest."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax import limits
from onnx2jax.api.model import Model, program_of
from onnx2jax.api.signature import convert
from onnx2jax.cli import options
from onnx2jax.cli.oracle import OracleFailed
from onnx2jax.cli.sources import read_inputs
from onnx2jax.cli.terminal import table
from onnx2jax.core import Spec, Value
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.values import TEXT, describe
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.runtime.program import Program

_ADVICE = "Give the inputs that need particular values, or set sizes with --dim NAME=N or --shape INPUT=N,N."
_LENGTH = 64  # a multiple of the strides of most image models
_SAMPLES = 16000  # a second of speech, and its rate
_IDS = 100


@dataclass(frozen=True)
class Feeds:
    """Every input, in its declared type, and the names of those that were made up."""

    values: dict[str, Value]
    generated: Sequence[str]

    def listing(self) -> dict[str, dict[str, object]]:
        return {n: {"type": describe(x), "generated": n in self.generated} for n, x in self.values.items()}

    def lines(self) -> list[str]:
        rows = [(n, describe(x), "generated" * (n in self.generated)) for n, x in self.values.items()]
        return ["Inputs" if rows else "Inputs: none", *table(rows)]

    def __str__(self) -> str:
        parts = [f"{n} {describe(x)}{' (generated)' * (n in self.generated)}" for n, x in self.values.items()]
        return ", ".join(parts) or "none"

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """A failure on made-up inputs is most likely their fault."""
        try:
            yield
        except (InvalidInput, OracleFailed) as error:
            if not self.generated:
                raise
            raise InvalidInput(f"{error} The inputs were: {self}. {_ADVICE}") from None


class InputMaker:
    def __init__(
        self, given: options.Given, dims: options.Entries, shapes: options.Entries, seed: int
    ) -> None:
        self.given, self.seed = given, seed
        self.dims, self.shapes = options.size("--dim", dims), options.sizes("--shape", shapes)

    def feeds(self, model: Model) -> Feeds:
        program, specs = program_of(model), model.inputs
        symbols = dict.fromkeys(n for spec in specs.values() for n in spec.shape or () if isinstance(n, str))
        for option, names, known in (("--dim", self.dims, symbols), ("--shape", self.shapes, specs)):
            if unknown := [name for name in names if name not in known]:
                choices = listed(known) + did_you_mean(unknown, known)
                raise InvalidInput(f"{option} names {listed(unknown)}, but the model has {choices}")
        known_specs = program.optional_inputs | specs
        read = read_inputs(model, self.given)
        feeds = {name: convert(name, known_specs[name], x) for name, x in read.items()}
        wanted = [name for name in specs if name not in feeds and specs[name].containers[:1] != ("optional",)]
        given = {name: x.shape for name, x in feeds.items() if name in specs and hasattr(x, "shape")}
        shapes = _shapes({name: specs[name] for name in (*given, *wanted)}, self.shapes | given, self.dims)
        rng, length = np.random.default_rng(self.seed), _time_length(specs, shapes)
        for name in wanted:
            values = _values(rng, name, specs[name], shapes[name], length, _table_size(program, name))
            feeds[name] = convert(name, specs[name], values)
        return Feeds(feeds, wanted)


def _shapes(
    specs: Mapping[str, Spec], given: Mapping[str, tuple[int, ...]], dims: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    sizes, shapes = dict(dims), dict(given)
    for name, shape in given.items():
        pairs = zip(specs[name].shape or (), shape, strict=False) if name in specs else ()
        sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    free = {name: spec for name, spec in specs.items() if name not in given}
    for name, spec in free.items():
        if spec.shape is None or spec.dtype is None or spec.containers:
            raise InvalidInput(f"cannot make up the input {name!r}, which is {spec}. {_ADVICE}")
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str) and not re.search(r"total|\+", dim):
                sizes.setdefault(dim, _default_size(name, spec, axis))

    def size(name: str, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, str):
            return sizes[dim] if dim in sizes else _sum_of_sizes(dim, sizes)
        return _default_size(name, free[name], axis) if dim is None else dim

    for name, spec in free.items():
        shapes[name] = tuple(size(name, axis, dim) for axis, dim in enumerate(spec.shape or ()))
    return shapes


def _default_size(name: str, spec: Spec, axis: int) -> int:
    shape = spec.shape or ()
    dim = str(shape[axis] or "").lower()
    if "batch" in dim or (axis == 0 and len(shape) > 1 and not re.search("seq|len|time|frame|^t$", dim)):
        return 1
    if not dim and re.search("state|len|^[hc]0?$", name.lower()):
        return 1  # the batch axis of a recurrent state, or of a list of lengths
    is_signal = spec.dtype is not None and is_float(spec.dtype) and len(shape) == 2 and axis == 1
    return _SAMPLES if is_signal and not re.search("seq|feat|dim", dim) else _LENGTH


def _sum_of_sizes(dim: str, sizes: Mapping[str, int]) -> int:
    """A decoder's mask covers the past and the new tokens: `past + 1`, `past + seq` or `total`."""
    past = next((size for name, size in sizes.items() if "past" in name), 0)
    new = next((size for name, size in sizes.items() if "seq" in name and "past" not in name), _LENGTH)
    if "+" not in dim or "past" in dim:
        return past + new
    return sum(int(t) if t.isdecimal() else sizes.get(t, _LENGTH) for t in map(str.strip, dim.split("+")))


def _time_length(specs: Mapping[str, Spec], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """What an input of lengths refers to: the first symbolic axis after a batch."""
    pairs = ([*zip(specs[name].shape or (), shapes.get(name, ()), strict=False)] for name in specs)
    return next((size for axes in pairs for dim, size in axes[1:] if not isinstance(dim, int)), 1)


def _table_size(program: Program, name: str) -> int:
    """The number of valid ids, where the input picks rows of a stored table."""
    graph, tensors = program.graph, program.loaded.tensors
    sizes: list[int] = []
    pending = [name]
    while pending:
        value = pending.pop()
        for node in filter(None, graph.readers.get(value, ())):
            if node.is_a(gather) and node.inputs[0] in tensors and not node.get("axis"):
                sizes += tensors[node.inputs[0]].shape[:1]
            elif (node.op.moves or node.is_a(cast)) and value == node.inputs[0]:
                pending += filter(None, node.outputs)
    return max(min(sizes, default=_IDS), 1)


def _values(
    rng: np.random.Generator, name: str, spec: Spec, shape: tuple[int, ...], length: int, ids: int
) -> np.ndarray:
    limits.enforce(math.prod(shape), limits.GENERATED_ELEMENTS, "the items of a generated input")
    dtype, words = np.dtype(spec.dtype), set(re.split("[^a-z]+", name.lower()))
    if dtype == TEXT:
        return np.asarray(rng.choice(["the cat sat", "a dog", "yes", "no"], shape), TEXT)
    if words & {"mask", "speed", "scale", "scales", "temperature"}:
        return np.ones(shape, dtype)
    if words & {"sr", "rate"} and math.prod(shape) == 1:
        return np.full(shape, _SAMPLES).astype(dtype)
    if dtype.kind not in "iu":
        noise = rng.standard_normal(shape)
        return np.asarray(noise > 0 if dtype.kind == "b" else noise, dtype)
    if words & {"len", "lens", "length", "lengths"}:
        return np.full(shape, length).astype(dtype)
    if words & {"position", "positions"} and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    if words & {"type", "segment", "offset"}:
        return np.zeros(shape, dtype)
    return rng.integers(ids, size=shape).astype(dtype) if shape else np.array(min(1, ids - 1), dtype)
