"""Which output is the next value of which input."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from onnx2jax.api.signature import Specs
from onnx2jax.core import Spec
from onnx2jax.core.names import did_you_mean
from onnx2jax.errors import InvalidInput, listed

_ADVICE = "Pair them with state={input: output}"
_MARKS_AN_INPUT = r"^(in|input)_(?!\d+$)|_(in|input)$"  # input_1 and output_1 are only numbered


def find_pairs(inputs: Specs, outputs: Specs, given: object, *, is_saved_step: bool) -> dict[str, str]:
    """The output of each input that is state, in the order of the inputs."""
    if given is not None:
        return _checked(inputs, outputs, given)
    # A saved step also has its model's inputs and outputs, whose names may look like pairs.
    saved = {name: f"next_{name}" for name in inputs if name.startswith("state.")}
    saved = {name: output for name, output in saved.items() if output in outputs}
    if saved or is_saved_step:
        return saved
    by_name = {name: [y for y in dict.fromkeys(_next_names(name)) if y in outputs] for name in inputs}
    pairs = _one_to_one(by_name, "name")
    first = next(iter(inputs), "")
    if len(pairs) == len(inputs) > 1 and re.search(_MARKS_AN_INPUT, first):  # as audio_in beside state_in
        pairs = _without_frame(pairs, inputs, outputs)
    pairs = pairs or _by_type(inputs, outputs)
    if not pairs:
        raise InvalidInput(
            f"no output looks like the next value of an input: the model takes {listed(inputs)} and gives "
            f"{listed(outputs)}. {_ADVICE}; or, for a model of whole sequences, use pulsify"
        )
    return pairs


def _checked(inputs: Specs, outputs: Specs, given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given.values()):
        raise InvalidInput(f"state must be a dict from input names to output names, not {given!r}")
    for side, names, known in (("input", given.keys(), inputs), ("output", given.values(), outputs)):
        if unknown := [name for name in names if name not in known]:
            choices = listed(known) + did_you_mean(unknown, known)
            raise InvalidInput(f"state names the {side} {listed(unknown)}; the model has {choices}")
    return {name: given[name] for name in inputs if name in given}


def _next_names(name: str) -> Iterator[str]:
    if name.startswith("past"):
        yield "present" + name.removeprefix("past")
        yield re.sub("^past_key_values?", "present", name)
    for stem in (name, re.sub(f"{_MARKS_AN_INPUT}|(?<=[a-z])_?0$", "", name)):
        yield from (stem + end for end in ("_out", "_output", "N", "n", "_n", "_next", "_new"))
        yield from (start + stem for start in ("out_", "output_", "next_", "new_"))


def _by_type(inputs: Specs, outputs: Specs) -> dict[str, str]:
    alike = {name: [y for y, own in outputs.items() if _are_alike(x, own)] for name, x in inputs.items()}
    pairs = _one_to_one(alike, "type and shape")
    is_filter = len(pairs) > 1 or 1 in (len(inputs), len(outputs))
    return _without_frame(pairs, inputs, outputs) if is_filter else pairs


def _without_frame(pairs: Mapping[str, str], inputs: Specs, outputs: Specs) -> dict[str, str]:
    """A filter gives a frame like the one that it takes, and those two come first."""
    frame = next(iter(inputs), ""), next(iter(outputs), "")
    return dict(pair for pair in pairs.items() if pair != frame)


def _are_alike(a: Spec, b: Spec) -> bool:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return False
    sizes = zip(a.shape, b.shape, strict=True)
    fit = all(m == n or not (isinstance(m, int) and isinstance(n, int)) for m, n in sizes)
    return fit and (a.dtype, a.containers) == (b.dtype, b.containers)


def _one_to_one(candidates: Mapping[str, list[str]], way: str) -> dict[str, str]:
    claims = Counter(output for outputs in candidates.values() for output in outputs)
    unclear = [
        f"{name!r} fits {listed(outputs)}"
        for name, outputs in candidates.items()
        if sum(claims[output] for output in outputs) > 1
    ]
    if unclear:
        raise InvalidInput(f"by {way}, the state is ambiguous: {'; '.join(unclear)}. {_ADVICE}")
    return {name: outputs[0] for name, outputs in candidates.items() if outputs}
