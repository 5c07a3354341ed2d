"""One operator applied to ordinary values: on the host where it folds, else in the traced program."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import values
from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.hosting import NOTABLE, made_on_host
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.registry import Operator
from onnx2jax.core.schemas import input_type
from onnx2jax.core.tagged import Tagged, Tensor, untagged
from onnx2jax.core.values import (
    InconclusiveDimensionOperation,
    NeedsHost,
    NeedsValue,
    Role,
    Value,
    is_static,
    is_symbolic,
    is_text,
)
from onnx2jax.errors import InvalidInput

# A larger result stays in the program unless a shape needs it: as a constant it would slow XLA down.
SMALL = 4096


@dataclass(frozen=True)
class Call:
    """An operator with its arguments. `must_fold` says that the result is needed on the host."""

    op: Operator
    args: Sequence[Any]
    attributes: Mapping[str, Any]
    ctx: Context
    must_fold: bool = False

    def given(self, name: str) -> Any:
        """An input as it stands, or an attribute with the operator's default."""
        for parameter, value in zip(self.op.inputs, self.args, strict=False):
            if parameter.name == name and value is not None:
                return value
        return self.attributes.get(name, self.op.defaults.get(name))

    def get(self, name: str) -> Any:
        """As `given`, but a static input comes in the form that the operator gets it."""
        for parameter, value in zip(self.op.inputs, self.args, strict=False):
            if parameter.name == name and value is not None and parameter.role is Role.STATIC:
                return (
                    value
                    if isinstance(value, list | int | float)
                    else parameter.from_static(values.static(value))
                )
        return self.given(name)

    def rank(self, name: str) -> int:
        return values.rank_of(self.given(name))

    def moved(self, items_of: Callable[[Any], np.ndarray]) -> list[np.ndarray] | None:
        """The outputs of an operator that `moves`, for items that it could not take itself.

        `items_of` gives those of an input, one along the first axis for each. The operator runs on their
        numbers, which says where each goes. None if another input is not static.
        """
        args, pool = list(self.args), list[np.ndarray]()
        for index in self.op.places(self.op.moves, len(args)):
            if args[index] is not None:
                first = 1 + sum(map(len, pool))  # 0 stands for a zero that the operator adds
                pool.append(items_of(args[index]))
                args[index] = np.arange(first, first + len(pool[-1])).reshape(args[index].shape)
        if not pool or not all(x is None or is_static(x) for x in args):
            return None
        items = np.concatenate([np.zeros((1, *pool[0].shape[1:]), pool[0].dtype), *pool])
        numbers = self(*args)
        return [items[own, ...] for own in numbers] if all(map(is_static, numbers)) else None

    @contextlib.contextmanager
    def standing_in(self, stand_ins: Sequence[Value]) -> Iterator[None]:
        """For work on stand-ins for the inputs: a value that is asked for is then the input itself."""
        try:
            yield
        except NeedsValue as need:
            originals = (old for old, new in zip(self.args, stand_ins, strict=True) if new is need.value)
            raise NeedsValue(next(originals, need.value), need.reason) from None

    def replaced(self, *leading: object, **changed: object) -> "Call":
        """The call with the leading inputs and any named inputs or attributes replaced."""
        args = [*leading, *self.args[len(leading) :]]
        args += [None] * (len(self.op.inputs) - len(args))
        attributes = {**self.attributes, **changed}
        for index, parameter in enumerate(self.op.inputs):
            if parameter.name in changed or (args[index] is None and parameter.name in attributes):
                value = attributes.pop(parameter.name)
                literal = parameter.role is not Role.STATIC and isinstance(value, int | float | list)
                args[index] = _literal(value) if literal else value
        return Call(self.op, args, attributes, self.ctx, self.must_fold)

    def __call__(self, *leading: object, **changed: object) -> list[Any]:
        """The outputs, after `replaced`."""
        return (_INTERCEPTOR.get() or Call.evaluate)(self.replaced(*leading, **changed))

    def evaluate(self) -> list[Value]:
        """The outputs of a call that has been through `replaced`."""
        args = [self._prepared(index) for index in range(len(self.args))]
        result = _Prepared(self.op, args, self.op.own(self.attributes), self.ctx, self.must_fold).run()
        return result if isinstance(result, list) else [cast(Value, result)]

    def _prepared(self, index: int) -> object:
        """One input, in the form that its parameter asks for."""
        parameter, value = self.op.parameter(index), self.args[index]
        if parameter.packer is not None:
            (packed,) = Call(parameter.packer, [value], self.attributes, self.ctx)()
            return packed
        if parameter.role is Role.STATIC:
            if isinstance(value, Tagged | jax.Array):
                raise NeedsValue(value)
            return parameter.from_static(value)
        shape_suffices = parameter.role is Role.SHAPED and not isinstance(value, PaddedTensor)
        keeps_tag = parameter.is_packed or shape_suffices or isinstance(value, parameter.accepts)
        return value.plain() if isinstance(value, Tagged) and not keeps_tag else value


Interceptor = Callable[[Call], list[Value]]
_INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """Inside, calls go to `interceptor` in place of `evaluate`. That is how a saved stream sees its nodes."""
    token = _INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        _INTERCEPTOR.reset(token)


class _Prepared(Call):
    """A call whose inputs are as the operator wants them, but for the choice between NumPy and JAX."""

    def _role(self, index: int) -> Role:
        parameter = self.op.parameter(index)
        return Role.AS_IS if parameter.packer else parameter.role

    @functools.cached_property
    def _operands(self) -> dict[int, object]:
        """By place, the inputs whose items the operator computes with."""
        return {i: x for i, x in enumerate(self.args) if x is not None and self._role(i) not in _NOT_DATA}

    def run(self) -> object:
        op, operands = self.op, self._operands.values()
        if op.host or any(map(is_text, operands)):
            if not self.ctx.on_host:
                raise NeedsHost("it works on text or maps, which XLA cannot hold")
            if op.host or op.foldable:
                fetched = dataclasses.replace(self, args=list(map(_fetched, self.args)))
                return fetched._within_limits(lambda: self._fold(fetched.args), fetched._size())
        known = all(map(is_static, operands)) and not op.random
        if (known and op.foldable) or op.grows:
            size = self._size()
            if known and op.foldable and not is_symbolic(size) and (size <= SMALL or self.must_fold):
                # With symbolic dimensions that cannot be compared, the program decides.
                with contextlib.suppress(InconclusiveDimensionOperation):
                    return self._within_limits(lambda: self._fold(self._with_64_bits()), size)
        if known and self.must_fold and not op.foldable and not any(map(callable, self.attributes.values())):
            return self._within_limits(self._eagerly, self._traced_size())
        return self._trace()

    def _within_limits(self, make: Callable[[], object], size: int) -> object:
        return made_on_host(self.ctx, make, size, list(self._operands.values()))

    def _eagerly(self) -> object:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return jax.tree.map(_hosted, self._trace(), is_leaf=lambda y: isinstance(y, Tagged))

    def _with_64_bits(self) -> Sequence[object]:
        """With x64 off, a 64-bit value that has been a JAX array has 32 bits, even once it is known.

        It gets its type back if an input that must have the same type has 64 bits, or if the node widens.
        """
        types = {index: x.dtype for index, x in self._operands.items() if is_static(x)}
        if values.x64_enabled() or _WIDER.keys().isdisjoint(types.values()):
            return self.args
        variables = {index: input_type(self.op.name, self.op.domain, index) for index in types}
        given = {(variables[i], np.dtype(np.int64) if own.kind == "O" else own) for i, own in types.items()}
        restored = list(self.args)
        for index in (index for index, own in types.items() if own in _WIDER):
            wider, variable = _WIDER[types[index]], variables[index]
            is_shared = (variable, wider) in given and (variable is not None or self.op.elementwise)
            if is_shared or (self.ctx.widens and wider.kind != "f"):
                restored[index] = self.args[index].astype(wider)
        return restored

    def _size(self) -> int:
        """About how many items the result has, before anything is allocated."""
        if self.op.grows is not None:
            size = math.prod(self.op.grows(*self.args, **self.attributes))
            if not is_symbolic(size):
                limits.enforce(size, limits.TENSOR_ELEMENTS, "the items of one tensor")
            return size
        operands = list(filter(is_static, self._operands.values()))
        if self.op.elementwise:
            return math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
        sizes = [x.size for x in operands]
        size = sum(sizes) if sum(sizes) > NOTABLE else max(sizes, default=0)
        if self.op.host or self.op.bounded or not operands:
            return size
        # A trace takes a millisecond, so cheap bounds rule out most calls first.
        may_outgrow = _most_items(*operands) > max(size, NOTABLE)
        if may_outgrow or size * _stretch(self.attributes) > limits.FOLDED_ELEMENTS:
            found = self._traced_size()
            return max(size, found) if found > NOTABLE else size
        return size

    def _traced_size(self) -> int:
        """The items of the largest tensor that the operator makes, from a trace that computes nothing."""
        abstract = {
            index: jax.ShapeDtypeStruct(x.shape, _STAND_INS.get(x.dtype.kind, x.dtype))
            for index, x in self._operands.items()
            if is_static(x) and (self._role(index) is Role.ARRAY or is_text(x))
        }

        def run(tensors: dict[int, jax.Array]) -> None:
            self._invoke(jnp, [tensors.get(index, x) for index, x in enumerate(self.args)])

        try:
            with jax.enable_x64(True):
                equations = jax.make_jaxpr(run)(abstract).eqns
        except (NeedsHost, NeedsValue, jax.errors.JAXTypeError):  # it needs to see values
            return 0
        sizes = (getattr(y.aval, "size", 0) for equation in equations for y in equation.outvars)
        return max((size for size in sizes if not is_symbolic(size)), default=0)

    def _invoke(self, xp: values.Namespace, args: Sequence[object]) -> object:
        injected = [xp if name == "xp" else self.ctx for name in self.op.injected]
        half = next(filter(_is_half_tensor, args), None) if self.op.upcast else None
        if half is None:
            return self.op.function(*injected, *args, **self.attributes)
        widened = [_retyped(x, np.dtype(np.float32)) if _is_half_tensor(x) else x for x in args]
        result = self.op.function(*injected, *widened, **self.attributes)
        if half is not args[0]:
            return result
        return jax.tree.map(lambda y: _retyped(y, half.dtype) if y.dtype == np.float32 else y, result)

    def _trace(self) -> object:
        args = [values.traced(x) if self._role(i) is Role.ARRAY else x for i, x in enumerate(self.args)]
        return self._invoke(jnp, args)

    def _fold(self, args: Sequence[object]) -> object:
        try:
            with np.errstate(all="ignore"):
                result = self._invoke(np, args)
        except (ValueError, IndexError) as error:  # NumPy refuses shapes from C, with no frame to tell by
            if _PYTHON_SLIP.search(str(error)):
                raise
            raise InvalidInput(str(error)) from error
        return list(map(_as_static, result)) if isinstance(result, list) else _as_static(result)


_WIDER = {np.dtype(f"{kind}4"): np.dtype(f"{kind}8") for kind in "iuf"}
_NOT_DATA = (Role.STATIC, Role.SHAPED)
_MOST_AXES = 64
_PYTHON_SLIP = re.compile(
    r"(list|tuple|string|range object) (assignment )?index|to unpack|zip\(\)|not in (list|tuple)"
)
_STAND_INS = {"O": np.dtype(np.int64), "T": np.dtype(np.uint8)}


def _most_items(first: np.ndarray, *others: np.ndarray) -> int:
    """A cheap bound on what can outgrow all operands together: indices that pick slices of the first.

    An empty axis counts as one item, since a reduction over it, or an empty index, leaves the rest whole.
    """
    whole = math.prod(filter(None, first.shape))
    piece = whole // max(min(first.shape, default=1), 1)
    indices = (x for x in others if x.dtype in (np.int32, np.int64))
    bounds = (math.prod(filter(None, x.shape)) * (piece if x.size else whole) for x in indices)
    return max([whole, *bounds])


def _stretch(attributes: Mapping[str, object]) -> int:
    """A cheap bound on how many times larger strides, dilations and the like can make a weight."""
    lists = (x for x in attributes.values() if isinstance(x, list) and len(x) <= _MOST_AXES)
    return math.prod(n for items in lists for n in items if isinstance(n, int) and n > 1)


def _literal(value: object) -> np.ndarray:
    """An attribute that stands in for a tensor input."""
    has_floats = any(isinstance(x, float) for x in (value if isinstance(value, list) else [value]))
    return np.array(value, np.float32) if has_floats else values.sizes_array(value)


def _is_half_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, np.ndarray | jax.Array | Tagged) and is_half(value.dtype)


def _retyped(value: Tensor, dtype: np.dtype) -> Tensor:
    if isinstance(value, Tagged):
        return dataclasses.replace(value, array=value.array.astype(dtype))
    return value.astype(dtype)


def _hosted(value: Value) -> object:
    value = value.trim() if isinstance(value, PaddedTensor) and value.is_concrete else untagged(value)
    content = values.concrete(value)
    return value if content is None else content


def _fetched(value: object) -> object:
    if not isinstance(value, jax.Array):
        return value
    content = values.concrete(value)
    if content is None:
        raise NeedsValue(value, "it runs on the host, where XLA's values must be concrete")
    return content


def _as_static(value: object) -> object:
    """NumPy gives bare scalars for rank 0, and keeps objects after the last symbolic one is gone."""
    if isinstance(value, str):
        return np.array(value, np.dtypes.StringDType())
    if isinstance(value, np.generic | bool):
        return np.asarray(value)
    if isinstance(value, int) or is_symbolic(value) or (is_static(value) and value.dtype == object):
        return values.sizes_array(value)
    return value
