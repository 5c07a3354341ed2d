"""Latency after a reflected start, what compiles when, state across chunk sizes, and serving."""

import copy
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, joined, pads, streamable
from tests.support import assert_close, normal, reference

REFLECTING = streamable(
    """a = Pad<mode="reflect">(x, three) b = Conv<strides=[2]>(a, k5) t = Transpose<perm=[2,0,1]>(b)
    h, last = GRU<hidden_size=2>(t, w, r) s = Squeeze(h, v1) u = Transpose<perm=[1,2,0]>(s)
    c = Pad<mode="reflect">(u, two) y = Conv(c, k3)""",
    "y, last",
    three=pads(3, 0),
    two=pads(2, 0),
    w=normal(1, 6, 2),
    r=normal(1, 6, 2),
)
CENTRED = streamable("c = Conv<pads=[2,2]>(x, k5) y = CumSum(c, s2) m = ReduceMean(c, v2)", "y, m")


def pulsified(model, size, **options):
    return onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=size, **options)


@pytest.fixture(scope="module")
def reflecting():
    return assert_streams(REFLECTING, delay=2, size=2, lengths=(6, 7, 8, 15))


@pytest.fixture(scope="module")
def centred():
    return pulsified(CENTRED, 4)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("length", [6, 7, 15])
def test_push_holds_nothing_back_after_a_reflected_start(reflecting, length, compilations):
    x, live = normal(1, 2, length), reflecting.open()
    compilations.clear()

    parts = [live.push(x[..., at : at + 2]) for at in range(0, length, 2)]

    assert [part["y"].shape[2] for part in parts[: length // 2]] == [0, 0, 3, 1, 1, 1, 1][: length // 2]
    assert_close(joined(reflecting, [*parts, live.close()]), reference(REFLECTING, {"x": x}))
    assert compilations == []


def test_an_input_may_end_inside_the_opening():
    model = streamable('a = Pad<mode="reflect">(x, p) y = Conv(a, k6)', p=pads(5, 0))
    x, live = normal(1, 2, 7), pulsified(model, 4).open()
    assert live.push(x).shape[2] == 0
    assert_close([live.close()], reference(model, {"x": x}))


def test_rows_open_at_different_steps_with_the_right_gradient(reflecting):
    chunks, delay = normal(8, 1, 2, 2), reflecting.outputs["y"].delay

    def streamed(chunks, pauses):
        def step(state, index):
            state, ys = reflecting.step(state, chunks[index - pauses], active=index >= pauses)
            return state, ys["y"][..., 0]

        ys = jax.lax.scan(step, reflecting.init(), np.arange(8))[1]
        return jax.lax.dynamic_slice_in_dim(ys, pauses + delay, 4).sum()

    def whole(chunks):
        return onnx2jax.compile(REFLECTING)(chunks.transpose(1, 2, 0, 3).reshape(1, 2, -1))["y"][
            ..., :4
        ].sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(streamed), (None, 0)))(chunks, np.array([0, 2]))
    for row in range(2):
        assert_close([values[row], slopes[row]], list(jax.jit(jax.value_and_grad(whole))(chunks)))


def test_valid_and_a_new_length_compile_nothing(centred, compilations):
    state, _ = centred.step(centred.init(), normal(1, 2, 4))
    centred.scan(normal(1, 2, 5))
    compilations.clear()

    centred.step(state, normal(1, 2, 4), valid=3)
    x = normal(1, 2, 777)

    assert_close(list(centred.scan(x)), reference(CENTRED, {"x": x}), atol=1e-4)
    assert compilations == []


@pytest.mark.parametrize("spread", [False, True], ids=["one device", "a mesh"])
def test_a_stream_runs_where_its_arrays_are(spread, compilations):
    model, x = streamable("y = Conv<pads=[1,1]>(x, k3)", x="float[2,2,T]"), normal(2, 2, 9)
    stream, mesh = pulsified(model, 4), jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    split, whole = (
        jax.NamedSharding(mesh, spec) if spread else jax.devices("cpu")[1]
        for spec in (jax.P("rows"), jax.P())
    )
    placed, moved, want = jax.device_put(x, split), jax.device_put(stream, whole), reference(model, {"x": x})
    for y in (stream.scan(placed), moved.scan(x)):
        assert y.devices() == placed.devices()
        assert_close([y], want)
    assert stream.scan(placed).sharding.is_equivalent_to(placed.sharding, 3)

    live = moved.open()
    compilations.clear()
    assert_close(joined(stream, [live.push(x), live.close()]), want)
    assert compilations == []


@pytest.mark.parametrize("length", [6, 7, 8, 9])
def test_flush_steps_and_output_lengths(centred, reflecting, length):
    for stream, model in ((centred, CENTRED), (reflecting, REFLECTING)):
        (frames, _), fact = reference(model, {"x": normal(1, 2, length)}), stream.outputs["y"]
        steps = -(-length // stream.inputs["x"].size) + stream.flush_steps
        assert list(stream.output_lengths(length).values()) == [frames.shape[2], None]
        assert steps * fact.size - fact.delay >= frames.shape[2]
    assert (centred.flush_steps, pulsified(streamable("y = Relu(x)"), 4).flush_steps) == (1, 0)


def test_reset_and_snapshots(centred):
    x, other, live = normal(1, 2, 14), normal(1, 2, 8), centred.open()
    first, snapshot = live.push(x[..., :6]), copy.copy(live)
    got = joined(centred, [first, live.push(other), live.close()])
    assert_close(got, reference(CENTRED, {"x": np.concatenate([x[..., :6], other], 2)}))

    want = reference(CENTRED, {"x": x})
    assert_close(joined(centred, [first, snapshot.push(x[..., 6:]), snapshot.close()]), want)
    live.reset()
    assert_close(joined(centred, [live.push(x), live.close()]), want)


ATTENDING = POSITIONS + (
    """own = Unsqueeze(at, v1) t = Transpose<perm=[0,2,1]>(x) scores = MatMul(t, x) behind = Sub(own, at)
    past = GreaterOrEqual(behind, s0) near = Less(behind, s5) band = And(past, near)
    kept = Where(band, scores, never) weights = Softmax(kept) z = MatMul(weights, t)
    y = Transpose<perm=[0,2,1]>(z) m = ReduceMean(y, v2)"""
)


@pytest.mark.parametrize("model", [CENTRED, streamable(ATTENDING, "y, m")], ids=["centred", "attending"])
def test_state_passes_between_chunk_sizes(model):
    x, wide, narrow = normal(1, 2, 12), pulsified(model, 4), pulsified(model, 1)
    state, first = wide.step(wide.init(), x[..., :4])
    state, rest = jax.lax.scan(narrow.step, state, np.moveaxis(x[..., 4:8, None], 2, 0))
    state, third = wide.step(state, x[..., 8:])
    _, last = wide.step(state, x[..., :4], valid=0)

    frames = np.concatenate([first["y"], *rest["y"], third["y"], last["y"]], 2)
    assert_close([frames[..., wide.outputs["y"].delay :][..., :12], last["m"]], reference(model, {"x": x}))


def test_state_that_would_be_wrong_is_refused(centred, reflecting):
    narrow, chunk = pulsified(CENTRED, 1), normal(1, 2, 4)
    between, _ = narrow.step(narrow.init(), normal(1, 2, 1))
    with pytest.raises(onnx2jax.InvalidInput, match="taken 1 frames"):
        centred.step(between, chunk)
    spoilt, ys = jax.jit(centred.step)(between, chunk)
    assert np.isnan(ys["y"]).all() and np.isnan(narrow.step(spoilt, normal(1, 2, 1))[1]["y"]).all()

    for stream in (centred, pulsified(REFLECTING, 4)):
        with pytest.raises(onnx2jax.InvalidInput, match="from another stream"):
            stream.step(reflecting.init(), chunk)


def test_the_server_example_gives_each_client_its_whole_output(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, model = importlib.import_module("stream_server"), streamable("y = Conv<pads=[1,5]>(x, k7)")
    xs = {0: normal(1, 2, 21), 1: normal(1, 2, 8), 2: normal(1, 2, 3), 30: normal(1, 2, 13)}
    arrivals = {tick: example.halting(x, 4, pause_every=2 + tick) for tick, x in xs.items()}

    served = dict(example.serve(pulsified(model, 4), arrivals, rows=2))

    assert served.keys() == xs.keys()
    for tick, x in xs.items():
        assert_close([served[tick]], reference(model, {"x": x}))
