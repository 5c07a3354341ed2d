"""The compiled programs that a profiler's trace holds, which say where each operation came from.

JAX has no reader for that part of a trace. The numbers are those of the fields in XLA's xplane.proto and
hlo.proto, which never change.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

_PLANES, _EVENT_METADATA, _VALUE, _TITLE, _STATS, _BYTES = 1, 4, 2, 2, 5, 6
_MODULE, _COMPUTATIONS, _INSTRUCTIONS, _COMPUTATION_ID = 1, 3, 2, 5
_NAME, _OPCODE, _METADATA, _ID, _OPERANDS, _CALLED, _PATH = 1, 2, 7, 35, 36, 38, 2

_HEAVY = ("dot", "convolution", "custom-call")
_FREE = ("parameter", "constant", "broadcast", "bitcast", "reshape", "tuple", "get-tuple-element")
_ENCLOSING = ("while", "conditional", "call")


class Provenance(NamedTuple):
    """The scopes of each step that shares an operation's time, and whether it runs other operations."""

    paths: tuple[str, ...]
    encloses: bool


class _Message:
    def __init__(self, content: bytes) -> None:
        self._fields = defaultdict(list)
        fields = UnknownFieldSet(Empty.FromString(content))
        for field in (fields[index] for index in range(len(fields))):
            self._fields[field.field_number].append(field.data)

    def within(self, field: int, *further: int) -> Iterator["_Message"]:
        for message in map(_Message, self._fields[field]):
            yield from message.within(*further) if further else [message]

    def text(self, field: int) -> str:
        return b"".join(self._fields[field]).decode(errors="replace")

    def number(self, field: int) -> int:
        return int(sum(self._fields[field]))

    def numbers(self, field: int) -> Iterator[int]:
        """A packed list, with seven bits to a byte."""
        number = shift = 0
        for byte in b"".join(self._fields[field]):
            number, shift = number | (byte & 127) << shift, shift + 7
            if byte < 128:
                yield number
                number = shift = 0


def operations(trace: bytes, programs: Collection[int]) -> dict[tuple[int, str], Provenance]:
    """By the number of a program and the name of an operation in it."""
    found: dict[tuple[int, str], Provenance] = {}
    for program in _Message(trace).within(_PLANES, _EVENT_METADATA, _VALUE):
        titled = re.fullmatch(r".*\((\d+)\)", program.text(_TITLE))  # such as jit_stage(4)
        if titled and (number := int(titled[1])) in programs:
            for module in program.within(_STATS, _BYTES, _MODULE):
                found |= {(number, name): origin for name, origin in _origins(module)}
    return found


def _origins(module: _Message) -> Iterator[tuple[str, Provenance]]:
    bodies = {x.number(_COMPUTATION_ID): list(x.within(_INSTRUCTIONS)) for x in module.within(_COMPUTATIONS)}

    def paths(steps: list[_Message]) -> tuple[str, ...]:
        return tuple(path for x in steps for data in x.within(_METADATA) if (path := data.text(_PATH)))

    for body in bodies.values():
        of_reader: dict[int, tuple[str, ...]] = {}
        for step in reversed(body):
            opcode = step.text(_OPCODE)
            fused = [x for called in step.numbers(_CALLED) for x in bodies[called] if opcode == "fusion"]
            heavy = [x for x in fused if x.text(_OPCODE) in _HEAVY]
            costly = [x for x in fused if x.text(_OPCODE) not in _FREE]
            # What XLA adds, such as a change of layout, has no scope. It is done for its reader.
            found = paths(heavy) or paths(costly) or paths([step]) or of_reader.get(step.number(_ID), ())
            of_reader |= dict.fromkeys(step.numbers(_OPERANDS) if found else (), found)
            yield step.text(_NAME), Provenance(found, opcode in _ENCLOSING)
