"""Holds every registered operator's derivatives against finite differences."""

import contextlib
import functools
import importlib
import re
import warnings
import zlib

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from onnx.backend.test.loader import load_model_tests

import onnx2jax
from onnx2jax.core.registry import INTERNAL, OPERATORS
from onnx2jax.core.values import Role
from tests.ops.derivative_cases import NOT_DIFFERENTIABLE, WRITTEN
from tests.ops.examples import examples, qualified, with_inputs_for_all
from tests.support import assert_close, attributes, declared, graph, ints, normal

importlib.import_module("onnx2jax.api.model")  # registers every operator

EXCUSED = {name for names in NOT_DIFFERENTIABLE.values() for name in names.split()}
STEP = 2e-3


REGISTERED = sorted(qualified(*key) for key in OPERATORS if key[0] != INTERNAL)


def is_float32(value):
    return getattr(value, "dtype", None) == np.float32


@functools.cache
def suite():
    """The node suite's cases from floats to floats by operator; first the smallest with the most inputs."""
    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    cases = {}
    for case in sorted(loaded, key=lambda case: case.name):
        (inputs, outputs), (node, *others) = case.data_sets[0], case.model.graph.node
        floats = [x for x in inputs if is_float32(x)]
        tame = all(x.size and np.all(np.abs(x) < 1e5) for x in floats)
        if floats and tame and any(map(is_float32, outputs)) and not others:
            feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=False))
            size = sum(x.size for x in floats)
            rank = (size > 2000, -len(floats), size < 6, size)
            cases.setdefault(qualified(node.domain, node.op_type), []).append((rank, case.model, feeds))
    return {name: [case[1:] for case in sorted(found, key=lambda c: c[0])] for name, found in cases.items()}


def cases_of(name):
    """Written cases whose last node it is, then the suite's, then written ones that use it on the way."""
    kinds = [[qualified(node.domain, node.op_type) for node in proto.graph.node] for proto, _ in WRITTEN]
    ending, using = (
        [case for case, used in zip(WRITTEN, kinds, strict=True) if name in used[start:]] for start in (-1, 0)
    )
    return ending + suite().get(name, []) + using


def static_inputs(model):
    nodes = model._program.graph.nodes
    return {
        n for node in nodes for i, n in enumerate(node.inputs) if node.op.parameter(i).role is Role.STATIC
    }


def as_function(proto, feeds):
    """The float outputs as a function of the float inputs that set no shape, and a point off any tie."""
    model = onnx2jax.compile(proto)
    fixed = static_inputs(model)
    point = {
        name: x * (1 - 0.05 * np.abs(normal(*x.shape, seed=name))) + np.float32(0.02)
        for name, x in feeds.items()
        if is_float32(x) and name not in fixed
    }
    return lambda xs: [y for y in model.run(feeds | xs).values() if is_float32(y)], point


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]).astype(float)


def assert_slope(got, up, down, what):
    want = (flat(up) - flat(down)) / (2 * STEP)
    noise = 4 * np.finfo(np.float32).eps * np.linalg.norm(flat(up)) / STEP
    assert np.linalg.norm(flat(got) - want) <= 0.02 * np.linalg.norm(want) + noise + 1e-6, what


def check_derivatives(function, point, *, second_order):
    def mixed(xs):
        return sum((y * normal(*y.shape)).sum() for y in function(xs))

    def everything(xs, direction):
        value, forward = jax.jvp(function, (xs,), (direction,))
        if second_order:
            return value, forward, *jax.jvp(jax.grad(mixed), (xs,), (direction,))
        return value, forward, jax.grad(mixed)(xs), None

    zeros = jax.tree.map(np.zeros_like, point)
    with contextlib.suppress(onnx2jax.NotStatic):  # a result whose size depends on values runs in stages
        everything = jax.jit(everything).lower(point, point).compile()

    for name, x in point.items():
        direction = zeros | {name: np.sign(normal(*x.shape, seed=1)) * np.clip(np.abs(x), 0.1, 1)}
        up, down = (everything(point | {name: x + h * direction[name]}, zeros) for h in (STEP, -STEP))
        value, forward, gradient, curvature = everything(point, direction)

        assert_slope(forward, up[0], down[0], f"forward mode, to {name}")
        terms = flat(forward) * flat([normal(*y.shape) for y in value])
        error = flat(gradient) @ flat(direction) - terms.sum()
        assert abs(error) <= 1e-3 * np.abs(terms).sum() + 1e-5, f"reverse mode, to {name}"
        if second_order:
            assert_slope(curvature, up[2], down[2], f"second order, to {name}")

    value, _, gradient, _ = everything(zeros, zeros)
    assert np.isfinite(flat(gradient)).all() or not np.isfinite(flat(value)).all(), "at zero"


def test_every_excuse_names_an_operator():
    assert not EXCUSED.difference(REGISTERED)


@pytest.mark.parametrize("name", [name for name in REGISTERED if name not in EXCUSED])
def test_derivatives_match_finite_differences(name):
    cases = cases_of(name)
    assert cases, "add a case to WRITTEN, or a reason to NOT_DIFFERENTIABLE, in derivative_cases.py"
    check_derivatives(*as_function(*cases[0]), second_order=zlib.crc32(name.encode()) % 3 == 0)


@pytest.mark.filterwarnings("ignore::onnx2jax.PrecisionWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", sorted(examples()))
def test_derivatives_do_not_depend_on_the_callers_promotion_rules(name, dtype):
    proto, feeds = with_inputs_for_all(*examples()[name][0])
    model = onnx2jax.compile(proto)
    feeds = {key: x.astype(dtype) if is_float32(x) else x for key, x in feeds.items()}
    point = {key: x for key, x in feeds.items() if x.dtype == dtype and key not in static_inputs(model)}

    def floats(xs):
        outputs = jax.tree.leaves(model.run(feeds | xs))
        return [y for y in outputs if getattr(y, "dtype", None) in (np.float32, np.float16)]

    def both_modes(xs):
        ys, backward = jax.vjp(floats, xs)
        return jax.jvp(floats, (xs,), (xs,)), backward(ys)

    try:
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            jax.eval_shape(both_modes, point)
    except onnx2jax.Error as refusal:  # some examples have no gradient under jit, whatever the options
        with pytest.raises(type(refusal), match=re.escape(str(refusal))):
            jax.eval_shape(both_modes, point)


# Near a kink, or where a slope is all but zero, the float32 differences above cannot judge.


def of_one_input(body, x, **others):
    return onnx2jax.compile(graph(body, x=declared(x), **others))


def curvature(model, x):
    return jax.hessian(lambda x: model(x).ravel()[0])(x).reshape(x.size, x.size)


def test_mean_variance_normalization_of_close_values():
    x = 1 + 1e-3 * normal(1, 1, 1, 4).astype(float)
    with jax.enable_x64(True):
        model = of_one_input("y = MeanVarianceNormalization(x)", x)
        check_grads(model, (x,), 2, eps=1e-7, atol=1e-6, rtol=1e-6)


def test_mean_variance_normalization_of_a_constant_has_the_slope_that_epsilon_sets():
    x = np.ones((1, 1, 1, 2), np.float32)
    model = of_one_input("y = MeanVarianceNormalization(x)", x)
    assert_close(jax.jacrev(model)(x).reshape(2, 2), np.float32([[0.5, -0.5], [-0.5, 0.5]]) * 1e9)
    assert np.isfinite(curvature(model, x)).all()


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-14), (np.float32, 2e-6)])
def test_a_saturated_rnn_has_its_curvature_to_the_rounding_of_tanh(dtype, error):
    x, one = dtype([[[3], [5], [7], [-9], [30]]]), np.ones((1, 1, 1), dtype)
    with jax.enable_x64(dtype is np.float64):
        model = of_one_input("y = RNN<hidden_size=1>(x, w, w)", x, w=one)
        got = np.diag(jax.hessian(lambda x: model(x).sum())(x).reshape(5, 5))
    exact = x.ravel().astype(float)
    np.testing.assert_allclose(got, -2 * np.tanh(exact) / np.cosh(exact) ** 2, 0, error)


def test_a_saturated_rnn_carries_its_curvature_between_steps():
    x, weights = 3 + normal(3, 2, 2).astype(float), np.ones((2, 2, 2))
    with jax.enable_x64(True):
        model = of_one_input('y = RNN<direction="bidirectional">(x, w, r)', x, w=weights / 2, r=weights)
        check_grads(model, (x,), 2, modes=["rev"], eps=1e-4, atol=1e-9, rtol=1e-6)


@pytest.mark.parametrize("ratio", [0, 2])
def test_the_maximum_of_roi_align_has_a_slope_to_its_boxes(ratio):
    """The step is too short to move a sample across a pixel, or the maximum to another corner."""
    boxes, image = np.array([[0.3, 0.9, 4.4, 3.7], [2.2, 1.1, 7.3, 4.6]]), normal(1, 2, 6, 6).astype(float)
    options = attributes(mode="max", output_height=2, output_width=2, sampling_ratio=ratio)
    with jax.enable_x64(True):
        model = of_one_input(f"y = RoiAlign{options}(image, x, i)", boxes, image=image, i=ints(0, 0))
        check_grads(jax.jit(model), (boxes,), 1, eps=1e-6, atol=1e-7, rtol=1e-7)
        assert jax.grad(lambda x: model(x).sum())(boxes).all()


@pytest.mark.parametrize("bounds", [None, {"y": 3}])
@pytest.mark.parametrize("axis", [0, -1])
def test_unique_gives_its_gradient_to_the_first_of_equal_slices(axis, bounds):
    """Parting equal slices changes the result's shape, so finite differences say nothing here."""
    rows, seeds, want = [[2, 1], [0, 5], [2, 1]], [[1, 2], [3, 4]], [[3, 4], [1, 2], [0, 0]]
    x, seeds, want = (np.moveaxis(np.float32(z), 0, axis) for z in (rows, seeds, want))
    model = onnx2jax.compile(graph(f"y = Unique<axis={axis}>(x)", x=declared(x)), bounds=bounds)

    def total(x):
        y = model(x)
        return ((y.array if isinstance(y, onnx2jax.Padded) else y)[:2, :2] * seeds).sum()

    slope = jax.jit(jax.grad(total)) if bounds else jax.grad(total)
    assert_close(slope(x), want)
