"""The errors that users see, and the wording that they share."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that onnx2jax raises."""


class InvalidModel(Error):
    """The file is broken, or its graph violates the ONNX specification."""


class ModelNotFound(InvalidModel, FileNotFoundError):
    """Caught by handlers of either kind."""


class InvalidInput(Error):
    """An input, weight or option does not fit the model."""


class Unsupported(Error):
    """The model may be valid, but it needs something that onnx2jax lacks or limits."""


class NotStatic(Error):
    """A shape depends on a value that an outer JAX transformation has made abstract."""


class NotStreamable(Error):
    """A node needs the whole sequence, or there is no rule to stream it."""


class Bug(RuntimeError):
    """An operator failed for a reason of its own. It is no `Error`, so nothing takes it for a bad input."""


class PrecisionWarning(UserWarning):
    """A value may need 64 bits, and `jax_enable_x64` is off."""


class RecompileWarning(UserWarning):
    """A model keeps compiling, because some node cannot take inputs that are padded to a bucket."""


def plain(text: str) -> str:
    """Text from a model, with control characters escaped so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listed(names: Iterable[str], most: int = 12) -> str:
    """Quoted names for a message, cut short after `most`."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"
