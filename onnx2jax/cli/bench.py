"""`onnx2jax bench`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import jax

from onnx2jax.api.model import compile
from onnx2jax.cli import oracle, samples
from onnx2jax.cli.terminal import Report, progress, table

T = TypeVar("T")
Figures = dict[str, float]
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 3, 1000


def bench_model(path: Path, maker: samples.InputMaker, runs: int | None, precision: str) -> Report:
    device = jax.devices()[0].device_kind  # starts the backend, which is no part of loading
    with progress("Loading"):
        model, load = _timed(lambda: compile(path, precision=precision))
    feeds = maker.feeds(model)
    with feeds.advising():
        ours = _measure("onnx2jax", lambda: jax.block_until_ready(model.run(feeds.values)), load, runs)
    theirs, remark = None, oracle.INSTALL
    if oracle.is_installed():
        try:
            reference, load = _timed(lambda: oracle.Oracle(path, optimise=True))
            native, names = oracle.for_oracle(feeds.values), list(model.outputs)
            theirs = _measure("ONNX Runtime", lambda: reference.run(native, names), load, runs)
            remark = f"onnx2jax takes {ours['median_s'] / theirs['median_s']:.2f} times as long per run."
        except oracle.OracleFailed as error:
            remark = str(error)
    rows = [("", "load", "compile", "median run", "fastest run", "runs"), _row(f"onnx2jax ({device})", ours)]
    rows += [_row("ONNX Runtime (cpu)", theirs)] if theirs else []
    setting = {"device": device, "precision": precision, "inputs": feeds.listing()}
    data = {**setting, "onnx2jax": ours, "onnxruntime": theirs}
    return Report(data, [f"Inputs: {feeds}", *table(rows), remark])


def _timed(function: Callable[[], T]) -> tuple[T, float]:
    start = perf_counter()
    return function(), perf_counter() - start


def _measure(title: str, run: Callable[[], object], load: float, runs: int | None) -> Figures:
    """Compile time is what the first run takes beyond a later one."""
    with progress(f"Compiling with {title}"):
        first, second = _timed(run)[1], _timed(run)[1]
    runs = runs or min(max(int(_SECONDS / second), _FEWEST_RUNS), _MOST_RUNS)
    times = []
    with progress(f"Timing {title}", runs) as advance:
        for _ in range(runs):
            times.append(_timed(run)[1])
            advance(1)
    median = statistics.median(times)
    compiling = max(first - median, 0.0)
    return {"load_s": load, "compile_s": compiling, "median_s": median, "min_s": min(times), "runs": runs}


def _row(title: str, figures: Figures) -> tuple[object, ...]:
    spans = (_span(figures[key]) for key in ("load_s", "compile_s", "median_s", "min_s"))
    return (title, *spans, figures["runs"])


def _span(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"
