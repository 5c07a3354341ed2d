"""A JAX primitive for a layer `y = f(x, w)` that is linear in each operand, and has its own gradients.

`jax.custom_vjp` would rule out forward mode. Here any two of `x`, `w` and `y` give the third, or its
cotangent, so derivatives of every order and mode are made of the same three functions.
"""

import abc
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.core import Array, flow
from onnx2jax.core.derivatives import jvp_of, standard_promotion
from onnx2jax.kernels.products import is_on_mesh

Shape = tuple[int, ...]


class Bilinear(abc.ABC):
    """It must be hashable. The first axis of `x` and of `y` is the batch."""

    @abc.abstractmethod
    def forward(self, x: Array, w: Array) -> Array: ...

    @abc.abstractmethod
    def input_gradient(self, w: Array, y: Array, shape: Shape) -> Array: ...

    @abc.abstractmethod
    def weight_gradient(self, x: Array, y: Array, shape: Shape) -> Array: ...

    def __call__(self, x: Array, w: Array) -> Array:
        return _layer(self, x, w)


class _Role(enum.IntEnum):
    X = 0
    W = 1
    Y = 2


@dataclass(frozen=True)
class _Wanted:
    """One tensor of a layer. The operands are the other two, in order."""

    layer: Bilinear
    role: _Role
    shape: Shape
    dtype: np.dtype

    @property
    def given(self) -> list[_Role]:
        return [role for role in _Role if role != self.role]

    def __call__(self, a: Array, b: Array) -> Array:
        return _bilinear_p.bind(*flow.varying_alike((a, b)), wanted=self)


def _forward(layer: Bilinear, x: Array, w: Array) -> Array:
    return layer.forward(x, w)


_layer = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@jvp_of(_layer, symbolic_zeros=True)
def _layer_jvp(layer: Bilinear, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    y = layer(*primals)
    return y, _slope(_Wanted(layer, _Role.Y, y.shape, y.dtype), primals, tangents)


def _slope(wanted: _Wanted, primals: Sequence[Array], tangents: Sequence[Array]) -> Array:
    (a, b), (da, db) = primals, tangents
    pairs = ((da, b), (a, db))
    terms = [wanted(*pair) for pair in pairs if not any(isinstance(x, ad.Zero | SymbolicZero) for x in pair)]
    return sum(terms[1:], terms[0])


def _evaluate(a: Array, b: Array, *, wanted: _Wanted) -> Array:
    """JAX calls this long after the model was traced, under the caller's options."""
    layer = wanted.layer
    with jax.default_matmul_precision("highest"), standard_promotion():
        if wanted.role == _Role.Y:
            return layer.forward(a, b).astype(wanted.dtype)
        gradient = layer.input_gradient if wanted.role == _Role.X else layer.weight_gradient
        return gradient(a, b, wanted.shape).astype(wanted.dtype)


def _result_type(a: jax.core.ShapedArray, b: jax.core.ShapedArray, *, wanted: _Wanted) -> object:
    like = b if a.sharding.mesh.empty else a
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return like.update(shape=wanted.shape, dtype=wanted.dtype, weak_type=False, sharding=whole)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, wanted: _Wanted) -> tuple[Array, Array]:
    return wanted(*primals), _slope(wanted, primals, tangents)


def _transpose(cotangent: Array, *operands: Array, wanted: _Wanted) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    tensors = {wanted.role: cotangent, **dict(zip(wanted.given, operands, strict=True))}
    ((role, unknown),) = ((role, x.aval) for role, x in tensors.items() if isinstance(x, ad.UndefinedPrimal))
    other = _Wanted(wanted.layer, role, unknown.shape, unknown.dtype)
    slope = other(*(tensors[given] for given in other.given))
    return [slope if given == role else None for given in wanted.given]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, wanted: _Wanted) -> tuple[Array, int]:
    """More inputs for the same weights are a larger batch. Other weights take a turn each."""
    pairs = zip(wanted.given, operands, axes, strict=True)
    batched = {role: jnp.moveaxis(x, axis, 0) for role, x, axis in pairs if axis is not None}

    def with_changed(wanted: _Wanted, changes: dict[_Role, Array]) -> Array:
        return wanted(*(changes.get(role, x) for role, x in zip(wanted.given, operands, strict=True)))

    if _Role.W in (wanted.role, *batched):
        if any(map(is_on_mesh, operands)):  # a loop would gather its axis, if that is split
            return jax.vmap(partial(_evaluate, wanted=wanted), tuple(axes))(*operands), 0
        return jax.lax.map(lambda items: with_changed(wanted, items), batched), 0
    ((role, x),) = batched.items()
    rows = x.shape[0] * x.shape[1]
    y = with_changed(replace(wanted, shape=(rows, *wanted.shape[1:])), {role: x.reshape(rows, *x.shape[2:])})
    return y.reshape(x.shape[0], *wanted.shape), 0


_bilinear_p = Primitive("onnx2jax_bilinear")
_bilinear_p.def_impl(_evaluate)
_bilinear_p.def_abstract_eval(_result_type)
mlir.register_lowering(_bilinear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_bilinear_p] = _jvp
ad.primitive_transposes[_bilinear_p] = _transpose
batching.primitive_batchers[_bilinear_p] = _batch
