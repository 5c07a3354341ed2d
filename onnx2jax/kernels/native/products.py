"""Native products of float, bfloat16, 8-bit and low-bit matrices."""

import math
import re
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_static
from onnx2jax.kernels import integer, products
from onnx2jax.kernels.finishing import Activation
from onnx2jax.kernels.native.layers import FusedLayer, Layer, Panels, WeightOrder, Weights, curve_of
from onnx2jax.kernels.native.primitive import Form, Shape, are_plain, in_use
from onnx2jax.kernels.variants import NATIVE

_FEWEST_COLUMNS = 4  # fewer would leave most of each vector idle


def is_worth_packing(w: Array) -> bool:
    """Only what is packed ahead of time is. The kernels read float32 as it lies too."""
    if not is_static(w) or not w.size or w.shape[-1] < _FEWEST_COLUMNS:
        return False
    return w.dtype == np.float32 or (w.dtype == jnp.bfloat16 and in_use().multiplies_bfloat16)


@products.laid_out.variant(NATIVE)
def _in_panels(ctx: Context, w: Array) -> Tensor:
    return Panels.of(w) if w.ndim == 2 and is_worth_packing(w) else w


def can_multiply(x: Array, w: Tensor) -> bool:
    if x.dtype != np.float32 and not is_half(x.dtype):
        return False
    if isinstance(w, Panels) and w.dtype == jnp.bfloat16:
        return in_use().multiplies_bfloat16 and w.array.shape[-1] == 2  # not if it was cast after packing
    return w.dtype == np.float32 and not (isinstance(w, Panels) and w.array.shape[-1] > 1)


def in_words(x: Array, w: Weights) -> Array:
    """The input as a kernel multiplies it by these weights."""
    if w.dtype == jnp.bfloat16:
        x = x.astype(w.dtype)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (4 // x.dtype.itemsize))])


@dataclass(frozen=True)
class MatrixProduct(FusedLayer):
    """`a @ b`, where `b` is one matrix or has the batch axes of `a`. Either may be stored transposed."""

    a_transposed: bool = False
    b_transposed: bool = False

    def by_row(self, operands: Layer) -> tuple[int, ...]:
        a, b = operands[:2]
        if b.ndim > 2:
            return 0, 1, 3
        starts_with_rows = a.ndim > 1 and not self.a_transposed
        return (0, 3) if starts_with_rows else ()

    def result(self, operands: Layer) -> tuple[Shape, DTypeLike]:
        a, b = operands[:2]
        rows = (*a.shape[:-2], a.shape[-1]) if self.a_transposed else a.shape[:-1]
        return (*rows, b.shape[-1 - self.b_transposed]), np.float32

    def sums(self, a: Array, b: Weights) -> Array:
        b = untagged(b)
        return products.dense(self.ctx, a.mT if self.a_transposed else a, b.mT if self.b_transposed else b)

    def native(self, operands: Layer) -> Array:
        a, b, bias, residual = operands
        shape, _ = self.result(operands)
        if isinstance(b, Panels):
            a, weights = in_words(a, b), b.array
            layout = WeightOrder.TURNED_PANELS if self.b_transposed else WeightOrder.IN_PANELS
        else:
            weights = _as_batch(b, b)
            layout = WeightOrder.BY_COLUMNS if self.b_transposed else WeightOrder.BY_ROWS
        settings = {"transposed": self.a_transposed, "layout": layout, **curve_of(self.activation)}
        return self.call("product", shape, _as_batch(a, b), weights, bias, residual, **settings)

    def transposed(self, cotangent: Array, operands: Layer, index: int) -> Array | None:
        a, b = operands[:2]
        if b.dtype != np.float32 or (index == 1 and isinstance(b, Panels)):
            return None

        def times(left: Array, turns_left: bool, right: Weights, turns_right: bool) -> Array:
            return MatrixProduct(self.settings, turns_left, turns_right, library=self.library).bare(
                left, right
            )

        if index == 0 and self.a_transposed:
            return times(untagged(b), self.b_transposed, cotangent, True)
        if index == 0:
            return times(cotangent, False, b, not self.b_transposed)
        if b.ndim == 2:
            a, cotangent = (x.reshape(-1, x.shape[-1]) for x in (a, cotangent))
        if self.b_transposed:
            return times(cotangent, True, a, self.a_transposed)
        return times(a, not self.a_transposed, cotangent, False)


def _as_batch(x: Array, like: Weights) -> Array:
    """With as many matrices as `like` has."""
    return x.reshape(math.prod(like.shape[:-2]), -1, x.shape[-1])


def _is_dense(a: Array, b: Tensor, *_: object, **__: object) -> bool:
    fits = b.ndim == 2 or (a.ndim > 2 and a.shape[:-2] == b.shape[:-2])
    if not (fits and a.ndim and are_plain(a, b) and can_multiply(a, b)):
        return False
    return a.shape[-1] == b.shape[-2] and b.shape[-1] >= _FEWEST_COLUMNS


@products.dense.variant(NATIVE, when=_is_dense)
def _dense(
    ctx: Context,
    a: Array,
    b: Tensor,
    bias: Array | None = None,
    activation: Activation | None = None,
    residual: Array | None = None,
) -> Array:
    b = b if isinstance(b, Panels) else untagged(b)
    return MatrixProduct(ctx.settings).fused(a, b, bias, activation, residual)


def _is_batched_product(equation: str, *operands: Array) -> bool:
    """Whether it has two factors, and each label stands once in two or all three of its terms."""
    terms = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]*)", equation)
    if terms is None or not are_plain(*operands) or any(x.dtype != np.float32 for x in operands):
        return False
    left, right, result = terms.groups()
    if [len(left), len(right)] != [x.ndim for x in operands]:
        return False
    sizes = {
        pair
        for term, x in zip((left, right), operands, strict=True)
        for pair in zip(term, x.shape, strict=True)
    }
    are_simple = all(len(set(term)) == len(term) for term in terms.groups())
    are_paired = all(equation.count(label) > 1 for label in left + right + result)
    return are_simple and are_paired and len(sizes) == len({*left, *right})


@products.einsum.variant(NATIVE, when=_is_batched_product)
def _as_batched_product(ctx: Context, equation: str, *operands: Array) -> Array:
    (a, b), (left, right, result) = operands, re.split(",|->", equation)
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [label for label in result if label in left and label in right]
    rows, columns = (
        [label for label in own if label not in other] for own, other in ((left, right), (right, left))
    )
    inner = [label for label in left if label not in result]

    def grouped(x: Array, term: str, *groups: list[str]) -> Array:
        ordered = x.transpose([term.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(sizes[label] for label in group) for group in groups])

    y = products.dense(ctx, grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns))
    labels = [*batch, *rows, *columns]
    return y.reshape([sizes[label] for label in labels]).transpose([labels.index(label) for label in result])


@integer.laid_out_codes.variant(NATIVE)
def _codes_in_panels(ctx: Context, codes: Array) -> Tensor:
    is_matrix = is_static(codes) and codes.ndim == 2 and codes.size
    return Panels.of(codes) if is_matrix and in_use().multiplies_int16 else codes


@dataclass(frozen=True)
class SpanWithZero(Form[tuple[Array]]):
    """XLA would make two passes, and hand each to another thread."""

    def by_row(self, operands: tuple[Array]) -> tuple[int, ...]:
        return ()

    def result(self, operands: tuple[Array]) -> tuple[Shape, DTypeLike]:
        return (2,), np.float32

    def portable(self, operands: tuple[Array]) -> Array:
        return integer.span_with_zero(self.ctx, *operands)

    def native(self, operands: tuple[Array]) -> Array:
        return self.call("span", (2,), *operands)


@integer.span_with_zero.variant(NATIVE, when=lambda x: x.dtype == np.float32 and are_plain(x))
def _in_one_pass(ctx: Context, x: Array) -> Array:
    return SpanWithZero(ctx.settings)((x,))


_Bytes = tuple[Array, Panels]


@dataclass(frozen=True)
class ByteProduct(Form[_Bytes]):
    """Rows of uint8 times panels of int8. A processor that cannot multiply bytes takes both as int16."""

    def result(self, operands: _Bytes) -> tuple[Shape, DTypeLike]:
        a, b = operands
        return (a.shape[0], b.shape[1]), np.int32

    def portable(self, operands: _Bytes) -> Array:
        a, b = operands
        return jnp.matmul(a, b.plain(), preferred_element_type=np.int32)

    def native(self, operands: _Bytes) -> Array:
        (a, b), (shape, _) = operands, self.result(operands)
        settings = {"transposed": False, "layout": WeightOrder.IN_PANELS, **curve_of(None)}
        a = in_words(a, b).astype(np.uint8 if self.library.multiplies_bytes else np.int16)
        return self.call("product", shape, a[None], b.array, None, None, **settings)


def _has_panels(a: Array, codes: Tensor, sums: Array) -> bool:
    return isinstance(codes, Panels) and in_use().multiplies_int16 and are_plain(a, codes)


@integer.signed_product.variant(NATIVE, when=_has_panels)
def _by_unsigned_rows(ctx: Context, a: Array, codes: Tensor, sums: Array) -> Array:
    """The instruction takes an unsigned left-hand side, so that is raised by 128."""
    assert isinstance(codes, Panels)
    raised = a.reshape(-1, a.shape[-1]).view(np.uint8) ^ np.uint8(128)
    return ByteProduct(ctx.settings)((raised, codes)).reshape(*a.shape[:-1], -1) - 128 * sums


_Blocks = tuple[Array, Array, Array, Array]


@dataclass(frozen=True)
class BlockwiseProduct(Form[_Blocks]):
    bits: int

    def result(self, operands: _Blocks) -> tuple[Shape, DTypeLike]:
        a, packed, *_ = operands
        return (a.shape[0], packed.shape[2]), np.float32

    def portable(self, operands: _Blocks) -> Array:
        return products.blockwise_product(self.ctx, *operands, self.bits)

    def native(self, operands: _Blocks) -> Array:
        a, packed, scales, zeros = operands
        zeros = jnp.broadcast_to(zeros, scales.shape)
        return self.call("blockwise", self.result(operands)[0], a, packed, scales, zeros, bits=self.bits)


def _is_blockwise(a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> bool:
    are_float32 = a.dtype == scales.dtype == zeros.dtype == np.float32
    return are_float32 and packed.dtype == np.uint8 and are_plain(a, packed, scales, zeros)


@products.blockwise_product.variant(NATIVE, when=_is_blockwise)
def _blockwise(ctx: Context, a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> Array:
    y = BlockwiseProduct(ctx.settings, bits)((a.reshape(-1, a.shape[-1]), packed, scales, zeros))
    return y.reshape(*a.shape[:-1], -1)
