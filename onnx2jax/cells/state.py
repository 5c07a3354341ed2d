"""A cell's state: how it starts, and what a step accepts as one."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.api.signature import convert
from onnx2jax.cells.layout import LENGTH, Layout
from onnx2jax.core import Array, Spec
from onnx2jax.core.padded import fitted
from onnx2jax.core.values import describe, traced
from onnx2jax.errors import InvalidInput, listed

State: TypeAlias = dict[str, jax.Array]
"""By input name. A cache has room for `max_context`, and holds zeros past its true size."""


def initial_state(layout: Layout, values: object) -> State:
    if not isinstance(values, Mapping):
        raise InvalidInput(f"init takes a dict with some of {listed(layout.carried)}")
    if unknown := [name for name in values if name not in layout.carried]:
        raise InvalidInput(f"init got {listed(unknown)}, but the state is {listed(layout.carried)}")
    given: dict[str, Array] = {k: convert(k, layout.carried[k].spec(None), x) for k, x in values.items()}
    length, dims = _given_length(layout, given), dict(layout.dims)
    for name, x in given.items():  # the rest of the state gets the same batch
        sizes = zip(layout.carried[name].spec(None).shape or (), x.shape, strict=True)
        dims |= {symbol: size for symbol, size in sizes if isinstance(symbol, str) and symbol}
    held = {name: x for name, x in layout.carried.items() if x.is_held and name not in given}
    takes_first_branch = layout.decoder.switch and not length
    if missing := [name for name, x in held.items() if not (takes_first_branch and x.output)]:
        raise InvalidInput(
            f"the model reads {listed(missing, 4)} but does not compute them, so init needs them: "
            "init({name: array}). They are outputs of the decoder for the first step, which has no past. "
            "If this file gives them too, pair them in state="
        )
    state = {}
    for name, carried in layout.carried.items():
        dtype = jax.dtypes.canonicalize_dtype(carried.dtype)
        if name in given:
            x = jnp.asarray(traced(given[name]), dtype)
        else:
            x = jnp.full(carried.sizes(dims, length), name == layout.decoder.mask, dtype)
        state[name] = fitted(x, [layout.context if at == carried.axis else n for at, n in enumerate(x.shape)])
    return state | {LENGTH: jnp.asarray(length, np.int32)} if layout.context else state


def _given_length(layout: Layout, given: Mapping[str, Array]) -> int:
    """A mask that is left out is ones."""
    names = [name for name in layout.growing if name in given or name != layout.decoder.mask]
    lengths = {given[name].shape[layout.growing[name]] if name in given else 0 for name in names} or {0}
    if len(lengths) > 1:
        raise InvalidInput(
            f"init needs all of {listed(names, 4)} at one length, or none; not {sorted(lengths)}"
        )
    if (length := lengths.pop()) > layout.context:
        raise InvalidInput(f"init got a cache of {length} items, but max_context is {layout.context}")
    return length


def keys_of(layout: Layout) -> list[str]:
    return [*layout.carried, LENGTH] if layout.context else list(layout.carried)


def require_keys(layout: Layout, state: object) -> None:
    keys = keys_of(layout)
    if not isinstance(state, Mapping) or state.keys() != set(keys):
        got = listed(state, 4) if isinstance(state, Mapping) else describe(state)
        raise InvalidInput(
            f"step takes the state that init or the last step returned, a dict of {listed(keys, 4)}, and "
            f"then the inputs; it got {got} as the state"
        )


def check_state(layout: Layout, state: State) -> None:
    """While a step is traced, so once for each set of shapes."""
    for name, x in state.items():
        spec = Spec(np.dtype(np.int32), ()) if name == LENGTH else layout.carried[name].spec(layout.context)
        shape, declared = getattr(x, "shape", None), spec.shape or ()
        fits = shape is not None and len(shape) == len(declared)
        fits = fits and all(not isinstance(a, int) or a == b for a, b in zip(declared, x.shape, strict=True))
        if not fits or x.dtype != jax.dtypes.canonicalize_dtype(spec.dtype):
            raise InvalidInput(
                f"the state {name!r} must be {spec}, not {describe(x)}. A state belongs to one model and one "
                "max_context; to map a step over a leading axis, use jax.vmap"
            )
