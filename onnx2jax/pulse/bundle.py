"""A pytree as a few arrays: each argument and result of a jitted call costs a microsecond or two."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from onnx2jax.core import Array, Namespace


class Bundle:
    """For pytrees like `example`. The leaves that are `small` are joined into one vector for each type."""

    def __init__(self, example: object, small: Callable[[Array], bool]) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._shapes = [(x.shape, x.size) for x in leaves]
        groups: dict[str | int, list[int]] = {}
        for index, x in enumerate(leaves):
            groups.setdefault(x.dtype.name if small(x) else index, []).append(index)
        self._groups = list(groups.values())

    def pack(self, tree: object, xp: Namespace) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [
            xp.concatenate([xp.asarray(leaves[i]).ravel() for i in group]) if group[1:] else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, arrays: Sequence[Array]) -> Any:
        leaves = {}
        for group, array in zip(self._groups, arrays, strict=True):
            start = 0
            for index in group:
                shape, size = self._shapes[index]
                leaves[index] = array[start : start + size].reshape(shape) if group[1:] else array
                start += size
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])
