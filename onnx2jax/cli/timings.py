"""The time of each node, from XLA's profiler and from ONNX Runtime's."""

import bisect
import json
import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import onnx

from onnx2jax.cli import hlo, oracle
from onnx2jax.cli.matching import Work
from onnx2jax.core import Graph
from onnx2jax.runtime.interpreter import scope_name

Seconds = dict[str, float]
"""The median over the runs, by the name of a node. What belongs to no node is under the empty name."""

_RUN = "model_run"  # as ONNX Runtime calls it


class _Interval(NamedTuple):
    """An operation at work. One that `encloses` others, as a loop does, gets the time that they leave."""

    start: float
    end: float
    nodes: Sequence[str]
    encloses: bool


def time_ours(run: Callable[[], object], graph: Graph, runs: int) -> tuple[list[Work], Seconds]:
    """`run` calls the compiled programs of `graph`, and waits for their results."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(runs):
                with jax.profiler.TraceAnnotation(_RUN):
                    run()
        trace = next(Path(folder).rglob("*.xplane.pb")).read_bytes()
    nodes = [
        Work(node.name, node.written_as or node.op.name, node.reads, node.outputs) for node in graph.walk()
    ]
    scopes = {scope_name(node): node.name for node in graph.walk()}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of jaxlib's own types
        planes = jax.profiler.ProfileData.from_serialized_xspace(trace).planes
        events = [x for plane in planes for line in plane.lines for x in line.events]
        starts = sorted(x.start_ns for x in events if x.name == _RUN)
        return nodes, _medians(_xla_intervals(trace, events, scopes), starts, 1e-9)


def _xla_intervals(
    trace: bytes, recorded: Sequence[jax.profiler.ProfileEvent], scopes: Mapping[str, str]
) -> Iterator[_Interval]:
    events = [(x, dict(x.stats)) for x in recorded]
    # An operation that uses the thread pool returns at once, and the thread that finishes it marks its end.
    ends = {stats["_c"]: x.start_ns for x, stats in events if x.name.startswith("end: ") and "_c" in stats}
    operations = hlo.operations(trace, {stats["program_id"] for _, stats in events if "program_id" in stats})
    owners: dict[tuple[int, str], list[str]] = {}
    for event, stats in events:
        if "hlo_op" in stats:
            key = stats.get("program_id", 0), stats["hlo_op"]
            paths, encloses = operations.get(key, ((), False))
            if key not in owners:
                owners[key] = [scopes[scope] for path in paths if (scope := _innermost(path, scopes))]
            end = max(event.end_ns, ends.get(stats.get("_p"), 0))
            yield _Interval(event.start_ns, end, owners[key] or [""], encloses)


def _innermost(path: str, scopes: Collection[str]) -> str | None:
    """The last scope in a path like `jit(stage)/loop/while/body/layer/Add/add`. Names may hold slashes."""
    parts = re.sub(r"jit\([^)]*\)", "?", path.partition(";")[0])
    words = re.sub(r"\w+\(|\)", "", parts).split("/")
    spans = ("/".join(words[start:end]) for end in range(len(words) - 1, 0, -1) for start in range(end))
    return next((span for span in spans if span in scopes), None)


def time_theirs(
    path: Path, feeds: Mapping[str, object], outputs: Sequence[str], runs: int
) -> tuple[list[Work], Seconds]:
    """ONNX Runtime's nodes are those of its optimised graph."""
    with tempfile.TemporaryDirectory() as folder:
        reference = oracle.Oracle(path, optimise=True, profile_in=Path(folder))
        for _ in range(runs + 1):
            reference.run(feeds, outputs)
        graph, log = reference.end_profile()
        events = json.loads(log.read_text(errors="replace"), strict=False)
    protos = list(oracle.nodes_in(graph))
    enclosing = {
        node.name for node in protos if any(a.type == onnx.AttributeProto.GRAPH for a in node.attribute)
    }
    starts = sorted(x["ts"] for x in events if x["name"] == _RUN)[1:]  # the first run allocates
    timed = ((x, x["name"].removesuffix("_kernel_time")) for x in events)
    intervals = (
        _Interval(x["ts"], x["ts"] + x["dur"], [name], name in enclosing)
        for x, name in timed
        if name != x["name"]
    )
    nodes = [Work(node.name, node.op_type, tuple(node.input), tuple(node.output)) for node in protos]
    return nodes, _medians(intervals, starts, 1e-6)


def _medians(intervals: Iterable[_Interval], starts: Sequence[float], unit: float) -> Seconds:
    """Over the runs that begin at `starts`. A mean would blame a node for a pause of the whole process."""
    by_run: dict[int, list[_Interval]] = defaultdict(list)
    for interval in intervals:
        by_run[bisect.bisect(starts, interval.start) - 1].append(interval)
    runs = [_shared_out(by_run[index]) for index in range(len(starts))]
    nodes = dict.fromkeys(node for run in runs for node in run)
    return {node: unit * statistics.median(run.get(node, 0) for run in runs) for node in nodes}


def _shared_out(intervals: Iterable[_Interval]) -> dict[str, float]:
    """Operations that run side by side share their time, so that the total is time on the clock."""
    spans = [x for x in intervals if x.end > x.start]
    changes = sorted((time, index) for index, x in enumerate(spans) for time in (x.start, x.end))
    shares: dict[str, float] = defaultdict(float)
    running: dict[int, _Interval] = {}
    before = 0.0
    for time, index in changes:
        working = [x for x in running.values() if not x.encloses] or list(running.values())[-1:]
        for span in working:
            for node in span.nodes:
                shares[node] += (time - before) / len(working) / len(span.nodes)
        if running.pop(index, None) is None:
            running[index] = spans[index]
        before = time
    return shares
