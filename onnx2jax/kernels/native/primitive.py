"""The JAX primitive behind every native kernel.

Only its lowering for one CPU calls the kernel. An export, a mesh and any other device get the portable form,
which also gives whatever derivative and batching the kernel lacks.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context, Settings
from onnx2jax.core.derivatives import standard_promotion
from onnx2jax.core.values import is_symbolic
from onnx2jax.kernels.native.library import Library, chosen_library

ABSENT = np.zeros(0, np.float32)
"""What a kernel gets for an operand that is None."""

Shape = tuple[int, ...]
Operands = TypeVar("Operands", bound=tuple[object, ...])
Jvp = Callable[[Callable[[Operands], Array]], tuple[Array, Array]]
"""Gives the result of a function of the operands, and its tangent."""


def in_use() -> Library:
    library = chosen_library()
    assert library is not None
    return library


@dataclass(frozen=True)
class Form(abc.ABC, Generic[Operands]):
    """One use of a kernel. Its operands are arrays, pytrees of them, or None."""

    settings: Settings
    library: Library = field(default_factory=in_use, kw_only=True)

    @property
    def ctx(self) -> Context:
        """For the portable form."""
        return Context(self.settings, is_portable=True)

    @abc.abstractmethod
    def result(self, operands: Operands) -> tuple[Shape, DTypeLike]: ...

    @abc.abstractmethod
    def portable(self, operands: Operands) -> Array: ...

    @abc.abstractmethod
    def native(self, operands: Operands) -> Array: ...

    def by_row(self, operands: Operands) -> tuple[int, ...]:
        """The operands whose first axis is that of the result, or broadcasts to it."""
        return (0,)

    def derivative(self, operands: Operands, along: Jvp[Operands]) -> tuple[Array, Array]:
        """The result and its tangent. A backward pass recomputes what it needs, so only operands are kept."""
        return self(operands), along(jax.checkpoint(self.portable))[1]

    @property
    def is_bilinear(self) -> bool:
        """Whether it is linear in each of its first two operands, and has no others."""
        return False

    def transposed(self, cotangent: Array, operands: Operands, index: int) -> Array | None:
        """The cotangent of the operand at `index`, of which only the shape is given, in a bilinear form.

        None leaves it to the portable form.
        """
        return None

    def __call__(self, operands: Operands) -> Array:
        leaves, tree = jax.tree.flatten(operands)
        if not are_plain(*leaves):
            with _our_options():
                return self.portable(operands)
        return native_p.bind(*leaves, form=self, tree=tree)

    def call(self, entry: str, shape: Shape, *operands: Array | None, **attributes: object) -> Array:
        """Calls a handler of src/handlers.cc, for a result of this shape.

        A result comes in its final shape where it can: XLA would copy it for a reshape and a transposition.
        """
        dtype = np.int32 if operands[0] is not None and operands[0].dtype.kind in "iu" else np.float32
        kernel = jax.ffi.ffi_call(self.library.target(entry), jax.ShapeDtypeStruct(shape, dtype))
        typed = {name: _as_attribute(x) for name, x in attributes.items()}
        return kernel(*(ABSENT if x is None else x for x in operands), **typed)


def _as_attribute(x: object) -> object:
    """The kernels read bool, float32, int64 and arrays of int64."""
    if isinstance(x, bool):
        return x
    return np.float32(x) if isinstance(x, float) else np.array(x, np.int64)[()]


def are_plain(*operands: object) -> bool:
    """Whether these have items, known sizes, and nothing to do with a mesh."""
    arrays = jax.tree.leaves(operands)
    if any(is_symbolic(size) or not size for x in arrays for size in x.shape):
        return False
    meshes = (jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.Array))
    return jax.sharding.get_abstract_mesh().empty and all(mesh.empty for mesh in meshes)


@contextlib.contextmanager
def _our_options() -> Iterator[None]:
    """JAX applies the rules long after the model was traced, under the caller's options."""
    with jax.default_matmul_precision("highest"), standard_promotion():
        yield


def portable_result(*leaves: Array, form: Form, tree: PyTreeDef) -> Array:
    with _our_options():
        return form.portable(tree.unflatten(leaves))


def _native_result(*leaves: Array, form: Form, tree: PyTreeDef) -> Array:
    with _our_options():
        return form.native(tree.unflatten(leaves))


def _result_type(*leaves: jax.core.ShapedArray, form: Form, tree: PyTreeDef) -> jax.core.ShapedArray:
    shape, dtype = form.result(tree.unflatten(leaves))
    return jax.core.ShapedArray(shape, np.dtype(dtype))


_lower_portable = mlir.lower_fun(portable_result, multiple_results=False)
_lower_native = mlir.lower_fun(_native_result, multiple_results=False)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *values: ir.Value, **params: object) -> Sequence[ir.Value]:
    module = ctx.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    lower = _lower_native if is_alone and not module.lowering_parameters.for_export else _lower_portable
    return lower(ctx, *values, **params)


def _replaced(leaves: Sequence[Array], changes: Mapping[int, object]) -> list[object]:
    return [changes.get(index, x) for index, x in enumerate(leaves)]


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Array], *, form: Form, tree: PyTreeDef
) -> tuple[Array, Array]:
    varied = {index: dx for index, dx in enumerate(tangents) if not isinstance(dx, ad.Zero)}
    if form.is_bilinear:
        terms = [form(tree.unflatten(_replaced(leaves, {index: dx}))) for index, dx in varied.items()]
        return form(tree.unflatten(leaves)), sum(terms[1:], terms[0])

    def along(function: Callable[..., Array]) -> tuple[Array, Array]:
        primals = {index: leaves[index] for index in varied}
        return jax.jvp(lambda own: function(tree.unflatten(_replaced(leaves, own))), (primals,), (varied,))

    with _our_options():
        return form.derivative(tree.unflatten(leaves), along)


def _transpose(cotangent: Array, *leaves: Array, form: Form, tree: PyTreeDef) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    unknowns = {
        index: jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype)
        for index, x in enumerate(leaves)
        if isinstance(x, ad.UndefinedPrimal)
    }

    def of_unknowns(values: Mapping[int, Array]) -> Array:
        return form.portable(tree.unflatten(_replaced(leaves, values)))

    with _our_options():
        index, *others = unknowns
        if others or not form.is_bilinear:  # only a caller's own `linear_transpose` asks for this
            (slopes,) = jax.linear_transpose(of_unknowns, unknowns)(cotangent)
        elif (
            slope := form.transposed(cotangent, tree.unflatten(_replaced(leaves, unknowns)), index)
        ) is None:
            (slopes,) = jax.vjp(of_unknowns, {index: jnp.zeros_like(unknowns[index])})[1](cotangent)
        else:
            slopes = {index: slope}
    return [slopes.get(place) for place in range(len(leaves))]


def _one_of(batch: Array, axis: int | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct([size for i, size in enumerate(batch.shape) if i != axis], batch.dtype)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, form: Form, tree: PyTreeDef
) -> tuple[Array, int]:
    """A batch of inputs is more rows for the same weights."""
    owners = [index for index, child in enumerate(tree.children()) for _ in range(child.num_leaves)]
    batched = {owner for owner, axis in zip(owners, axes, strict=True) if axis is not None}
    items = [_one_of(x, axis) for x, axis in zip(leaves, axes, strict=True)]
    by_row = form.by_row(tree.unflatten(items))
    if not (batched <= set(by_row) and are_plain(*leaves)):
        return jax.vmap(lambda *xs: portable_result(*xs, form=form, tree=tree), tuple(axes))(*leaves), 0
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    fronted = {
        index: batching.bdim_at_front(leaves[index], axes[index], size)
        for index, owner in enumerate(owners)
        if owner in by_row
    }
    rows = max(x.shape[1] for x in fronted.values())
    joined = {
        index: jnp.broadcast_to(x, (size, rows, *x.shape[2:])).reshape(size * rows, *x.shape[2:])
        for index, x in fronted.items()
    }
    y = form(tree.unflatten(_replaced(leaves, joined)))
    return y.reshape(size, rows, *y.shape[1:]), 0


native_p = Primitive("onnx2jax_kernel")
native_p.def_impl(portable_result)
native_p.def_abstract_eval(_result_type)
mlir.register_lowering(native_p, _lower_portable)
mlir.register_lowering(native_p, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[native_p] = _jvp
ad.primitive_transposes[native_p] = _transpose
batching.primitive_batchers[native_p] = _batch
