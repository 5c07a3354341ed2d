"""While a step is traced for saving, each operator call becomes one primitive, and later one node."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
import onnx
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.typing import DTypeLike

from onnx2jax.core import MICROSOFT, ML, Array, Call, Operator, Settings
from onnx2jax.core.call import intercepted
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.registry import BY_FUNCTION, find, is_custom
from onnx2jax.core.schemas import schema_of
from onnx2jax.core.tagged import Tagged, untagged
from onnx2jax.core.values import Role, is_static, is_text, is_tracer, traced
from onnx2jax.pulse.saving.nodes import Function, Type, frozen
from onnx2jax.runtime.interpreter import onnx_semantics

PORTABLE = Settings(platform="any")
"""No platform's variants, and the precision of the file's own types."""


@dataclass(frozen=True, eq=False)
class MarkedCall:
    """A node. `inputs` has the static inputs, and None for the others. Those at `places` are traced."""

    op: Operator
    inputs: Sequence[np.ndarray | None]
    places: Sequence[int]
    attributes: Mapping[str, object]
    types: Sequence[Type]
    names: Sequence[str] = ()
    run: Callable[..., list[Array]] | None = None


def _run(*operands: Array, node: MarkedCall) -> list[Array]:
    assert node.run is not None
    return node.run(*operands)


node_p = Primitive("onnx_node")
node_p.multiple_results = True
node_p.def_impl(_run)
node_p.def_abstract_eval(lambda *_, node: [jax.core.ShapedArray(*own) for own in node.types])
mlir.register_lowering(node_p, mlir.lower_fun(_run))


def written(
    function: Function, shape: Sequence[int], dtype: DTypeLike, /, *inputs: Array, **attributes: object
) -> jax.Array:
    """One node with one result, in a trace that is translated and never run."""
    count, types = len(inputs), [(tuple(shape), np.dtype(dtype))]
    node = MarkedCall(BY_FUNCTION[function], [None] * count, range(count), attributes, types)
    return node_p.bind(*inputs, node=node)[0]


class Marker:
    """`opsets` has each domain's version in the file to be written, and `original` those of the model."""

    def __init__(self, opsets: Mapping[str, int], original: Mapping[str, int]) -> None:
        self.opsets, self._original = opsets, original
        self._types: dict[Hashable, list[Type | None] | None] = {}

    def __call__(self, call: Call) -> list[Array | None] | None:
        """The outputs of the call as one node, or None if the file has no spelling for it."""
        op = self._operator(call.op)
        if op is None or not all(x is None or _is_plain(x) for x in call.args):
            return None
        call = replace(call, args=[untagged(x) if isinstance(x, Tagged) else x for x in call.args])
        schema = schema_of(op.name, op.domain, self.opsets[op.domain])
        if (spelled := _spelled(call, schema)) is None:
            return None
        inputs, attributes = spelled
        places = [index for index, x in enumerate(inputs) if isinstance(x, jax.Array)]
        operands = [call.args[index] for index in places]
        static = [None if isinstance(x, jax.Array) else x for x in inputs]
        call = replace(call, args=[None if i in places else x for i, x in enumerate(call.args)])

        def run(*given: Array) -> list[object]:
            placed = dict(zip(places, given, strict=True))
            with intercepted(None), onnx_semantics(PORTABLE):
                outputs = replace(call, args=[placed.get(i, x) for i, x in enumerate(call.args)])()
            return [untagged(y) if _is_plain(y) else y for y in outputs]

        wanted = tuple(map(bool, call.ctx.outputs))
        key = op, frozen(static), frozen(attributes), wanted, *((x.shape, x.dtype) for x in operands)
        if key not in self._types:
            self._types[key] = _types_of(run, operands)
        if (types := self._types[key]) is None:
            return None
        filled = [own or ((), np.dtype(bool)) for own in types]

        def run_filled(*given: Array) -> list[Array]:
            return [traced(np.array(False) if y is None else y) for y in run(*given)]

        node = MarkedCall(op, static, places, attributes, filled, call.ctx.outputs, run_filled)
        return [own and y for own, y in zip(types, node_p.bind(*operands, node=node), strict=True)]

    def _operator(self, op: Operator) -> Operator | None:
        """The operator under a name that has its meaning at our opset."""
        if is_custom(op) or op.function not in BY_FUNCTION:
            return None
        for own in (op, BY_FUNCTION[op.function]):
            if own.domain not in ("", ML, MICROSOFT):
                continue
            version = self.opsets[own.domain]
            schema, current = schema_of(own.name, own.domain, version), find(own.name, own.domain, version)
            stated = schema_of(own.name, own.domain, self._original.get(own.domain, version))
            is_newer = stated and stated.since_version > version
            exists = own.domain == MICROSOFT or (schema and not schema.deprecated and not is_newer)
            if exists and current and current.function is op.function:
                return own
        return None


def _is_plain(x: object) -> bool:
    """A tensor of numbers with a fixed shape, or a static input in its Python form."""
    kinds = np.ndarray | jax.Array | Tagged | list | int | float
    return isinstance(x, kinds) and not isinstance(x, PaddedTensor) and not is_text(x)


def _types_of(run: Callable[..., list[object]], operands: Sequence[Array]) -> list[Type | None] | None:
    outputs = list[object]()
    jax.eval_shape(lambda *given: outputs.extend(run(*given)), *operands)
    tensors = [y for y in outputs if y is None or isinstance(y, np.ndarray | jax.Array)]
    if len(tensors) < len(outputs):
        return None
    return [None if y is None else (y.shape, y.dtype) for y in tensors]


def _spelled(
    call: Call, schema: onnx.defs.OpSchema | None
) -> tuple[list[Array | None], dict[str, object]] | None:
    """The node's inputs and attributes. What was an attribute in an old opset may be an input now."""
    op, inputs, attributes = call.op, list[Array | None](), dict[str, object]()
    named = dict(call.attributes)
    for index, x in enumerate(call.args):
        parameter, is_literal = op.parameter(index), isinstance(x, list | int | float)
        if (index >= schema.max_input) if schema else is_literal:
            if is_tracer(x):
                return None
            named[parameter.name], x = x.tolist() if is_static(x) else x, None
        elif is_literal:
            is_real = any(isinstance(item, float) for item in (x if isinstance(x, list) else [x]))
            x = np.array(x, np.float32 if is_real else np.int64)
            x = x.ravel() if parameter.name == op.sized_by else x
        elif x is not None and parameter.role is Role.STATIC and not is_static(x):
            return None
        inputs.append(x)
    while inputs and inputs[-1] is None:
        inputs.pop()
    for name, value in named.items():
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        if isinstance(value, np.dtype):  # the loader's note of an input's type, and no attribute
            continue
        if schema is None or name in schema.attributes:
            attributes[name] = list(value) if isinstance(value, tuple | range) else value
        elif frozen(value) != frozen(op.defaults.get(name)):
            return None
    return (inputs, attributes) if schema is None or _conform(inputs, schema) else None


def _conform(inputs: list[Array | None], schema: onnx.defs.OpSchema) -> bool:
    """Whether the schema takes these types. A static input is given the type that it must have."""
    shared: dict[str, np.dtype] = {}
    for index, x in enumerate(inputs):
        if x is None:
            continue
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        dtype = shared.setdefault(formal.type_str, x.dtype) if formal.is_homogeneous else x.dtype
        if formal.types == {"tensor(int64)"}:
            dtype = np.dtype(np.int64)
        if dtype != x.dtype:
            if not is_static(x):
                return False
            with np.errstate(over="ignore"):
                inputs[index] = x.astype(dtype)
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        if f"tensor({kind})" not in formal.types:
            return False
    return len(inputs) >= schema.min_input
