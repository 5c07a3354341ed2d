"""A node that does not fit its operator gives a result or an `onnx2jax.Error`, and never looks like a bug."""

import copy
import random

import jax
import numpy as np
import onnx
import pytest
from hypothesis import settings

import onnx2jax
from tests.ops.derivative_cases import call
from tests.ops.examples import examples, with_inputs_for_all
from tests.support import assert_close, graph, ints, normal

SAMPLE = 5  # trials for each operator, except under the thorough profile


def misfits_of(x):
    yield x[None]
    if x.ndim and x.size:
        yield from (x[0], x.ravel()[0], x[:0], x[..., :0], np.concatenate([x, x]), np.concatenate([x, x], -1))
    if x.dtype.kind in "fiub":
        yield from (x.astype(np.int32 if x.dtype.kind == "f" else np.float32), x.astype(bool))
    if x.dtype.kind == "i":
        yield from (np.zeros_like(x), np.full_like(x, -1))


def mutations(proto, feeds):
    """What changed, the new last node, and the inputs."""
    node = proto.graph.node[-1]
    for index, attribute in enumerate(node.attribute):
        for number in (0, -1, 7) if attribute.type == attribute.INT or attribute.ints else ():
            changed = copy.deepcopy(node)
            if attribute.type == attribute.INT:
                changed.attribute[index].i = number
            elif number > 0:
                changed.attribute[index].ints.pop()
            else:
                changed.attribute[index].ints[0] = number
            yield onnx.printer.to_text(changed)[:200], changed, feeds
    for index in range(len(node.input)):
        changed = copy.deepcopy(node)
        changed.input[index] = ""
        yield f"no input {index}", changed, feeds
    for name, x in feeds.items():
        for misfit in map(np.asarray, misfits_of(x)):
            yield f"{name} as {misfit.dtype}{list(misfit.shape)}", node, feeds | {name: misfit}


def trace(proto, feeds, **options):
    model = onnx2jax.compile(proto, **options)
    jax.eval_shape(lambda: model.run(feeds) and None)


def traced(proto, feeds, rng):
    trace(proto, feeds)


def folded(proto, feeds, rng):
    proto.graph.ClearField("input")
    for name, x in feeds.items():
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=as_tensor(x)))
    trace(proto, {})


def padded(proto, feeds, rng):
    """The first input has an axis whose size depends on values."""
    name, x = next(iter(feeds.items()))
    if x.ndim and x.size:
        axis = rng.randrange(x.ndim)
        proto.graph.node.insert(0, onnx.helper.make_node("Compress", ["whole", "kept"], [name], axis=axis))
        proto.graph.input[0].name = "whole"
        proto.graph.input.append(onnx.helper.make_empty_tensor_value_info("kept"))
        others = {key: value for key, value in feeds.items() if key != name}
        trace(
            proto, others | {"whole": x, "kept": np.ones(x.shape[axis], bool)}, bounds={name: x.shape[axis]}
        )


def streamed(proto, feeds, rng):
    """The first input has a time axis, and the others are stored."""
    (name, x), *others = feeds.items()
    if x.ndim:
        shape = list(x.shape)
        shape[rng.randrange(x.ndim)] = "T"
        proto.graph.ClearField("input")
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, as_tensor(x).data_type, shape))
        proto.graph.initializer.extend(as_tensor(value, key) for key, value in others)
        onnx2jax.pulsify(onnx2jax.compile(proto), axis="T", size=4)


def as_tensor(x, name=None):
    return onnx.numpy_helper.from_array(x, name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(examples()))
def test_a_misfit_is_never_taken_for_a_bug(name):
    rng = random.Random(name)
    trials = [
        (way, proto, *mutation, rng.random())
        for proto, feeds in (with_inputs_for_all(*case) for case in examples()[name][:2])
        for mutation in mutations(proto, feeds)
        for way in (traced, rng.choice([folded, padded, streamed]) if feeds else folded)
    ]
    if settings().max_examples < settings.get_profile("thorough").max_examples:
        trials = rng.sample(trials, min(SAMPLE, len(trials)))
    for way, original, change, node, feeds, seed in trials:
        proto = copy.deepcopy(original)
        proto.graph.node[-1].CopyFrom(node)
        try:
            way(proto, feeds, random.Random(seed))
        except onnx2jax.Error:
            pass
        except Exception as error:
            error.add_note(f"{way.__name__}, with {change}")
            raise


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (call("EyeLike", (2, 2, 2)), "x must have rank 2, not 3"),
        (call("Trilu", (2,)), "x must have rank 2 or more, not 1"),
        (call("SpaceToDepth<blocksize=0>", (1, 1, 2, 2)), "blocksize must be positive, not 0"),
        (call("Sum", (2,), None, (2,)), "its input 1 is missing"),
        (call("Reshape", (2, 2), np.float32([4])), "shape must be integers, not float32"),
        (call("Reshape", (2, 2), ints(2, 2, 0)), "axis 2 is out of range for rank 2"),
        (call("Slice", (2,), np.array([False]), ints(1)), "starts must be integers, not bool"),
        (
            (graph("s = SequenceConstruct(x) y = Relu(s)", x="float[2]"), {"x": normal(2)}),
            "x must be a tensor, not a sequence of 1",
        ),
    ],
)
def test_a_refusal_says_what_does_not_fit(case, message):
    with pytest.raises(onnx2jax.Error, match=message):
        trace(*case)


def test_the_depth_of_one_hot_may_be_a_float():
    model = graph("y = OneHot(i, d, v)", i="int64[2]", d=np.float32(2.5), v=np.float32([0, 1]))
    assert_close(onnx2jax.compile(model)(ints(0, 1)), np.eye(2, dtype=np.float32))
