"""Each operator's examples, with padding along their axes: it is followed exactly, or refused."""

import contextlib
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

from onnx2jax.core.checks import Checks
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.padded import PaddedTensor, with_padding
from onnx2jax.core.sizes import Variable, true_size
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import NeedsHost, NeedsValue
from onnx2jax.runtime.interpreter import onnx_semantics
from onnx2jax.runtime.tags import propagate
from onnx2jax.runtime.tags.padding.base import RULES, is_needed_now
from tests.ops.test_traits import DECLARING, FORMS, calls_of, same

EXTRA = 3


def is_followed_by_axes(op):
    return not op.elementwise and op.function not in RULES


def places_by_length(call):
    """For each length that the first input has, the (input, axis) pairs that are padded together."""
    found = {}
    for index, x in enumerate(call.args):
        if isinstance(x, np.ndarray) and not is_needed_now(call, index):
            for axis, length in enumerate(x.shape):
                found.setdefault(length, []).append((index, axis))
    return {length: places for length, places in found.items() if length in np.shape(call.args[0])}


def padded(call, places, size):
    """With NaN, or a number that is no index, in the padding."""

    def operand(index, x):
        are_padded = [(index, axis) in places for axis in range(np.ndim(x))]
        if not any(are_padded):
            return x
        fill = np.array(np.nan if is_float(x.dtype) else 99).astype(x.dtype)
        array = np.pad(x, [(0, EXTRA * is_padded) for is_padded in are_padded], constant_values=fill)
        shape = [size if is_padded else n for is_padded, n in zip(are_padded, x.shape, strict=True)]
        return PaddedTensor(jnp.asarray(array), shape)

    return replace(call, args=list(itertools.starmap(operand, enumerate(call.args))))


def outcome(call):
    """The wanted outputs, each with its true shape; and the flags of the checks."""
    checks = Checks()
    outputs = propagate(replace(call, ctx=replace(call.ctx, checks=checks)))
    wanted = [y for index, y in enumerate(outputs) if call.ctx.wants(index)]
    return [(untagged(with_padding(y)), list(map(true_size, y.shape))) for y in wanted], checks.flags


def outcomes(call):
    """That of the exact call, and then those of the padded ones that are not refused."""
    groups = places_by_length(call)

    def run(true_lengths):
        found = [outcome(call)]
        for (length, places), true_length in zip(groups.items(), true_lengths, strict=True):
            with contextlib.suppress(NeedsValue, NeedsHost):
                found.append(outcome(padded(call, places, Variable(0, length + EXTRA, true_length).size)))
        return found

    with onnx_semantics(call.ctx.settings):
        return jax.tree.map(np.asarray, jax.jit(run)(list(groups)))


# test_varying_sizes.py has the operators with rules of their own.
@pytest.mark.parametrize("name", [name for name in DECLARING if is_followed_by_axes(FORMS[name][-1])])
def test_padding_changes_no_result(name):
    is_thorough = settings().max_examples >= settings.get_profile("thorough").max_examples
    with jax.enable_x64(True):
        for call in itertools.islice(calls_of(name), None if is_thorough else 1):
            (exact, _), *others = outcomes(call)
            for outputs, flags in others:
                assert all(flags)
                for (got, shape), (want, _) in zip(outputs, exact, strict=True):
                    assert got.dtype == want.dtype
                    same(got[tuple(map(slice, shape))], want)
