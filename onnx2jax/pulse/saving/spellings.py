"""What each operator call becomes in a saved step: one node as a rule, and here the exceptions."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Node, Value, normalise, spread
from onnx2jax.core.call import intercepted
from onnx2jax.core.dtypes import is_float, lowest
from onnx2jax.core.registry import BY_FUNCTION, keyed_by_function
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import Holds, Role, is_static, is_tracer
from onnx2jax.files.opsets import read_opsets
from onnx2jax.ops.control import branch, loop, scan
from onnx2jax.ops.math import activations, arithmetic, linalg
from onnx2jax.ops.microsoft.integer_products import matmul_integer_to_float, quantised_gemm
from onnx2jax.ops.nn import conv, recurrent
from onnx2jax.ops.quantised.conv import dequantised_conv
from onnx2jax.ops.quantised.quantisers import dequantize_linear
from onnx2jax.ops.tensor import indexing, shape, slicing
from onnx2jax.pulse.saving.marking import PORTABLE, Marker
from onnx2jax.pulse.saving.nodes import Function
from onnx2jax.runtime.program import Program

Outputs = Sequence[Value] | None

_SPELLINGS: dict[Function, Callable[["Speller", Call], Outputs]] = {}
_spelling = keyed_by_function(_SPELLINGS)

# These are translated like the glue around them, with which they often cancel.
_GLUE = {
    *(shape.identity, shape.reshape, shape.flatten, shape.squeeze, shape.unsqueeze, shape.transpose),
    *(shape.expand, shape.concat, shape.split_, slicing.slice_, arithmetic.where),
}
# Other operators may batch or differentiate a subgraph, which a marked call does not allow.
_CONTROL_FLOW = (branch.if_, loop.loop, scan.scan)
# ONNX Runtime raises at an index that is out of range, which a frame past a stream's limit may hold.
_INDEXED = {indexing.gather_elements, indexing.gather_nd, indexing.scatter_elements, indexing.scatter_nd}


class Speller:
    """Stands in for `Call.evaluate`. What it cannot spell is evaluated, and its primitives are translated."""

    def __init__(self, opsets: Mapping[str, int], program: Program) -> None:
        self._loaded, nodes = program.loaded, list(program.loaded.graph.walk())
        self.mark = Marker(opsets, read_opsets(program.loaded.skeleton.proto.opset_import))
        labels = Counter(node.label for node in nodes)
        self._nodes = {node.label: node for node in nodes if labels[node.label] == 1}
        self.in_file = {node.op.function for node in nodes}

    def __call__(self, call: Call) -> list[Value]:
        call = _portable(call)
        if any(map(callable, call.attributes.values())):  # its subgraphs make calls of their own
            with intercepted(self if call.op.function in _CONTROL_FLOW else _evaluated):
                return call.evaluate()
        outputs = None if _is_traced_through(call) else self._with_true_codes(call)
        return call.evaluate() if outputs is None else list(outputs)

    def _with_true_codes(self, call: Call) -> Outputs:
        """For the sake of gradients, quantised tensors travel as floats. The casts cancel between nodes."""
        args = list(call.args)
        for index, x in enumerate(args):
            is_codes = call.op.parameter(index).holds is Holds.CODES
            if is_codes and x is not None and x.dtype == np.float32 and _is_item_of_codes(call, index):
                if (dtype := self._code_type(call, index)) is None:
                    return None
                args[index] = untagged(x).astype(dtype)
        plain = replace(call, args=args, ctx=replace(call.ctx, carried=False, exact=False))
        if call.op.domain == MICROSOFT and (node := self._node_of(call)):
            # With no schema to say which outputs are optional, it keeps all that it had.
            plain = replace(plain, ctx=replace(plain.ctx, outputs=node.outputs))
        spelling = _SPELLINGS.get(call.op.function)
        outputs = (spelling and spelling(self, plain)) or self.mark(plain)
        if outputs and call.ctx.carried:
            return [jnp.asarray(untagged(outputs[0]), np.float32), *outputs[1:]]
        return outputs

    def _code_type(self, call: Call, index: int) -> np.dtype | None:
        if (zero := _zero_point(call, index)) is not None:
            return zero.dtype
        node = self._node_of(call)
        return None if node is None else self._loaded.spec(node.inputs[index]).dtype

    def _node_of(self, call: Call) -> Node | None:
        """The file's node behind a call, where its name tells."""
        node = self._nodes.get(call.ctx.label)
        return node if node and node.is_a(call.op.function) else None


def _portable(call: Call) -> Call:
    return replace(call, ctx=replace(call.ctx, settings=PORTABLE))


def _evaluated(call: Call) -> list[Value]:
    return _portable(call).evaluate()


def _is_traced_through(call: Call) -> bool:
    op, ctx = call.op, call.ctx
    is_padded = ctx.true_sizes or ctx.real_mask is not None
    if op.function in _GLUE or op.random or op.host or op.bounded or is_padded:
        return True
    if any(p.role is Role.SHAPED for p in op.inputs):
        return True
    if op.function in _INDEXED and not is_static(call.args[1]):
        return True
    is_known = not any(is_tracer(getattr(x, "array", x)) for x in call.args)
    return is_known and (op.foldable or call.must_fold)


def _is_item_of_codes(call: Call, index: int) -> bool:
    """A variadic input has each tensor followed by its scale and its zero point."""
    return index < len(call.op.inputs) or not (index - len(call.op.inputs)) % 3


def _zero_point(call: Call, index: int) -> Array | None:
    if index >= len(call.op.inputs):
        return call.args[index + 2]
    zeros = map(call.given, (f"{call.op.inputs[index].name}_zero", "zero_point"))
    return next((zero for zero in zeros if zero is not None), None)


def _other(like: Call, function: Function, *args: object, **attributes: object) -> Array:
    return untagged(Call(BY_FUNCTION[function], args, attributes, like.ctx)()[0])


@_spelling(recurrent.rnn, recurrent.gru, recurrent.lstm)
def _recurrent(speller: Speller, call: Call) -> Outputs:
    names = [name for name in ("initial_h", "initial_c") if call.op.takes(name)]
    x, active, states = untagged(call.args[0]), call.given("sequence_lens"), map(call.given, names)
    old = {name: untagged(h) for name, h in zip(names, states, strict=True) if h is not None}
    if call.get("layout"):  # ONNX Runtime has only the default
        y, *finals = call(x.swapaxes(0, 1), layout=0, **{name: h.swapaxes(0, 1) for name, h in old.items()})
        return [y.transpose(2, 0, 1, 3), *(h.swapaxes(0, 1) for h in finals)]
    call = call.replaced(hidden_size=call.given("r").shape[2])
    if active is None or active.dtype != bool:
        return speller.mark(call)
    # A stream gives a mask of frames. They are one run, which is moved to the front and counted.
    frames, batch = x.shape[:2]
    if frames == 1:
        (y, *finals), ran = call(sequence_lens=None), active[0]
    else:
        first, at = jnp.argmax(active.any(1)), np.arange(frames)
        count = active.sum(0, dtype=np.int32)
        lengths, ran = jnp.broadcast_to(jnp.maximum(count, 1), (batch,)), count > 0
        y, *finals = call(jnp.take(x, at + first, 0, mode="clip"), sequence_lens=lengths)
        y = jnp.take(y, at - first, 0, mode="clip")
    return [y, *(jnp.where(ran[:, None], h, old.get(name, 0)) for name, h in zip(names, finals, strict=True))]


@_spelling(conv.conv_transpose)
def _conv_transpose(speller: Speller, call: Call) -> Outputs:
    """A stream asks with negative `pads` for frames that no input reaches. They hold the bias."""
    pads = np.reshape(call.get("pads") or [], (2, -1)).astype(int)
    if not np.any(pads < 0):
        return None
    (y,), bias = call(b=None, pads=pads.clip(0).ravel().tolist()), call.given("b")
    y = jnp.pad(y, [(0, 0), (0, 0), *(-pads).clip(0).T.tolist()])
    return [y if bias is None else y + spread(untagged(bias), 1, y.ndim)]


@_spelling(indexing.gather)
def _gather(speller: Speller, call: Call) -> Outputs:
    """An index that is out of range gives NaN, as in `step`, where ONNX Runtime would raise."""
    x, indices = map(untagged, call.args)
    if is_static(indices) or not x.size:
        return None
    axis = normalise(call.get("axis"), x.ndim)
    within = jax.lax.clamp(
        *(jnp.asarray(n, indices.dtype) for n in (-x.shape[axis], indices, x.shape[axis] - 1))
    )
    if not (outputs := speller.mark(call.replaced(x, within))):
        return None
    inside = (within == indices).reshape(*indices.shape, *[1] * (x.ndim - axis - 1))
    fill = np.nan if is_float(x.dtype) else lowest(x.dtype)
    return [jnp.where(inside, jnp.asarray(outputs[0]), jnp.asarray(fill, x.dtype))]


@_spelling(activations.softmax_before_opset_13, activations.log_softmax_before_opset_13)
def _old_softmax(speller: Speller, call: Call) -> Outputs:
    x, is_plain = untagged(call.args[0]), call.op.function is activations.softmax_before_opset_13
    rows = x.reshape(*x.shape[: normalise(call.get("axis"), x.ndim)], -1)
    return [_other(call, activations.softmax if is_plain else activations.log_softmax, rows).reshape(x.shape)]


def _dequantised(call: Call, name: str, axis: int = 0) -> Array:
    codes, *parameters = (call.given(name + suffix) for suffix in ("", "_scale", "_zero"))
    flat = (x if x is None or math.prod(x.shape) > 1 else untagged(x).reshape(()) for x in parameters)
    return _other(call, dequantize_linear, codes, *flat, axis=axis)


@_spelling(dequantised_conv, matmul_integer_to_float, quantised_gemm)
def _between_dequantisers(speller: Speller, call: Call) -> Outputs:
    """A product that a pass has fused goes back to the file's own nodes."""
    if call.op.function in speller.in_file:
        return None
    function: Function
    if call.op.function is dequantised_conv:
        function, operands = conv.conv, [_dequantised(call, "x"), _dequantised(call, "w"), call.given("b")]
    else:
        function = linalg.gemm if call.op.function is quantised_gemm else linalg.matmul
        operands = [_dequantised(call, "a"), _dequantised(call, "b", 0 if call.get("transB") else 1)]
    return [_other(call, function, *operands, **call.attributes)]
