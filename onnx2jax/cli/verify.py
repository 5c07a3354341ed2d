"""`onnx2jax verify`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from onnx2jax.api.model import Model, compile, program_of
from onnx2jax.cli import oracle, samples
from onnx2jax.cli.results import as_arrays
from onnx2jax.cli.sources import stored_outputs
from onnx2jax.cli.terminal import Report, progress, table
from onnx2jax.core import Graph, Value
from onnx2jax.core.values import Key
from onnx2jax.errors import Error, InvalidInput, listed

Findings = dict[str, object]
_SMALLEST_PEAK = 1e-3  # an output that is all but zero holds only rounding


def verify_model(path: Path, maker: samples.InputMaker, tolerance: float, precision: str) -> Report:
    with progress("Loading"):
        model = compile(path, precision=precision)
    stored = stored_outputs(model, maker.given)
    if not stored and not oracle.is_installed():
        raise InvalidInput(oracle.INSTALL)
    feeds, rng = maker.feeds(model), jax.random.key(maker.seed)
    if stored and feeds.generated:
        raise InvalidInput(
            f"the folder holds outputs, but not the input {listed(feeds.generated)} that gave them"
        )
    want, absence, rewritten = _reference(path, model, feeds, required=not stored)
    with progress("Running onnx2jax"), feeds.advising():
        got = model.run(feeds.values, rng=rng)
    outputs = {name: compare(got[name], y, tolerance) for name, y in want.items()}
    against_stored = {name: compare(got[name], y, tolerance) for name, y in stored.items()}
    wrong, unlike_stored = _mismatches(outputs), _mismatches(against_stored)
    data = {
        "ok": not wrong and not unlike_stored,
        "tolerance": tolerance,
        "inputs": feeds.listing(),
        "outputs": outputs,
        "stored_outputs": against_stored,
        "onnxruntime_error": absence,
        "onnxruntime_ran_rewritten": rewritten,
    }
    lines = feeds.lines()
    if stored:
        lines += ["", "Against the stored outputs", *_rows(against_stored)]
    lines += ["", absence] if absence else ["", "Against ONNX Runtime", *_rows(outputs), ""]
    if rewritten:
        lines.append(f"{oracle.REWRITTEN} So it does not check that rewriting.")
    if unlike_stored and not wrong:
        both = "" if absence else " ONNX Runtime agrees with onnx2jax, so check where they came from."
        verdict = f"The stored values of {listed(unlike_stored)} do not match.{both}"
        return Report(data, [*lines, verdict], ok=False)
    if not wrong:
        subject = (
            "All outputs"
            if not absence or len(stored) == len(got)
            else f"{len(stored)} of {len(got)} outputs"
        )
        references = " and ".join(["ONNX Runtime"] * (not absence) + ["the stored ones"] * bool(stored))
        return Report(data, [*lines, f"{subject} match {references} within {tolerance:g} of their peak."])
    try:
        with progress("Finding the first node that differs"):
            node = _first_difference(path, model, wrong, feeds.values, rng, tolerance)
        lines += _verdict(node)
    except Error as error:
        node = None
        lines.append(f"The first node that differs could not be found: {error}")
    return Report(data | {"first_difference": node}, lines, ok=False)


def _reference(
    path: Path, model: Model, feeds: samples.Feeds, *, required: bool
) -> tuple[dict[str, object], str | None, bool]:
    """ONNX Runtime's outputs, or why there are none; and whether it ran our rewriting of an old file."""
    if not oracle.is_installed():
        return {}, oracle.INSTALL, False
    try:
        with progress("Running ONNX Runtime"):
            reference = oracle.Oracle(path, optimise=False)
            with feeds.advising():
                outputs = reference.run(oracle.for_oracle(feeds.values), list(model.outputs))
        return outputs, None, reference.runs_rewritten
    except oracle.OracleFailed as error:
        if required:
            raise
        return {}, str(error), False


def _mismatches(outcomes: Mapping[str, Findings]) -> list[str]:
    return [name for name, outcome in outcomes.items() if not outcome["ok"]]


def _rows(outcomes: Mapping[str, Findings]) -> list[str]:
    return table([(name, "ok" if x["ok"] else "MISMATCH", x["detail"]) for name, x in outcomes.items()])


def compare(got: object, want: object, tolerance: float) -> Findings:
    """`error` is the largest difference over the peak; None where that has no meaning."""
    ours, theirs = as_arrays("", _by_label(got)), as_arrays("", _by_label(want))
    if ours.keys() != theirs.keys():
        return {"ok": False, "error": None, "detail": f"{len(ours)} items, expected {len(theirs)}"}
    differences = (_difference(ours[key], theirs[key]) for key in ours)
    error, detail = max(differences, key=lambda pair: pair[0], default=(0.0, "equal"))
    return {"ok": error <= tolerance, "error": error if math.isfinite(error) else None, "detail": detail}


def _by_label(value: object) -> object:
    """ZipMap's dicts in the order of their labels, which is no part of the result."""
    if not isinstance(value, list | tuple):
        return value
    return [dict(sorted(item.items())) if isinstance(item, dict) else item for item in value]


def _difference(got: np.ndarray, want: np.ndarray) -> tuple[float, str]:
    if got.shape != want.shape:
        return math.inf, f"shape {list(got.shape)}, expected {list(want.shape)}"
    if got.dtype.kind != want.dtype.kind:
        return math.inf, f"type {got.dtype}, expected {want.dtype}"
    if want.dtype.kind not in "fc":
        count = np.count_nonzero(got != want)
        return (math.inf, f"{count:,} of {want.size:,} items differ") if count else (0.0, "equal")
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf, "NaN or infinity in other places"
    if want.size and not finite.any():
        return 0.0, "equal, but all NaN or infinite: try other inputs"
    got, want = (x[finite].astype(np.promote_types(x.dtype, np.float64)) for x in (got, want))
    error = float(abs(got - want).max(initial=0) / abs(want).max(initial=_SMALLEST_PEAK))
    return error, f"off by {error:.1e} of its peak" if error else "equal"


def _first_difference(
    path: Path, model: Model, wrong: Sequence[str], feeds: Mapping[str, Value], rng: Key, tolerance: float
) -> Findings | None:
    """Runs both again, with every tensor of the main graph that leads to a wrong output as an output."""
    loaded = program_of(model).loaded
    kinds = {name: node.op_type for node in loaded.skeleton.proto.graph.node for name in node.output if name}
    part = loaded.graph.behind(wrong)
    names = [name for node in part.nodes for name in node.outputs if name in kinds and name in part.readers]
    probe = compile(path, outputs=names, precision=program_of(model).settings.precision)
    usable = program_of(probe).inputs | program_of(probe).optional_inputs
    got = probe.run({name: x for name, x in feeds.items() if name in usable}, rng=rng)
    want = oracle.Oracle(path, optimise=False, exposed=names).run(oracle.for_oracle(feeds), names)
    random = False  # since the last tensor that both have: an inlined function has more nodes than the file
    for node in program_of(probe).graph.nodes:
        random |= any(inner.op.random for inner in Graph((), (node,), ()).walk())
        shared = [name for name in node.outputs if name in want]
        for name in shared:
            if not (outcome := compare(got[name], want[name], tolerance))["ok"]:
                found = {"node": node.name, "operator": kinds[name], "tensor": name, "random": random}
                return found | {"error": outcome["error"], "detail": outcome["detail"]}
        random &= not shared
    return None


def _verdict(node: Findings | None) -> list[str]:
    if node is None:
        return ["Node by node nothing differs: the mismatch comes from rounding in fused operators."]
    lines = [f"The first node that differs is {node['node']!r} ({node['operator']}): {node['detail']}."]
    if node["random"]:
        lines.append("That node is random, and the two runtimes draw different numbers, so this is expected.")
    return lines
