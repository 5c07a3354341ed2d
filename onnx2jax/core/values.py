"""The values that operators work on, and the annotations that say how each input arrives.

A value known at trace time is *static*: a NumPy array with exact int64, or an object array when it
holds symbolic dimensions. Text is a NumPy `StringDType` array. Any other tensor is a JAX array.
A symbolic dimension is annotated `int`, as in JAX.
A sequence is a tuple, a map is a dict, and an empty optional is None.
"""

import enum
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeGuard, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from onnx2jax.errors import Error, PrecisionWarning

if TYPE_CHECKING:
    from onnx2jax.core.tagged import Tagged

# jax 0.10.1 moved it to `jax.errors`.
_HOME = jax.errors if hasattr(jax.errors, "InconclusiveDimensionOperation") else jax.extend.core
InconclusiveDimensionOperation: type[Exception] = _HOME.InconclusiveDimensionOperation


class Role(enum.Enum):
    ARRAY = enum.auto()
    STATIC = enum.auto()
    PREFER_STATIC = enum.auto()
    AS_IS = enum.auto()
    SHAPED = enum.auto()


class Holds(enum.Enum):
    CODES = enum.auto()
    ONE_ITEM = enum.auto()


T = TypeVar("T")

Namespace: TypeAlias = ModuleType
"""`numpy` or `jax.numpy`. An operator whose first parameter is `xp` can fold on the host."""

Array: TypeAlias = np.ndarray | jax.Array
"""A tensor with no tag. An input annotated so is one of the operator's namespace."""

Value: TypeAlias = "Array | Tagged | tuple[Value, ...] | dict[object, object] | None"
"""What a graph's edge holds."""

Weights: TypeAlias = Mapping[str, object]
"""The arguments of a program by name. Each is a tensor, or the pytree that a packer made of one."""

Key: TypeAlias = jax.Array
"""A JAX random key."""

Single: TypeAlias = Annotated[Array, Holds.ONE_ITEM]
"""One value for the whole tensor, such as a scale. It does not broadcast."""

Codes: TypeAlias = Annotated[Array, Holds.CODES]
"""The integers of a quantised tensor, as they are stored or carried in floats."""

Static: TypeAlias = Annotated[T, Role.STATIC]
"""Needed at trace time. Arrives as `int`, `float`, `bool`, a flat `list` of those, or `np.ndarray`."""

PreferStatic: TypeAlias = Annotated[T, Role.PREFER_STATIC]
"""Static whenever the caller's inputs allow it, but the operator can also take a traced value."""

AsIs: TypeAlias = Annotated[T, Role.AS_IS]
"""Not converted: static or traced, tensor, sequence or map."""

Shaped: TypeAlias = Annotated[T, Role.SHAPED]
"""Only its shape and type are read, so a traced value does not stop folding."""


@dataclass(frozen=True)
class PackedBy:
    """`Annotated[T, PackedBy(f)]` marks a weight that arrives as `f(xp, ..., weight, **attributes)`.

    `f` runs once, ahead of the program, when its input depends on weights alone. For an input that
    the node lacks it gets None, and may build tables from the attributes.
    """

    function: Callable[..., object]


_COMPUTED_SHAPE = "its output shape depends on a computed value"


class NeedsValue(Exception):
    """Raised by an operator that cannot go on without the concrete value of one of its inputs."""

    def __init__(self, value: object, reason: str = _COMPUTED_SHAPE) -> None:
        super().__init__(reason)
        self.value, self.reason = value, reason


class NeedsHost(Exception):
    """Raised by an operator that has to run outside the compiled program."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@jax.tree_util.register_static
@dataclass(frozen=True)
class Failed:
    """Stands for a weight that could not be packed. That is no error in a branch that does not run."""

    kind: type[Error]
    message: str


TEXT = np.dtypes.StringDType()
_NARROWED = {"int64": np.int32, "uint64": np.uint32, "float64": np.float32, "complex128": np.complex64}
_FEW_ITEMS = 16  # Python goes through these sooner than NumPy starts to


def is_static(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray)


with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_top_level() -> bool:
    """Whether this is a plain call, under no JAX transformation."""
    return bool(get_opaque_trace_state() == _TOP_LEVEL)


def is_plain_call() -> bool:
    """Whether `jax.jit` compiles what is called here, under no transformation and no mesh."""
    is_jitted = not jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return is_jitted and is_top_level() and jax.sharding.get_abstract_mesh().empty


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_text(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "T"


def is_host_only(value: object) -> bool:
    """Text and maps have no form inside an XLA program."""
    if isinstance(value, tuple):
        return any(map(is_host_only, value))
    return isinstance(value, dict) or is_text(value)


def is_symbolic(*sizes: Any) -> bool:
    """Whether any size is a dimension of `jax.export`, which cannot be compared or counted to."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def surely_at_most(size: int, limit: int) -> bool:
    """For choices between lowerings: False when the size is symbolic."""
    return not is_symbolic(size) and size <= limit


def rank_of(value: object) -> int:
    """0 for anything that has no shape, such as an omitted input."""
    return len(getattr(value, "shape", ()))


def is_empty(value: object) -> bool:
    """Whether a tensor has no items for certain, whatever its traced or symbolic sizes are."""
    return any(type(size) is int and not size for size in getattr(value, "shape", ()))


def sizes_array(sizes: object) -> np.ndarray:
    """Dimensions as a static value: int64, or objects if one is symbolic."""
    items = np.asarray(sizes, object)
    return items if is_symbolic(*items.flat) else items.astype(np.int64)


def static(value: object, reason: str = _COMPUTED_SHAPE) -> np.ndarray:
    """The value of an input, which ends the current stage if it is traced."""
    if not is_static(value):
        raise NeedsValue(value, reason)
    return value


def concrete(value: object) -> np.ndarray | None:
    """An array's content on the host, or None under a transformation that hides it."""
    if isinstance(value, jax.core.Tracer):
        value = jax.lax.stop_gradient(value)  # concrete under `grad` alone
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def x64_enabled() -> bool:
    return bool(jax.enable_x64.value)


@functools.cache
def _narrow_type(dtype: np.dtype) -> np.dtype | None:
    """A type's name is slow to get."""
    return np.dtype(_NARROWED[dtype.name]) if dtype.name in _NARROWED else None


def is_wide(dtype: DTypeLike) -> bool:
    return _narrow_type(np.dtype(dtype)) is not None


def fits_32_bits(integers: np.ndarray) -> bool:
    low, high = (0, 2**32) if integers.dtype.kind == "u" else (-(2**31), 2**31)
    if integers.size <= _FEW_ITEMS:
        return all(low <= n < high for n in integers.ravel().tolist())
    return bool(low <= int(integers.min()) and int(integers.max()) < high)


def warn_narrowed(what: str) -> None:
    warnings.warn(
        f"{what} may need 64 bits, and under a JAX transformation only 32 are at hand. For exact "
        "results, call the model outside jit, grad and vmap, or set "
        "jax.config.update('jax_enable_x64', True).",
        PrecisionWarning,
        stacklevel=2,
    )


def narrowed(value: np.ndarray) -> np.ndarray:
    """A host array in the types that JAX has now. Integers saturate, so INT64_MAX keeps its meaning."""
    if x64_enabled() or (target := _narrow_type(value.dtype)) is None:
        return value
    if value.dtype.kind in "fc":
        warn_narrowed("a float64 tensor")
    elif not fits_32_bits(value):
        wide, narrow = np.iinfo(value.dtype), np.iinfo(target)
        if not fits_32_bits(value[(value > wide.min + 1) & (value < wide.max)]):
            warn_narrowed("an int64 tensor")
        value = np.clip(value, narrow.min, narrow.max)
    return np.asarray(value, target)


def traced(value: Any) -> Any:
    """A static tensor, or a sequence of them, as JAX arrays."""
    if isinstance(value, tuple):
        return tuple(map(traced, value))
    if not is_static(value):
        return value
    if is_text(value):
        raise NeedsHost("it works on text")
    if value.dtype == object:
        return jnp.stack([jnp.asarray(size, int) for size in value.flat]).reshape(value.shape)
    if is_top_level():  # `jnp.asarray` would compile for each shape
        return jax.device_put(narrowed(value))
    if value.size > 1 and 0 in value.strides:  # a broadcast, which should not grow the program
        seed = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
        return jnp.broadcast_to(narrowed(seed), value.shape)
    return jnp.asarray(narrowed(value))


def to_namespace(xp: Namespace, value: Any) -> Array:
    """An `AsIs` input, or a NumPy array that an operator made, as a tensor of `xp`."""
    return value if xp is np else traced(value)


def describe(value: object) -> str:
    """A value's type and shape, for messages."""
    if value is None:
        return "none"
    if isinstance(value, tuple):
        return f"sequence of {len(value)}"
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return type(value).__name__.lower()
    dtype = {"O": "int64", "T": "string"}.get(value.dtype.kind, value.dtype.name)
    return f"{dtype}[{','.join(map(str, value.shape))}]"
