import onnxruntime as ort
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal, reference


def test_every_missing_operator_is_listed_with_its_count_and_can_be_cut_away():
    model = graph("t = Neg(x) a = local.Frob(t) b = local.Frob(a) y = local.Nicate(b)", x="float[2]")
    with pytest.raises(onnx2jax.Unsupported, match=r"local.Frob \(x2\), local.Nicate \(x1\).*register_op"):
        onnx2jax.compile(model)
    assert_close(onnx2jax.compile(model, outputs="t")(normal(2)), -normal(2))


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y = Add(x)", "input 1"),
        ("y = Neg(x, x)", "at most 1"),
        ("y = Cast(x)", "lacks the attribute 'to'"),
        ("y = Neg<gain=2>(x)", "'gain' is not supported"),
    ],
)
def test_a_node_that_does_not_fit_its_operator_is_refused_before_any_call(body, says):
    with pytest.raises(onnx2jax.Error, match=f"node 'y'.*{says}"):
        onnx2jax.compile(graph(body, x="float[2]"))


def test_a_file_laid_out_for_one_processor_is_to_be_saved_at_the_extended_level(tmp_path):
    body = "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r) y = Conv(p, w)"
    model, x = graph(body, x="float[1,16,6,6]", w=normal(16, 16, 3, 3) / 12), normal(1, 16, 6, 6)

    def saved_at(level):
        options = ort.SessionOptions()
        options.graph_optimization_level = level
        options.optimized_model_filepath = str(tmp_path / f"{level.name}.onnx")
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return options.optimized_model_filepath

    with pytest.raises(onnx2jax.Unsupported, match=r"com.microsoft.nchwc.Conv.*ORT_ENABLE_EXTENDED"):
        onnx2jax.compile(saved_at(ort.GraphOptimizationLevel.ORT_ENABLE_ALL))
    extended = onnx2jax.compile(saved_at(ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED))
    assert_close([extended(x)], reference(model, {"x": x}))
