"""A small model of each registered operator, with inputs that fit it."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.ops.derivative_cases import WRITTEN


def qualified(domain, name):
    return f"{domain}.{name}" if domain else name


@functools.cache
def examples():
    """By operator, the written cases that end in it, and then the node suite's, smallest first."""
    with warnings.catch_warnings(action="ignore"):
        suite = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    standard = [
        (
            case.model,
            dict(zip((value.name for value in case.model.graph.input), case.data_sets[0][0], strict=False)),
        )
        for case in suite
        if len(case.model.graph.node) == 1
        and all(isinstance(x, np.ndarray | np.generic) for x in case.data_sets[0][0])
    ]
    standard.sort(key=lambda case: (-len(case[1]), sum(x.size for x in case[1].values())))
    found = {}
    for proto, feeds in (*WRITTEN, *standard):
        last = proto.graph.node[-1]
        found.setdefault(qualified(last.domain, last.op_type), []).append((proto, feeds))
    return found


def with_inputs_for_all(proto, feeds):
    """The model with its initializers as inputs too, none of them declared; and all their values."""
    feeds = feeds | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for field in ("initializer", "input"):
        proto.graph.ClearField(field)
    proto.graph.input.extend(map(onnx.helper.make_empty_tensor_value_info, feeds))
    return proto, {name: np.asarray(x) for name, x in feeds.items()}
