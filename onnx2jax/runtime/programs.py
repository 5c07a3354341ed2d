"""The compiled programs of one graph: which serves a request, and when to make another."""

import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np

from onnx2jax.core import Array, Graph
from onnx2jax.core.checks import enforce
from onnx2jax.core.padded import CannotPad, PaddedTensor
from onnx2jax.core.values import Key, Weights, is_top_level
from onnx2jax.errors import Bug, Error, RecompileWarning, plain
from onnx2jax.runtime.buckets import Buckets, History, Sizing
from onnx2jax.runtime.known import Known
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.request import Request

KEPT_PROGRAMS = 128
PATIENCE = 8  # programs for single sizes, before the warning
_MOST_VARIANTS = 4  # programs for one bucket, which differ in what they assume

T = TypeVar("T")
Results = tuple[dict[str, Any], Progress]
Trace = Callable[..., tuple[dict[str, Any], Array | None, Progress]]


@dataclass(eq=False)
class _Program:
    """Each has a `jax.jit` of its own, so that its memory goes with it."""

    run: Trace
    sizing: Sizing | None = None
    assumed: Progress | None = None


@dataclass
class _Family:
    """The requests of one form."""

    history: History
    keys: list[Hashable] = field(default_factory=list)


class Programs:
    """A bounded cache, which several threads may share."""

    def __init__(self, graph: Graph, trace: Trace, buckets: Buckets | None) -> None:
        self._graph, self._trace, self._buckets = graph, trace, buckets
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()
        self._last_forms: dict[object, dict[str, Hashable]] = {}
        self._recompiles: Counter[object] = Counter()
        self._lock = threading.Lock()
        self._compiling = threading.RLock()  # so that threads wait for one program, and do not each make it

    def run(self, request: Request, weights: Weights, rng: Key | None) -> Results:
        key, cause = request.key, None
        program = self._get(self._programs, key)
        if program is None and self._buckets is not None and _is_plain(request, weights):
            outcome = self._bucketed(self._buckets, request, weights, rng)
            if not isinstance(outcome, str | None):
                return outcome
            cause = outcome
        if program is None:
            with self._compiling:
                if (program := self._get(self._programs, key)) is None:
                    program = self._new(request, None)
                    results = _run_exact(program, request, weights, rng)
                    self._put(self._programs, key, program)
                    self._count(request, cause)
                    return results
        return _run_exact(program, request, weights, rng)

    def _get(self, table: OrderedDict[Hashable, T], key: Hashable) -> T | None:
        with self._lock:
            if (found := table.get(key)) is not None:
                table.move_to_end(key)
            return found

    def _put(self, table: OrderedDict[Hashable, T], key: Hashable, value: T) -> T:
        with self._lock:
            value = table.setdefault(key, value)
            if len(table) > KEPT_PROGRAMS:
                table.popitem(last=False)
            return value

    def _new(self, request: Request, sizing: Sizing | None) -> _Program:
        formulas = None if sizing is None else request.formulas(sizing)
        static = request.pending, Known(request.known), request.twins, formulas
        trace = self._trace

        def stage(*traced: object) -> object:
            return trace(*static, *traced)

        return _Program(jax.jit(stage), sizing)

    def _bucketed(
        self, buckets: Buckets, request: Request, weights: Weights, rng: Key | None
    ) -> Results | str | None:
        """The results; or, if it takes an exact program, why that is more than a first call needs."""
        key = request.pending, tuple(request.form.items())
        family, cause = self._get(self._families, key), None
        if family is None:
            cause = self._change_of_form(request)
            family = self._put(self._families, key, _Family(History(request.slots(buckets), request.sizes)))
        with self._lock:
            family.history.observe(request.sizes)
        try:
            if (program := self._find(family, request)) is not None:
                return _run_padded(program, request, weights, rng)
            with self._compiling:
                return self._compile(family, request, weights, rng, cause)
        except (Error, Bug, CannotPad, jax.errors.JaxRuntimeError) as error:
            # The exact program says what is wrong with the input, if anything is.
            return f"its padded form failed ({plain(str(error))})"

    def _find(self, family: _Family, request: Request) -> _Program | None:
        for key in family.keys[::-1]:
            program = self._programs.get(key)
            if program is not None and program.sizing is not None and program.assumed is not None:
                values = program.sizing.values(request.sizes)
                if values is not None and program.assumed.objection(values) is None:
                    return self._get(self._programs, key) or program
        return None

    def _compile(
        self, family: _Family, request: Request, weights: Weights, rng: Key | None, cause: str | None
    ) -> Results | str | None:
        history, sizes = family.history, request.sizes
        while (program := self._find(family, request)) is None:
            with self._lock:
                sizing = history.sizing(sizes)
                family.keys = [key for key in family.keys if key in self._programs]
                variants = [
                    own for own in map(self._programs.get, family.keys) if own and own.sizing == sizing
                ]
            refusals = filter(None, map(history.refusal, range(len(sizes)), sizes))
            cause = next((f"padding cannot pass {label}" for label in refusals), cause)
            if not sizing.ranges:
                return cause
            try:
                if len(variants) >= _MOST_VARIANTS:
                    raise _too_particular(variants[-1], sizes)
                program = self._new(request, sizing)
                results = _run_padded(program, request, weights, rng)
            except CannotPad as refusal:
                at_fault = [variable.index for variable in refusal.variables] or range(len(sizing.ranges))
                history.refuse(sizing, at_fault, sizes, refusal.label or "a node")
                continue
            finally:
                if program is not None and program.assumed is not None:
                    self._put(self._programs, program, program)
                    family.keys.append(program)
            self._count(request, cause)
            return results
        return _run_padded(program, request, weights, rng)

    def _change_of_form(self, request: Request) -> str | None:
        before, self._last_forms[request.pending] = self._last_forms.get(request.pending), request.form
        changed = [name for name, own in request.form.items() if before and before.get(name, own) != own]
        for node in request.pending or self._graph.nodes:
            for name in filter(changed.__contains__, node.reads):
                what = "value" if name in request.known else "form"
                return f"{node.label} needs a program for each new {what} of {name!r}"
        return None

    def _count(self, request: Request, cause: str | None) -> None:
        if cause is None or self._buckets is None or self._buckets.has_warned:
            return
        self._recompiles[request.pending] += 1
        if self._recompiles[request.pending] >= PATIENCE:
            self._buckets.has_warned = True
            warnings.warn(
                f"this model keeps compiling, because {cause}. Give it only a few different sizes, or "
                "leave that node out with compile(..., inputs=) or outputs=. If it is an operator of yours "
                "that works item by item, register it with elementwise=True. With buckets=False there is "
                "no warning.",
                RecompileWarning,
                stacklevel=2,
            )


def _is_plain(request: Request, weights: Weights) -> bool:
    """Whether the host can pad and trim: under no transformation, and with nothing split across devices."""
    if not is_top_level() or not jax.sharding.get_abstract_mesh().empty:
        return False
    arrays = [*request.tensors.values(), *jax.tree.leaves(next(iter(weights.values()), None))]
    return all(not isinstance(x, jax.Array) or len(x.sharding.device_set) == 1 for x in arrays)


def _run_exact(program: _Program, request: Request, weights: Weights, rng: Key | None) -> Results:
    computed, flags, progress = program.run(request.arguments, None, weights, rng)
    if flags is not None:
        enforce(flags, progress.messages)
    return computed, progress


def _run_padded(program: _Program, request: Request, weights: Weights, rng: Key | None) -> Results:
    assert program.sizing is not None
    values = program.sizing.values(request.sizes)
    assert values is not None
    computed, flags, progress = program.run(
        request.padded(program.sizing), np.array(values, np.int32), weights, rng
    )
    # For other types or settings `jax.jit` traces again, and may assume otherwise.
    if progress is not program.assumed:
        program.assumed = progress
        if (objection := progress.objection(values)) is not None:
            raise objection
    if flags is not None:
        enforce(flags, progress.messages)
    known = Known(progress.known | {name: x.at(values) for name, x in progress.measured.items()})
    return {name: _trimmed(x, values) for name, x in computed.items()}, replace(progress, known=known)


def _trimmed(value: object, values: tuple[int, ...]) -> object:
    if isinstance(value, tuple):
        return tuple(_trimmed(x, values) for x in value)
    return value.at(values) if isinstance(value, PaddedTensor) else value


def _too_particular(program: _Program, sizes: tuple[int, ...]) -> Exception:
    assert program.sizing is not None and program.assumed is not None
    return program.assumed.objection(program.sizing.values(sizes) or ()) or CannotPad([])
