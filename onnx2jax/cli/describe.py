"""`onnx2jax inspect`. It describes a model that cannot run, too."""

import sys
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from onnx2jax.api.model import compile
from onnx2jax.api.nodes import find_nodes
from onnx2jax.cli.pulsing import Pulsing, describe_stream, stream_lines
from onnx2jax.cli.terminal import Report, progress, table, width_of
from onnx2jax.core import Graph, Node, Spec
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.values import TEXT, Role
from onnx2jax.errors import Error, InvalidInput, listed
from onnx2jax.files import Loaded, load
from onnx2jax.passes.analysis.static import Origin, content_inputs, find_static
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.masking import rewrite_masking
from onnx2jax.passes.prepare.prune import prune
from onnx2jax.passes.prepare.validate import missing_operators
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program


def describe_model(path: Path, pulsing: Pulsing) -> Report:
    with progress("Loading"):
        loaded = load(path)
    proto = loaded.skeleton.proto
    data: dict[str, Any] = {
        "file": str(path),
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {domain or "ai.onnx": n for domain, n in loaded.written_opsets.items()},
        "metadata": loaded.metadata,
        "inputs": {name: _spec(loaded.spec(name)) for name in loaded.graph.inputs},
        "optional_inputs": loaded.optional_inputs,
        "outputs": {name: _spec(loaded.spec(name)) for name in loaded.graph.outputs},
        "weights": _weights(loaded),
        "operators": dict(Counter(node.kind for node in loaded.graph.walk()).most_common()),
        "unsupported": dict(missing_operators(prune(loaded.graph))),
        "parameters": None,
        "static": None,
        "refusal": None,
    }
    try:
        program = Program(loaded, Options())
        data["parameters"] = sum(x.size for x in program.stored.params.values())
        data["static"] = _static(program.graph, program.stored, loaded)
    except Error as error:
        data["refusal"] = str(error)
    lines = _lines(data)
    if data["refusal"] is None and pulsing.axis:
        data["stream"] = describe_stream(compile(path), pulsing)
        lines += ["", *stream_lines(data["stream"])]
    return Report(data, lines)


def describe_nodes(path: Path, pattern: str, pulsing: Pulsing) -> Report:
    if pulsing.axis:
        raise InvalidInput("give either --nodes or --axis")
    with progress("Loading"):
        loaded = load(path)
    nodes = find_nodes(loaded, pattern, None)

    def tensor(name: str) -> str:
        return f"{name} {list(loaded.tensors[name].shape)}" if name in loaded.tensors else name

    lines = []
    for node in nodes:
        rows = [("module", node.module)] if node.module else []
        rows += [("input", tensor(name)) for name in node.inputs] + [("output", y) for y in node.outputs]
        lines += [f"{node.name} ({node.op})", *table(rows)]
    if not nodes:
        names = [name for node in find_nodes(loaded, "*", None) for name in (node.module, node.name)]
        hint = did_you_mean([pattern.strip("*")], filter(None, names))
        lines = [f"No node's name or module matches the whole of {pattern!r}{hint}"]
    return Report({"file": str(path), "nodes": list(map(asdict, nodes))}, lines)


def _spec(spec: Spec) -> dict[str, object]:
    dtype = None if spec.dtype is None else "string" if spec.dtype == TEXT else spec.dtype.name
    return {"type": str(spec), "dtype": dtype, "shape": spec.shape}


def _weights(loaded: Loaded) -> dict[str, dict[str, int]]:
    """Every stored tensor, summed by type."""
    totals: dict[str, Counter[str]] = {}
    for x in sorted(loaded.tensors.values(), key=lambda x: -x.nbytes):
        dtype = "string" if x.dtype == TEXT else x.dtype.name
        totals.setdefault(dtype, Counter()).update(tensors=1, items=x.size, bytes=x.nbytes)
    return {dtype: dict(total) for dtype, total in totals.items()}


def _static(graph: Graph, stored: Stored, loaded: Loaded) -> dict[str, list[str]]:
    graph = rewrite_masking(graph, stored)
    facts = find_static(graph, stored.constants)
    readers = [node for node in facts.prelude.nodes if not set(content_inputs(node)).isdisjoint(graph.inputs)]
    by_value = {*facts.hosted, *(name for node in readers for name in content_inputs(node))}
    text = {name for name in graph.inputs if loaded.spec(name).dtype == TEXT}
    return {
        "inputs": [name for name in graph.inputs if name in by_value],
        "value_dependent_shapes": [n.label for n in graph.walk() if _has_computed_size(n, facts.origins)],
        "host_nodes": [n.label for n in graph.walk() if _makes_text(n) or not text.isdisjoint(n.inputs)],
    }


def _has_computed_size(node: Node, origins: Mapping[str, Origin]) -> bool:
    inputs = [(node.op.parameter(i).role, origins[name]) for i, name in enumerate(node.inputs) if name]
    computed = {role for role, origin in inputs if Origin.DATA in origin}
    if Role.STATIC in computed or node.pads or not node.op.bounded:
        return Role.STATIC in computed
    if body := node.subgraphs.get("body"):
        stacks = len(body.outputs) >= len(body.inputs)
        return stacks and Role.PREFER_STATIC in computed
    if any(parameter.role is Role.PREFER_STATIC for parameter in node.op.inputs):  # Range, Slice
        return Role.PREFER_STATIC in computed
    return any(origin.is_computed for _, origin in inputs)


def _makes_text(node: Node) -> bool:
    """Or anything else that only the host can hold."""
    labels = node.attributes.keys() & {"classlabels_strings", "values_strings"}
    return node.op.host or bool(labels and node.outputs[0])


def _lines(data: Mapping[str, Any]) -> list[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items())
    lines = [f"{data['file']}: {data['producer'] or 'unknown producer'}; opsets {opsets}"]
    for title in ("inputs", "outputs"):
        lines += ["", title.title(), *table([(name, spec["type"]) for name, spec in data[title].items()])]
        if title == "inputs" and data["optional_inputs"]:
            lines.append(f"  optional, with stored defaults: {listed(data['optional_inputs'], 4)}")
    lines += ["", "Weights" + ("" if data["parameters"] is None else f": {data['parameters']:,} parameters")]
    weights = [
        (dtype, f"{n['tensors']:,}", f"{n['items']:,}", decimal(n["bytes"]))
        for dtype, n in data["weights"].items()
    ]
    lines += table([("", "tensors", "items", "size"), *weights] if weights else [], figures_from=1)
    lines += ["", f"Operators: {sum(data['operators'].values()):,} nodes", *_counts(data["operators"])]
    lines += ["", "Unsupported" + ("" if data["unsupported"] else ": none"), *_counts(data["unsupported"])]
    if data["refusal"]:
        return [*lines, "", f"It cannot run: {data['refusal']}"]
    static = data["static"]
    rows = [
        ("inputs whose values set a shape or choose a branch:", [repr(name) for name in static["inputs"]]),
        ("shapes that depend on computed values:", static["value_dependent_shapes"]),
        ("on the host (text, maps, images):", static["host_nodes"]),
    ]
    found = [f"  {title} {_some(items)}" for title, items in rows if items]
    heading = "Must be static under jax.jit" + ("" if found else ": only the inputs' shapes")
    return [*lines, "", heading, *found]


def _counts(counts: Mapping[str, int]) -> list[str]:
    text = ", ".join(f"{kind}\0{count}" for kind, count in counts.items())
    lines = textwrap.wrap(text, max((width_of(sys.stdout) or 98) - 2, 1), break_long_words=False)
    return [f"  {line}".replace("\0", " ") for line in lines]


def _some(items: list[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
