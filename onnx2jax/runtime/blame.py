"""Says whose fault a failure inside an operator is: the model's, the caller's or ours."""

import traceback
from collections.abc import Sequence

import jax

from onnx2jax.core import Node, is_custom
from onnx2jax.core.values import InconclusiveDimensionOperation, describe
from onnx2jax.errors import Bug, Error, InvalidInput, Unsupported, plain

_ARRAY_LIBRARIES = ("jax", "numpy", "opt_einsum")
# JAX's words for an argument that is no array at all, which only an operator can be to blame for.
_NO_ARRAY = ("requires ndarray or scalar", "Error interpreting argument", "not a valid JAX type")


class Located(str):
    """A message that names its node already."""


def is_located(error: BaseException) -> bool:
    return bool(error.args) and isinstance(error.args[0], Located)


def located(error: Exception, node: Node, args: Sequence[object]) -> Exception:
    """The error to raise in place of one that came out of a node."""
    place = f"{node.label} with inputs ({', '.join(map(describe, args))})"
    reason = plain(" ".join(str(error).split())) or type(error).__name__
    if (kind := _kind_of_refusal(error, node)) is not None:
        return kind(Located(f"{place}: {reason}"))
    culprit = "the function given to register_op" if is_custom(node.op) else "onnx2jax, so please report it"
    return Bug(Located(f"{place} failed with {type(error).__name__}: {reason}. This is a bug in {culprit}."))


def _kind_of_refusal(error: Exception, node: Node) -> type[Error] | None:
    """None if nobody refused anything on purpose."""
    if isinstance(error, Error):
        return type(error)
    if isinstance(error, NotImplementedError | MemoryError):
        return Unsupported
    if is_custom(node.op) and isinstance(error, ValueError | AssertionError):
        return InvalidInput
    return InvalidInput if _needs_fixed_size(error) or _is_library_refusal(error) else None


def _needs_fixed_size(error: Exception) -> bool:
    """Under `jax.export`, an operator counted to a symbolic dimension or compared it."""
    return isinstance(error, InconclusiveDimensionOperation) or "_DimExpr" in str(error)


def _is_library_refusal(error: Exception) -> bool:
    """Whether JAX or NumPy found that shapes or types do not fit, which operators leave to them."""
    if not isinstance(error, TypeError | ValueError | IndexError | ArithmeticError):
        return False
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):  # a misused tracer
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    raiser = innermost.f_globals.get("__name__", "").partition(".")[0]
    return raiser in _ARRAY_LIBRARIES and not any(words in str(error) for words in _NO_ARRAY)
