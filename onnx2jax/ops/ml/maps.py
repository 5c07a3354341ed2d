"""Operators that take or make maps, which live on the host."""

from itertools import repeat
from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import ML, Array, Context, op
from onnx2jax.core.dtypes import available
from onnx2jax.core.labels import NO_TENSORS
from onnx2jax.core.values import TEXT, AsIs, NeedsHost, concrete, describe, is_static, is_symbolic
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.ml.tables import Ints, OnHost, Strings, as_rows, choice, from_attributes, one_of

Map: TypeAlias = dict[object, object]

_CASTS = {"TO_FLOAT": np.dtype(np.float32), "TO_INT64": np.dtype(np.int64), "TO_STRING": TEXT}


@op("ZipMap", domain=ML, axes=NO_TENSORS)
def zip_map(
    ctx: Context, x: AsIs[Array], *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> tuple[Map, ...]:
    """Scores become Python floats once they are concrete; until then they keep their derivatives."""
    if not ctx.on_host:
        raise NeedsHost("it makes maps, which XLA cannot hold")
    labels = classlabels_int64s or classlabels_strings
    if bool(classlabels_int64s) == bool(classlabels_strings):
        raise InvalidModel(
            "it needs exactly one of the attributes 'classlabels_int64s', 'classlabels_strings'"
        )
    is_traced = isinstance(x, jax.core.Tracer)
    rows = as_rows(x if is_traced else np.asarray(x))
    if is_traced and is_symbolic(*rows.shape):
        raise NeedsHost("it makes a list of maps of symbolic length, which XLA cannot hold")
    if rows.shape[1] != len(labels):
        raise InvalidInput(f"it has {len(labels)} labels for {rows.shape[1]} columns")
    scores = map(jnp.unstack, jnp.unstack(rows)) if is_traced else rows.tolist()
    return tuple(map(dict, map(zip, repeat(labels), scores)))


def _values(mapping: object, key_type: type) -> Array:
    """A map's values, in its own order: on the host, unless a transformation traces some."""
    if not isinstance(mapping, dict):
        raise InvalidInput(f"it takes a map, not {describe(mapping)}")
    if strange := [key for key in mapping if isinstance(key, str) != (key_type is str)]:
        raise InvalidInput(f"the map's keys must be of type {key_type.__name__}, unlike {strange[0]!r}")
    if any(isinstance(value, jax.core.Tracer) for value in mapping.values()):
        return jnp.stack(list(mapping.values()))
    values = np.array(list(mapping.values())) if mapping else np.zeros(0, np.float32)
    return values.astype(TEXT) if values.dtype.kind == "U" else values


def _row(values: Array, positions: Ints | np.ndarray, missing: str | None = None) -> Array:
    """A batch of one, with the values at `positions`, and `missing` or zero where a position is -1."""
    xp = np if is_static(values) else jnp
    last = xp.zeros(1, values.dtype) if missing is None else xp.full(1, missing, values.dtype)
    return xp.concatenate([values, last])[np.asarray(positions, int)][None]


def _vocabulary(*, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> OnHost[list[int | str]]:
    return OnHost(one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary).tolist())


@op("DictVectorizer", domain=ML, host=True, axes=NO_TENSORS)
def dict_vectorizer(
    mapping: AsIs[Map], vocabulary: Annotated[OnHost[list[int | str]], from_attributes(_vocabulary)]
) -> Array:
    values = _values(mapping, type(vocabulary.value[0]))
    positions = {key: position for position, key in enumerate(mapping)}
    return _row(values, [positions.get(key, -1) for key in vocabulary.value])


@op("CastMap", domain=ML, host=True, axes=NO_TENSORS)
def cast_map(
    ctx: Context, mapping: AsIs[Map], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    dtype, values = choice("cast_to", cast_to, _CASTS), _values(mapping, int)
    dtype = ctx.settings.float_type if dtype == np.float32 else dtype
    if dtype == TEXT and values.dtype != TEXT:
        if (known := concrete(values)) is None:
            raise NeedsHost("it makes text, which XLA cannot hold")
        values = np.array([f"{value:f}" for value in known], TEXT)
    if dtype == np.int64 and values.dtype == TEXT:
        values = np.array([int(value.partition(".")[0]) for value in values.tolist()], np.int64)
    keys = np.array(list(mapping), np.int64)
    values = values.astype(available(np if is_static(values) else jnp, dtype))
    if choice("map_form", map_form, {"DENSE": True, "SPARSE": False}):
        return values[np.argsort(keys)][None]
    if (keys < 0).any():
        raise InvalidInput("a sparse map cannot have a negative key")
    limits.enforce(max_map, limits.FOLDED_ELEMENTS, "the items of a tensor made on the host")
    positions = np.full(max(max_map, 0), -1)
    positions[keys[keys < max_map]] = np.flatnonzero(keys < max_map)
    return _row(values, positions, "0.f" if dtype == TEXT else None)  # ONNX Runtime's own padding
