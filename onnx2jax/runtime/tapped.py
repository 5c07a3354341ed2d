"""A model's program with some tensors read and some patched. It packs only the weights that differ."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from onnx2jax.core import Graph, Node, Spec
from onnx2jax.core.call import SMALL
from onnx2jax.core.names import tensors_of, unknown_tensors
from onnx2jax.core.values import Weights, is_text
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.passes.analysis.static import find_static
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.pipeline import select_graph
from onnx2jax.passes.prepare.doubling import doubled
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.passes.prepare.taps import drawing_as, in_file_order, with_patches
from onnx2jax.runtime.packer import Packer
from onnx2jax.runtime.program import Lowered, Program


@dataclass(frozen=True)
class WeightSources:
    """A tapped program takes the weights in `shared` from `plain`, and has `own` pack the others."""

    plain: Lowered
    shared: tuple[str, ...]
    own: Lowered


class TappedProgram(Program):
    """Its outputs are those of `plain`, then the tensors in `read`. In all else it is `plain`."""

    def __init__(self, plain: Program, read: Sequence[str], patched: Sequence[str]) -> None:
        self.plain, whole = plain, plain.loaded.graph
        tensors = dict.fromkeys((*tensors_of(whole), *plain.loaded.tensors))
        for option, names in (("read", read), ("patch", patched)):
            if unknown := [name for name in names if name not in tensors]:
                raise unknown_tensors(option, unknown, whole, tensors)
        order = in_file_order(replace(whole, inputs=plain.graph.inputs), {*read, *patched}, patched)
        self.read = [name for name in order if name in read]
        graph = _reaching(plain, order, patched)
        used = {name: plain.loaded.tensors[name] for name in graph.captures}
        self.stored = _with_unused(plain.stored, used)
        sizes = find_static(graph, self.stored.constants).required
        graph = replace(graph, outputs=(*plain.graph.outputs, *self.read))
        self.graph = with_patches(drawing_as(graph, plain.graph), order, self.read, patched, sizes)
        if plain.settings.precision == "float64":  # after the patches, so that no float32 twin passes one by
            self.graph, wide = doubled(self.graph, Stored(plain.stored.input_types, used, {}, {}))
            self.stored = _with_unused(plain.stored, wide.constants)
        # By place, since an output of the model may be read too.
        specs = [
            *plain.outputs.values(),
            *[Spec(None, None)] * (len(self.graph.outputs) - len(plain.outputs)),
        ]
        self.outputs = {str(place): spec for place, spec in enumerate(specs)}
        self.is_random = any(node.op.random for node in self.graph.walk())
        self.packed = WeakKeyDictionary[object, dict[tuple[object, ...], Weights]]()
        """The `own` weights of each model. They go with it, or with this program."""
        self._lowered = {}
        self._sources: dict[Lowered, WeightSources] = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self.plain, name)

    def sources(self, lowered: Lowered) -> WeightSources:
        if lowered not in self._sources:
            plain = self.plain.lowered(frozenset(lowered.stages.graph.inputs).difference(self.graph.inputs))
            packing = lowered.pack.graph
            same = _same_values(packing, plain.pack.graph).intersection(plain.pack.graph.outputs)
            rest = prune(
                replace(packing, outputs=tuple(name for name in packing.outputs if name not in same))
            )
            own = replace(lowered, pack=Packer(rest, self.stored, self.settings))
            shared = tuple(filter(same.__contains__, packing.outputs))
            self._sources.setdefault(lowered, WeightSources(plain, shared, own))
        return self._sources[lowered]


def _reaching(plain: Program, names: Sequence[str], patched: Sequence[str]) -> Graph:
    """The model's graph with these tensors as further outputs, though it may have dropped them."""
    loaded, options = copy.copy(plain.loaded), plain.options
    loaded.optional_inputs = [*loaded.optional_inputs, *patched]  # so that nothing relies on their values
    computed = (name for name in names if name not in loaded.tensors)
    outputs = list(dict.fromkeys((*plain.graph.outputs, *computed)))
    graph = select_graph(loaded, options.inputs, outputs, dict(options.bounds))
    if missing := [name for name in graph.inputs if name not in plain.graph.inputs]:
        beyond = [name for name in names if not {name, *graph.behind([name]).captures}.isdisjoint(missing)]
        raise InvalidInput(
            f"{listed(beyond)} cannot be tapped without the input {listed(missing)}, which this model was "
            "cut from. Compile it with other inputs= or outputs=."
        )
    return Graph(plain.graph.inputs, graph.nodes, (*plain.graph.outputs, *names))


def _with_unused(stored: Stored, used: dict[str, np.ndarray]) -> Stored:
    """The stored tensors that only the tapped ones need are as in the file, and no params."""
    unused = {name: x for name, x in used.items() if name not in stored.tensors}
    buffers = {name: x for name, x in unused.items() if x.size > SMALL and not is_text(x)}
    constants = {name: x for name, x in unused.items() if name not in buffers}
    return replace(stored, constants=stored.constants | constants, buffers=stored.buffers | buffers)


def _same_values(packing: Graph, other: Graph) -> set[str]:
    """The names that two packing graphs work out in the same way."""
    same = set(packing.captures)
    for node in packing.nodes:
        twin = other.producers.get(next(filter(None, node.outputs)))
        if twin is not None and same.issuperset(node.reads) and _do_the_same(node, twin):
            same.update(node.outputs)
    return same


def _do_the_same(first: Node, second: Node) -> bool:
    def work_of(node: Node) -> tuple[object, ...]:
        marks = node.exact, node.widens, node.carried
        return node.op.function, node.inputs, node.outputs, marks, node.attributes.keys()

    pairs = ((x, second.attributes[name]) for name, x in first.attributes.items())
    return work_of(first) == work_of(second) and all(
        a is b or np.array_equal(np.asarray(a, object), np.asarray(b, object)) for a, b in pairs
    )
