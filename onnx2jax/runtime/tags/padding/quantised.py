"""Rules for operators on codes, among which the zero point stands for zero."""

from dataclasses import replace

from onnx2jax.core import Call, Value, normalise_all
from onnx2jax.core.padded import PaddedTensor, filled, sized, with_padding
from onnx2jax.core.sizes import product
from onnx2jax.ops.microsoft import integer_products, qlinear
from onnx2jax.ops.quantised import matmul
from onnx2jax.runtime.tags.padding import generic, shapes
from onnx2jax.runtime.tags.padding.base import NoRule, code_of_zero, knowing, rule, run_padded, with_real_mask


@rule(
    matmul.matmul_integer,
    matmul.qlinear_matmul,
    integer_products.matmul_integer_to_float,
    integer_products.quantised_gemm,
)
def _product(call: Call) -> list[Value]:
    """Where the left factor stands for zero, the codes of the right one do not matter."""
    return generic.follow(call, code_of_zero(call, "a_zero"))


@rule(qlinear.qlinear_reduce_mean, qlinear.qlinear_global_average_pool)
def _mean(call: Call) -> list[Value]:
    x = call.args[0]
    spatial = range(1, x.ndim - 1) if call.get("channels_last") else range(2, x.ndim)
    axes = normalise_all(spatial if call.get("axes") is None else call.get("axes"), x.ndim)
    call = knowing(call, {"count": product(x.shape[axis] for axis in axes)})
    (y,) = run_padded(call, filled(x, code_of_zero(call, "x_zero")))
    keeps_rank = y.ndim == x.ndim
    sizes = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keeps_rank or axis not in axes]
    return [sized(y, sizes)]


@rule(qlinear.qlinear_softmax)
def _softmax(call: Call) -> list[Value]:
    x = call.args[0]
    if not isinstance(x, PaddedTensor):
        raise NoRule
    return [sized(run_padded(with_real_mask(call, x), x.array)[0], x.shape)]


@rule(qlinear.qlinear_concat)
def _concat(call: Call) -> list[Value]:
    """Each input gets the codes of the result by itself."""
    parts = []
    for first in range(2, len(call.args), 3):
        x, *coding = call.args[first : first + 3]
        (y,) = run_padded(replace(call, args=[*call.args[:2], with_padding(x), *coding]))
        parts.append(sized(y, x.shape))
    return [shapes.joined_along(call, parts, call.get("axis"))]
