"""`Model.tap`: a call that reads and patches the tensors inside a model."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Sharding

from onnx2jax.api.model import Model
from onnx2jax.api.outputs import Padded, one_or_many, presented
from onnx2jax.api.signature import as_array
from onnx2jax.core import Array, Value
from onnx2jax.core.padded import PaddedTensor, padded_in
from onnx2jax.core.values import Key, Weights, describe, is_text, is_tracer, x64_enabled
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.passes.prepare.taps import FUNCTIONS
from onnx2jax.runtime.patches import Patches
from onnx2jax.runtime.program import Lowered
from onnx2jax.runtime.tapped import TappedProgram

_GOT_PADDED = (
    "The patch of {!r} got an onnx2jax.Padded, since a true size is traced. Work on its .array, which has "
    "zeros past the true sizes in its .shape, and return an array as large."
)


def tap(
    model: Model,
    inputs: Mapping[str, object],
    read: Iterable[str] | str | None,
    patch: Mapping[str, Callable[..., object]] | None,
    rng: Key | None,
) -> tuple[object, Mapping[str, object]]:
    plain, patch = model._program, {} if patch is None else patch
    if not isinstance(inputs, Mapping):
        raise InvalidInput(f"tap takes the inputs as a dict with the keys {listed(plain.inputs)}")
    if not isinstance(patch, Mapping) or not all(map(callable, patch.values())):
        raise InvalidInput("patch must be a dict from tensor names to functions of (value, seen)")
    read = [] if read is None else list(read) if np.iterable(read) and not isinstance(read, str) else [read]
    if others := [name for name in (*read, *patch) if not isinstance(name, str)]:
        hint = "; a node's tensors are its .inputs and .outputs" if hasattr(others[0], "outputs") else ""
        raise InvalidInput(f"read and patch take the names of tensors, not {type(others[0]).__name__}{hint}")
    key = frozenset(read), frozenset(patch)
    program = plain.taps.get(key) or plain.taps.add(key, TappedProgram(plain, read, list(patch)))
    assert isinstance(program, TappedProgram)
    patches = Patches({name: _Patch(name, f, name in read, x64_enabled()) for name, f in patch.items()})
    results, count = _Tapping(model, program, patches)._evaluate(inputs, rng), len(plain.graph.outputs)
    seen = OrderedDict(zip(program.read, results[count:], strict=False))
    return one_or_many(plain.graph.outputs, results[:count]), seen


class _Tapping(Model):
    """One call of a model through a tapped program."""

    def __init__(self, model: Model, program: TappedProgram, patches: Patches) -> None:
        super().__init__(program, model._leaves)
        self._model, self._tapped, self._patches = model, program, patches
        self._packed = program.packed.setdefault(model, {})

    def _run(self, lowered: Lowered, inputs: dict[str, Value], rng: Key | None) -> list[Value]:
        functions = {FUNCTIONS: cast(Value, self._patches)} if self._patches else {}
        return super()._run(lowered, inputs | functions, rng)

    def _weights(
        self, lowered: Lowered, mesh: AbstractMesh | None = None, place: Sharding | None = None
    ) -> Weights:
        sources = self._tapped.sources(lowered)
        plain = self._model._weights(sources.plain, mesh, place)
        return {
            **{name: plain[name] for name in sources.shared},
            **super()._weights(sources.own, mesh, place),
        }


class _Seen(dict[str, object]):
    def __missing__(self, name: str) -> object:
        raise KeyError(f"{name!r} is not in read=, or comes after this patch; seen has {listed(self)}")


@dataclass(frozen=True)
class _Patch:
    """A caller's function, between the program's values and their public forms.

    A plain call may switch x64 on for itself. The function runs with `x64` as its caller has it.
    """

    name: str
    function: Callable[..., object]
    is_read: bool
    x64: bool

    def __call__(self, value: Value, seen: dict[str, Value]) -> Value:
        from_x64 = x64_enabled() and not self.x64
        with jax.enable_x64(self.x64):
            given = presented(value, from_x64=from_x64)
            public = _Seen({name: presented(x, from_x64=from_x64) for name, x in seen.items()})
            if self.is_read:
                public[self.name] = given
            try:
                result = self.function(given, public)
            except Exception as error:
                if any(any(padded_in(x)) for x in (value, *seen.values())):
                    error.add_note(_GOT_PADDED.format(self.name))
                raise
            result = self._checked(value, result)
        return jax.tree.map(_with_type_of, _arrays_of(value), result) if result is not None else None

    def _checked(self, value: Value, result: object) -> Value:
        """The result in the form of `value`; for a padded one, the whole array."""
        if isinstance(value, tuple) and isinstance(result, list | tuple) and len(result) == len(value):
            return tuple(map(self._checked, value, result))
        if value is None or isinstance(value, dict | tuple):
            if isinstance(value, dict) and isinstance(result, Mapping) and result.keys() == value.keys():
                return dict(result)
            if value is None and result is None:
                return None
            raise self._misfit(value, describe(tuple(result) if isinstance(result, list) else result))
        if isinstance(value, PaddedTensor):
            value, result = value.array, result.array if isinstance(result, Padded) else result
        assert isinstance(value, Array)
        try:
            array = as_array(result)
        except (ValueError, TypeError, RuntimeError):
            raise self._misfit(value, type(result).__name__) from None
        is_weak = not hasattr(result, "dtype") or getattr(result, "weak_type", False)
        if array.shape != value.shape or not _has_type(array, value, is_weak):
            raise self._misfit(value, describe(array))
        return array

    def _misfit(self, value: Value, found: str) -> InvalidInput:
        return InvalidInput(
            f"the patch of {self.name!r} must return {describe(value)}, like the tensor that it replaces, "
            f"not {found}"
        )


def _arrays_of(value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(map(_arrays_of, value))
    return value.array if isinstance(value, PaddedTensor) else value


def _has_type(array: Array, like: Array, is_weak: bool) -> bool:
    """As far as JAX tells types apart now. Python's numbers take any type of their kind."""
    if is_text(array) or is_text(like):
        return is_text(array) and is_text(like)
    wanted = jax.dtypes.canonicalize_dtype(np.int64 if like.dtype == object else like.dtype)
    if is_weak and array.dtype.kind == "i" and wanted.kind in "iu":
        return is_tracer(array) or np.array_equal(np.asarray(array).astype(wanted), array)
    if is_weak and array.dtype.kind in "if":
        return bool(jax.dtypes.issubdtype(wanted, np.floating))
    return bool(jax.dtypes.canonicalize_dtype(array.dtype) == wanted)


def _with_type_of(like: object, result: Array) -> Array:
    if not isinstance(like, Array) or is_text(like) or like.dtype == object or not isinstance(result, Array):
        return result
    dtype = like.dtype if isinstance(result, np.ndarray) else jax.dtypes.canonicalize_dtype(like.dtype)
    return (
        result if result.dtype == dtype and not getattr(result, "weak_type", False) else result.astype(dtype)
    )
