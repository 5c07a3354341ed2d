"""Takes a plain call whose inputs look like those of an earlier one straight to its program.

The types and shapes of such inputs have been checked, so only what depends on their values is left to do.
Whatever is out of the ordinary goes the long way, which says what is wrong. `jax.jit` still sees every call,
and so JAX's options and the default device keep their effect.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import repeat

import jax
import numpy as np

from onnx2jax.api.outputs import presented
from onnx2jax.core import Array, Node, Value
from onnx2jax.core.placement import private_copy
from onnx2jax.core.values import Key, Weights, is_plain_call, x64_enabled
from onnx2jax.runtime.ending import Ending
from onnx2jax.runtime.host import first_request, run_stages
from onnx2jax.runtime.programs import Route
from onnx2jax.runtime.progress import Progress
from onnx2jax.runtime.stages import Stages

KEPT_SHORTCUTS = 1024
_KEPT_ROUTES = 64  # for each shortcut
_MOST_DECIDING_BYTES = 4096
_FEW_ITEMS = 32  # Python compares these sooner than NumPy starts to
_SCALARS = (np.generic, int, float)


def plain_signature(feeds: Mapping[str, object]) -> Hashable | None:
    """All about a call but its inputs' values. None unless it is a plain one, on arrays and numbers."""
    if not is_plain_call():
        return None
    parts: list[object] = [x64_enabled()]
    for name, x in feeds.items():
        if type(x) is np.ndarray:
            parts.append((name, x.shape, x.dtype))
        elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            parts.append((name, x.shape, x.dtype, getattr(x, "weak_type", None), x.sharding, x.committed))
        elif isinstance(x, _SCALARS):
            parts.append((name, type(x), np.asarray(x).dtype))
        else:
            return None
    return tuple(parts)


def _are_arrays(values: Iterable[object]) -> bool:
    return all(map(isinstance, values, repeat(jax.Array)))


def _cast_exactly(x: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """A copy in another type, or None if it has integers that do not fit."""
    y = x.astype(dtype)
    if dtype.kind == "f":
        return y
    fits = y.tolist() == x.tolist() if x.size <= _FEW_ITEMS else not np.count_nonzero(y != x)
    return y if fits else None


@dataclass(frozen=True, eq=False)
class Shortcut:
    """For the calls of one model with one signature.

    Attributes:
        hosted: The inputs that come from the host, with their declared types.
        narrowed: Those of them that JAX takes in 32 bits, with that type.
        deciding: The inputs whose values choose the program.
        turns_on_x64: The model needs x64, and the caller has it off.
    """

    stages: Stages
    weights: Weights
    hosted: Mapping[str, np.dtype]
    narrowed: Mapping[str, np.dtype]
    deciding: tuple[str, ...]
    turns_on_x64: bool
    _routes: dict[bytes, Route] = field(default_factory=dict)
    _endings: dict[tuple[Node, ...], Ending] = field(default_factory=dict)

    @classmethod
    def after(
        cls,
        feeds: Mapping[str, object],
        inputs: Mapping[str, Value],
        stages: Stages,
        weights: Weights,
        *,
        turns_on_x64: bool,
    ) -> "Shortcut | None":
        """From a call that has turned `feeds` into `inputs`, under the x64 that its stages run with."""
        hosted, narrowed, deciding = {}, {}, stages.static.deciding
        for name, x in inputs.items():
            given = feeds.get(name)
            if isinstance(given, jax.Array):
                if not (isinstance(x, jax.Array) and x.is_fully_addressable):
                    return None
                if x is not given and jax.typeof(x) != jax.typeof(given):
                    return None
            elif isinstance(x, np.ndarray) and x.dtype.kind not in "OT":
                hosted[name], own = x.dtype, np.asarray(given).dtype
                if own != x.dtype and not (own.kind in "iuf" and x.dtype.kind in "iuf"):
                    return None
                if (narrow := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
                    narrowed[name] = narrow
            else:
                return None
            if name in deciding and x.nbytes > _MOST_DECIDING_BYTES:
                return None
        if any(dtype.kind not in "iu" for dtype in narrowed.values()):  # each call must warn of that
            return None
        return cls(stages, weights, hosted, narrowed, deciding, turns_on_x64)

    def __call__(self, feeds: Mapping[str, object], rng: Key | None) -> list[object] | None:
        """The outputs in their public form, or None if the call must go the long way."""
        if not self.turns_on_x64:
            return self._run(feeds, rng)
        with jax.enable_x64(True):
            results = self._run(feeds, rng)
        return None if results is None else [presented(y, from_x64=True) for y in results]

    def _run(self, feeds: Mapping[str, object], rng: Key | None) -> list[object] | None:
        """A small model pays for each step here, so the usual case has few calls."""
        inputs: dict[str, Array] = dict(feeds)  # type: ignore[arg-type]
        for name, dtype in self.hosted.items():
            x = np.asarray(inputs[name])
            if (y := private_copy(x) if x.dtype == dtype else _cast_exactly(x, dtype)) is None:
                return None
            inputs[name] = y
        arguments = inputs.copy() if self.narrowed else inputs
        for name, dtype in self.narrowed.items():
            if (y := _cast_exactly(np.asarray(inputs[name]), dtype)) is None:
                return None
            arguments[name] = y

        content = b""
        for name in self.deciding:
            content += np.asarray(inputs[name]).tobytes()
        if (route := self._routes.get(content) or self._find_route(content, inputs)) is None:
            return None
        if (first := route.run(arguments, self.weights, rng)) is None:
            self._routes.pop(content, None)
            return None

        computed, progress = first
        outputs: list[object] = list(map(computed.get, self.stages.graph.outputs))
        if not progress.pending and _are_arrays(outputs):
            return outputs
        results = self._ended(*first) or run_stages(
            self.stages, inputs, self.weights, rng, (route.known, first)
        )
        return list(results if self.turns_on_x64 else map(presented, results))

    def _ended(self, computed: dict[str, Value], progress: Progress) -> list[Value] | None:
        """The outputs, if the first stage and a simple ending give all of them."""
        if (ending := self._endings.get(progress.pending)) is None:
            ending = self._endings[progress.pending] = Ending(self.stages, progress)
        if not (ended := ending.results(computed)):
            return None
        names = self.stages.graph.outputs
        if not _are_arrays([computed.get(name) for name in names if name not in ended]):
            return None
        return list(map((computed | ended).get, names))

    def _find_route(self, content: bytes, inputs: Mapping[str, Array]) -> Route | None:
        request = first_request(self.stages, inputs)
        if (route := self.stages.programs(None).route(request, self.weights)) is not None:
            if len(self._routes) >= _KEPT_ROUTES:
                self._routes.clear()
            self._routes[content] = route
        return route
