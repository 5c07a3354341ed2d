"""`onnx2jax run`."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from onnx2jax.api.model import compile
from onnx2jax.cli import results
from onnx2jax.cli.options import Given
from onnx2jax.cli.sources import read_inputs
from onnx2jax.cli.terminal import Report, progress, table

_SHOWN = 4


def run_model(
    path: Path,
    given: Given,
    target: Path | None,
    seed: int,
    outputs: Sequence[str] | None,
    precision: str,
    check: bool,
) -> Report:
    with progress("Loading"):
        model = compile(path, outputs=outputs, precision=precision, check=check)
    results.require_target(target, list(model.outputs), ".npy")
    feeds = read_inputs(model, given)
    with progress("Compiling and running"):
        found = {
            (output, name): array
            for output, value in model.run(feeds, rng=jax.random.key(seed)).items()
            for name, array in results.as_arrays(output, value, model.outputs[output]).items()
        }
    arrays = results.by_distinct_name(found)
    if target is not None:
        with results.writing(target):
            results.save(target, arrays)
    types = {name: "string" if x.dtype.kind == "U" else x.dtype.name for name, x in arrays.items()}
    listing = {name: {"dtype": types[name], "shape": list(x.shape)} for name, x in arrays.items()}
    lines = table([(name, f"{types[name]}{list(x.shape)}", _start(x)) for name, x in arrays.items()])
    ending = f"Wrote {target}" if target else "To save the outputs, add -o FILE.npz"
    keys = results.saved_keys(target, list(arrays))
    data = {"outputs": listing, "file": target and str(target), "keys": keys}
    return Report(data, ["Outputs", *lines, ending, *results.key_lines(keys)])


def _start(array: np.ndarray) -> str:
    items = [f"{x:.6g}" if isinstance(x, float) else repr(x) for x in array.flat[:_SHOWN].tolist()]
    return ", ".join(items + ["..."] * (array.size > _SHOWN))
