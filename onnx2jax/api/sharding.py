"""Runs a program on a mesh with Explicit axes, such as `jax.make_mesh` gives.

There, a gather or reshape must say how its result is split, and ONNX does not say. So the axes
are Auto while the program runs, XLA chooses, and the results get an Explicit type at the end.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, get_abstract_mesh, reshard, use_abstract_mesh

from onnx2jax.core import Spec, Value
from onnx2jax.core.values import is_top_level

T = TypeVar("T")
Part: TypeAlias = str | tuple[str, ...] | None
"""The mesh axes along which one axis of a tensor is split."""


def first_on_explicit_axes(tree: object) -> jax.Array | None:
    """The first array of `tree` that lies on a mesh with Explicit axes, or None."""
    return next(filter(_is_explicit, jax.tree.leaves(tree)), None)


def explicit_mesh(array: jax.Array | None) -> AbstractMesh | None:
    """The mesh that is set, or else that of `array`, if it has Explicit axes."""
    mesh = get_abstract_mesh()
    if mesh.empty:
        return None if array is None else jax.typeof(array).sharding.mesh
    return mesh if mesh.explicit_axes else None


def entered(array: Any) -> contextlib.AbstractContextManager[object]:
    """Sets the mesh of `array` for a plain call: a stage that reads nothing on it needs devices too."""
    if is_top_level() and get_abstract_mesh().empty:
        return jax.set_mesh(array.sharding.mesh)
    return contextlib.nullcontext()


def with_auto_axes(mesh: AbstractMesh | None, function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, with the mesh's Explicit axes turned to Auto. No data moves."""
    if mesh is None:
        return function(*args)
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def relabelled(x: object) -> object:
        if isinstance(x, jax.core.Tracer) and jax.typeof(x).sharding.mesh.empty:
            with use_abstract_mesh(mesh):
                x = reshard(x, jax.P())  # so that its gradient comes back with an Explicit type
        return reshard(x, jax.P()) if _is_explicit(x) else x

    with use_abstract_mesh(auto):
        return function(*jax.tree.map(relabelled, args))


def split_like_inputs(
    mesh: AbstractMesh, output: Value, spec: Spec, inputs: Mapping[str, Value], specs: Mapping[str, Spec]
) -> Value:
    """An output on the Explicit mesh. An axis is split like the input axis that it seems to continue."""
    splits: dict[Part, tuple[int, str | None, int]] = {}
    for name, x in inputs.items():
        if isinstance(x, jax.Array) and name in specs:
            for axis, part in enumerate(jax.typeof(x).sharding.spec):
                if part is not None:
                    splits.setdefault(part, (x.shape[axis], _label(specs[name], axis), axis))

    def typed(y: object) -> object:
        if not isinstance(y, jax.Array):
            return y
        parts: list[Part] = [None] * y.ndim
        for part, (size, label, position) in splits.items():
            free = [axis for axis in range(y.ndim) if y.shape[axis] == size and parts[axis] is None]
            chosen = [axis for axis in free if label and _label(spec, axis) == label] or {position} & {*free}
            if chosen and not _names(part) & {name for taken in parts for name in _names(taken)}:
                parts[min(chosen)] = part
        return reshard(y, jax.P(*parts))

    with use_abstract_mesh(mesh):
        return jax.tree.map(typed, output)


def _is_explicit(x: object) -> bool:
    # Every call comes here, and the type of a concrete array takes microseconds to work out.
    on_mesh = isinstance(x, jax.core.Tracer) or isinstance(getattr(x, "sharding", None), jax.NamedSharding)
    return on_mesh and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _label(spec: Spec, axis: int) -> str | None:
    size = spec.shape[axis] if spec.shape and axis < len(spec.shape) else None
    return size if isinstance(size, str) else None


def _names(part: Part) -> set[str | None]:
    return set(part) if isinstance(part, tuple) else {part} - {None}
