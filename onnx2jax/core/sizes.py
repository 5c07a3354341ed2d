"""The true sizes of padded axes, as formulas in a few variables.

A `Size` takes part in arithmetic like an integer, and becomes one as soon as it is provably constant. A
comparison gives a size of 0 or 1. Asking for its truth settles it for the call at hand, if the host knows
the variables, and the program then serves only the calls that settle it alike.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.values import Array, InconclusiveDimensionOperation, Namespace, is_symbolic

_MOST_TRIED = 2**16  # up to this many combinations of the variables, trying them all gives exact limits

Number: TypeAlias = int | Array
"""The value of a size: on the host, for all cases at once, or traced."""
Fixed = TypeVar("Fixed", bound=float)
Function: TypeAlias = Callable[..., Any]
"""Takes `xp` and numbers. It must be monotonic in each, as its limits are taken at theirs."""


next_serial = itertools.count().__next__
"""Tells the variables that exist already from those that are made later."""


class Undecided(Exception):
    """Too little is known of a size to compare it, or to set room aside for it."""


@dataclass(eq=False)
class Assumptions:
    """The variables' values in the call that a program is traced for, and what was settled by them."""

    example: tuple[int, ...]
    settled: dict[Size, bool] = field(default_factory=dict)


@dataclass(eq=False)
class _Atom:
    low: Any
    high: Any
    serial: int = field(init=False, default_factory=next_serial)


@dataclass(eq=False)
class Variable(_Atom):
    """A traced integer from `low` to `high`.

    Attributes:
        assumptions: Set if the host knows the value before the program runs, as item `index` of a tuple.
        is_open: `high` is only the limit of the type, and too large to pad to.
        is_hidden: The caller did not ask for this padding, so no output may have it.
    """

    value: Array | None
    assumptions: Assumptions | None = None
    index: int = 0
    is_open: bool = False
    is_hidden: bool = False
    formulas: dict[object, Any] = field(default_factory=dict)
    """Those in which it is the newest variable. Equal formulas are so one object, with limits found once."""

    @property
    def size(self) -> Dim:
        return _polynomial({(self,): 1})


@dataclass(eq=False)
class _Applied(_Atom):
    function: Function
    operands: tuple[Size | float, ...]
    variables: tuple[Variable, ...]


_Terms: TypeAlias = dict[tuple[_Atom, ...], int]
"""A coefficient for each product of atoms."""


@dataclass(eq=False)
class Size:
    """A polynomial in variables, and in functions of other sizes. It lies from `low` to `high`."""

    terms: _Terms
    variables: tuple[Variable, ...]
    low: Any = 0
    high: Any = 0

    @property
    def is_hosted(self) -> bool:
        """Whether the host can work it out before the program runs."""
        return all(variable.assumptions is not None for variable in self.variables)

    @property
    def value(self) -> Array:
        """The size inside the program."""
        return _evaluate(self, jnp, {x: jnp.asarray(x.value, _index_type()) for x in self.variables})

    def at(self, values: Sequence[int]) -> Any:
        """A hosted size, for these values of the variables."""
        return _evaluate(self, np, {variable: values[variable.index] for variable in self.variables})

    @property
    def example(self) -> Any:
        """The size in the call that is being traced."""
        assumptions = self.variables[0].assumptions
        if assumptions is None or not self.is_hosted:
            raise Undecided
        return np.asarray(self.at(assumptions.example)).item()

    def __bool__(self) -> bool:
        truth, assumptions = bool(self.example), self.variables[0].assumptions
        assert assumptions is not None
        assumptions.settled[self] = truth
        return truth

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for atoms, coefficient in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: _Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            atoms = tuple(sorted(left + right, key=_age))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return _polynomial(terms)

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> Dim:
        return applied(_is_not_negative, self - other)

    def __le__(self, other: Dim) -> Dim:
        return applied(_is_not_negative, other - self)

    def __gt__(self, other: Dim) -> Dim:
        return self >= other + 1

    def __lt__(self, other: Dim) -> Dim:
        return self <= other - 1

    def __repr__(self) -> str:
        return f"{self.low}..{self.high}"


Dim: TypeAlias = int | Size


def _index_type() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def varies(*sizes: object) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def variables_of(sizes: Iterable[object]) -> tuple[Variable, ...]:
    found = {variable for size in sizes if isinstance(size, Size) for variable in size.variables}
    return tuple(sorted(found, key=_age))


def is_hosted(*sizes: object) -> bool:
    return all(size.is_hosted for size in sizes if isinstance(size, Size))


def limits_of(size: Dim) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Size) else (size, size)


def padded_size(size: Dim) -> int:
    """The length of an axis that has room for this size."""
    if not isinstance(size, Size):
        return size
    if any(variable.is_open for variable in size.variables):
        raise Undecided
    return jax.core.max_dim(size.high, 0)


def true_size(size: Size | Fixed) -> Fixed | Array:
    return size.value if isinstance(size, Size) else size


def equal(a: Dim, b: Dim) -> Dim:
    return (a >= b) * (a <= b) if varies(a, b) else int(a == b)


def surely(condition: Dim) -> bool:
    """Whether a condition holds for every value of the variables."""
    return condition.low > 0 if isinstance(condition, Size) else bool(condition)


def same(a: Dim, b: Dim) -> bool:
    return a is b or surely(equal(a, b))


def assumed(condition: Dim) -> bool:
    """Whether a program may rely on a condition. A no promises nothing, so it settles nothing."""
    if isinstance(condition, Size):
        return condition.is_hosted and bool(condition.example) and bool(condition)
    return bool(condition)


def chosen(condition: Dim, a: Dim, b: Dim) -> Dim:
    if is_hosted(condition):
        return a if condition else b
    return a if a is b else applied(_where, condition, a, b)


def least(a: Dim, b: Dim) -> Dim:
    if not varies(a, b):
        return jax.core.min_dim(a, b)
    if surely(a <= b) or surely(b <= a):
        return a if surely(a <= b) else b
    if is_hosted(a, b) and not _can_try_all(variables_of([a, b])):  # its limits would be rough
        return a if a <= b else b
    return applied(_minimum, a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    return -least(-a, -b) if varies(a, b) else jax.core.max_dim(a, b)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def applied(function: Function, *operands: Any) -> Any:
    """`function` of some sizes and numbers."""
    if not (variables := variables_of(operands)):
        return np.asarray(function(np, *operands)).item()
    formulas, key = variables[-1].formulas, (function, operands)
    if key not in formulas:
        corners = list(itertools.product(*map(limits_of, operands)))
        if function is _is_not_negative:  # the only one that symbolic dimensions can go through
            (low,), (high,) = corners
            ends = [int(_is_provably_at_least(low, 0)), 1 - _is_provably_at_least(-1, high)]
        elif is_symbolic(*itertools.chain(*corners)):
            raise Undecided
        else:
            with np.errstate(all="ignore"):
                ends = [np.asarray(function(np, *corner)).item() for corner in corners]
        if not all(map(math.isfinite, ends)):
            raise Undecided
        atom = _Applied(min(ends), max(ends), function, operands, variables)
        formulas[key] = atom.low if atom.low == atom.high else _polynomial({(atom,): 1})
    return formulas[key]


def _is_provably_at_least(a: int, b: int) -> bool:
    try:
        return a >= b
    except InconclusiveDimensionOperation:
        return False


def _is_not_negative(xp: Namespace, size: Number) -> Number:
    return (size >= 0) * 1


def _minimum(xp: Namespace, a: Number, b: Number) -> Number:
    return xp.minimum(a, b)


def _where(xp: Namespace, condition: Number, a: Number, b: Number) -> Number:
    return xp.where(condition != 0, a, b)


def _floor_divide(xp: Namespace, a: Number, b: Number) -> Number:
    return a // (b if isinstance(b, int) and b else xp.maximum(b, 1))


def _floor_quotient(a: Dim, b: Dim) -> Dim:
    """For a divisor that varies, and turns out to be 0, any number will do."""
    if isinstance(b, Size):
        if b < 0:
            raise Undecided
        return applied(_floor_divide, a, b)
    if b < 0:
        return -a // -b
    # Whole multiples are taken out, so that sizes that differ by a constant share their atom.
    terms = _terms(a)
    whole = {atoms: n // b for atoms, n in terms.items() if not atoms or n % b == 0}
    rest = _polynomial({atoms: n - whole.get(atoms, 0) * b for atoms, n in terms.items()})
    return _polynomial(whole) + applied(_floor_divide, rest, b)


def _age(atom: _Atom) -> int:
    return atom.serial


def _terms(size: Dim) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): size if is_symbolic(size) else operator.index(size)}


def _polynomial(terms: _Terms) -> Dim:
    in_order = sorted(terms, key=lambda atoms: list(map(_age, atoms)))
    terms = {atoms: terms[atoms] for atoms in in_order if terms[atoms] != 0}
    atoms = [atom for own in terms for atom in own]
    if not atoms:
        return terms.get((), 0)
    found = {x for atom in atoms for x in (atom.variables if isinstance(atom, _Applied) else [atom])}
    variables: tuple[Any, ...] = tuple(sorted(found, key=_age))
    formulas, key = variables[-1].formulas, tuple(terms.items())
    if key not in formulas:
        size = Size(terms, variables)
        size.low, size.high = _rough_limits(terms)
        are_exact = len(atoms) == len(variables) and found.issuperset(atoms)
        if not are_exact and _can_try_all(variables) and max(-size.low, size.high) < 2**62:
            grids = np.ix_(*(np.arange(x.low, x.high + 1) for x in variables))
            values = np.asarray(_evaluate(size, np, dict(zip(variables, grids, strict=True))))
            size.low, size.high = values.min().item(), values.max().item()
        formulas[key] = size.low if size.low == size.high else size
    return formulas[key]


def _can_try_all(variables: Sequence[Variable]) -> bool:
    count = math.prod(variable.high - variable.low + 1 for variable in variables)
    return not is_symbolic(count) and count <= _MOST_TRIED


def _rough_limits(terms: _Terms) -> tuple[Any, Any]:
    """As if the atoms were independent."""
    low = high = 0
    for atoms, coefficient in terms.items():
        ends = [coefficient * math.prod(own) for own in itertools.product(*((x.low, x.high) for x in atoms))]
        lesser, greater = (jax.core.min_dim, jax.core.max_dim) if is_symbolic(*ends) else (min, max)
        low, high = low + functools.reduce(lesser, ends), high + functools.reduce(greater, ends)
    return low, high


def _evaluate(size: Any, xp: Namespace, values: dict[Any, Any]) -> Any:
    """`values` has those of the variables, and gains those of the other atoms."""
    if not isinstance(size, Size):
        return size
    if (
        xp is jnp
        and not is_symbolic(size.low, size.high)
        and max(-size.low, size.high) > np.iinfo(_index_type()).max
    ):
        raise Undecided
    summands = []
    for atoms, coefficient in size.terms.items():
        for atom in atoms:
            if atom not in values and isinstance(atom, _Applied):
                values[atom] = atom.function(xp, *(_evaluate(x, xp, values) for x in atom.operands))
        factors = [values[atom] for atom in atoms] + [coefficient] * (coefficient != 1 or not atoms)
        summands.append(functools.reduce(operator.mul, factors))
    return functools.reduce(operator.add, summands)
