"""`pulsify` as the command line calls it, with defaults for the axis and the size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx2jax.api.model import Model
from onnx2jax.cli import options
from onnx2jax.cli.terminal import progress, table
from onnx2jax.errors import InvalidInput, NotStreamable
from onnx2jax.pulse import Stream, pulsify
from onnx2jax.pulse.chunking import WrongSize


@dataclass(frozen=True)
class Pulsing:
    axis: Sequence[str]
    size: int | None
    dims: Mapping[str, int]
    max_context: int | None

    def stream(self, model: Model, least: int) -> Stream:
        """With no size given, a step takes the fewest frames that work from `least` on."""
        axis = options.time_axis(self.axis) if self.axis else _evident_axis(model, self.dims)

        def of_size(size: int) -> Stream:
            return pulsify(model, axis=axis, size=size, dims=self.dims, max_context=self.max_context)

        with progress("Planning the stream"):
            try:
                return of_size(self.size or least)
            except WrongSize as refusal:
                if self.size:
                    raise
                return of_size(-(-least // refusal.unit) * refusal.unit)


def _evident_axis(model: Model, dims: Mapping[str, int]) -> str | dict[str, int]:
    """The only symbolic dimension that is not a batch's."""
    free = [
        (name, axis, size)
        for name, spec in model.inputs.items()
        for axis, size in enumerate(spec.shape or ())
        if not isinstance(size, int) and size not in dims and "batch" not in str(size).lower()
    ]
    for found in (free, [place for place in free if place[1]]):
        if len(found) == 1:
            return {found[0][0]: found[0][1]}
        if len(names := {size for *_, size in found}) == 1 and (name := names.pop()):
            return name
    inputs = ", ".join(f"{name!r}: {spec}" for name, spec in model.inputs.items())
    raise InvalidInput(
        f"say which axis is time, with --axis NAME or --axis INPUT=INDEX. The inputs are {inputs}"
    )


def stream_facts(stream: Stream) -> dict[str, dict[str, dict[str, object]]]:
    return {
        "inputs": {name: {"axis": x.axis, "size": x.size} for name, x in stream.inputs.items()},
        "outputs": {n: {"axis": y.axis, "size": y.size, "delay": y.delay} for n, y in stream.outputs.items()},
    }


def describe_stream(model: Model, pulsing: Pulsing) -> dict[str, object]:
    try:
        return {"streams": True, **stream_facts(pulsing.stream(model, least=1))}
    except NotStreamable as refusal:
        return {"streams": False, "reason": str(refusal)}


def stream_lines(facts: Mapping[str, Any]) -> list[str]:
    if not facts["streams"]:
        return [f"It does not stream: {facts['reason']}"]
    rows = []
    for side in ("input", "output"):
        for name, fact in facts[f"{side}s"].items():
            delay = f", delay {fact['delay']}" if side == "output" else ""
            timing = f"axis {fact['axis']}, {fact['size']} frame{'s' * (fact['size'] != 1)} a step{delay}"
            rows.append((side, name, "no time axis" if fact["axis"] is None else timing))
    return ["It streams", *table(rows)]
