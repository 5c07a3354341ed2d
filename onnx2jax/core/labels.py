"""How an operator says where it puts each axis: the values of `axes=`.

An axis is *kept* if slicing the inputs along it slices the outputs alike. That is all that streams, padding
and layout need to know of most operators.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax.core.axes import normalise, normalise_all
from onnx2jax.core.call import Call
from onnx2jax.core.values import rank_of

Labels = Sequence[Hashable]

# The reasons for keeping no axis that several operators share.
FROM_SIZES = "its result follows from sizes, and not from the items of a tensor"
RESHAPES = "where an axis goes depends on the sizes of the others"
SIZED_BY_VALUES = "the size of its result depends on values"
NO_TENSORS = "it works on sequences, maps or optional values"
RUNS_A_GRAPH = "what it does is up to its subgraph"
ON_THE_HOST = "it works on text or images, on the host"
DRAWS = "each of its draws depends on the shape of the whole tensor"


@dataclass(frozen=True)
class Axes:
    """A label for each leading axis of the leading inputs and of the outputs, as in an einsum.

    The operator works across an axis whose label is `mixed` or missing from an output. Nothing is known of
    an axis labelled None. The last of `outputs` stands for any further ones. Along a `strict` label, one item
    does not broadcast.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    mixed: Collection[Hashable] = ()
    strict: Collection[Hashable] = ()

    def of_input(self, index: int, axis: int) -> Hashable:
        labels = self.inputs[index] if index < len(self.inputs) else ()
        return labels[axis] if axis < len(labels) else None

    def of_output(self, index: int) -> list[Hashable]:
        return list(self.outputs[min(index, len(self.outputs) - 1)])

    def keeps(self, label: Hashable) -> bool:
        return label is not None and label not in self.mixed and all(label in own for own in self.outputs)


Labelling = Callable[[Call], Axes | None]


def axes_of(call: Call) -> Axes | None:
    """None if this use of the operator keeps no axis."""
    if call.op.elementwise:
        if any(np.size(call.attributes.get(parameter.name, 0)) > 1 for parameter in call.op.inputs):
            return None  # an attribute in place of an input broadcasts too, and no rule would see it
        ranks = [rank_of(x) * call.op.broadcasts(index) for index, x in enumerate(call.args)]
        return Axes([range(max(ranks) - rank, max(ranks)) for rank in ranks], [range(max(ranks))])
    return None if isinstance(call.op.axes, str) else call.op.axes(call)


def labelled(call: Call, **labels: Labels) -> list[Labels]:
    """The inputs' labels, given by parameter. One of a lower rank gets the last labels, as it broadcasts."""
    given = (labels.get(call.op.parameter(index).name, ()) for index in range(len(call.args)))
    return [own[max(len(own) - rank_of(x), 0) :] for own, x in zip(given, call.args, strict=True)]


def working_across(call: Call, mixed: Iterable[int], *others: str) -> Axes | None:
    """The result has the axes of the first input, against which the `others` broadcast."""
    labels = range(rank_of(call.args[0]))
    if any(call.rank(name) > len(labels) for name in others):
        return None
    inputs = labelled(call, **dict.fromkeys((call.op.parameter(0).name, *others), labels))
    return Axes(inputs, [labels], {normalise(axis, len(labels)) for axis in mixed})


def across(*mixed: int, others: Sequence[str] = ()) -> Labelling:
    """For an operator that always works across the same axes, or across none."""
    return lambda call: working_across(call, mixed, *others)


def from_axis_on(*others: str) -> Labelling:
    """For an operator that works across its `axis` and all after it."""

    def axes(call: Call) -> Axes | None:
        rank = rank_of(call.args[0])
        return working_across(call, range(normalise(call.get("axis"), rank), rank), *others)

    return axes


def leading(count: int, *others: str) -> Labelling:
    """It keeps the first `count` axes of its first input, and the `others` start with the same ones."""

    def axes(call: Call) -> Axes:
        names = (call.op.parameter(0).name, *others)
        return Axes(labelled(call, **dict.fromkeys(names, range(count))), [range(count)])

    return axes


def by_row(call: Call) -> Axes | None:
    """For an operator on a batch of feature vectors. A vector alone is one example."""
    return leading(1)(call) if rank_of(call.args[0]) > 1 else None


@dataclass(frozen=True)
class Along:
    """For an operator that works along the axes that a parameter names, wherever they lie.

    With `reduces`, the result lacks these axes, or has one item on each if `keepdims` is set.
    """

    parameter: str = "axis"
    others: tuple[str, ...] = ()
    reduces: bool = False

    def chosen(self, call: Call) -> set[int]:
        given, rank = call.get(self.parameter), rank_of(call.args[0])
        if isinstance(given, int):
            return {normalise(given, rank)}
        every = () if call.get("noop_with_empty_axes") else range(rank)
        return {normalise(axis, rank) for axis in given or every}

    def __call__(self, call: Call) -> Axes | None:
        axes = working_across(call, self.chosen(call), *self.others)
        if axes is None or not self.reduces:
            return axes
        kept = [None if label in axes.mixed else label for label in axes.outputs[0]]
        return replace(axes, outputs=[kept if call.get("keepdims") else [n for n in kept if n is not None]])


def product_axes(*like_result: str, by_row: Sequence[str] = ()) -> Callable[[Call], Axes]:
    """For `a @ b`. Further inputs broadcast against the result; of those `by_row`, a vector is a column."""

    def axes(call: Call) -> Axes:
        left, right = call.rank("a"), call.rank("b")
        batch = range(max(left, right, 2) - 2)
        rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
        a, b = [*batch, *rows, "inner"], [*batch, "inner", *columns]
        for name, labels in (("A", a), ("B", b)):
            if call.get(f"trans{name}") and call.rank(name.lower()) > 1:
                labels[-2:] = labels[-1], labels[-2]
            if call.get(f"transBatch{name}") and call.rank(name.lower()) > 2:
                labels.insert(len(labels) - call.rank(name.lower()), labels.pop(-2))
        result = [*batch, *rows, *columns]
        others = {name: rows if call.rank(name) == 1 else result for name in by_row}
        return Axes(
            labelled(call, a=a, b=b, **dict.fromkeys(like_result, result), **others),
            [result],
            strict=["inner"],
        )

    return axes


def new_axes(call: Call, added: Sequence[int]) -> Axes:
    """For an operator whose result has its first input's axes, and new ones at these places."""
    labels = range(rank_of(call.args[0]) + len(added))
    places = normalise_all(added, len(labels))
    return Axes([[label for label in labels if label not in places]], [labels])
