"""The same graph with inputs of other sizes."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

import onnx2jax
from tests.support import reference

SPARE_ROOM = 4


def with_named_sizes(case):
    """Input axes of one length share a name, as in an export with dynamic axes."""

    def freed(tensor):
        is_input = tensor.name in case.inputs
        return replace(
            tensor, shape=tuple((name_of(n) if is_input else None) if n != 1 else n for n in tensor.shape)
        )

    tensors = {
        name: freed(x) if name in (*case.inputs, *case.outputs) else x for name, x in case.tensors.items()
    }
    return replace(case, tensors=tensors, bounds={})


def name_of(size):
    return f"n{size}"


def lengths(case):
    return sorted({size for x in case.feeds[0].values() for size in x.shape} - {0, 1})


def resized(feed, changes):
    """`changes` gives the new length of the axes that had some length. Items repeat to fill them."""
    return {
        name: x[np.ix_(*(np.arange(changes.get(size, size)) % size for size in x.shape))] if x.ndim else x
        for name, x in feed.items()
    }


def runs(case, feed):
    try:
        reference(case.model(), feed)
    except Exception:
        return False
    return True


def free_lengths(case):
    """Those that no weight and no constant shape is tied to."""
    return [size for size in lengths(case) if runs(case, resized(case.feeds[0], {size: size + 1}))]


@dataclass(frozen=True)
class WithPaddedInputs:
    """A model that gets the axes of some lengths padded, with NaN or with large numbers."""

    model: onnx2jax.Model
    lengths: list

    @property
    def params(self):
        return self.model.params

    def with_params(self, params):
        return replace(self, model=self.model.with_params(params))

    def run(self, feed):
        true_sizes = {size: jnp.asarray(size) for size in self.lengths}

        def padded(x):
            widths = [(0, SPARE_ROOM * (size in true_sizes)) for size in x.shape]
            if not any(after for _, after in widths):
                return x
            array = jnp.pad(x, widths, constant_values={"f": np.nan, "b": True}.get(x.dtype.kind, 2**30))
            return onnx2jax.Padded(array, [true_sizes.get(size, size) for size in x.shape])

        return self.model.run({name: padded(x) for name, x in feed.items()})
