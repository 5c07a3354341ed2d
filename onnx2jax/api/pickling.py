"""The stored format of a pickled model: ONNX content, options and leaves, in Python's and NumPy's types."""

from collections.abc import Sequence
from typing import TypedDict, cast

import jax
import numpy as np
import onnx

from onnx2jax.api.params import as_leaf
from onnx2jax.core import Array
from onnx2jax.core.dtypes import from_onnx
from onnx2jax.core.placement import aligned
from onnx2jax.errors import Unsupported
from onnx2jax.files.importer import Importer
from onnx2jax.files.saving import on_host
from onnx2jax.files.skeleton import Skeleton
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program

FORMAT_VERSION = 1


class Pickled(TypedDict):
    onnx: bytes
    """The model, with each weight as external data whose location is an index into `arrays`."""
    arrays: list[np.ndarray | str]
    """A name stands for that leaf, so that no weight is there twice."""
    options: dict[str, object]
    leaves: dict[str, object]
    """The params by name. `jax.tree.map` can have put anything there."""


def pickled(program: Program, leaves: Sequence[object]) -> Pickled:
    loaded = program.loaded
    named = zip(program.param_names, leaves, strict=True)
    hosted = {name: on_host(x) if isinstance(x, jax.Array) else x for name, x in named}
    arrays: list[np.ndarray | str] = list(loaded.skeleton.arrays)
    for slot, name in loaded.slots.items():
        x, stored = hosted.get(name), program.stored.params.get(name)
        if (
            isinstance(x, np.ndarray)
            and stored is not None
            and (x.shape, x.dtype) == (stored.shape, stored.dtype)
        ):
            arrays[slot] = name
    content = loaded.skeleton.proto.SerializeToString()
    return {"onnx": content, "arrays": arrays, "options": program.options.keywords(), "leaves": hosted}


def unpickled(version: int, content: object) -> tuple[Program, list[Array]]:
    if version > FORMAT_VERSION:
        raise Unsupported(
            f"the model was pickled in format version {version}, and this onnx2jax reads up to "
            f"{FORMAT_VERSION}. Upgrade onnx2jax, or use model.save where it was pickled."
        )
    state = cast(Pickled, content)
    leaves = {name: _leaf(x) for name, x in state["leaves"].items()}
    proto = onnx.ModelProto.FromString(state["onnx"])
    types = {slot: from_onnx(tensor.data_type) for tensor, slot in Skeleton(proto, []).with_stubs()[1]}
    arrays = [
        _read_only(np.asarray(leaves[x], types[slot]) if isinstance(x, str) else x)
        for slot, x in enumerate(state["arrays"])
    ]
    options = Options.of(**state["options"])  # type: ignore[arg-type]
    # The names are given, so the choice of params is not made again from other values or by other rules.
    program = Program(Importer(Skeleton(proto, arrays)).run(), options, leaves.keys())
    return program, [leaves[name] for name in program.param_names]


def _leaf(x: object) -> Array:
    return as_leaf(x) if isinstance(x, np.ndarray) and x.dtype.kind not in "OSTU" else cast(Array, x)


def _read_only(x: np.ndarray) -> np.ndarray:
    x = aligned(x)
    x.flags.writeable = False
    return x
