"""`onnx2jax stream`."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx2jax.api.model import Model, compile
from onnx2jax.api.signature import convert
from onnx2jax.cli import results
from onnx2jax.cli.audio import Recording
from onnx2jax.cli.options import Given
from onnx2jax.cli.pulsing import Pulsing, stream_facts, stream_lines
from onnx2jax.cli.sources import find_inputs, mapped, whole
from onnx2jax.cli.spool import Spool
from onnx2jax.cli.terminal import Report, progress, table
from onnx2jax.core import Spec
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.pulse import Stream
from onnx2jax.pulse.ports import Fact
from onnx2jax.pulse.timed import resized

_LEAST_SIZE = 256
_STEPS_PER_BLOCK = 32


def stream_model(
    path: Path,
    given: Given,
    target: Path,
    pulsing: Pulsing,
    rate: int | None,
    tensors: Sequence[str] | None,
    precision: str,
) -> Report:
    with progress("Loading"):
        model = compile(path, outputs=tensors, precision=precision)
    results.require_target(target, list(model.outputs), ".npy", ".wav")
    sources = find_inputs(model, given)
    if sources.keys() != model.inputs.keys():
        raise InvalidInput(f"the model takes {listed(model.inputs)}, but the command gives {listed(sources)}")
    stream = pulsing.stream(model, _LEAST_SIZE)
    with results.writing(target), contextlib.ExitStack() as stack:
        spools = {}
        for name, fact in stream.outputs.items():
            if fact.axis is not None:
                file = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
                dtype = results.portable(np.zeros(0, fact.dtype), model.outputs[name]).dtype
                spools[name] = Spool(file, fact.shape, fact.axis, dtype)
        rate = _sample_rate(model, stream, sources, spools, rate) if target.suffix.lower() == ".wav" else None
        for outputs in _run(stream, sources):
            for name, spool in spools.items():
                spool.append(outputs[name])
        arrays = {n: spools.get(n) or results.portable(y, model.outputs[n]) for n, y in outputs.items()}
        results.save(target, arrays, rate)
    facts = stream_facts(stream)
    for name, y in arrays.items():
        facts["outputs"][name] |= {"dtype": y.dtype.name, "shape": list(y.shape)}
    lines = table([(name, f"{y.dtype.name}{list(y.shape)}") for name, y in arrays.items()])
    keys = results.saved_keys(target, list(arrays))
    data = {**facts, "file": str(target), "rate": rate, "keys": keys}
    ending = f"Wrote {target}" + (f" at {rate} Hz" if rate else "")
    return Report(data, ["Outputs", *lines, ending, *results.key_lines(keys)])


def save_step(
    path: Path, target: Path, pulsing: Pulsing, outputs: Sequence[str] | None, precision: str
) -> Report:
    results.require_file(target)
    with progress("Loading"):
        model = compile(path, outputs=outputs, precision=precision)
    if target.exists() and target.samefile(path):
        raise InvalidInput(f"the step would replace the model {str(path)!r}; give --save another file")
    stream = pulsing.stream(model, _LEAST_SIZE)
    with progress("Saving"), results.writing(target):
        stream.save(target)
    data = {**stream_facts(stream), "flush_steps": stream.flush_steps, "file": str(target)}
    return Report(data, [*stream_lines({"streams": True, **data}), f"Wrote {target}"])


def _run(stream: Stream, sources: Mapping[str, object]) -> Iterator[dict[str, np.ndarray]]:
    """The outputs of each block, and last those of closing the stream."""
    facts = stream.inputs
    fixed = {n: whole(sources[n], Spec(x.dtype, x.shape)) for n, x in facts.items() if x.axis is None}
    signals = {name: _signal(name, sources[name], x) for name, x in facts.items() if x.axis is not None}
    live = stream.open(fixed)

    def named(outputs: Any) -> dict[str, np.ndarray]:
        return dict(zip(stream.outputs, outputs if len(stream.outputs) > 1 else [outputs], strict=True))

    count = max(count for count, _ in signals.values())
    nothing = {name: np.zeros(facts[name].shape_with(0), facts[name].dtype) for name in signals}
    with progress("Streaming", count) as advance:
        for _ in range(count):
            piece = {name: next(blocks, nothing[name]) for name, (_, blocks) in signals.items()}
            yield named(live.push(piece))
            advance(1)
        yield named(live.close())


def _signal(name: str, source: object, fact: Fact) -> tuple[int, Iterator[np.ndarray]]:
    """The number of an input's blocks, and the blocks."""
    assert fact.axis is not None and fact.size is not None
    frames = fact.size * _STEPS_PER_BLOCK
    spec = Spec(fact.dtype, resized(fact.shape, fact.axis, "time"))
    if isinstance(source, Recording):
        return -(-source.frames // frames), source.blocks(spec, fact.axis, frames)
    given = source if isinstance(source, Path) else convert(name, Spec(fact.dtype, None), source)

    def content() -> np.ndarray:
        """Mapped anew for each block, so that the pages of those before it are let go."""
        x = mapped(given) if isinstance(given, Path) else given
        is_bare = x.ndim == 1 and fact.shape_with(1) == (1,) * len(fact.shape)
        x = x.reshape(fact.shape_with(len(x))) if is_bare else x
        if x.ndim != len(fact.shape) or x.shape != fact.shape_with(fact.length_of(x)):
            raise InvalidInput(f"input {name!r} must be {spec}, not {[*x.shape]}; --dim sets a symbolic size")
        return x

    starts = range(0, content().shape[fact.axis], frames)
    return len(starts), (np.array(fact.frames(content(), start, start + frames)) for start in starts)


def _sample_rate(
    model: Model,
    stream: Stream,
    sources: Mapping[str, object],
    spools: Mapping[str, Spool],
    given: int | None,
) -> int:
    if not spools:
        raise InvalidInput("the output has no time axis, so it is not sound; write a .npy file")
    ((name, spool),) = spools.items()
    spool.require_sound()
    if given:
        return given
    for own, source in sources.items():
        if isinstance(source, Recording) and (size := stream.inputs[own].size):
            return max(round(source.rate * (stream.outputs[name].size or 1) / size), 1)
    if (recorded := model.metadata.get("sample_rate", "")).isdecimal():
        return int(recorded)
    raise InvalidInput("give the sample rate of the output with --rate")
