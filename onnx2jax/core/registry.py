"""The table of operators. An operator's Python signature is its schema."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np

from onnx2jax.core.dtypes import require_integers
from onnx2jax.core.values import Array, PackedBy, Role, describe
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported, listed

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
INTERNAL = "onnx2jax"

Function = TypeVar("Function", bound=Callable[..., Any])
_INJECTED = ("xp", "ctx")


def at_least(rank: int) -> range:
    """For `ranks=`: this rank or any higher one."""
    return range(rank, sys.maxsize)


@dataclass(frozen=True)
class Parameter:
    """An input. An attribute of the same name stands in for it, as in older opsets."""

    name: str
    role: Role
    type: Any
    required: bool
    packer: "Operator | None" = None

    def from_static(self, value: Any) -> Any:
        """A static input in the Python form that its annotation names."""
        if not isinstance(value, np.ndarray):
            return value
        listing = typing.get_origin(self.type) is list
        item = typing.get_args(self.type)[0] if listing else self.type
        if item not in (int, float, bool):
            return value
        if item is int:
            require_integers(self.name, value)
        items = value.ravel().tolist() if value.dtype == object else list(map(item, value.ravel().tolist()))
        if not listing and len(items) != 1:
            raise InvalidModel(f"{self.name} must be a single value, not of shape {list(value.shape)}")
        return items if listing else items[0]


@dataclass(frozen=True, eq=False)
class Operator:
    """One form of an ONNX operator, from opset `since` until the next form.

    Attributes:
        elementwise: Inputs broadcast together, and each result depends on one item of each.
        grows: From the inputs and attributes, the shape of a result that can dwarf its inputs.
        upcast: float16 and bfloat16 inputs arrive as float32, and float32 results go back.
        host: Runs in NumPy, outside the compiled program.
        random: Draws on `ctx.key()`, so it never folds.
        bounded: The size of its result, or its trip count, can be limited with `bounds=`.
        pads: Its result is padded even with no bound.
        accepts: The `Tagged` types that it takes as they are.
        ranks: By input, the rank that it must have, or `at_least(rank)`.
        integers: The inputs that must be integers, besides the static ones annotated so.
        positive: The attributes that must be 1 or more.
        takes_anything: Its inputs may be sequences, maps or omitted, whatever their annotations.
        widens: Set by a pass on int64 arithmetic, which then keeps 64 bits while x64 is off.
    """

    name: str
    function: Callable[..., Any]
    domain: str = ""
    since: int = 1
    elementwise: bool = False
    grows: Callable[..., Sequence[Any]] | None = None
    upcast: bool = False
    host: bool = False
    random: bool = False
    bounded: bool = False
    pads: bool = False
    accepts: tuple[type, ...] = ()
    ranks: Mapping[str, int | range] = dataclasses.field(default_factory=dict)
    integers: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    takes_anything: bool = False
    widens: bool = False
    injected: tuple[str, ...] = ()
    inputs: tuple[Parameter, ...] = ()
    variadic: Parameter | None = None
    attributes: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # name: is it required?
    open_attributes: bool = False

    @property
    def foldable(self) -> bool:
        return "xp" in self.injected

    def parameter(self, index: int) -> Parameter:
        parameter = self.inputs[index] if index < len(self.inputs) else self.variadic
        if parameter is None:
            raise Unsupported(f"{self.name} takes at most {len(self.inputs)} inputs")
        return parameter

    def own(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that the function takes by keyword; the rest are for inputs and packers."""
        return {k: v for k, v in attributes.items() if k in self.attributes or self.open_attributes}

    def validate(self, present: Sequence[bool], attributes: Mapping[str, Any]) -> None:
        """Refuses a node that the signature does not fit: an attribute is never ignored."""
        if present:
            self.parameter(len(present) - 1)
        expected = dict(self.attributes)
        for index, parameter in enumerate(self.inputs):
            given = (index < len(present) and present[index]) or parameter.name in attributes
            if parameter.required and not given:
                raise InvalidModel(f"its input {index} ({parameter.name}) is missing")
            expected |= {parameter.name: False} | dict(
                parameter.packer.attributes if parameter.packer else {}
            )
        omitted = [index for index in range(len(self.inputs), len(present)) if not present[index]]
        if omitted and self.parameter(omitted[0]).required and not self.takes_anything:
            raise InvalidModel(f"its input {omitted[0]} is missing")
        if missing := [name for name, required in expected.items() if required and name not in attributes]:
            raise InvalidModel(f"it lacks the attribute {listed(missing)}")
        if not self.open_attributes and (unknown := attributes.keys() - expected.keys()):
            raise Unsupported(f"the attribute {listed(sorted(unknown))} is not supported")
        for name in self.positive:
            if np.any(np.less(attributes.get(name, 1), 1)):
                raise InvalidModel(f"{name} must be positive, not {attributes[name]}")

    def check_inputs(self, args: Sequence[Any]) -> None:
        """Refuses values that the signature and the traits rule out. They may be tagged or packed."""
        for index, x in enumerate(args):
            parameter = self.parameter(index)
            name, is_tensor = parameter.name, parameter.role is Role.ARRAY and parameter.type is Array
            if isinstance(x, tuple | dict) and is_tensor and not self.takes_anything:
                raise InvalidInput(f"{name} must be a tensor, not a {describe(x)}")
            if not hasattr(x, "shape"):
                continue
            if name in self.integers:
                require_integers(name, x)
            rank, wanted = len(x.shape), self.ranks.get(name, at_least(0))
            if isinstance(wanted, int) and rank != wanted:
                raise InvalidInput(f"{name} must have rank {wanted}, not {rank}")
            if isinstance(wanted, range) and rank not in wanted:
                raise InvalidInput(f"{name} must have rank {wanted.start} or more, not {rank}")

    def prepacked(self, index: int) -> "Operator":
        """This operator, for a node whose input `index` has been through its packer."""
        inputs = list(self.inputs)
        inputs[index] = dataclasses.replace(inputs[index], packer=None, role=Role.AS_IS)
        return dataclasses.replace(self, inputs=tuple(inputs))


def define(name: str, function: Callable[..., Any], **traits: Any) -> Operator:
    """Reads an operator's schema off its function, without registering it."""
    inputs: list[Parameter] = []
    injected, variadic, attributes, open_attributes = [], None, {}, False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in _INJECTED and not inputs:
            injected.append(parameter.name)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            attributes[parameter.name] = parameter.default is parameter.empty
        elif parameter.kind is parameter.VAR_KEYWORD:
            open_attributes = True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            variadic = _read(parameter, name)
        else:
            inputs.append(_read(parameter, name))
    return Operator(
        name,
        function,
        injected=tuple(injected),
        inputs=tuple(inputs),
        variadic=variadic,
        attributes=attributes,
        open_attributes=open_attributes,
        **traits,
    )


def _read(parameter: inspect.Parameter, operator: str) -> Parameter:
    hint, required = parameter.annotation, parameter.default is parameter.empty
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint, required = typing.get_args(hint)[0], False
    hint, mark = typing.get_args(hint)[:2] if typing.get_origin(hint) is Annotated else (hint, Role.ARRAY)
    if isinstance(mark, PackedBy):
        packer = define(f"{operator}.{parameter.name}", mark.function, domain=INTERNAL)
        return Parameter(parameter.name, Role.ARRAY, hint, required and packer.inputs[0].required, packer)
    return Parameter(parameter.name, mark if isinstance(mark, Role) else Role.ARRAY, hint, required)


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def register(operator: Operator) -> None:
    OPERATORS.setdefault((operator.domain, operator.name), {})[operator.since] = operator


def op(name: str, **traits: Any) -> Callable[[Function], Function]:
    """Registers a function as an operator; `Operator` lists the traits.

    Its parameters are `xp` and `ctx` where wanted, then the inputs, then keyword-only attributes.
    It returns one value, or a list with one for each output.
    """

    def decorate(function: Function) -> Function:
        register(define(name, function, **traits))
        return function

    return decorate


def find(name: str, domain: str = "", version: int | None = None) -> Operator | None:
    """The form in force at an opset version; by default the newest."""
    forms = OPERATORS.get((domain, name), {})
    since = max((since for since in forms if version is None or since <= version), default=None)
    return None if since is None else forms[since]
