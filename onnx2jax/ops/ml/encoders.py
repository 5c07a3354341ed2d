"""Operators that map categories to other values: numbers in the program, text on the host."""

from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import ML, Array, Call, Context, op
from onnx2jax.core.dtypes import int64, is_float
from onnx2jax.core.labels import Axes, across, new_axes
from onnx2jax.core.values import TEXT, AsIs, describe, is_text, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.tables import Floats, Ints, OnHost, Strings, from_attributes, one_of


@tables.table
class Keys:
    """Numbers are sorted, beside their `positions` in the original list. Text is a dict of positions."""

    keys: Array | OnHost[dict[str, int]]
    positions: Array | None
    count: int = tables.fixed()

    def find(self, x: Array) -> Array:
        """The position of each item, or `count` where it has none. NaN matches NaN."""
        if is_text(x) != isinstance(self.keys, OnHost):
            raise InvalidInput(f"its keys are {'numbers' if is_text(x) else 'text'}, unlike {describe(x)}")
        if isinstance(self.keys, OnHost):
            found = [self.keys.value.get(item, self.count) for item in x.ravel().tolist()]
            return np.array(found, np.int32).reshape(x.shape)
        x, keys = jax.lax.stop_gradient(traced(x)), traced(self.keys)
        if is_float(x.dtype) != is_float(keys.dtype):
            raise InvalidInput(f"its keys are {keys.dtype}, unlike {describe(x)}")
        return _search(keys, traced(self.positions), x, self.count)


@jax.jit
def _search(keys: Array, positions: Array, x: Array, absent: int) -> Array:
    nearest = jnp.searchsorted(keys, x).clip(max=len(keys) - 1)
    same = (keys[nearest] == x) | (jnp.isnan(keys[nearest]) & jnp.isnan(x))
    return jnp.where(same, positions[nearest], absent)


def index_keys(keys: np.ndarray) -> Keys:
    """Of a repeated key, the last counts."""
    if keys.dtype == TEXT:
        return Keys(OnHost({key: position for position, key in enumerate(keys.tolist())}), None, len(keys))
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    return Keys(ordered, (len(keys) - 1 - from_end).astype(np.int32), len(keys))


@tables.table
class Encoding:
    """The last of `values` is the default."""

    keys: Keys
    values: tables.Items


def _encoding(keys: np.ndarray, values: np.ndarray, default: object) -> Encoding:
    tables.require_same_length(keys=keys, values=values)
    return Encoding(index_keys(keys), tables.as_items(np.append(values, np.array(default, values.dtype))))


def _labels(
    *,
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_strings: Strings = (),
    keys_tensor: np.ndarray | None = None,
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_strings: Strings = (),
    values_tensor: np.ndarray | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
) -> Encoding:
    keys = one_of(
        keys_int64s=keys_int64s, keys_floats=keys_floats, keys_strings=keys_strings, keys_tensor=keys_tensor
    )
    values = one_of(
        values_int64s=values_int64s,
        values_floats=values_floats,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    if default_tensor is not None and default_tensor.size != 1:
        raise InvalidModel("default_tensor must hold one value")
    default = (
        default_string if is_text(values) else default_float if is_float(values.dtype) else default_int64
    )
    return _encoding(keys, values, default if default_tensor is None else default_tensor)


@op("LabelEncoder", domain=ML, since=2, axes=across(), steps=True)
def label_encoder(
    ctx: Context, x: AsIs[Array], encoding: Annotated[Encoding, from_attributes(_labels)]
) -> Array:
    return tables.take(ctx, encoding.values, encoding.keys.find(x))


TwoWay: TypeAlias = tuple[Encoding, Encoding]
"""From text to integers, and back."""


def _categories(
    *, cats_strings: Strings, cats_int64s: Ints, default_int64: int = -1, default_string: str = "_Unused"
) -> TwoWay:
    strings, numbers = one_of(cats_strings=cats_strings), one_of(cats_int64s=cats_int64s)
    return _encoding(strings, numbers, default_int64), _encoding(numbers, strings, default_string)


def _classes(*, classes_strings: Strings, default_int64: int = -1, default_string: str = "_Unused") -> TwoWay:
    return _categories(
        cats_strings=classes_strings,
        cats_int64s=range(len(classes_strings)),
        default_int64=default_int64,
        default_string=default_string,
    )


@op("CategoryMapper", domain=ML, axes=across())
def category_mapper(
    ctx: Context, x: AsIs[Array], both: Annotated[TwoWay, from_attributes(_categories)]
) -> Array:
    from_text, to_text = both
    return label_encoder(ctx, x, from_text if is_text(x) else to_text)


@op("LabelEncoder", domain=ML, axes=across())
def label_encoder_1(
    ctx: Context, x: AsIs[Array], both: Annotated[TwoWay, from_attributes(_classes)]
) -> Array:
    return category_mapper(ctx, x, both)


def _one_hot_keys(*, cats_int64s: Ints = (), cats_strings: Strings = ()) -> Keys:
    return index_keys(one_of(cats_int64s=cats_int64s, cats_strings=cats_strings))


def _one_hot_axes(call: Call) -> Axes | None:
    """Padding is no category, so a node that raises on unknown ones must never see any."""
    return None if call.ctx.settings.check and not call.get("zeros") else new_axes(call, [-1])


@op("OneHotEncoder", domain=ML, axes=_one_hot_axes, steps=True)
def one_hot_encoder(
    ctx: Context, x: AsIs[Array], keys: Annotated[Keys, from_attributes(_one_hot_keys)], *, zeros: int = 1
) -> Array:
    """With `zeros=0` an unknown category is an error. Only `check=True` lets a program raise; else NaN."""
    if x.dtype != TEXT and not isinstance(keys.keys, OnHost):
        x = traced(x).astype(int64())
    positions = keys.find(x)
    hot = (positions[..., None] == np.arange(keys.count, dtype=np.int32)).astype(ctx.settings.float_type)
    if zeros:
        return hot
    known = positions < keys.count
    if is_text(x):
        if not known.all():
            raise InvalidInput(f"{x[~known][0]!r} is not one of its categories")
        return hot
    if ctx.settings.check:
        ctx.require(known, "a value is not one of its categories")
    return jnp.where(known[..., None], hot, np.nan)
