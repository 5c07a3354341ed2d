"""What the ONNX standard says of an operator's attributes and types."""

import functools
from typing import Any

import onnx.defs


@functools.lru_cache(maxsize=1024)
def schema_of(name: str, domain: str, version: int | None = None) -> Any:
    """An `OpSchema`, by default the newest; None for an operator that is not standard."""
    try:
        return onnx.defs.get_schema(name, 2**31 - 1 if version is None else version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@functools.lru_cache(maxsize=4096)
def input_type(name: str, domain: str, index: int) -> str | None:
    """A type variable, such as "T". Inputs and outputs that share one have the same type."""
    schema = schema_of(name, domain)
    return schema.inputs[min(index, len(schema.inputs) - 1)].type_str if schema and schema.inputs else None


@functools.lru_cache(maxsize=4096)
def output_type(name: str, domain: str, index: int) -> tuple[str | None, frozenset[str]]:
    """An output's type variable, and the types that it may stand for, such as "tensor(int64)"."""
    if (schema := schema_of(name, domain)) is None:
        return None, frozenset()
    output = schema.outputs[min(index, len(schema.outputs) - 1)]
    return output.type_str, frozenset(output.types)
