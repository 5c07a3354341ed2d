import contextlib
import functools
import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import onnx2jax
from tests import data_parallel
from tests.networks import IMAGE, NETWORKS, conv_net
from tests.support import assert_close, graph, normal, reference

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
SOME = pytest.mark.parametrize(
    ("name", "kind"),
    [("conv", AxisType.Auto), ("attention", AxisType.Explicit), ("recurrent", AxisType.Explicit)],
)


@functools.cache
def case(name):
    """A model, an input, ONNX Runtime's output, and the gradient on one device."""
    build, x = NETWORKS[name]
    model = onnx2jax.compile(build())
    return model, x, reference(build(), {"x": x})[0], jax.tree.leaves(jax.jit(jax.grad(loss))(model, x))


def loss(model, x):
    return jax.numpy.sin(model(x)).sum()


def split(tree, mesh, axis="data"):
    """Along the first axis that the two devices divide."""

    def sharding(x):
        even = [size % 2 == 0 for size in x.shape]
        return jax.NamedSharding(mesh, jax.P(*[None] * even.index(True), axis))

    return jax.device_put(tree, jax.tree.map(sharding, tree))


@KINDS
@pytest.mark.parametrize("name", NETWORKS)
def test_a_split_batch_stays_split(name, kind):
    model, x, want, _ = case(name)
    y = model(split(x, jax.make_mesh((2,), ("data",), (kind,))))

    assert y.sharding.spec[0] == "data" and y.sharding.mesh.axis_types == (kind,)
    assert_close([y, model(x)], [want, want])


@SOME
def test_split_weights_give_the_same_outputs_and_gradients(name, kind):
    model, x, want, gradient = case(name)
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    model = split(model, mesh)

    assert_close(model(x), want)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(loss))(model, split(x, mesh))
    assert_close(jax.tree.leaves(got), gradient)
    assert jax.tree.map(jax.typeof, got.params) == jax.tree.map(jax.typeof, model.params)


@KINDS
def test_packed_weights_stay_split(kind):
    model = onnx2jax.compile(graph("t = Transpose(w) y = MatMul(x, t)", x="float[3,4]", w=normal(6, 4)))
    model = split(model, jax.make_mesh((2,), ("data",), (kind,)))

    assert_close(model(normal(3, 4)), normal(3, 4) @ normal(6, 4).T)
    assert [w.addressable_data(0).shape for w in jax.tree.leaves(list(model._packed.values()))] == [(4, 3)]


@pytest.mark.parametrize("set_mesh", [False, True])
def test_a_model_off_the_mesh_trains_on_an_explicitly_split_batch(set_mesh):
    model, x, _, gradient = case("conv")
    mesh = jax.make_mesh((2,), ("data",))

    @jax.jit
    def step(model, x):
        return jax.tree.map(lambda w, g: w - g, model, jax.grad(loss)(model, x))

    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        got = jax.tree.leaves(step(model, split(x, mesh)))
    assert_close(got, [w - g for w, g in zip(jax.tree.leaves(model), gradient, strict=True)])


def test_a_first_call_on_a_mesh_does_not_bind_later_calls_to_it():
    model, mesh = onnx2jax.compile(conv_net()), jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh):
        first = jax.jit(model)(split(IMAGE, mesh))
    assert_close(model(jax.device_put(IMAGE, jax.devices()[1])), first)


def test_vmap_maps_a_batch_of_one_over_an_explicit_axis():
    model, mesh = onnx2jax.compile(conv_net(batch=1)), jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh):
        y = jax.jit(jax.vmap(model))(split(IMAGE[:, None], mesh))
    assert y.sharding.spec[0] == "data"
    assert_close(np.asarray(y)[:, 0], case("conv")[2])


def test_an_output_is_split_along_the_axis_of_the_same_name():
    model = onnx2jax.compile(graph("y = Transpose(x)", "float[T,batch] y", x="float[batch,T]"))
    y = model(split(normal(4, 4), jax.make_mesh((2,), ("data",))))
    assert y.sharding.spec == jax.P(None, "data")
    assert_close(y, normal(4, 4).T)


def test_stages_and_keys_work_on_an_explicit_mesh():
    body = "r = RandomUniformLike(x) p = Relu(x) i = NonZero(p) t = Cast<to=1>(i) y = ReduceSum(t)"
    model, x = onnx2jax.compile(graph(body, "y, r", x="float[4,3]")), normal(4, 3)
    assert_close(list(model(split(x, jax.make_mesh((2,), ("data",))))), list(model(x)))


@SOME
def test_shard_map_gives_the_same_outputs_and_gradients(name, kind):
    model, x, want, gradient = case(name)
    mesh = jax.make_mesh((2,), ("data",), (kind,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=(jax.P("data"), jax.P()))
    def both(passed, x):
        return model(x), jax.grad(lambda m: jax.lax.psum(loss(m, x), "data"))(passed)

    assert_close(jax.tree.leaves(both(model, split(x, mesh))), [want, *gradient])


def test_two_processes_take_the_training_steps_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-m", data_parallel.__name__, address, str(tmp_path)]
    workers = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in (0, 1)]
    try:
        want = data_parallel.train(onnx2jax.compile(conv_net()), data_parallel.IMAGES)
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    for rank in (0, 1):
        trained = onnx2jax.compile(tmp_path / f"{rank}.onnx")
        assert_close(jax.tree.leaves(trained), jax.tree.leaves(want))
        assert "process_allgather" in json.loads((tmp_path / f"{rank}.json").read_text())["split save"]


@pytest.mark.parametrize("has_leaves", [True, False])
def test_weights_that_are_no_leaves_are_not_moved_on_each_call(has_leaves):
    body = "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to=1>(i) y = Add(f, b)"
    bias = normal(64) if has_leaves else np.float32(1)
    proto, x = graph(body, x="float[2,64]", w=(normal(64, 64) * 30).astype(np.int8), b=bias), normal(2, 64)
    second = jax.devices()[1]
    model, placed = jax.device_put((onnx2jax.compile(proto), x), second)
    assert_close([model(placed)], reference(proto, {"x": x}))

    with jax.transfer_guard_device_to_device("disallow"):
        assert model(placed).devices() == {second}
