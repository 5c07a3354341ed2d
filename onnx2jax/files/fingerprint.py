"""What two files must share to be one model: everything but the values of the params."""

import contextlib
import hashlib
from collections.abc import Container
from functools import cached_property

import numpy as np
import onnx

from onnx2jax.errors import InvalidModel
from onnx2jax.files.importer import Loaded
from onnx2jax.files.skeleton import clear_data, mark_trained, slot_of, tensors_in
from onnx2jax.files.tensors import decode


class Fingerprint:
    """Digests that are worked out once, when first compared. How a tensor is encoded does not count.

    Doc strings, metadata and unread tensors do: `jit` gives back the first of the equal models that it has
    seen with new leaves, and saving that must lose nothing.
    """

    def __init__(self, loaded: Loaded, params: Container[str]) -> None:
        self._loaded, self._params = loaded, params

    def matches(self, other: "Fingerprint") -> bool:
        """Stored tensors may be large and mapped, so they are read only if the graphs are the same."""
        return self._outline[0] == other._outline[0] and self._contents == other._contents

    def __str__(self) -> str:
        return f"graph {self._outline[0].hex()[:8]}, fixed tensors {self._contents.hex()[:8]}"

    @cached_property
    def _outline(self) -> tuple[bytes, list[np.ndarray]]:
        """The digest of the file without the items of its tensors, and those that are no params."""
        loaded, proto, arrays = self._loaded, onnx.ModelProto(), []
        proto.CopyFrom(loaded.skeleton.proto)
        for tensor in tensors_in(proto):
            slot = slot_of(tensor)
            if slot is not None and loaded.slots.get(slot, "") in self._params:
                mark_trained(tensor, False)
                clear_data(tensor)
            elif tensor.data_type != tensor.STRING:
                with contextlib.suppress(InvalidModel):  # a function that is never called may hold anything
                    arrays.append(decode(tensor) if slot is None else loaded.skeleton.arrays[slot])
                    clear_data(tensor)
        return hashlib.sha256(proto.SerializeToString(deterministic=True)).digest(), arrays

    @cached_property
    def _contents(self) -> bytes:
        digest = hashlib.sha256()
        for array in self._outline[1]:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.digest()
