"""`onnx2jax bench`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import jax

from onnx2jax.api.model import compile, program_of
from onnx2jax.cli import cache, oracle, samples, timings
from onnx2jax.cli.profile import profile_report
from onnx2jax.cli.terminal import Report, progress, span, table
from onnx2jax.kernels.native.library import kernels_in_use

T = TypeVar("T")
Figures = dict[str, float]
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 3, 1000
_MOST_PROFILED_RUNS = 10
_FROM_CACHE = (
    "The compile time is with programs from JAX's cache. To time the compiler, set "
    "JAX_ENABLE_COMPILATION_CACHE=false."
)


def bench_model(
    path: Path, maker: samples.InputMaker, runs: int | None, precision: str, profile: bool
) -> Report:
    device = jax.devices()[0].device_kind  # starts the backend, which is no part of loading
    kernels = kernels_in_use()
    if profile:  # the profiler does not describe a program that comes from the cache
        jax.config.update("jax_enable_compilation_cache", False)
    with progress("Loading"):
        model, load = _timed(lambda: compile(path, precision=precision))
    feeds = maker.feeds(model)

    def run() -> object:
        return jax.block_until_ready(model.run(feeds.values))

    with feeds.advising(), cache.hits() as cached:
        ours = _measure("onnx2jax", run, load, runs)
    program, profiled_runs = program_of(model), min(int(ours["runs"]), _MOST_PROFILED_RUNS)
    our_nodes = their_nodes = None
    if profile:
        tuned = program.lowered(frozenset(feeds.values.keys() - model.inputs.keys())).stages.graph
        with progress("Profiling onnx2jax"):
            our_nodes = timings.time_ours(run, tuned, profiled_runs)
    theirs, remark = None, oracle.INSTALL
    if oracle.is_installed():
        try:
            reference, load = _timed(lambda: oracle.Oracle(path, optimise=True))
            native, names = oracle.for_oracle(feeds.values), list(model.outputs)
            theirs = _measure("ONNX Runtime", lambda: reference.run(native, names), load, runs)
            ratio = ours["median_s"] / theirs["median_s"]
            remark = f"A run of onnx2jax takes {ratio:.2f} times as long as one of ONNX Runtime."
            if reference.runs_rewritten:
                remark += f" {oracle.REWRITTEN}"
            if profile:
                with progress("Profiling ONNX Runtime"):
                    their_nodes = timings.time_theirs(path, native, names, profiled_runs)
        except oracle.OracleFailed as error:
            remark = str(error)
    rows = [("", "load", "compile", "median run", "fastest run", "runs"), _row(f"onnx2jax ({device})", ours)]
    rows += [_row("ONNX Runtime (cpu)", theirs)] if theirs else []
    setting = {"device": device, "kernels": kernels, "precision": precision, "inputs": feeds.listing()}
    data = {**setting, "onnx2jax": ours, "onnxruntime": theirs, "cached_programs": len(cached)}
    lines = [
        *feeds.lines(),
        "",
        f"CPU kernels: {kernels}",
        *table(rows, figures_from=1),
        remark,
        *([_FROM_CACHE] if cached else []),
    ]
    if our_nodes is None:
        return Report(data, lines)
    by_node = profile_report(program.graph, our_nodes, their_nodes)
    return Report({**data, "profile": by_node.data}, [*lines, *by_node.lines])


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
    spans = (span(figures[key]) for key in ("load_s", "compile_s", "median_s", "min_s"))
    return (title, *spans, figures["runs"])
