"""The table of operators. An operator's Python signature is its schema."""

import dataclasses
import inspect
import itertools
import types
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import jax
import numpy as np

from onnx2jax.core.dtypes import require_integers
from onnx2jax.core.tagged import Tagged
from onnx2jax.core.traits import Traits, at_least
from onnx2jax.core.values import Holds, PackedBy, Role, describe
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported, listed

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
INTERNAL = "onnx2jax"

Function = TypeVar("Function", bound=Callable[..., Any])
Rule = TypeVar("Rule")
_INJECTED = ("xp", "ctx")


@dataclass(frozen=True)
class Parameter:
    """An input. An attribute of the same name stands in for it, as in older opsets."""

    name: str
    role: Role
    annotation: object
    required: bool
    packer: "Operator | None" = None
    holds: Holds | None = None
    accepts: tuple[type, ...] = ()
    """The tags that its annotation names. Any other is resolved before the operator runs."""
    is_packed: bool = False

    def from_static(self, value: object) -> object:
        """A static input in the Python form that its annotation names."""
        if not isinstance(value, np.ndarray):
            return value
        listing = typing.get_origin(self.annotation) is list
        item = typing.get_args(self.annotation)[0] if listing else self.annotation
        if item not in (int, float, bool):
            return value
        if item is int:
            require_integers(self.name, value)
        items = value.ravel().tolist() if value.dtype == object else list(map(item, value.ravel().tolist()))
        if not listing and len(items) != 1:
            raise InvalidModel(f"{self.name} must be a single value, not of shape {list(value.shape)}")
        return items if listing else items[0]


@dataclass(frozen=True, eq=False)
class Operator(Traits):
    """One form of an ONNX operator, from opset `since` until the next form."""

    name: str
    function: Callable[..., Any]
    domain: str = ""
    since: int = 1
    injected: tuple[str, ...] = ()
    inputs: tuple[Parameter, ...] = ()
    variadic: Parameter | None = None
    attributes: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # name: is it required?
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    open_attributes: bool = False

    @property
    def foldable(self) -> bool:
        return "xp" in self.injected

    @property
    def is_product(self) -> bool:
        """Whether it sums products, as a matrix product does."""
        return self.arithmetic == "multiplies" and not (self.elementwise or self.foldable)

    def parameter(self, index: int) -> Parameter:
        parameter = self.inputs[index] if index < len(self.inputs) else self.variadic
        if parameter is None:
            raise Unsupported(f"{self.name} takes at most {len(self.inputs)} inputs")
        return parameter

    def places(self, names: Container[str], count: int) -> list[int]:
        """Which of a node's `count` inputs go to these parameters."""
        return [index for index in range(count) if self.parameter(index).name in names]

    def data_places(self, count: int) -> list[int]:
        """Which of a node's `count` inputs are operands, and not sizes, positions or types."""
        parameters = map(self.parameter, range(count))
        names = {p.name for p in parameters if p.role in (Role.ARRAY, Role.AS_IS)}
        return self.places(names.difference(self.positions), count)

    def broadcasts(self, index: int) -> bool:
        """For an elementwise operator, whether an input takes part in the broadcast."""
        parameter = self.parameter(index)
        return parameter.holds is not Holds.ONE_ITEM and parameter.role is not Role.SHAPED

    def takes(self, attribute: str) -> bool:
        """Whether the function, an input or a packer has a use for an attribute."""
        inputs = (p.name == attribute or (p.packer and p.packer.takes(attribute)) for p in self.inputs)
        return attribute in self.attributes or self.open_attributes or any(inputs)

    def own(self, attributes: Mapping[str, object]) -> dict[str, object]:
        """The attributes that the function takes by keyword; the rest are for inputs and packers."""
        return {k: v for k, v in attributes.items() if k in self.attributes or self.open_attributes}

    def validate(self, present: Sequence[bool], attributes: Mapping[str, Any]) -> None:
        """Refuses a node that the signature does not fit: an attribute is never ignored."""
        if present:
            self.parameter(len(present) - 1)
        expected = dict(self.attributes)
        for index, parameter in enumerate(self.inputs):
            given = (index < len(present) and present[index]) or parameter.name in attributes
            if (parameter.required or parameter.name in self.needs) and not given:
                raise InvalidModel(f"its input {index} ({parameter.name}) is missing")
            expected[parameter.name] = False
            expected.update(parameter.packer.attributes if parameter.packer else {})
        omitted = [index for index in range(len(self.inputs), len(present)) if not present[index]]
        if omitted and self.parameter(omitted[0]).required and not is_custom(self):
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
            name = parameter.name
            is_tensor = parameter.role is Role.ARRAY and jax.Array in _options(parameter.annotation)
            if isinstance(x, tuple | dict) and is_tensor and not is_custom(self):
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
        inputs[index] = dataclasses.replace(inputs[index], packer=None, role=Role.AS_IS, is_packed=True)
        return dataclasses.replace(self, inputs=tuple(inputs))


def define(name: str, function: Callable[..., Any], **traits: Any) -> Operator:
    """Reads an operator's schema off its function, without registering it."""
    parameters = list(inspect.signature(function).parameters.values())
    injected = tuple(itertools.takewhile(_INJECTED.__contains__, (p.name for p in parameters)))
    own = parameters[len(injected) :]
    keywords = [p for p in own if p.kind is p.KEYWORD_ONLY]
    return Operator(
        name,
        function,
        injected=injected,
        inputs=tuple(_read(p, name) for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        variadic=next((_read(p, name) for p in own if p.kind is p.VAR_POSITIONAL), None),
        attributes={p.name: p.default is p.empty for p in keywords},
        defaults={p.name: p.default for p in keywords if p.default is not p.empty},
        open_attributes=any(p.kind is p.VAR_KEYWORD for p in own),
        **traits,
    )


def _options(hint: object) -> tuple[object, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _read(parameter: inspect.Parameter, operator: str) -> Parameter:
    options = _options(parameter.annotation)
    required = parameter.default is parameter.empty and type(None) not in options
    is_marked = typing.get_origin(options[0]) is Annotated
    hint, *marks = typing.get_args(options[0]) if is_marked else (parameter.annotation,)
    classes = (kind for kind in _options(hint) if isinstance(kind, type) and not typing.get_origin(kind))
    accepts = tuple(kind for kind in classes if issubclass(kind, Tagged))
    role = next((mark for mark in marks if isinstance(mark, Role)), Role.ARRAY)
    holds = next((mark for mark in marks if isinstance(mark, Holds)), None)
    packs = next((mark.function for mark in marks if isinstance(mark, PackedBy)), None)
    packer = define(f"{operator}.{parameter.name}", packs, domain=INTERNAL) if packs else None
    required = required and (not packer or packer.inputs[0].required)
    return Parameter(parameter.name, role, hint, required, packer, holds, accepts)


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}
BY_FUNCTION: dict[Callable[..., object], Operator] = {}


def op(name: str, **traits: object) -> Callable[[Function], Function]:
    """Registers a function as an operator, with its `domain`, its `since` and its `Traits`.

    Its parameters are `xp` and `ctx` where wanted, then the inputs, then keyword-only attributes.
    It returns one value, or a list with one for each output.
    """

    def decorate(function: Function) -> Function:
        operator = BY_FUNCTION[function] = define(name, function, **traits)
        if not (operator.elementwise or operator.axes):
            raise TypeError(f"{name} must be elementwise, or give its axes or a reason for none")
        alias(name, function, operator.domain, operator.since, needs=operator.needs)
        return function

    return decorate


def alias(
    name: str,
    function: Callable[..., object],
    domain: str = "",
    since: int = 1,
    *,
    needs: tuple[str, ...] = (),
) -> None:
    """Another name for an operator, with all of its rules and traits. Only `needs` is its own."""
    operator = dataclasses.replace(BY_FUNCTION[function], name=name, domain=domain, since=since, needs=needs)
    OPERATORS.setdefault((domain, name), {})[since] = operator


def keyed_by_function(table: dict[Callable[..., object], Rule]) -> Callable[..., Callable[[Rule], Rule]]:
    """Makes the decorator that enters a rule into `table` for each of the operators that it is given."""

    def register(*functions: Callable[..., object]) -> Callable[[Rule], Rule]:
        def decorate(rule: Rule) -> Rule:
            table.update(dict.fromkeys(functions, rule))
            return rule

        return decorate

    return register


def custom_name(name: str) -> str:
    """A name of its own, so that no pass or rule takes a user's operator for the built-in one."""
    return f"custom {name}"


def is_custom(operator: Operator) -> bool:
    """A user's operator may get sequences, maps or omitted inputs, whatever its annotations."""
    return operator.name.startswith(custom_name(""))


def find(name: str, domain: str = "", version: int | None = None) -> Operator | None:
    """The form in force at an opset version; by default the newest."""
    forms = OPERATORS.get((domain, name), {})
    since = max((since for since in forms if version is None or since <= version), default=None)
    return None if since is None else forms[since]
