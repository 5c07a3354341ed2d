"""What a model takes and gives, and how a caller's values are checked and converted."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.api.outputs import Padded, stays_padded
from onnx2jax.core import Array, Spec, Value
from onnx2jax.core.checks import enforce
from onnx2jax.core.dtypes import is_float, is_integer
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.placement import placement_of, private_copy, to_device
from onnx2jax.core.values import (
    TEXT,
    Key,
    describe,
    is_symbolic,
    is_text,
    is_tracer,
    is_wide,
    warn_narrowed,
    x64_enabled,
)
from onnx2jax.errors import InvalidInput, listed

Specs: TypeAlias = Mapping[str, Spec]


def bind(specs: Specs, positional: Sequence[object], named: Mapping[str, object]) -> dict[str, object]:
    """A call's inputs by name."""
    if len(positional) > len(specs):
        raise InvalidInput(f"got {len(positional)} inputs, but the model takes {_expected(specs)}")
    feeds = dict(zip(specs, positional, strict=False))
    if not named:
        return feeds
    if twice := feeds.keys() & named.keys():
        raise InvalidInput(f"the input {listed(twice)} is given both by position and by name")
    return feeds | dict(named)


def convert_all(specs: Specs, optional: Specs, feeds: Mapping[str, object]) -> dict[str, Value]:
    if feeds.keys() != specs.keys():
        if unknown := [name for name in feeds if name not in specs and name not in optional]:
            hint = did_you_mean(unknown, [*specs, *optional])
            raise InvalidInput(f"the model has no input {listed(unknown)}; it takes {_expected(specs)}{hint}")
        empty = [name for name, spec in specs.items() if spec.containers[:1] == ("optional",)]
        feeds = {**dict.fromkeys(empty), **feeds}
        if missing := [name for name in specs if name not in feeds]:
            raise InvalidInput(f"the input {listed(missing)} is missing; the model takes {_expected(specs)}")
    return {name: _convert_input(name, specs.get(name) or optional[name], x) for name, x in feeds.items()}


def _convert_input(name: str, spec: Spec, value: object) -> Value:
    if not isinstance(value, Padded) or spec.containers or not stays_padded(value):
        return convert(name, spec, value)
    array = convert(name, replace(spec, shape=None), value.array)
    if is_text(array):
        return convert(name, spec, value)
    sizes: list[Any] = [_true_size(name, size) for size in value.shape]
    if len(sizes) != array.ndim or (spec.shape is not None and not _has_shape(spec.shape, array.shape)):
        raise InvalidInput(
            f"input {name!r} must be {spec}, but its Padded has an array of shape {list(array.shape)} and "
            f"{len(sizes)} sizes. To map the model over a leading axis, use jax.vmap"
        )
    free = [axis for axis in range(array.ndim) if spec.shape is None or type(spec.shape[axis]) is not int]
    if free and all(type(size) is int for size in sizes):
        # It happens to be full, and nothing says which axis was meant. The results should still be `Padded`.
        longest = max(reversed(free), key=sizes.__getitem__)
        sizes[longest] = np.int32(sizes[longest])
    pairs = enumerate(zip(sizes, array.shape, strict=True))
    fits = [
        (size >= 0) & (size <= length) if axis in free else size == length for axis, (size, length) in pairs
    ]
    if fits:
        message = f"a true size of input {name!r} is negative, larger than its array, or not the declared one"
        enforce((jnp if any(map(is_tracer, fits)) else np).array(fits), [message] * len(fits))
    sizes = [size if axis in free else array.shape[axis] for axis, size in enumerate(sizes)]
    return array if all(type(size) is int for size in sizes) else PaddedTensor(array, sizes)


def _true_size(name: str, size: Any) -> int | Array:
    if type(size) is int or is_symbolic(size):
        return size
    if getattr(size, "shape", None) != () or not is_integer(size.dtype):
        raise InvalidInput(f"each true size of input {name!r} must be one integer, not {describe(size)}")
    return size.astype(np.int32) if size.dtype.itemsize < 4 else size  # its type must hold the array's length


def convert(name: str, spec: Spec, value: Any) -> Any:
    """One input, as a NumPy array of the declared type or a JAX array of the declared kind."""
    if spec.containers:
        return _convert_container(name, spec, value)
    literal = False
    if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype is spec.dtype:
        value = private_copy(value)  # the usual input, in few steps
    elif not isinstance(value, jax.Array):
        literal, value = not hasattr(value, "dtype"), _as_input(name, spec, value)
    elif value.dtype.itemsize >= 8:
        value = without_stale_width(value)
    value = _cast(name, spec, value, literal)
    if spec.shape is not None and not _has_shape(spec.shape, value.shape):
        raise _misshapen(name, spec, value.shape)
    return value


def without_stale_width(value: Array) -> Array:
    """A 64-bit JAX array outlives `jax.enable_x64`, but JAX cannot compute with it then. The host can."""
    if not isinstance(value, jax.Array) or x64_enabled() or not is_wide(value.dtype):
        return value
    if not is_tracer(value):
        return np.array(value)
    warn_narrowed(f"a tensor of {value.dtype}")
    return value.astype(jax.dtypes.canonicalize_dtype(value.dtype))


def convert_key(rng: Key | None) -> Key:
    """One JAX random key, of either style; a fixed one in place of None."""
    if rng is None:
        return jax.random.key(0)
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        return jax.random.wrap_key_data(rng)
    if dtype is None or shape != () or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InvalidInput("rng must be one JAX random key, such as jax.random.key(0)")
    return rng


def as_array(value: Any) -> Array:
    """A JAX array, or a NumPy array of our own: XLA reads it after the call returns."""
    if type(value) is np.ndarray and value.dtype.kind not in "OSU":
        return private_copy(value)
    if isinstance(value, Padded):
        return value.trim()
    if hasattr(value, "detach"):  # a torch tensor; NumPy takes neither its gradient nor its bfloat16
        value = value.detach()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    holds_tracers = isinstance(value, list | tuple) and any(map(is_tracer, jax.tree.leaves(value)))
    if isinstance(value, jax.Array) or hasattr(value, "__jax_array__") or holds_tracers:
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return private_copy(array)
    if not all(isinstance(x, str | bytes) for x in array.flat):
        raise TypeError(f"got {type(value).__name__}")
    texts = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
    return np.array(texts, TEXT).reshape(array.shape)


def _expected(specs: Specs) -> str:
    return ", ".join(f"{name!r}: {spec}" for name, spec in specs.items()) or "none"


def _convert_container(name: str, spec: Spec, value: object) -> Value:
    kind, item = spec.containers[0], replace(spec, containers=spec.containers[1:])
    if kind == "optional":
        return None if value is None else convert(name, item, value)
    if kind == "sequence" and isinstance(value, list | tuple):
        return tuple(convert(name, replace(item, shape=None), x) for x in value)
    if kind == "map" and isinstance(value, Mapping):
        return {key: convert(name, replace(item, shape=None), x) for key, x in value.items()}
    raise InvalidInput(f"input {name!r} must be a {spec}, not {type(value).__name__}")


def _as_input(name: str, spec: Spec, value: object) -> Array:
    try:
        return as_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        hint = "; for inputs in a dict, use model.run(inputs)" if isinstance(value, Mapping) else ""
        raise InvalidInput(f"input {name!r} must be an array, {spec}: {error}{hint}") from None


def _kind(dtype: np.dtype) -> str:
    return "f" if is_float(dtype) else "i" if is_integer(dtype) else dtype.kind


def _cast(name: str, spec: Spec, value: Array, literal: bool) -> Array:
    if spec.dtype is None or value.dtype == spec.dtype:
        return value
    given, declared = _kind(value.dtype), _kind(spec.dtype)
    weak = literal or getattr(value, "weak_type", False)
    if given != declared and not (weak and (not value.size or (given, declared) == ("i", "f"))):
        raise InvalidInput(f"input {name!r} must be {spec}, not {value.dtype}; cast it if that is meant")
    if declared == "i" and not _fits(value, spec.dtype):
        raise InvalidInput(f"input {name!r} has values that do not fit its type, {spec.dtype}")
    if isinstance(value, np.ndarray):
        return value.astype(spec.dtype)
    if value.dtype == np.uint32 and spec.dtype == np.int64 and not is_tracer(value):
        return np.asarray(value, spec.dtype)
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    if value.dtype != dtype and _is_in_host_memory(value):
        return to_device(np.asarray(value).astype(dtype), placement_of([value]))
    return value.astype(dtype)


def _is_in_host_memory(value: jax.Array) -> bool:
    """NumPy then reads it for nothing, where JAX would compile for each size."""
    return not is_tracer(value) and [device.platform for device in value.devices()] == ["cpu"]


def _fits(value: Array, dtype: np.dtype) -> bool:
    """Whether integers keep their values in `dtype`, as far as can be seen."""
    if not value.size or is_tracer(value):
        return True
    have, want = jnp.iinfo(value.dtype), jnp.iinfo(dtype)
    if want.min <= have.min and have.max <= want.max:
        return True
    if isinstance(value, jax.Array) and _is_in_host_memory(value):
        value = np.asarray(value)
    with jax.core.eval_context():
        return want.min <= int(value.min()) and int(value.max()) <= want.max


@functools.lru_cache(maxsize=1024)
def _has_shape(declared: tuple[int | str | None, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(type(a) is not int or a == b for a, b in pairs)


def _misshapen(name: str, spec: Spec, shape: tuple[int, ...]) -> InvalidInput:
    declared, message = spec.shape or (), f"input {name!r} must be {spec}, but has shape {list(shape)}"
    if declared[:1] == (1,) and _has_shape((None, *declared[1:]), shape):
        message += ". The file is fixed at batch 1; for a batch, use jax.vmap(model)(x[:, None])"
    elif _has_shape((None, *declared), shape):
        message += ". To map the model over a leading axis, use jax.vmap"
    elif _has_shape(declared[1:], shape):
        message += ". Add the batch axis: x[None]"
    return InvalidInput(message)
