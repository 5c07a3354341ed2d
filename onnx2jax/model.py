"""`compile`, and the `Model` that it returns."""

import os
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx

from onnx2jax import saving
from onnx2jax.errors import InvalidInput, Unsupported, listed, plain
from onnx2jax.loading import ModelSource, load
from onnx2jax.ops.context import FAILED_CHECK, Settings
from onnx2jax.ops.dtypes import is_float
from onnx2jax.ops.tracing import is_top_level
from onnx2jax.ops.values import fits_32_bits, is_static, is_wide, x64_enabled
from onnx2jax.outputs import one_or_many, presented
from onnx2jax.placement import to_device
from onnx2jax.program import Lowered, Program
from onnx2jax.signature import Spec, bind, convert_all

_PLATFORMS = ("cpu", "cuda", "tpu")
_PRECISIONS = ("float32", "tf32", "bfloat16")


def compile(
    model: ModelSource,
    *,
    inputs: Sequence[str] | str | None = None,
    outputs: Sequence[str] | str | None = None,
    precision: str = "float32",
    platform: str | None = None,
    bounds: Mapping[str, int] | None = None,
    check: bool = False,
) -> "Model":
    """Turns an ONNX model into a jitted JAX function. XLA compiles it at the first call of each shape.

    Args:
        model: A path, bytes, an open file or an `onnx.ModelProto`.
        inputs: Tensors at which to cut the graph; they become its first inputs.
        outputs: Tensors to return. What they do not need is pruned, and need not be supported.
        precision: "float32" (true float32 on every device), "tf32", or "bfloat16" (products in
            bfloat16, sums in float32).
        platform: Whose lowerings to use: "cpu", "cuda" or "tpu"; by default JAX's default backend's.
            Any of them is correct on any device.
        bounds: Upper bounds by node or tensor name, which make value-dependent sizes and trip
            counts traceable. Such an output comes back as `Padded`.
        check: Raise on out-of-range indices and on integer division by zero.
    """
    platform = platform or {"cpu": "cpu", "tpu": "tpu"}.get(jax.default_backend(), "cuda")
    for option, value, choices in (("platform", platform, _PLATFORMS), ("precision", precision, _PRECISIONS)):
        if value not in choices:
            raise InvalidInput(f"{option} must be one of {listed(choices)}, not {value!r}")
    settings = Settings(platform, precision, bool(check))
    program = Program(load(model), settings, _names(inputs), _names(outputs), bounds or {})
    return Model(program, map(_as_leaf, program.stored.params.values()))


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """An ONNX model as a function, and as a pytree whose leaves are exactly its `params`.

    Made by `compile`. It never changes, and several threads may call it at once.
    """

    def __init__(self, program: Program, leaves: Iterable[Any]) -> None:
        self._program, self._leaves = program, tuple(leaves)
        self._packed: dict[tuple[Lowered, bool], dict[str, Any]] = {}

    @property
    def inputs(self) -> dict[str, Spec]:
        """The `dtype` and `shape` of each input, in order. Those with an initializer are left out."""
        return dict(self._program.inputs)

    @property
    def outputs(self) -> dict[str, Spec]:
        """The `dtype` and `shape` of each output, in order, as the file declares them."""
        return dict(self._program.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return self._program.loaded.metadata

    @property
    def params(self) -> dict[str, Any]:
        """The float weights by ONNX name, in ONNX layout."""
        return dict(zip(self._program.param_names, self._leaves, strict=True))

    def __call__(self, /, *inputs: Any, rng: Any = None, **named: Any) -> Any:
        """One output as an array, several as `Outputs`. Random operators draw on `rng`, or a fixed key."""
        feeds = bind(self._program.inputs, inputs, named)
        return one_or_many(self._program.graph.outputs, self._evaluate(feeds, rng))

    def run(self, inputs: Mapping[str, Any], *, rng: Any = None) -> dict[str, Any]:
        """Inputs by name to outputs by name, in the graph's order."""
        if not isinstance(inputs, Mapping):
            raise InvalidInput(f"run takes a dict with the keys {listed(self._program.inputs)}")
        # JAX sorts the keys of a plain dict that passes through a transformation.
        return OrderedDict(zip(self._program.graph.outputs, self._evaluate(inputs, rng), strict=True))

    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """The same model with other weights, under all the names and shapes of `params`."""
        stored = self._program.stored.params
        if not isinstance(params, Mapping):
            raise InvalidInput(f"params must be a dict by name, not {type(params).__name__}")
        values = {name: x if isinstance(x, jax.Array) else np.array(x) for name, x in params.items()}
        shared = [name for name in stored if name in values]
        faults = {
            "missing": [name for name in stored if name not in values],
            "unknown": [name for name in values if name not in stored],
            "not floats": [name for name in shared if not is_float(values[name].dtype)],
            "of the wrong shape": [
                f"{name}: {list(values[name].shape)}, expected {list(stored[name].shape)}"
                for name in shared
                if values[name].shape != stored[name].shape
            ],
        }
        if any(faults.values()):
            found = "; ".join(f"{fault}: {listed(names)}" for fault, names in faults.items() if names)
            raise InvalidInput(f"the params do not fit the model. {found}")
        return Model(self._program, (_as_leaf(_like(values[name], x)) for name, x in stored.items()))

    def apply(self, params: Mapping[str, Any], /, *inputs: Any, rng: Any = None, **named: Any) -> Any:
        """`with_params(params)(*inputs)`."""
        return self.with_params(params)(*inputs, rng=rng, **named)

    def to_onnx(self) -> onnx.ModelProto:
        """The original graph, uncut, with the current weights."""
        return saving.to_proto(self._program.loaded, self._checked_params())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_onnx()`; past 2 GB, with the weights in a file beside it. A failure changes no file."""
        saving.save(self._program.loaded, self._checked_params(), path)

    def __repr__(self) -> str:
        count = sum(x.size for x in self._program.stored.params.values())
        lines = [f"Model with {count:,} parameters"]
        for title, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            lines += [f"  {title}:", *(f"    {plain(name)}: {spec}" for name, spec in specs.items())]
        return "\n".join(lines)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Program]:
        return self._leaves, self._program

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Program]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.params.items()], self._program

    @classmethod
    def tree_unflatten(cls, program: Program, leaves: Iterable[Any]) -> "Model":
        return cls(program, leaves)

    def _evaluate(self, feeds: Mapping[str, Any], rng: Any) -> list[Any]:
        program = self._program
        inputs = convert_all(program.inputs, program.optional_inputs, feeds)
        lowered = program.lowered(frozenset(inputs.keys() - program.inputs.keys()))
        rng = (jax.random.key(0) if rng is None else rng) if program.is_random else None
        exact = lowered.needs_64_bits or any(map(_needs_64_bits, inputs.values()))
        if not (exact and not x64_enabled() and is_top_level()):
            return [presented(y) for y in self._run(lowered, inputs, rng)]
        # With no transformation around it, the whole program can be traced and lowered with x64 on.
        with jax.enable_x64(True):
            results = self._run(lowered, convert_all(program.inputs, program.optional_inputs, feeds), rng)
        return [presented(y, from_x64=True) for y in results]

    def _run(self, lowered: Lowered, inputs: dict[str, Any], rng: Any) -> list[Any]:
        try:
            results = lowered.stages.run(inputs, self._weights(lowered), rng)
            return jax.block_until_ready(results) if self._program.calls_back else results
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if failed := re.search(f"{FAILED_CHECK}(.*)", str(error)):
                raise InvalidInput(failed[1]) from None
            if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
                raise Unsupported(f"the model needs more memory than the device has: {error}") from error
            raise

    def _weights(self, lowered: Lowered) -> dict[str, Any]:
        key = lowered, x64_enabled()
        if key in self._packed:
            return self._packed[key]
        if not all(map(_is_frozen, self._leaves)):
            return lowered.pack(self._checked_params())
        with jax.core.eval_context():  # under an outer jit too, the cache gets arrays and no tracer
            return self._packed.setdefault(key, lowered.pack(self._checked_params()))

    def _checked_params(self) -> dict[str, Any]:
        """`jax.tree.map` can put anything in the leaves, so they are checked when they are used."""
        stored = self._program.stored.params.values()
        pairs = zip(self._leaves, stored, strict=True)
        if all(_is_frozen(x) and (x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs):
            return self.params
        return self.with_params(self.params).params


def _names(names: Sequence[str] | str | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _like(value: Any, stored: np.ndarray) -> Any:
    if value.dtype == stored.dtype:
        return value
    return value.astype(stored.dtype if is_static(value) else jax.dtypes.canonicalize_dtype(stored.dtype))


def _as_leaf(value: Any) -> Any:
    """A JAX array; but float64 stays on the host while x64 is off, where it keeps its bits."""
    if is_static(value) and is_wide(value.dtype) and not x64_enabled():
        value.flags.writeable = False
        return value
    return to_device(value)


def _is_frozen(leaf: Any) -> bool:
    if is_static(leaf):
        return not leaf.flags.writeable
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _needs_64_bits(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_needs_64_bits, value))
    return is_static(value) and value.itemsize == 8 and value.dtype.kind in "iu" and not fits_32_bits(value)
