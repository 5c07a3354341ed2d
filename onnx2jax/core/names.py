"""What to say when a caller names a tensor that is not there."""

import difflib
from collections.abc import Iterable, Sequence

from onnx2jax.core.graph import Graph
from onnx2jax.errors import InvalidInput, listed

_MOST_EXPLAINED = 3  # each takes a pass of difflib over all names


def tensors_of(graph: Graph) -> list[str]:
    """The inputs, the stored tensors that are read, and the results of the nodes at this level."""
    results = (name for node in graph.nodes for name in node.outputs if name)
    return list(dict.fromkeys((*graph.inputs, *graph.captures, *results)))


def unknown_tensors(option: str, names: list[str], graph: Graph, among: Iterable[str]) -> InvalidInput:
    """The error for `names`, which `option` (such as "outputs") got and which are not `among` its choices."""
    choices, tensors = list(among), set(tensors_of(graph))
    fault = "which it cannot take" if tensors.issuperset(names) else "but the main graph has no such tensor"
    if option.isidentifier():  # a keyword, and not a command's "--option"
        option += "="
    hints = (_explained(name, graph, choices) for name in names[:_MOST_EXPLAINED])
    return InvalidInput(f"{option} names {listed(names)}, {fault}.{''.join(hints)}")


def did_you_mean(names: Sequence[str], among: Iterable[str]) -> str:
    """A sentence to end a message with, from its full stop on; nothing if no name is near."""
    choices = list(among)
    near = [found for name in names[:_MOST_EXPLAINED] for found in _nearest(name, choices)]
    return f". Did you mean {listed(dict.fromkeys(near))}?" if near else ""


def _explained(name: str, graph: Graph, choices: list[str]) -> str:
    if not isinstance(name, str):
        return f" A name is a string, not {type(name).__name__}."
    for node in graph.nodes:
        outputs = [output for output in node.outputs if output and output != name]
        if node.name == name and outputs and name not in node.outputs:
            return f" {name!r} is a node, whose outputs are {listed(outputs)}."
        inner = [level for subgraph in node.subgraphs.values() for level in subgraph.levels()]
        if any(name in level.inputs or name in level.producers for level in inner):
            return f" {name!r} is inside a subgraph of {node.label}, whose outputs are {listed(outputs)}."
    near = _nearest(name, choices)
    return f" Nearest to {name!r}: {listed(near)}." if near else ""


def _nearest(name: str, choices: list[str], most: int = 3) -> list[str]:
    """Names that look alike, or failing that, the shortest that contain it."""
    text = str(name).casefold()
    by_folded = {choice.casefold(): choice for choice in choices}
    alike = difflib.get_close_matches(text, by_folded, most)
    containing = sorted((folded for folded in by_folded if text and text in folded), key=len)
    return [by_folded[folded] for folded in alike or containing[:most]]
