import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, assert_matches, attributes, graph, ints, normal


def scan(
    step="u = Add(v, f) s = Mul(u, f)", *, inputs="h, x", opset=21, x="float[?,?]", h="float[?]", **options
):
    listed = attributes(num_scan_inputs=1, **options)[1:-1]
    nodes = f"[sweep] y, ys = Scan({inputs}) <{listed}, body = g (v, f) => (u, s) {{ {step} }}>"
    return graph(nodes, "y, ys", opset=opset, h=h, x=x, zero=np.float32(0), lengths=ints(3, 1))


@pytest.mark.parametrize(
    ("source", "target", "backwards"), [(0, 1, (1, 0)), (1, 0, (0, 1)), (-1, -1, (1, 1))]
)
def test_every_axis_and_direction(source, target, backwards):
    axes = {"scan_input_axes": [source], "scan_output_axes": [target]}
    proto = scan(**axes, scan_input_directions=[backwards[0]], scan_output_directions=[backwards[1]])
    assert_matches(proto, {"h": normal(3), "x": normal(3, 3)})


def test_no_frames_give_the_initial_state():
    assert_close(list(onnx2jax.compile(scan())(normal(2), normal(0, 2))), [normal(2), normal(0, 2)])


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_opset_8_has_a_batch_axis_and_lengths(lengths):
    proto = scan(inputs=f"{lengths}, h, x", opset=8, x="float[2,3,2]", h="float[2,2]", directions=[1])
    assert_matches(proto, {"h": normal(2, 2), "x": normal(2, 3, 2)})


def test_a_body_with_value_dependent_shapes_runs_from_the_host():
    proto = scan("p = Greater(f, zero) g = Compress(f, p) s = ReduceSum(g) u = Add(v, s)")
    model = assert_matches(proto, {"h": normal(2), "x": normal(3, 2)})
    slope = jax.grad(lambda x: model(normal(2), x)["ys"].sum())(normal(3, 2))
    assert_close(slope, np.float32(normal(3, 2) > 0))


def test_second_derivatives():
    model = onnx2jax.compile(scan("u = Mul(v, f) s = Identity(u)"))
    curvature = jax.hessian(lambda x: model(np.float32([1]), x[:, None])["y"][0])(np.float32([2, 3, 5]))
    assert_close(curvature, np.float32([[0, 5, 3], [5, 0, 2], [3, 2, 0]]))


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (scan(inputs="h, h, x"), "2 inputs and 2 outputs, but needs 3"),
        (scan("u = Concat<axis=0>(v, f) s = Identity(f)"), "changes the shape or type of the state"),
        (scan(scan_input_axes=[0, 1]), "must have 1 items"),
    ],
)
def test_a_malformed_scan_is_named_with_the_cause(proto, cause):
    with pytest.raises(onnx2jax.InvalidModel, match=f"'sweep'.*{cause}"):
        onnx2jax.compile(proto)(normal(2), normal(3, 2))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("step", ["r = Reshape(f, lengths)", "r = Compress(f, keep)"])
def test_no_frames_give_the_rows_that_the_body_declares(step, wrap):
    body = f"g (f) => (int32[3,1] s) {{ keep = Cast<to=9>(f) {step} s = Cast<to=6>(r) }}"
    nodes = f"y = Scan(x) <num_scan_inputs=1, scan_output_axes=[1], body = {body}>"
    model = onnx2jax.compile(graph(nodes, x="float[?,?]", lengths=ints(3, 1)))
    assert_close(wrap(model)(normal(0, 2)), np.zeros((3, 0, 1), np.int32))
