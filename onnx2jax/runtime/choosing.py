"""Applies `params=`: which of a file's tensors are the leaves of its model."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx2jax.core.names import unknown_tensors
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.files import Loaded
from onnx2jax.files.untying import give_slots, untie_aliases, untie_reads
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.passes.analysis.learnt import Learnt, is_trainable
from onnx2jax.passes.analysis.stored import float_weights
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program


def program_for(loaded: Loaded, options: Options) -> Program:
    """It may change `loaded`, so that each param has a place of its own in the file."""
    if options.params is None:
        return Program(loaded, options)
    loaded = untie_aliases(loaded)
    if options.params == "learnt":
        learnt = Learnt(loaded, options.outputs or ())
        names = learnt.among(loaded.tensors, loaded.trained)
        loaded = untie_reads(loaded, learnt.merged_reads(names))
        return Program(give_slots(loaded, [name for name in loaded.tensors if name in names]), options, names)
    loaded = give_slots(loaded, options.params)
    _require_stored_floats(loaded, options.params)
    program = Program(loaded, options, options.params)
    if sizes := [name for name in options.params if name in program.stored.constants]:
        raise InvalidInput(
            f"params= names {listed(sizes)}, whose values decide a shape, so they cannot be trained"
        )
    if unread := [name for name in options.params if name not in program.stored.params]:
        raise InvalidInput(f"params= names {listed(unread)}, on which no output depends")
    return program


def _require_stored_floats(loaded: Loaded, names: Sequence[str]) -> None:
    floats, slotted = (
        [name for name, x in loaded.tensors.items() if is_trainable(x)],
        set(loaded.slots.values()),
    )
    for name in names:
        node, x = loaded.graph.producers.get(name), loaded.tensors.get(name)
        if node is not None and node.is_a(identity) and node.inputs[0] in floats:
            raise InvalidInput(
                f"params= names {name!r}, which the file ties to {node.inputs[0]!r}. Name that"
            )
        if x is not None and not is_trainable(x):
            raise InvalidInput(
                f"params= names {name!r}, which is {x.dtype}. A param is a float of 16 bits or more"
            )
        if x is not None and name not in slotted:
            raise InvalidInput(
                f"params= names {name!r}, which is a function's attribute and could not be saved"
            )
    if unknown := [name for name in names if name not in loaded.tensors]:
        raise unknown_tensors("params", unknown, loaded.graph, floats)


def mistakable(program: Program, params: Mapping[str, np.ndarray]) -> set[str]:
    """The params that `compile` would take for literals or tables, if a file held these values."""
    loaded, options = program.loaded, program.options
    if options.params == "learnt":
        return params.keys() - Learnt(loaded, options.outputs or ()).among(params, ())
    if options.params is not None:
        return params.keys() & loaded.trained
    tensors = {name: loaded.tensors[name] for name in program.selected.captures} | dict(params)
    return params.keys() - float_weights(program.selected, tensors, loaded.initializers, (), params)
