"""The saved step's format and its refusals. `assert_streams` runs the saved file of every other case."""

from collections import Counter

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.files import saving
from tests.pulse.streaming import POSITIONS, SavedStep, feeds_for, pads, stepped, streamable
from tests.support import assert_close, graph, ints, normal, reference

CENTRED = "y = Conv<pads=[1,1]>(x, k3)"


def pulsed(model, size=4, **options):
    return onnx2jax.pulsify(onnx2jax.compile(model, **options), axis="T", size=size)


def kinds(proto):
    return Counter(node.op_type for node in proto.graph.node)


def assert_saves(model, size=4, lengths=(3, 8, 13), atol=2e-5, **options):
    stream = pulsed(model, size, **options)
    saved = SavedStep(proto := stream.to_onnx())
    for feeds in (feeds_for(stream, length) for length in lengths):
        assert_close(saved(feeds), reference(model, feeds), atol=atol)
    return proto


def test_the_format():
    model = streamable(CENTRED + " z = Mul(y, gain) top = ReduceMax(z, v2)", "z, top", gain="float[1]")
    onnx.helper.set_model_props(model, {"sample_rate": "8000", "onnx2jax.stream": "stale"})
    proto = assert_saves(model)

    assert SavedStep(proto).told == {
        "version": 1,
        "inputs": {"x": {"axis": 2, "size": 4}, "gain": {"axis": None, "size": None}},
        "outputs": {"z": {"axis": 2, "size": 4, "delay": 1}, "top": {"axis": None, "size": None, "delay": 0}},
        "flush_steps": 1,
    }
    assert [entry.key for entry in proto.metadata_props] == ["sample_rate", "onnx2jax.stream"]
    inputs, outputs = ([x.name for x in side] for side in (proto.graph.input, proto.graph.output))
    assert inputs[:3] == ["x", "gain", "valid"] and all(name.startswith("state.") for name in inputs[3:])
    assert outputs == ["z", "top", "z.real", *(f"next_{name}" for name in inputs[3:])]


def test_a_causal_layer_adds_two_nodes_of_glue():
    def nodes(layers):
        body = " ".join(f"x{n + 1} = Conv<pads=[2,0]>(x{n or ''}, k3)" for n in range(layers))
        return kinds(pulsed(streamable(body, f"x{layers}")).to_onnx())

    assert nodes(1).total() <= 32
    assert nodes(3) - nodes(1) == {"Conv": 2, "Concat": 2, "Slice": 2}


@pytest.mark.parametrize("size", [1, 4])
def test_a_recurrence_starts_late_from_a_fixed_state(size):
    body = "c = Conv<pads=[2,2]>(x, k5) t = Transpose<perm=[2,0,1]>(c) "
    body += "y, h, cell = LSTM<hidden_size=3>(t, w, r, , , start, start)"
    model = streamable(body, "y, h, cell", w=normal(1, 12, 2), r=normal(1, 12, 3), start="float[1,1,3]")
    assert kinds(assert_saves(model, size))["LSTM"] == 1


def test_a_batch_first_recurrence_is_saved_time_first():
    values = {"w": normal(1, 9, 2), "r": normal(1, 9, 3)}
    stream = pulsed(graph("y, h = GRU<layout=1>(x, w, r)", "y, h", x="float[2,T,2]", **values))
    x = normal(2, 7, 2)
    y, h = reference(
        graph("y, h = GRU<hidden_size=3>(x, w, r)", "y, h", x="float[T,2,2]", **values),
        {"x": x.swapaxes(0, 1)},
    )
    assert_close(SavedStep(stream.to_onnx())({"x": x}), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)])


@pytest.mark.parametrize(("shift", "branches"), [("float[1]", 1), (np.float32([0.5]), 0)])
def test_priming_stays_in_the_file_only_if_it_reads_a_fixed_input(shift, branches):
    body = "p = Pad(x, before) s = Add(p, shift) c = Conv(s, k2) y = CumSum(c, s2)"
    assert kinds(assert_saves(streamable(body, before=pads(6, 0), shift=shift)))["If"] == branches


def test_the_opening_step_is_a_branch_that_shares_the_weights():
    layer = 'p{0} = Pad<mode="reflect">(x{1}, before) x{0} = Conv(p{0}, k5) '
    body = layer.format(1, "") + layer.format(2, 1) + layer.format(3, 2)
    proto = assert_saves(streamable(body, "x3", before=pads(4, 0)), 2, lengths=(5, 6, 13))
    assert (kinds(proto)["If"], kinds(proto)["Conv"]) == (1, 3)
    assert sum(list(x.dims) == [2, 2, 5] for x in proto.graph.initializer) == 1


def test_an_output_that_waits_for_the_opening_keeps_its_64_bits():
    body = 'a = Pad<mode="reflect">(x, p) b = Conv(a, k3) c = Pad<mode="reflect">(b, p) d = Conv(c, k3) '
    body += "y = ArgMax<axis=1>(d)"
    assert_saves(streamable(body, p=pads(2, 0)), 2, lengths=(3, 8))


def test_an_empty_input_gives_its_padding():
    assert_saves(streamable("y = Pad(x, p, one)", p=pads(2, 1)), lengths=(0, 1))


def test_a_bad_target_is_named(tmp_path):
    stream = pulsed(streamable("y = Relu(x)"))
    with pytest.raises(FileNotFoundError, match=r"does not exist: .*absent'"):
        stream.save(tmp_path / "absent" / "step.onnx")
    with pytest.raises(IsADirectoryError, match="not a folder"):
        stream.save(tmp_path)


QUANTISED = {
    "scale": np.float32(0.05),
    "middle": np.uint8(128),
    "signed": np.int8(0),
    "codes": (normal(2, 2, 3) * 20).astype(np.int8),
    "matrix": (normal(2, 5) * 20).astype(np.int8),
}
ROWS = "t = Transpose<perm=[0,2,1]>(q) "
DEQUANTISED = "d = DequantizeLinear({}, scale, middle) w = DequantizeLinear({}, scale) "
ON_CODES = {
    "Conv": DEQUANTISED.format("q", "codes") + "c = Conv<pads=[1,1]>(d, w)",
    "MatMul": ROWS + DEQUANTISED.format("t", "matrix") + "c = MatMul(d, w)",
    "QLinearConv": "c = QLinearConv<pads=[1,1]>(q, scale, middle, codes, scale, signed, scale, middle)",
    "ConvInteger": "c = ConvInteger<pads=[2,0]>(q, codes, middle)",
    "MatMulInteger": ROWS + "c = MatMulInteger(t, matrix)",
    "QLinearAdd": "c = com.microsoft.QLinearAdd(q, scale, middle, q, scale, middle, scale, middle)",
}


@pytest.mark.parametrize("kind", ON_CODES)
def test_quantised_operators_stay_whole(kind):
    body = f"q = QuantizeLinear(x, scale, middle) {ON_CODES[kind]} y = Cast<to=1>(c)"
    assert kinds(assert_saves(streamable(body, **QUANTISED)))[kind] == 1


@pytest.mark.parametrize(
    ("body", "values", "kept"),
    [
        (
            "c = Clip<min=-0.5, max=1.0>(x) z = ReduceSum<axes=[1]>(c) y = Softmax<axis=0>(row)",
            {"opset": 9, "outputs": "y, z"},
            {"Clip", "ReduceSum", "Softmax"},
        ),
        ("y, i = TopK<k=1, axis=1>(x)", {"opset": 9, "outputs": "y, i"}, {"TopK"}),
        ("y = Upsample(x, scales)", {"opset": 9, "scales": np.float32([1, 2, 1])}, set()),
        (
            "t = Transpose<perm=[0,2,1]>(x) y = com.microsoft.FusedMatMul<alpha=2.0, transB=1>(t, row)",
            {},
            {"FusedMatMul"},
        ),
        ("y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)", {"x": "float[T,2]"}, {"Scaler"}),
        (
            "c = Cast<to=10>(x) h = Conv<pads=[1,1]>(c, half) y = Cast<to=1>(h)",
            {"half": np.ones((2, 2, 3), np.float16)},
            {"Conv"},
        ),
        ("g = Greater(x, zero) p = Pad(g, before) y = Not(p)", {"before": pads(2, 1)}, {"Not"}),
        ("c = Cast<to=7>(x) b = Mul(c, large) y = CumSum(b, s2)", {"large": ints(2**40)}, {"CumSum"}),
    ],
    ids=["old attributes", "old k", "withdrawn", "contrib", "ml", "float16", "bool", "int64"],
)
@pytest.mark.filterwarnings("ignore::onnx2jax.PrecisionWarning")
def test_operators_of_any_opset_domain_and_type(body, values, kept):
    assert (
        kept
        <= kinds(assert_saves(streamable(body, **values), atol=4e-3 if "half" in values else 2e-5)).keys()
    )


def test_an_operator_newer_than_the_saved_opset_is_taken_apart():
    body = 'y = ScatterElements<axis=1, reduction="mean">(x, twice, x)'
    model = streamable(
        "z = Neg(t) " + body, "y, z", "float[1,2]", t="float[T]", twice=ints(0, 0)[None], opset=29
    )
    feeds = {"x": normal(1, 2), "t": normal(5)}
    assert_close(SavedStep(pulsed(model).to_onnx())(feeds), list(onnx2jax.compile(model).run(feeds).values()))


def test_a_loop_over_a_fixed_input_stays_a_loop():
    inner = "body = g (float[2] old, float[2] item) => (float[2] new) { s = Add(old, item) new = Tanh(s) }"
    body = f"last = Scan<num_scan_inputs=1, {inner}>(start, items) u = Unsqueeze(last, v1) y = Add(x, u)"
    assert kinds(assert_saves(streamable(body, start=normal(2), items="float[5,2]")))["Loop"] == 1


def test_inputs_at_different_rates():
    model = graph(
        "c = Conv<strides=[2]>(fast, k) y = Add(c, slow)",
        slow="float[1,2,T]",
        fast="float[1,2,U]",
        k=normal(2, 2, 2),
    )
    stream = onnx2jax.pulsify(onnx2jax.compile(model), axis={"slow": 2, "fast": 2}, size=2)
    feeds = {"slow": normal(1, 2, 5), "fast": normal(1, 2, 10)}
    assert_close(SavedStep(stream.to_onnx())(feeds), reference(model, feeds))


def test_past_a_position_table_it_gives_nan():
    model = streamable(POSITIONS + "p = Gather(table, at) y = Add(x, p)", table=normal(10))
    saved, feeds = SavedStep(pulsed(model).to_onnx()), {"x": normal(1, 2, 10)}
    assert_close(saved(feeds), reference(model, feeds))
    assert np.isnan(saved({"x": normal(1, 2, 19)})[0][..., 8:]).all()


def test_random_numbers_are_those_of_step():
    stream = pulsed(streamable("noise = RandomNormal<shape=[2,1]>() y = Add(x, noise)"))
    feeds = {"x": normal(1, 2, 6)}
    assert_close(SavedStep(stream.to_onnx())(feeds), stepped(stream, feeds, [(1, 2, 6)]))


def test_a_lowered_precision_is_saved_in_full():
    assert_saves(streamable(CENTRED), precision="bfloat16")


def test_the_weights_are_those_of_the_model_that_was_pulsified():
    model = jax.tree.map(lambda w: 2 * w, onnx2jax.compile(streamable(CENTRED)))
    stream, feeds = onnx2jax.pulsify(model, axis="T", size=4), {"x": normal(1, 2, 6)}
    assert_close(SavedStep(jax.device_get(stream).to_onnx())(feeds), reference(model.to_onnx(), feeds))

    traced = jax.jit(lambda m: onnx2jax.pulsify(m, axis="T", size=4))(model)
    for changed in (jax.tree.map(lambda w: w + 1, stream), traced):
        with pytest.raises(onnx2jax.InvalidInput, match="weights have changed"):
            changed.to_onnx()
    with pytest.raises(onnx2jax.InvalidInput, match="inside jit"):
        jax.jit(lambda s: s.to_onnx())(stream)


def renamed(model, old, new):
    for value in (*model.graph.input, *model.graph.output):
        value.name = new if value.name == old else value.name
    for names in (side for node in model.graph.node for side in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    return model


@pytest.mark.parametrize(("old", "new"), [("x", "valid"), ("z", "valid"), ("x", "state.h"), ("z", "y.real")])
def test_a_name_of_the_format_is_refused(old, new):
    with pytest.raises(onnx2jax.Unsupported, match=f"named '{new}'"):
        pulsed(renamed(streamable(CENTRED + " z = Neg(y)", "y, z"), old, new)).to_onnx()


@pytest.mark.parametrize("name", ["next_state.clock", "state.clock", "constant"])
def test_our_own_names_give_way(name):
    assert_saves(renamed(streamable(CENTRED + " z = Neg(y)", "y, z, x"), "z", name))


def test_large_weights_go_beside_the_file_and_a_refusal_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PROTOBUF_LIMIT", 1000)
    model, feeds = streamable("y = Conv(x, wide)", wide=normal(200, 2, 3)), {"x": normal(1, 2, 9)}
    pulsed(model).save(path := tmp_path / "step.onnx")
    with pytest.raises(onnx2jax.InvalidInput):
        jax.tree.map(np.negative, pulsed(model)).save(path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
    assert_close(SavedStep(path)(feeds), reference(model, feeds))


def test_a_custom_operator_is_translated_or_refused():
    model, x = streamable("y = local.Bend(x)"), normal(1, 2, 6)
    onnx2jax.register_op("Bend", "local", elementwise=True)(lambda x: jax.nn.gelu(x) + jax.nn.softplus(x))
    assert_close(SavedStep(pulsed(model).to_onnx())({"x": x}), [jax.nn.gelu(x) + jax.nn.softplus(x)])

    onnx2jax.register_op("Bend", "local", elementwise=True)(lambda x: jax.lax.lgamma(x))
    with pytest.raises(onnx2jax.Unsupported, match="node 'y' uses JAX's lgamma"):
        pulsed(model).to_onnx()
