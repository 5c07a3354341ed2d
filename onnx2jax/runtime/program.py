"""A loaded graph, taken through the passes: everything about a model but the values of its params."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

from onnx2jax.core import Graph, Spec
from onnx2jax.core.registry import is_custom
from onnx2jax.errors import Unsupported
from onnx2jax.files import Loaded
from onnx2jax.files.fingerprint import Fingerprint
from onnx2jax.passes.analysis.stored import Stored, classify
from onnx2jax.passes.pipeline import PREPARE, TUNE, TUNE_STREAMS, run_passes, select_graph
from onnx2jax.passes.prepare.doubling import doubled, doubled_spec
from onnx2jax.passes.prepare.widening import narrow_outputs, needs_64_bits
from onnx2jax.passes.rewrite import Pass
from onnx2jax.passes.tune.packing import split_packing
from onnx2jax.runtime.buckets import Buckets
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.packer import Packer
from onnx2jax.runtime.programs import Recent
from onnx2jax.runtime.stages import Stages


@dataclass(frozen=True, eq=False)
class Lowered:
    """A graph in its tuned form, with its work on weights split off."""

    stages: Stages
    pack: Packer
    needs_64_bits: bool


class Program:
    """The static data of a `Model`'s pytree. It never holds a tracer.

    Two are equal if they differ at most in the values that their files hold for the params. So nothing
    that is made from one may depend on those values.
    """

    def __init__(self, loaded: Loaded, options: Options, params: Collection[str] | None = None) -> None:
        self.loaded, self.options, self.settings = loaded, options, options.settings
        self.selected = select_graph(loaded, options.inputs, options.outputs, dict(options.bounds))
        self.graph, self.stored = self.selected, classify(self.selected, loaded, params)
        if self.settings.precision == "float64":
            self.graph, self.stored = doubled(self.graph, self.stored)
        self.param_names = tuple(self.stored.params)
        self.inputs = {name: self.spec(name) for name in self.graph.inputs}
        self.optional_inputs = {
            name: self.spec(name) for name in loaded.optional_inputs if name not in self.inputs
        }
        self.outputs = {name: self.spec(name) for name in self.graph.outputs}
        self.is_random = any(node.op.random for node in self.graph.walk())
        self.calls_back = self.settings.check or bool(options.bounds)
        self.buckets = Buckets.of(options.buckets, self.inputs | self.optional_inputs)
        self._lowered: dict[frozenset[str], Lowered] = {}
        self.taps = Recent[Program]()
        self._fingerprint = Fingerprint(loaded, self.stored.params)

    def spec(self, name: str) -> Spec:
        """A tensor's declared or inferred type, at this precision."""
        spec = self.loaded.spec(name)
        return doubled_spec(spec) if self.settings.precision == "float64" else spec

    @cached_property
    def cut_away(self) -> frozenset[str]:
        """The file's stored tensors that the cut does not read."""
        return frozenset(
            self.loaded.tensors.keys() - self.stored.tensors.keys() if self.options.is_cut else ()
        )

    def lowered(self, overridden: frozenset[str] = frozenset()) -> Lowered:
        """`overridden` names the inputs that a call gives in place of their initializers."""
        if overridden not in self._lowered:
            graph = replace(self.graph, inputs=(*self.graph.inputs, *sorted(overridden)))
            stored = self.stored.without(overridden)
            prepared = run_passes(PREPARE, graph, stored) if overridden else self.prepared
            self._lowered.setdefault(overridden, self._lower(prepared, stored, TUNE))
        return self._lowered[overridden]

    @cached_property
    def prepared(self) -> Graph:
        """The untuned graph."""
        return run_passes(PREPARE, self.graph, self.stored)

    @cached_property
    def lowered_for_streams(self) -> Lowered:
        return self._lower(self.prepared, self.stored, TUNE_STREAMS)

    @cached_property
    def lowered_with_narrow_outputs(self) -> Lowered:
        """For a call that turns x64 on itself. An int32 output need not be fetched to see if it fits."""
        lowered = self.lowered()
        graph = narrow_outputs(lowered.stages.graph, self.prepared, self.stored)
        if graph is lowered.stages.graph:
            return lowered
        return replace(lowered, stages=lowered.stages.part(graph, lambda: graph))

    def _lower(self, prepared: Graph, stored: Stored, tuning: Iterable[Pass]) -> Lowered:
        packing, graph = split_packing(run_passes(tuning, prepared, stored), stored)
        packer = Packer(packing, stored, self.settings)
        stages = Stages(graph, stored.constants, self.settings, self.buckets)
        return Lowered(stages, packer, needs_64_bits(prepared, stored))

    @cached_property
    def _summary(self) -> tuple[object, ...]:
        """What its file does not say. A user's operator may be registered again, as another function."""
        custom = (node.op for node in self.graph.walk() if is_custom(node.op))
        functions = tuple((id(vars(op.function)["__wrapped__"]), op.elementwise) for op in custom)
        return self.options, self.param_names, functions

    @cached_property
    def _hash(self) -> int:
        return hash(self._summary)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Program):
            return self is other
        return self._summary == other._summary and self._fingerprint.matches(other._fingerprint)

    def __repr__(self) -> str:
        """JAX prints it when two pytrees do not match, so it shows which part differs."""
        given = self.options.keywords() | vars(self.settings)
        options = {key: x for key, x in given.items() if x and key != "params"}
        return f"<{self._fingerprint}, {len(self.param_names)} params, {options}>"

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> NoReturn:
        """A `Model` pickles its file instead, so this is reached through a stream."""
        raise Unsupported(
            "a Stream cannot be pickled. Pickle the Model, and call pulsify where it is loaded."
        )
