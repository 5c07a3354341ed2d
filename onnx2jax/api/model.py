"""`compile`, and the `Model` that it returns."""

import contextlib
import copy
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import jax
import numpy as np
import onnx
from jax.sharding import AbstractMesh, Sharding

import onnx2jax
from onnx2jax.api import sharding
from onnx2jax.api.nodes import FileNode, find_nodes
from onnx2jax.api.outputs import one_or_many, presented
from onnx2jax.api.params import as_leaf, checked_leaves, is_frozen
from onnx2jax.api.pickling import FORMAT_VERSION, Pickled, pickled
from onnx2jax.api.shortcuts import KEPT_SHORTCUTS, Shortcut, plain_signature
from onnx2jax.api.signature import bind, convert_all, convert_key
from onnx2jax.core import Array, Spec, Value
from onnx2jax.core.checks import FAILED_CHECK
from onnx2jax.core.padded import with_padding
from onnx2jax.core.placement import placement_of
from onnx2jax.core.values import TEXT, Key, Weights, fits_32_bits, is_static, is_top_level, x64_enabled
from onnx2jax.errors import Error, InvalidInput, Unsupported, listed, plain
from onnx2jax.files import Loaded, ModelSource, load, saving
from onnx2jax.files.cutting import cut_file
from onnx2jax.files.skeleton import Skeleton
from onnx2jax.runtime.choosing import mistakable, program_for
from onnx2jax.runtime.host import run_stages
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Lowered, Program


def compile(
    model: ModelSource,
    *,
    inputs: Sequence[str] | str | None = None,
    outputs: Sequence[str] | str | None = None,
    params: Iterable[str] | Literal["learnt"] | None = None,
    precision: str = "float32",
    platform: str | None = None,
    bounds: Mapping[str, int] | None = None,
    check: bool = False,
    buckets: bool | Mapping[str, Sequence[int]] = True,
) -> "Model":
    """Turns an ONNX model into a jitted JAX function. XLA compiles it at the first call.

    Args:
        model: A path, bytes, an open file, an `onnx.ModelProto`, or a file on Hugging Face as
            "hf://owner/repository/path".
        inputs: Tensors at which to cut the graph; they become its first inputs.
        outputs: Tensors to return. What they do not need is pruned, and need not be supported.
        params: Which tensors are the model's leaves. "learnt" gives those that the exporting framework
            would train, and a list exactly those. By default they are all float weights, statistics included.
        precision: "float32" (true float32 on every device), "tf32", "bfloat16" (products in bfloat16,
            sums in float32), or "float64" (all that is float32 in the file; it needs `jax_enable_x64`).
        platform: Whose lowerings to use: "cpu", "cuda" or "tpu"; by default JAX's default backend's.
            Any of them is correct on any device.
        bounds: Upper bounds by node or tensor name, which make value-dependent sizes and trip
            counts traceable. Such an output comes back as `Padded`.
        check: Raise on out-of-range indices and on integer division by zero.
        buckets: Once a dimension has had two sizes in plain calls, it is padded to one of a few, about
            two to a doubling, so that a new size seldom compiles. No result shows it. A dict gives the
            sizes for named dimensions, from the first call on; False compiles each shape exactly.
    """
    options = Options.of(
        inputs=inputs,
        outputs=outputs,
        params=params,
        precision=precision,
        platform=platform,
        bounds=bounds,
        check=check,
        buckets=buckets,
    )
    options.settings.require_x64()
    program = program_for(load(model), options)
    return Model(program, map(as_leaf, program.stored.params.values()))


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """An ONNX model as a function, and as a pytree whose leaves are exactly its `params`.

    Made by `compile`. It never changes, and several threads may call it at once. Two have the same tree
    structure if their options are the same, and their files are but for the values of the params.
    """

    def __init__(self, program: Program, leaves: Iterable[Array]) -> None:
        self._program, self._leaves = program, tuple(leaves)
        self._packed: dict[tuple[object, ...], Weights] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._applied: Model | None = None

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
        """The file's `metadata_props`."""
        return self._program.loaded.metadata

    @property
    def params(self) -> dict[str, Any]:
        """The float weights by ONNX name, in ONNX layout."""
        return dict(zip(self._program.param_names, self._leaves, strict=True))

    def __call__(self, /, *inputs: object, rng: Key | None = None, **named: object) -> Any:
        """One output as an array, several as `Outputs`. Random operators draw on `rng`, or a fixed key."""
        if rng is not None and "rng" in tuple(self._program.inputs)[len(inputs) :]:
            named["rng"], rng = rng, None  # the graph has an input of that name
        feeds = bind(self._program.inputs, inputs, named)
        return one_or_many(self._program.graph.outputs, self._evaluate(feeds, rng))

    def run(self, inputs: Mapping[str, object], *, rng: Key | None = None) -> dict[str, Any]:
        """Inputs by name to outputs by name, in the graph's order."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InvalidInput(f"run takes a dict with the keys {listed(self._program.inputs)}")
        # JAX sorts the keys of a plain dict that passes through a transformation.
        return OrderedDict(zip(self._program.graph.outputs, self._evaluate(inputs, rng), strict=True))

    def nodes(self, pattern: str = "*", op: str | Iterable[str] | None = None) -> list[FileNode]:
        """The nodes of the file's main graph, in order, whose `name` or `module` matches the glob."""
        return find_nodes(self._program.loaded, pattern, op)

    def tap(
        self,
        inputs: Mapping[str, object],
        read: Iterable[str] | str = (),
        patch: Mapping[str, Callable[..., object]] | None = None,
        rng: Key | None = None,
    ) -> Any:
        """`y, seen`: what a call gives for these inputs by name, and the tensors in `read` by name.

        `patch[name](value, seen)` replaces a tensor for all its readers, `read` among them, and keeps its
        shape and type. It runs at every call, and its `seen` has what comes earlier in the file.
        """
        from onnx2jax.api.tap import tap  # which builds on this class

        return tap(self, inputs, read, patch, rng)

    def with_params(self, params: Mapping[str, object]) -> "Model":
        """The same model with other weights, under all the names and shapes of `params`.

        A cut model takes those of the whole one, and ignores the ones that it does not read.
        """
        program = self._program
        return Model(program, checked_leaves(params, program.stored.params, program.cut_away))

    def apply(
        self, params: Mapping[str, object], /, *inputs: object, rng: Key | None = None, **named: object
    ) -> Any:
        """`with_params(params)(*inputs)`. Given the same arrays as last time, it does not pack them again."""
        model = self.with_params(params)
        for known in (self, self._applied):
            if known is not None and all(a is b for a, b in zip(known._leaves, model._leaves, strict=True)):
                return known(*inputs, rng=rng, **named)
        if model._is_frozen:
            self._applied = model
        return model(*inputs, rng=rng, **named)

    def to_onnx(self, *, cut: bool = False) -> onnx.ModelProto:
        """The original graph with the current weights; with `cut`, as `inputs=` and `outputs=` cut it."""
        return saving.inline(self._file(cut))

    def save(self, path: str | os.PathLike[str], *, cut: bool = False) -> None:
        """Writes `to_onnx()`; past 2 GB, with the weights in a file beside it. A failure changes no file."""
        saving.write(self._file(cut), path)

    def _file(self, cut: bool) -> Skeleton:
        program, loaded = self._program, self._program.loaded
        hosted = {name: saving.on_host(x) for name, x in self._checked_params().items()}
        params = {name: x.astype(loaded.tensors[name].dtype, copy=False) for name, x in hosted.items()}
        whole = saving.refilled(loaded, params, mistakable(program, params))
        if not (cut and program.options.is_cut):
            return whole
        return cut_file(
            loaded, whole, program.graph.inputs, program.graph.outputs, partial(_traced_types, loaded)
        )

    def __repr__(self) -> str:
        count = sum(x.size for x in self._program.stored.params.values())
        lines = [f"Model with {count:,} parameters"]
        for title, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            lines += [f"  {title}:", *(f"    {plain(name)}: {spec}" for name, spec in specs.items())]
        return "\n".join(lines)

    def __copy__(self) -> "Model":
        return Model(self._program, self._leaves)

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        return Model(self._program, copy.deepcopy(self._leaves, memo))

    def __reduce__(self) -> tuple[Callable[[int, object], "Model"], tuple[int, Pickled]]:
        return onnx2jax._unpickle, (FORMAT_VERSION, pickled(self._program, self._leaves))

    def tree_flatten(self) -> tuple[tuple[Array, ...], Program]:
        return self._leaves, self._program

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], Program]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.params.items()], self._program

    @classmethod
    def tree_unflatten(cls, program: Program, leaves: Iterable[Array]) -> "Model":
        return cls(program, leaves)

    def _evaluate(self, feeds: Mapping[str, object], rng: Key | None) -> list[object]:
        signature = plain_signature(feeds)
        try:
            if (shortcut := self._shortcuts.get(signature)) is not None:
                results = shortcut(feeds, convert_key(rng) if self._program.is_random else None)
                if results is not None:
                    return results
            return self._evaluate_in_full(feeds, rng, None if shortcut else signature)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if failed := re.search(f"{FAILED_CHECK}(.*)", str(error)):
                raise InvalidInput(failed[1]) from None
            if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
                raise Unsupported(f"the model needs more memory than the device has: {error}") from error
            raise

    def _evaluate_in_full(
        self, feeds: Mapping[str, object], rng: Key | None, signature: Hashable | None
    ) -> list[object]:
        """Given the call's `signature`, it keeps a shortcut for the next, if there can be one."""
        program = self._program
        program.settings.require_x64()
        inputs = convert_all(program.inputs, program.optional_inputs, feeds)
        lowered = program.lowered(frozenset(inputs.keys() - program.inputs.keys()))
        rng = convert_key(rng) if program.is_random else None
        exact = lowered.needs_64_bits or any(map(_needs_64_bits, inputs.values()))
        if not (exact and not x64_enabled() and is_top_level()):
            results = self._run(lowered, inputs, rng)
            self._keep_shortcut(signature, lowered, feeds, inputs, turns_on_x64=False)
            return [presented(y) for y in results]
        if inputs.keys() <= program.inputs.keys():
            lowered = program.lowered_with_narrow_outputs
        # With no transformation around it, the whole program can be traced and lowered with x64 on.
        with jax.enable_x64(True):
            inputs = convert_all(program.inputs, program.optional_inputs, feeds)
            results = self._run(lowered, inputs, rng)
            if lowered.needs_64_bits:  # and not just for these values
                self._keep_shortcut(signature, lowered, feeds, inputs, turns_on_x64=True)
        return [presented(y, from_x64=True) for y in results]

    def _keep_shortcut(
        self,
        signature: Hashable | None,
        lowered: Lowered,
        feeds: Mapping[str, object],
        inputs: dict[str, Value],
        *,
        turns_on_x64: bool,
    ) -> None:
        if signature is None or self._program.calls_back or not self._is_frozen:
            return
        if self._on_explicit_axes(inputs) is not None:
            return
        weights = self._weights_for(lowered, inputs)
        if shortcut := Shortcut.after(feeds, inputs, lowered.stages, weights, turns_on_x64=turns_on_x64):
            if len(self._shortcuts) >= KEPT_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[signature] = shortcut

    def _run(self, lowered: Lowered, inputs: dict[str, Value], rng: Key | None) -> list[Value]:
        placed = self._on_explicit_axes(inputs)
        if mesh := sharding.explicit_mesh(placed):
            with sharding.entered(placed):
                results = self._run_on_mesh(mesh, lowered, inputs, rng)
        else:
            results = run_stages(lowered.stages, inputs, self._weights_for(lowered, inputs), rng)
        return jax.block_until_ready(results) if self._program.calls_back else results

    def _on_explicit_axes(self, inputs: dict[str, Value]) -> jax.Array | None:
        return sharding.first_on_explicit_axes(inputs) if self._placed is None else self._placed

    def _weights_for(self, lowered: Lowered, inputs: dict[str, Value]) -> Weights:
        """A model with no leaves, such as a forest, cannot be put anywhere: it follows its inputs."""
        return self._weights(lowered, place=None if self._leaves else placement_of(inputs.values()))

    def _run_on_mesh(
        self, mesh: AbstractMesh, lowered: Lowered, inputs: dict[str, Value], rng: Key | None
    ) -> list[Value]:
        weights, program = self._weights(lowered, mesh), self._program
        run = partial(run_stages, lowered.stages)
        results = sharding.with_auto_axes(mesh, lambda xs, key: run(xs, weights, key), inputs, rng)
        pairs = zip(results, program.outputs.values(), strict=True)
        return [sharding.split_like_inputs(mesh, y, spec, inputs, program.inputs) for y, spec in pairs]

    @cached_property
    def _placed(self) -> jax.Array | None:
        return sharding.first_on_explicit_axes(self._leaves)

    @cached_property
    def _is_frozen(self) -> bool:
        return all(map(is_frozen, self._leaves))

    def _weights(
        self, lowered: Lowered, mesh: AbstractMesh | None = None, place: Sharding | None = None
    ) -> Weights:
        """The packed weights, which are kept when the params are concrete and cannot change."""
        self._program.settings.require_x64()
        key = lowered, x64_enabled(), mesh, place
        if key in self._packed:
            return self._packed[key]
        pack = partial(sharding.with_auto_axes, mesh, partial(lowered.pack, place=place))
        if not self._is_frozen:
            return pack(self._checked_params())
        with jax.core.eval_context():  # under an outer jit too, the cache gets arrays and no tracer
            return self._packed.setdefault(key, pack(self._checked_params()))

    def _checked_params(self) -> dict[str, Array]:
        """`jax.tree.map` can put anything in the leaves, so they are checked when they are used."""
        return self.with_params(self.params).params


def program_of(model: Model) -> Program:
    """For streams and the commands. It is no part of the public interface."""
    return model._program


def packed_weights(model: Model, lowered: Lowered) -> Weights:
    return model._weights(lowered)


def _traced_types(loaded: Loaded, names: list[str]) -> dict[str, tuple[np.dtype, int]]:
    """The type and rank of tensors, from a trace that computes nothing, if the model allows one."""
    with contextlib.suppress(Error), jax.enable_x64(True):
        program = Program(loaded, Options(outputs=tuple(names), buckets=False))
        feeds = {}
        for name, spec in program.inputs.items():
            if spec.dtype is None or spec.shape is None or spec.containers or spec.dtype == TEXT:
                return {}
            feeds[name] = jax.ShapeDtypeStruct(
                [n if isinstance(n, int) else 64 for n in spec.shape], spec.dtype
            )
        leaves = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.stored.params.values())
        results = jax.eval_shape(Model.run, Model(program, leaves), feeds)  # type: ignore[arg-type]
        return {name: (y.dtype, y.ndim) for name, y in results.items() if isinstance(y, jax.ShapeDtypeStruct)}
    return {}


def _needs_64_bits(value: Value) -> bool:
    if isinstance(value, tuple):
        return any(map(_needs_64_bits, value))
    value = with_padding(value)
    return is_static(value) and value.itemsize == 8 and value.dtype.kind in "iu" and not fits_32_bits(value)
