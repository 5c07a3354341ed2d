"""Finds the rates of the inputs, and the chunk sizes that work."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from onnx2jax.errors import Error, NotStreamable
from onnx2jax.pulse.plan import Plan, Source
from onnx2jax.pulse.ports import Port
from onnx2jax.pulse.refusals import Misfit, Refusal, Uneven

_LARGEST_UNIT = 2**17


class WrongSize(NotStreamable):
    """The graph streams, in chunks that are a multiple of `unit`."""

    def __init__(self, unit: int, message: str) -> None:
        super().__init__(message)
        self.unit = unit


def make_plan(source: Source, ports: Mapping[str, Port], size: int, *, rates_given: bool) -> Plan:
    """`size` counts frames of the first streamed input."""
    try:
        return _of_size(source, ports, size, rates_given)
    except Refusal as refusal:  # the facts that it carries are for the search alone
        raise NotStreamable(refusal.message) from None


def _of_size(source: Source, ports: Mapping[str, Port], size: int, rates_given: bool) -> Plan:
    try:
        return _rounded(source, ports, size)
    except (Misfit, Uneven) as refusal:
        smallest = _smallest(source, ports, rates_given)
        unit = smallest.first_size
        if not size % unit:
            return _rounded(source, smallest.ports, size)
        near = [count * unit for count in range(max(size // unit, 1), max(size // unit, 1) + 3)]
        why = refusal if isinstance(refusal, Misfit) else "the inputs' rates do not divide it"
        raise WrongSize(
            unit,
            f"a size of {size} does not work: {why}. "
            f"The sizes that work are the multiples of {unit}, such as {', '.join(map(str, near))}.",
        ) from None


def _rounded(source: Source, ports: Mapping[str, Port], size: int) -> Plan:
    """A slower input's length is rounded up, unless the graph takes more lengths with it rounded down."""
    plan = Plan(source, ports, size)
    if plan.timeline.fits.all() or all(port.ratio == 1 for port in ports.values()):
        return plan
    return max(plan, Plan(source, ports, size, round_up=False), key=lambda own: own.timeline.fits.sum())


def _smallest(source: Source, ports: Mapping[str, Port], rates_given: bool) -> Plan:
    try:
        return _smallest_at_these_rates(source, ports)
    except Uneven as refusal:
        if rates_given or (better := _other_rates(source, ports, refusal)) is None:
            raise
    return _smallest(source, better, rates_given)


def _smallest_at_these_rates(source: Source, ports: Mapping[str, Port]) -> Plan:
    size = 1
    while True:
        try:
            return Plan(source, ports, size)
        except Misfit as misfit:
            size *= misfit.factor
            if size > _LARGEST_UNIT:
                raise NotStreamable(f"{misfit}, whatever the size of a chunk") from None


def _other_rates(source: Source, ports: Mapping[str, Port], refusal: Uneven) -> dict[str, Port] | None:
    """The ports with one rate changed, so that the graph gets further than it did."""
    for name in [name for name, port in ports.items() if port.axis is not None][1:]:
        for factor in (Fraction(*refusal.rates), 1 / Fraction(*refusal.rates)):
            changed = {**ports, name: replace(ports[name], ratio=ports[name].ratio * factor)}
            try:
                _smallest_at_these_rates(source, changed)
            except Error as later:
                if not isinstance(later, Refusal) or later.nodes_passed <= refusal.nodes_passed:
                    continue
            return changed
    return None
