"""Operators that scale, fill and select features."""

import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import ML, Array, Call, Context, Namespace, op
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, across, by_row, working_across
from onnx2jax.core.rounding import quotient
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import AsIs, traced
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.ml.tables import Floats, Ints, choice, floats, from_attributes, one_of, require_same_length
from onnx2jax.ops.tensor.indexing import gather

_NORMS = {
    "MAX": lambda x: x.max(-1, keepdims=True),  # of the values, not their magnitudes, as in ONNX Runtime
    "L1": lambda x: abs(x).sum(-1, keepdims=True),
    "L2": lambda x: jnp.square(x).sum(-1, keepdims=True),
}


def _per_feature(values: Array, x: Array) -> Array:
    """One value for all features or one for each, in a shape that broadcasts against `x`."""
    count = x.shape[min(x.ndim - 1, 1)] if x.ndim else 1
    if len(values) not in (1, count):
        raise InvalidModel(f"it has {len(values)} values for {count} features")
    if len(values) == 1:
        return values[0]
    return values if count == x.shape[-1] else jnp.resize(values, x.shape[1:])


def _feature_axes(call: Call) -> Axes | None:
    """One value serves every item. Several are laid over all axes but the batch's."""
    rank, given = call.rank("x"), call.given("scaling") or call.attributes.values()
    is_one_value = all(np.size(values) <= 1 for values in given)
    return working_across(call, () if is_one_value else range(1, rank) if rank > 1 else [0])


def _scaling(*, offset: Floats = (), scale: Floats = ()) -> tuple[np.ndarray, np.ndarray]:
    return floats(offset or [0.0]), floats(scale or [1.0])


@op("Scaler", domain=ML, axes=_feature_axes)
def scaler(
    ctx: Context, x: Array, scaling: Annotated[tuple[Array, Array], from_attributes(_scaling)]
) -> Array:
    offset, scale = (_per_feature(values, x) for values in traced(scaling))
    return ((x - offset) * scale).astype(ctx.settings.float_type)


@op("Normalizer", domain=ML, axes=across(-1), divides=True)
def normalizer(ctx: Context, x: Array, *, norm: str = "MAX") -> Array:
    if x.ndim not in (1, 2):
        raise InvalidModel(f"the input must have rank 1 or 2, not {x.ndim}")
    x = x.astype(ctx.settings.float_type)
    size = choice("norm", norm, _NORMS)(x)
    size = jnp.where(size == 0, 1, size)
    return quotient(ctx, x, jnp.sqrt(size) if norm == "L2" else size)


@op("Binarizer", domain=ML, elementwise=True, steps=True)
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    above = (x > threshold).astype(x.dtype)
    return jnp.where(jnp.isnan(x), x, above)  # ONNX Runtime raises on NaN


@op("Imputer", domain=ML, axes=_feature_axes, steps=True)
def imputer(
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    values = one_of(imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
    if is_float(values.dtype) != is_float(x.dtype):
        raise InvalidModel(f"its imputed values are {values.dtype}, but the input is {x.dtype}")
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    missing = jnp.isnan(x) if math.isnan(replaced) else x == traced(np.array(replaced, values.dtype))
    return jnp.where(missing, _per_feature(traced(values), x).astype(x.dtype), x)


@op("ArrayFeatureExtractor", domain=ML, axes=by_row, moves=("x",), positions=("indices",))
def array_feature_extractor(xp: Namespace, ctx: Context, x: Array, indices: AsIs[Array]) -> Array:
    return gather(xp, ctx, x[None] if x.ndim == 1 else x, indices.reshape(indices.size), axis=-1)


def _rows_of_all(call: Call) -> Axes | None:
    """A vector alone is one example."""
    are_batches = all(x.ndim > 1 for x in call.args)
    return Axes([["row"]] * len(call.args), [["row"]], strict=["row"]) if are_batches else None


@op("FeatureVectorizer", domain=ML, ranks={"inputs": at_least(1)}, axes=_rows_of_all)
def feature_vectorizer(ctx: Context, *inputs: Array, inputdimensions: Ints) -> Array:
    """Each input is cut or padded to its declared width."""
    require_same_length(inputs=inputs, inputdimensions=inputdimensions)
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x[None] if x.ndim == 1 else x.reshape(x.shape[0], math.prod(x.shape[1:]))
        rows = rows[:, :width].astype(ctx.settings.float_type)
        parts.append(jnp.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return jnp.concatenate(parts, 1)
