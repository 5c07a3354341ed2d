"""The compiled programs of one stage: which serves a request, and when to make another."""

import inspect
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from onnx2jax.core import Array, Node, Value
from onnx2jax.core.checks import enforce
from onnx2jax.core.padded import CannotPad, PaddedTensor
from onnx2jax.core.values import Key, Weights, is_plain_call
from onnx2jax.errors import Bug, Error, RecompileWarning, plain
from onnx2jax.runtime.buckets import Buckets, SizeHistory, Sizing
from onnx2jax.runtime.inline import inline, is_small
from onnx2jax.runtime.known import Known
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.request import Form, Formulas, Request, padded

KEPT_PROGRAMS = 128  # exact ones for each stage, and as many for buckets
PATIENCE = 8  # sizes or values that each took a program of their own, before the warning
_MOST_VARIANTS = 4  # programs for one bucket, which differ in what they assume
_FAILURES = Error, Bug, CannotPad, jax.errors.JaxRuntimeError

T = TypeVar("T")
Results: TypeAlias = tuple[dict[str, Value], Progress]
Traced: TypeAlias = tuple[dict[str, Value], Array | None, Progress]
"""A stage's results, and between them the flags of its checks."""


class Recent(Generic[T]):
    """Keeps what was used last. Several threads may share it."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (found := self._items.get(key)) is not None:
                self._items.move_to_end(key)
            return found

    def add(self, key: Hashable, value: T) -> T:
        with self._lock:
            value = self._items.setdefault(key, value)
            if len(self._items) > KEPT_PROGRAMS:
                self._items.popitem(last=False)
            return value

    def newest_first(self) -> list[T]:
        with self._lock:
            return list(reversed(self._items.values()))


class _Jitted(NamedTuple):
    """A stage's program for plain calls, and for those under a transformation. They share one trace."""

    plain: Callable[..., Traced]
    transformable: Callable[..., Traced]

    def __call__(self, *traced: object) -> Traced:
        return (self.plain if is_plain_call() else self.transformable)(*traced)


@dataclass(frozen=True, eq=False)
class _Bucketed:
    """It serves the requests of its history's form that fit `sizing`, and to which `progress` agrees."""

    run: Callable[..., Traced]
    history: SizeHistory
    sizing: Sizing
    progress: Progress
    key: Hashable = field(default_factory=object)
    """In the cache. Whoever holds it does not keep the program alive."""

    def results(
        self, arguments: Weights, values: Sequence[int], weights: Weights, rng: Key | None
    ) -> Results:
        """For padded arguments, and these values of its variables."""
        computed, flags, progress = self.run(arguments, np.array(values, np.int32), weights, rng)
        # For other types or settings `jax.jit` traces again, and may assume otherwise.
        if progress is not self.progress and (objection := progress.objection(values)) is not None:
            raise objection
        return _at_true_sizes(values, *checked(computed, flags, progress))


@dataclass(frozen=True, eq=False)
class Route:
    """The way to a compiled program, for all requests with the same key and the same placement.

    `find` marks the program as used, and gives None once it has left the cache. The last two fields are for
    a bucketed one: the shapes to pad to, and the values of its variables.
    """

    find: Callable[[], _Jitted | _Bucketed | None]
    known: Known
    names: tuple[str, ...]
    shapes: Mapping[str, tuple[int, ...]]
    values: tuple[int, ...] = ()

    def run(self, inputs: Mapping[str, Array], weights: Weights, rng: Key | None) -> Results | None:
        """None if anything fails. `Programs.run` then knows what to do, or what to say."""
        if (program := self.find()) is None:
            return None
        arguments = {name: inputs[name] for name in self.names}
        try:
            if not isinstance(program, _Bucketed):
                return checked(*program.plain(arguments, None, weights, rng))
            for name, shape in self.shapes.items():
                arguments[name] = padded(arguments[name], shape)
            return program.results(arguments, self.values, weights, rng)
        except _FAILURES:
            return None


class _Cause(NamedTuple):
    """Why a request took a program of its own. `sample` is the part of it that is to blame."""

    reason: str
    sample: Hashable


class Programs:
    """Each program has a `jax.jit` of its own, so that its memory goes when it leaves the cache."""

    def __init__(self, nodes: Sequence[Node], trace: Callable[..., Traced], buckets: Buckets | None) -> None:
        self._nodes, self._trace, self._buckets = nodes, trace, buckets
        self._exact = Recent[_Jitted]()
        self._bucketed = Recent[_Bucketed]()
        self._histories = Recent[SizeHistory]()
        self._last_form: Form = {}
        self._blamed: set[Hashable] = set()
        self._compiling = threading.RLock()  # so that threads wait for one program, and do not each make it

    def run(self, request: Request, weights: Weights, rng: Key | None) -> Results:
        if (program := self._exact.get(request.key)) is not None:
            return checked(*program(request.arguments, None, weights, rng))
        if self._buckets is None or not _host_can_pad(request, weights):
            return self._run_exact(request, weights, rng)
        history, cause = self._history(self._buckets, request)
        try:
            results = self._run_bucketed(history, request, weights, rng)
        except _FAILURES as error:
            # The exact program says what is wrong with the input, if anything is.
            results, cause = None, _Cause(f"its padded form failed ({plain(str(error))})", request.key)
        results = results or self._run_exact(request, weights, rng)
        self._count(request, _refusal(history, request.sizes) or cause)
        return results

    def route(self, request: Request, weights: Weights) -> Route | None:
        """To the program that `run` would take, if it has been compiled."""
        key, names = request.key, tuple(request.arguments)
        if self._exact.get(key) is not None:
            return Route(partial(self._exact.get, key), request.known, names, {})
        history = self._histories.get(frozenset(request.form.items()))
        if history is None or not _host_can_pad(request, weights):
            return None
        if (found := self._find(history, request.sizes)) is None:
            return None
        history.observe(request.sizes)
        self._count(request, _refusal(history, request.sizes))
        program, values = found
        shapes = request.padded_shapes(program.sizing)
        return Route(partial(self._bucketed.get, program.key), request.known, names, shapes, values)

    def _jitted(self, request: Request, weights: Weights, formulas: Formulas | None = None) -> _Jitted:
        trace, static = self._trace, (Known(request.known), request.twins, formulas)

        def stage(*traced: object) -> Traced:
            return trace(*static, *traced)

        jitted = jax.jit(stage)
        return _Jitted(jax.jit(inline(jitted)) if is_small(request.arguments, weights) else jitted, jitted)

    def _run_exact(self, request: Request, weights: Weights, rng: Key | None) -> Results:
        with self._compiling:
            program = self._exact.get(request.key) or self._jitted(request, weights)
            traced = program(request.arguments, None, weights, rng)
            self._exact.add(request.key, program)
        return checked(*traced)

    def _history(self, buckets: Buckets, request: Request) -> tuple[SizeHistory, _Cause | None]:
        """That of the request's form, and, if the form is new, what has changed."""
        key, cause = frozenset(request.form.items()), None
        if (history := self._histories.get(key)) is None:
            history = self._histories.add(key, SizeHistory(request.slots(buckets), request.sizes))
            cause, self._last_form = self._change_of_form(request), request.form
        history.observe(request.sizes)
        return history, cause

    def _change_of_form(self, request: Request) -> _Cause | None:
        changed = {name for name, own in request.form.items() if self._last_form.get(name, own) != own}
        for node in self._nodes:
            for name in filter(changed.__contains__, node.reads):
                what = "value" if name in request.known else "shape"
                reason = f"{node.label} needs a program for each new {what} of {name!r}"
                return _Cause(reason, (name, request.form[name]))
        return None

    def _run_bucketed(
        self, history: SizeHistory, request: Request, weights: Weights, rng: Key | None
    ) -> Results | None:
        """None if no size is to be padded."""
        if (found := self._find(history, request.sizes)) is None:
            with self._compiling:
                if (found := self._find(history, request.sizes)) is None:
                    return self._compile_bucketed(history, request, weights, rng)
        program, values = found
        return program.results(request.padded_arguments(program.sizing), values, weights, rng)

    def _find(self, history: SizeHistory, sizes: Sequence[int]) -> tuple[_Bucketed, tuple[int, ...]] | None:
        """A program that serves these sizes, and the values of its variables."""
        for program in self._bucketed.newest_first():
            values = program.sizing.values(sizes) if program.history is history else None
            if values is not None and program.progress.objection(values) is None:
                self._bucketed.get(program.key)  # marks it as used
                return program, values
        return None

    def _compile_bucketed(
        self, history: SizeHistory, request: Request, weights: Weights, rng: Key | None
    ) -> Results | None:
        """Pads fewer sizes after each refusal, until a program comes of it or none is left."""
        while (sizing := history.sizing(request.sizes)).ranges:
            formulas = request.formulas(sizing)
            run, values = self._jitted(request, weights, formulas).plain, formulas.example
            try:
                self._limit_variants(history, sizing, values)
                traced = run(request.padded_arguments(sizing), np.array(values, np.int32), weights, rng)
            except CannotPad as refusal:
                at_fault = [variable.index for variable in refusal.variables] or range(len(values))
                history.refuse(sizing, at_fault, request.sizes, refusal.label or "a node")
                continue
            program = _Bucketed(run, history, sizing, traced[-1])
            self._bucketed.add(program.key, program)
            return _at_true_sizes(values, *checked(*traced))
        return None

    def _limit_variants(self, history: SizeHistory, sizing: Sizing, values: Sequence[int]) -> None:
        """Programs that assume so much that each serves few sizes are no better than exact ones."""
        variants = [x for x in self._bucketed.newest_first() if x.history is history and x.sizing == sizing]
        if len(variants) >= _MOST_VARIANTS:
            raise variants[0].progress.objection(values) or CannotPad([])

    def _count(self, request: Request, cause: _Cause | None) -> None:
        if cause is None or self._buckets is None or self._buckets.has_warned:
            return
        self._blamed.add(cause.sample)
        if len(self._blamed) >= PATIENCE and self._buckets.claim_warning():
            warnings.warn(
                f"this model keeps compiling, because {cause.reason}. Give it only a few different ones, or "
                "leave that node out with compile(..., inputs=) or outputs=. If it is an operator of yours "
                "that works item by item, register it with elementwise=True. With buckets=False there is "
                "no warning.",
                RecompileWarning,
                stacklevel=_depth_of_caller(),
            )


def _refusal(history: SizeHistory, sizes: Sequence[int]) -> _Cause | None:
    labels = {place: label for place in enumerate(sizes) if (label := history.refusal(*place))}
    if not labels:
        return None
    return _Cause(f"its sizes vary and padding cannot pass {next(iter(labels.values()))}", tuple(labels))


def _depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside this package."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("onnx2jax."):
        frame, depth = frame.f_back, depth + 1
    return depth


def _host_can_pad(request: Request, weights: Weights) -> bool:
    """Whether the call is jitted, under no transformation, and has nothing split across devices."""
    if not is_plain_call():
        return False
    arrays = [*request.tensors.values(), *jax.tree.leaves(next(iter(weights.values()), None))]
    return all(not isinstance(x, jax.Array) or len(x.sharding.device_set) == 1 for x in arrays)


def checked(computed: dict[str, Value], flags: Array | None, progress: Progress) -> Results:
    if flags is not None:
        enforce(flags, progress.messages)
    return computed, progress


def _at_true_sizes(values: Sequence[int], computed: dict[str, Value], progress: Progress) -> Results:
    """A bucketed program's results as an exact one gives them."""

    def trimmed(x: Value) -> Value:
        if isinstance(x, tuple):
            return tuple(map(trimmed, x))
        return x.at(values) if isinstance(x, PaddedTensor) else x

    if progress.measured:
        measured = {name: x.at(values) for name, x in progress.measured.items()}
        progress = replace(progress, known=Known(progress.known | measured))
    return {name: trimmed(x) for name, x in computed.items()}, progress
