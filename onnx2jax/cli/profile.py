"""`onnx2jax bench --profile`: the costliest nodes, beside ONNX Runtime's time for the same work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from onnx2jax.cli.matching import Groups, Work
from onnx2jax.cli.terminal import Report, span, table
from onnx2jax.cli.timings import Seconds
from onnx2jax.core import Graph, Node

Timed = tuple[list[Work], Seconds]
_LISTED = 20
_LONGEST_OPERATORS = 22  # characters


@dataclass
class _Cost:
    """Of one run. `nodes` and `operators` are the file's, and `name` and `op` its costliest part's."""

    name: str
    op: str
    nodes: list[str]
    operators: list[str]
    onnx2jax_s: float
    onnxruntime_s: float | None


def profile_report(graph: Graph, ours: Timed, theirs: Timed | None) -> Report:
    """`graph` has the file's nodes."""
    costs = _by_node(graph, ours, theirs)
    by_operator: dict[str, list[_Cost]] = {}
    for cost in costs:
        by_operator.setdefault(cost.op, []).append(cost)
    operators = _costliest_first([_sum(op, same) for op, same in by_operator.items()])
    total = _sum("all", costs)
    listed = [(cost.name or "(no node)", _operators(cost), cost) for cost in costs[:_LISTED]]
    if rest := costs[_LISTED:]:
        listed.append((f"{len(rest)} more", "", _sum("", rest)))
    counted = [(cost.op or "(no node)", str(len(cost.nodes)), cost) for cost in operators]
    lines = [
        "",
        "The costliest nodes, as each runtime's profiler times them. Nodes that run as one share a row."
        + (" ORT is ONNX Runtime, and the ratio is onnx2jax's time over its time." if theirs else ""),
        *_table(("node", "operators (nodes)"), listed, total),
        "",
        "By the costliest operator of each row:",
        *_table(("operator", "nodes"), [*counted, ("all", str(len(total.nodes)), total)], total),
    ]
    totals = [{"op": x.op, "nodes": len(x.nodes), **_times(x)} for x in operators]
    return Report({"nodes": list(map(asdict, costs)), "operators": totals, **_times(total)}, lines)


def _by_node(graph: Graph, ours: Timed, theirs: Timed | None) -> list[_Cost]:
    groups, sides = Groups(graph), [ours, theirs] if theirs else [ours]
    matches = [groups.match(works) for works, _ in sides]
    seconds: dict[Node | None, list[float]] = {}
    leaders: dict[Node | None, tuple[float, Work]] = {}  # our costliest part of each group
    for side, ((works, timed), match) in enumerate(zip(sides, matches, strict=True)):
        named = {work.name: work for work in reversed(works)}
        for name, time in timed.items():
            group = groups.group_of(match[name]) if name in match else None
            seconds.setdefault(group, [0.0, 0.0])[side] += time
            if group and side == 0 and (group not in leaders or time > leaders[group][0]):
                leaders[group] = time, named[name]
    members, costs = groups.members(), []
    for group, (own, other) in seconds.items():
        nodes = members[group] if group else []
        name, op = (group.name, group.op.name) if group else ("", "")
        if group in leaders:
            _, leader = leaders[group]
            name, op = leader.name, leader.op
        names, operators = [node.name for node in nodes], [node.op.name for node in nodes]
        costs.append(_Cost(name, op, names, operators, own, other if theirs else None))
    return _costliest_first(costs)


def _costliest_first(costs: list[_Cost]) -> list[_Cost]:
    return sorted(costs, key=lambda cost: -max(cost.onnx2jax_s, cost.onnxruntime_s or 0))


def _sum(op: str, costs: Sequence[_Cost]) -> _Cost:
    theirs = [cost.onnxruntime_s for cost in costs if cost.onnxruntime_s is not None]
    nodes = [name for cost in costs for name in cost.nodes]
    return _Cost("", op, nodes, [], sum(cost.onnx2jax_s for cost in costs), sum(theirs) if theirs else None)


def _times(cost: _Cost) -> dict[str, float | None]:
    return {"onnx2jax_s": cost.onnx2jax_s, "onnxruntime_s": cost.onnxruntime_s}


def _operators(cost: _Cost) -> str:
    counts = Counter(cost.operators)
    names = sorted(counts, key=lambda op: op != cost.op)
    parts = [f"{counts[op]} {op}" if counts[op] > 1 else op for op in names]
    if cost.op not in counts or (len(parts) > 1 and len(", ".join(parts)) > _LONGEST_OPERATORS):
        return f"{cost.op} ({len(cost.nodes)})" if cost.nodes else ""
    return ", ".join(parts)


def _table(titles: tuple[str, str], rows: Sequence[tuple[str, str, _Cost]], total: _Cost) -> list[str]:
    cells = [(*titles, "onnx2jax", "share", "ORT", "ratio")]
    for first, second, cost in rows:
        ours, theirs = cost.onnx2jax_s, cost.onnxruntime_s
        times = span(ours), f"{ours / (total.onnx2jax_s or 1):.0%}", span(theirs or 0)
        cells.append((first, second, *times, f"{ours / theirs:.2f}" if theirs else ""))
    return table([row[:4] if total.onnxruntime_s is None else row for row in cells], figures_from=2)
