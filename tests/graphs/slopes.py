"""Derivatives by finite differences of ONNX Runtime, with an error bar for each item.

The differences are taken on a twin of the graph in which every discrete result, such as a mask, an index or
a Floor, keeps the value that it has at the starting point. So a step crosses no jump, and no shape changes.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from tests.graphs.case import Tensor
from tests.graphs.oracle import intermediates, session, typical_size

_STEP = 2**-7  # of each item's own size
_LARGEST_ERROR = 0.01  # of an output's typical size


@dataclass(frozen=True)
class Slope:
    """The derivative of one output along one direction."""

    value: np.ndarray
    error: np.ndarray
    judged: np.ndarray


def slopes(case, feed, directions, expected):
    """For each input or weight in `directions`, the `Slope` of each float output along its direction."""
    twin, start = _frozen_twin(case, feed, list(directions))
    runner = session(twin.model())

    def run(name, step):
        moved = np.asarray(start[name] + step * directions[name], start[name].dtype)
        return runner.run(None, start | {name: moved})

    found = {}
    for name in directions:
        runs = [run(name, _STEP * multiple) for multiple in (-1, -0.5, 0, 0.5, 1)]
        found[name] = {
            output: _slope([results[index] for results in runs], expected[output])
            for index, output in enumerate(case.outputs)
            if case.tensors[output].is_float
        }
    return found


def _slope(points, expected):
    shape = expected.value.shape
    if any(point.shape != shape for point in points):  # a loop took another number of trips
        return Slope(np.zeros(shape), np.full(shape, np.inf), np.zeros(shape, bool))
    far_left, left, centre, right, far_right = (point.astype(np.float64) for point in points)
    with np.errstate(invalid="ignore"):
        near, far = (right - left) / _STEP, (far_right - far_left) / (2 * _STEP)
        # On a smooth curve, the second difference is four times as large for twice the step.
        kink = (4 * (right + left - 2 * centre) - (far_right + far_left - 2 * centre)) / _STEP
        # Even where no operator rounds, the moved input is rounded.
        rounding = expected.noise + np.finfo(expected.value.dtype).eps * np.abs(centre)
        error = np.abs(near - far) + np.abs(kink) + rounding / _STEP
        judged = expected.judged & (error <= _LARGEST_ERROR * typical_size(expected.value))
    return Slope(np.where(judged, near, 0), error, judged)


def _frozen_twin(case, feed, moving):
    """The twin, and its inputs at the starting point. The weights in `moving` are among them."""
    values = case.stored | feed | intermediates(case, feed)
    nodes = []
    for node in case.nodes:
        result = case.tensors[node.output[0]]
        if result.name in case.stand_ins:
            nodes += case.stand_ins[result.name]
        elif not result.is_float or node.op_type in ("Floor", "Ceil"):
            nodes.append(helper.make_node("Identity", [f"{result.name}_anchor"], [result.name]))
        else:
            nodes.append(node)
    start = {f"{name}_anchor": x for name, x in values.items()}
    start |= feed | {name: values[name] for name in moving}
    declared = {name: Tensor(name, x.dtype, x.shape) for name, x in start.items()}
    stored = {name: x for name, x in case.stored.items() if name not in moving}
    twin = replace(case, nodes=nodes, inputs=list(start), stored=stored, tensors=case.tensors | declared)
    return twin, start
