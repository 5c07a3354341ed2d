"""Plain calls with sizes that vary: what they compile, and that no bucket shows."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

import onnx2jax
from onnx2jax import InvalidInput, Padded, RecompileWarning
from onnx2jax.runtime import programs
from tests.support import assert_close, graph, ints, normal, reference

pytestmark = pytest.mark.filterwarnings("error::onnx2jax.RecompileWarning")

ONE_BUCKET = range(33, 49)
SOFTMAX = graph("y = Softmax(x)", x="float[N]")
POSITIVE = graph("m = Greater(x, zero) y = Compress(x, m)", x="float[N]", zero=np.float32(0))


@pytest.fixture
def compiled():
    """A list that gains an item whenever XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def vectors(lengths):
    return [{"x": normal(n)} for n in lengths]


def sweep(proto, calls, place=lambda x: x, **options):
    model = onnx2jax.compile(proto, **options)
    for feeds in calls:
        got = model.run({name: place(x) for name, x in feeds.items()}).values()
        assert_close([y.trim() if isinstance(y, Padded) else y for y in got], reference(proto, feeds))
    return model


def test_one_shape_is_never_padded(compiled, monkeypatch):
    monkeypatch.setattr(programs.Request, "padded_arguments", None)
    sweep(SOFTMAX, vectors([35] * 3))

    assert len(compiled) == 1


@pytest.mark.parametrize("declared", ["float[N]", "float[?]", "float[]"])
def test_a_second_size_compiles_its_whole_bucket(compiled, declared):
    sweep(graph("y = Softmax(x)", x=declared), vectors(ONE_BUCKET), jax.device_put)

    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("buckets", "lengths", "count"),
    [(False, range(33, 36), 3), ({"N": [40, 9]}, range(2, 41), 2), ({"N": [9]}, range(9, 17), 3)],
)
def test_given_buckets_count_from_the_first_call(compiled, buckets, lengths, count):
    sweep(SOFTMAX, vectors(lengths), buckets=buckets)

    assert len(compiled) == count


@pytest.mark.parametrize("sizes", [[], 16, np.array(16), [0], [2.5], [True], "16", [2**31]], ids=repr)
def test_bad_bucket_sizes_are_refused(sizes):
    with pytest.raises(InvalidInput, match="list of positive integers"):
        onnx2jax.compile(SOFTMAX, buckets={"N": sizes})


@pytest.mark.parametrize(("buckets", "message"), [([16], "a dict of sizes"), ({"T": [16]}, "are 'N'")])
def test_buckets_must_name_dimensions(buckets, message):
    with pytest.raises(InvalidInput, match=message):
        onnx2jax.compile(SOFTMAX, buckets=buckets)


def test_one_item_broadcasts_and_unequal_sizes_are_rejected():
    proto = graph("y = Add(a, b)", a="float[N]", b="float[M]")
    sizes = [(9, 9), (10, 10), (10, 1), (1, 11), (0, 1), (0, 0), (1, 1)]
    model = sweep(proto, [{"a": normal(n), "b": normal(m)} for n, m in sizes])

    with pytest.raises(InvalidInput, match="Add"):
        model(normal(10), normal(11))


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_jax_arrays_of_another_type_do_not_compile_for_each_size(compiled, dtype):
    calls = [{"x": np.arange(n, dtype=dtype) % 9} for n in ONE_BUCKET]
    sweep(graph("y = Mul(x, x)", x=f"{dtype}[N]"), calls, lambda x: jax.device_put(x.astype(np.int32)))

    assert len(compiled) == 2


def test_a_result_stays_on_the_device_of_its_input():
    device = jax.devices("cpu")[-1]
    model = onnx2jax.compile(SOFTMAX, buckets={"N": [8]})

    y = model(jax.device_put(normal(5), device))

    assert (y.devices(), y.committed) == ({device}, True)


def test_a_sharded_input_is_not_gathered_to_be_padded():
    model = onnx2jax.compile(graph("y = Softmax(x)", x="float[2,T]"), buckets={"T": [8]})
    by_row = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "rows"), jax.P("rows"))

    y = model(jax.device_put(normal(2, 5), by_row))

    assert y.sharding.is_equivalent_to(by_row, 2)


def test_a_key_gives_the_same_numbers_and_compiles_nothing(compiled):
    proto, key = graph("y = RandomUniformLike(x)", x="float[3,N]"), jax.random.key(3)
    model, x = onnx2jax.compile(proto, buckets={"N": [16]}), normal(3, 5)
    assert_close(model(x, rng=key), onnx2jax.compile(proto, buckets=False)(x, rng=key))
    compiled.clear()

    for length in range(6, 17):
        model(normal(3, length), rng=key)

    assert not compiled


def test_a_cache_and_its_mask_grow_in_one_program(compiled):
    body = "k = Concat<axis=0>(past, x) s = Add(k, mask) y = Softmax(s)"
    proto = graph(body, "y, k", past="float[P]", x="float[T]", mask="float[S]")
    steps = [(0, 33), *((past, 1) for past in range(33, 65))]
    sweep(proto, [{"past": normal(p), "x": normal(t), "mask": normal(p + t)} for p, t in steps])

    assert len(compiled) <= 4


def test_a_predicted_length_is_padded_between_stages(compiled):
    body = "s = ReduceSum<keepdims=0>(x) n = Ceil(s) i = Cast<to=7>(n) r = Range(zero, i, one) y = Neg(r)"
    proto = graph(body, x="float[2]", zero=np.int64(0), one=np.int64(1))
    sweep(proto, [{"x": np.float32([n - 1, 0.5])} for n in ONE_BUCKET])

    assert len(compiled) <= 3


@pytest.mark.parametrize(
    "selection", ["m = Greater(x, zero) c = Compress(x, m)", "m = Relu(x) i = NonZero(m) c = Gather(x, i)"]
)
def test_what_the_host_selects_does_not_compile_for_each_count(compiled, selection):
    proto = graph(f"{selection} y = Softmax(c)", x="float[N]", zero=np.float32(0))
    sweep(proto, [{"x": np.arange(-3, n, dtype=np.float32)} for n in range(34, 46)])

    assert len(compiled) <= 4


def test_a_window_at_an_offset_compiles_for_few_offsets(compiled):
    body = "end = Add(offset, four) y = Slice(table, offset, end)"
    proto = graph(body, offset="int64[1]", four=ints(4), table=normal(64, 3))
    sweep(proto, [{"offset": ints(n)} for n in [*range(33, 70), *range(-8, 1)]])

    assert len(compiled) <= 12


def test_windows_inside_a_table_share_one_program(compiled):
    body = "end = Add(offset, four) y = Slice(table, offset, end)"
    proto = graph(body, offset="int64[1]", four=ints(4), table=normal(200, 3))
    sweep(proto, [{"offset": ints(n)} for n in range(197)])

    assert len(compiled) == 3  # the offsets 0 and 1 have their own


POSITIONS = "s = Shape(x) n = Squeeze(s) r = Range(zero, n, one) v = Gather(table, r)"


@pytest.mark.parametrize(
    "body",
    [
        f"{POSITIONS} y = Add(v, x)",
        f"""y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N] h) => (bool on, float[N] next) {{
            on = Identity(go) {POSITIONS} next = Max(v, h) }}>""",
        f"""y = Scan(x, table) <num_scan_inputs=1, body = b (float[N] h, float item) => (float[N] next) {{
            {POSITIONS} next = Max(v, h) }}>""",
        f"""top = ReduceMax(x) c = Equal(top, top) y = If(c) <
            then_branch = a () => (float[N] v) {{ {POSITIONS} }},
            else_branch = b () => (float[N] u) {{ u = Neg(x) }}>""",
    ],
    ids=["graph", "Loop", "Scan", "If"],
)
def test_a_position_past_the_end_of_a_table_is_still_rejected(body, compiled):
    counting = {"zero": np.int64(0), "one": np.int64(1), "trips": np.int64(50)}
    proto = graph(body, x="float[N]", table=normal(20), **counting)
    model = sweep(proto, vectors([17, 20]), buckets={"N": [24]})
    assert len(compiled) == 1

    with pytest.raises(InvalidInput, match="index 20 is out of range"):
        model(normal(21))


def test_a_bound_is_checked_with_no_callback(monkeypatch):
    monkeypatch.setattr(jax.debug, "callback", None)
    model = sweep(POSITIVE, vectors([33, 34, 35]), bounds={"y": 30})

    with pytest.raises(InvalidInput, match="exceeds the bound of 30"):
        model(np.ones(36, np.float32))


def test_a_bounded_state_may_shrink_from_trip_to_trip():
    body = """m = Greater(x, low) start = Compress(x, m)
        y = Loop(trips, "", start) <body = b (int64 i, bool go, float[?] h) => (bool on, float[?] rest) {
            on = Identity(go) least = ReduceMin(h) more = Greater(h, least) rest = Compress(h, more) }>"""
    proto = graph(body, x="float[N]", low=np.float32(-9), trips=np.int64(2))

    sweep(proto, vectors([7]), bounds={"start": 8, "rest": 8})


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.checking_leaks, jax.enable_x64])
def test_a_bounded_result_is_right_in_any_mode_of_jax(mode):
    with mode(True) if mode is not jax.checking_leaks else mode():
        sweep(POSITIVE, vectors([33, 34, 35]), bounds={"y": 30})


def test_a_program_for_inputs_with_one_true_size_does_not_serve_two():
    body = "y = ReduceSum(a) z = ReduceSum(b) w = Relu(x)"
    proto = graph(body, "y, z, w", a="float[A]", b="float[B]", x="float[N]")
    model, ones, size = onnx2jax.compile(proto, buckets={"N": [8]}), np.ones(8, np.float32), np.int32(3)
    model(Padded(ones, [size]), Padded(ones, [size]), normal(5))

    y, z, _ = model(Padded(ones, [3]), Padded(ones, [5]), normal(6))

    assert (y.item(), z.item()) == (3, 5)


@pytest.fixture
def centred(monkeypatch):
    """A model that cannot pad `x`, and can pad `other`."""
    monkeypatch.setattr(programs, "PATIENCE", 3)
    onnx2jax.register_op("CentreOnMean", domain="local")(lambda x: x - x.mean())
    return graph("y = local.CentreOnMean(x) z = Relu(other)", "y, z", x="float[N]", other="float[M]")


def test_a_model_that_keeps_compiling_warns_its_caller_once(centred):
    model = onnx2jax.compile(centred)

    with pytest.warns(RecompileWarning, match="CentreOnMean.*elementwise=True") as caught:
        results = [model(normal(n), normal(1))[0] for n in range(9, 15)]

    assert [warning.filename for warning in caught] == [__file__]
    assert_close(results[-1], normal(14) - normal(14).mean())


def test_a_warning_that_is_an_error_leaves_the_model_usable(centred):
    model = onnx2jax.compile(centred)
    for length in (9, 10, 11):
        model(normal(length), normal(1))

    with warnings.catch_warnings(action="error"):
        with pytest.raises(RecompileWarning):
            model(normal(12), normal(1))
        assert_close(model(normal(12), normal(1))[0], normal(12) - normal(12).mean())


def test_the_buckets_of_another_dimension_do_not_count_towards_the_warning(centred):
    model = onnx2jax.compile(centred)
    model(normal(9), normal(3))

    for length in (5, 7, 9, 13):
        model(normal(10), normal(length))


def test_each_stage_keeps_its_own_programs_and_frees_the_oldest(compiled, monkeypatch):
    monkeypatch.setattr(programs, "KEPT_PROGRAMS", 1)
    proto = graph("m = Relu(x) i = NonZero(m) y = Gather(x, i)", x="float[N]")
    model = sweep(proto, vectors([5, 5]), buckets={"N": [8, 16]})
    assert len(compiled) == 2
    gc.collect()
    alive = len(get_backend().live_executables())

    model(normal(9))
    gc.collect()

    assert len(compiled) > 2
    assert len(get_backend().live_executables()) == alive


def test_threads_share_their_programs(compiled):
    model = onnx2jax.compile(SOFTMAX, buckets={"N": [40, 48]})
    calls = vectors(ONE_BUCKET) * 3

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feeds: model(**feeds), calls))

    assert_close(results, [reference(SOFTMAX, feeds)[0] for feeds in calls])
    assert len(compiled) == 2
