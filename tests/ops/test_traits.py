"""Each declared trait is tried on the operator's examples."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import settings

import onnx2jax
from onnx2jax.api.model import program_of
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import axes_of
from onnx2jax.core.registry import INTERNAL, OPERATORS
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import Holds
from onnx2jax.runtime.interpreter import Interpreter, onnx_semantics
from tests.ops.examples import examples, qualified, with_inputs_for_all
from tests.support import assert_close

FORMS = {qualified(*key): list(forms.values()) for key, forms in OPERATORS.items() if key[0] != INTERNAL}
DECLARING = sorted(
    name
    for name, forms in FORMS.items()
    if any(op.elementwise or callable(op.axes) or op.moves for op in forms)
)
DECLARING.remove("ai.onnx.ml.CategoryMapper")  # one side of it is always text


def all_calls_of(name):
    """The example calls on numbers, with static inputs."""
    for proto, feeds in examples()[name]:
        proto, feeds = with_inputs_for_all(proto, feeds)
        if any(x.dtype.kind in "OUS" or not x.size for x in feeds.values()):
            continue
        program = program_of(onnx2jax.compile(proto))
        interpreter = Interpreter(program.settings, frozenset(program.graph.producers), jax.random.key(0))
        values = program.stored.tensors | feeds
        *earlier, last = program.graph.nodes
        for node in earlier:
            values |= {key: np.asarray(untagged(x)) for key, x in interpreter.apply(node, values).items()}
        yield replace(interpreter.bind(last, values), must_fold=False)


def calls_of(name):
    return (call for call in all_calls_of(name) if call.op.moves or axes_of(call))


def results(calls):
    """The wanted outputs of each call, from one program."""

    def run():
        with onnx_semantics(calls[0].ctx.settings):
            return [{i: untagged(y) for i, y in enumerate(call()) if call.ctx.wants(i)} for call in calls]

    return jax.tree.map(np.asarray, jax.jit(run)())


def other_items(call, index, x):
    """Different values that the input can still take."""
    parameter = call.op.parameter(index)
    if is_float(x.dtype):
        return (np.flip(x).astype(np.float64) * 0.75).astype(x.dtype)
    return np.flip(x) // 2 if parameter.holds is Holds.CODES else x


def places_of(call, axes, label):
    """The axes with a label in each input, but for those that broadcast."""
    found = {
        i: [axis for axis in range(np.ndim(x)) if axes.of_input(i, axis) == label]
        for i, x in enumerate(call.args)
    }
    size = max(call.args[i].shape[axis] for i in found for axis in found[i])
    return {
        i: own[0] for i, own in found.items() if len(own) == 1 and call.args[i].shape[own[0]] == size
    }, size


def with_args(call, changed):
    return replace(call, args=[changed.get(index, x) for index, x in enumerate(call.args)])


def joined(call, places, tails):
    return with_args(call, {i: np.concatenate([call.args[i], tails[i]], axis) for i, axis in places.items()})


def same(got, want):
    tolerance = 2e-2 if want.dtype.itemsize < 4 else 1e-4
    assert_close(*(x.astype(np.float64) for x in (got, want)), rtol=tolerance, atol=tolerance)


def trials(call, axes):
    """For each label that something is claimed of: the calls to make, and the check of their results."""
    used = (axes.of_input(i, axis) for i, x in enumerate(call.args) for axis in range(np.ndim(x)))
    for label in dict.fromkeys(label for label in used if label is not None):
        places, size = places_of(call, axes, label)
        if not places:
            continue
        others = {i: other_items(call, i, call.args[i]) for i in places}

        def in_halves(y, index, label=label, size=size):
            labels = axes.of_output(index)
            has_axis = label in labels and y.shape[labels.index(label)] == 2 * size
            return np.split(y, 2, labels.index(label)) if has_axis else [y]

        def parts_join(first, second, both, in_halves=in_halves):
            for index, y in both.items():
                for got, want in zip(in_halves(y, index), (first[index], second[index]), strict=True):
                    same(got, want)

        def goes_unnoticed(first, both, in_halves=in_halves):
            for index, y in both.items():
                same(in_halves(y, index)[0], first[index])

        def parts_combine(first, second, both):
            same(both[0] * (1 + call.op.divides), np.asarray(call.op.monoid.combine(first[0], second[0])))

        halves = [with_args(call, others), joined(call, places, others)]
        if axes.keeps(label):
            yield halves, parts_join
            continue
        if call.op.monoid and label not in axes.outputs[0]:
            yield halves, parts_combine
        if call.op.neutral and not call.op.divides:
            filler = {i: np.full_like(call.args[i], call.op.neutral(call.args[i].dtype)) for i in places}
            yield [joined(call, places, filler)], goes_unnoticed


@pytest.fixture(autouse=True)
def _with_64_bits():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", DECLARING)
def test_an_operator_does_what_its_traits_say(name):
    is_thorough = settings().max_examples >= settings.get_profile("thorough").max_examples
    tried = list(itertools.islice(calls_of(name), None if is_thorough else 3))
    assert tried
    for call in tried:
        axes = axes_of(call)
        planned = list(trials(call, axes)) if axes else []
        first, *others = results([call, *(changed for calls, _ in planned for changed in calls)])
        for calls, check in planned:
            check(first, *(others.pop(0) for _ in calls))
        if names := call.op.moves or call.op.selects:
            sources = [call.args[i] for i in call.op.places(names, len(call.args))]
            sources += [call.attributes.get(name) for name in names]  # as older opsets give them
            items = np.concatenate([[0], *(np.ravel(x).astype(np.float32) for x in sources if x is not None)])
            assert np.isin(first[0].astype(np.float32), items).all()
        if call.op.moves and call.op.foldable and (moved := replace(call, must_fold=True).moved(np.ravel)):
            for index, y in first.items():
                same(moved[index], y)


@pytest.mark.parametrize("name", FORMS)
def test_traits_name_real_inputs(name):
    for op in FORMS[name]:
        inputs = {parameter.name for parameter in (*op.inputs, op.variadic) if parameter}
        named = {*op.moves, *op.selects, *op.singular, *op.positions, *op.learns, *op.integers, *op.ranks}
        assert named | {*op.untrained, op.sized_by} - {""} <= inputs
        assert op.elementwise or op.axes
