"""Holds the signature of each operator that ONNX Runtime defines against its schema there."""

import ast
import inspect

import jax
import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import onnx2jax
from onnx2jax.core.registry import MICROSOFT, OPERATORS, find
from tests.ops.derivative_cases import WRITTEN, M, call, codes, int32
from tests.ops.quantised.support import node
from tests.support import normal

STANDARD = {(s.domain, s.name, s.since_version) for s in onnx.defs.get_all_schemas_with_history()}
SCHEMAS = [
    s
    for s in get_all_operator_schema()
    if (s.domain, s.name) in OPERATORS and (s.domain, s.name, s.since_version) not in STANDARD
]

# The schema calls these optional, but ONNX Runtime's kernel refuses a node without them.
NEEDED = {"Crop": {"border"}, "ParametricSoftplus": {"alpha", "beta"}, "ScaledTanh": {"alpha", "beta"}}

# These cannot change an answer; each operator's docstring says why.
UNREAD = {
    "DecoderMaskedMultiHeadAttention": {"beam_width", "output_qk"},
    "EmbedLayerNormalization": {"mask_index_type"},
    "LinearAttention": {"chunk_size"},
    "MRotaryEmbedding": {"is_packed_batching"},
    "MatMulBnb4": {"training_mode"},
    "MatMulNBits": {"accuracy_level"},
    "QMoE": {"accuracy_level"},
    "RotaryEmbedding": {"is_packed_batching", "scale"},
}

SCALE, ZERO = np.float32(0.1), np.uint8(3)
SAMPLES = [
    *WRITTEN,
    call("LayerNormalization", (2, 4), (4,), opset=9),
    call(f"{M}QAttention<num_heads=2>", codes(1, 3, 4), codes(4, 12), (12,), SCALE, SCALE),
    call(
        f"{M}DynamicQuantizeLSTM<hidden_size=2>",
        *((3, 1, 4), codes(1, 4, 8), codes(1, 2, 8), *[None] * 5, *[SCALE[None], ZERO[None]] * 2),
    ),
    call(
        f"{M}QEmbedLayerNormalization",
        *(int32([2, 0]), int32([0, 1]), *[codes(3, 4)] * 3, codes(4), codes(4), None),
        *[SCALE] * 5 + [ZERO] * 5,
    ),
]


def each(schemas):
    return pytest.mark.parametrize("schema", schemas, ids=lambda s: f"{s.name}-{s.since_version}")


def operator_of(schema):
    return find(schema.name, schema.domain, schema.since_version)


def functions_of(operator):
    """Its own function, and those that pack its weights."""
    return [operator.function, *(x.packer.function for x in operator.inputs if x.packer)]


def our_defaults(operator):
    parameters = [p for f in functions_of(operator) for p in inspect.signature(f).parameters.values()]
    return [(p.name, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY]


def their_default(schema, name):
    attribute = schema.attributes[name]
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    value = onnx.helper.get_attribute_value(proto) if proto.type else None
    if (schema.name, value) == ("GridSample", b"bilinear"):  # it takes both names of this mode
        return "linear"
    return value.decode() if isinstance(value, bytes) else value


def test_each_of_our_contrib_operators_has_a_schema():
    ours = {name for domain, name in OPERATORS if domain == MICROSOFT}
    assert ours == {schema.name for schema in SCHEMAS if schema.domain == MICROSOFT}
    assert {"Crop", "SimplifiedLayerNormalization"} < {schema.name for schema in SCHEMAS}


@each(SCHEMAS)
def test_every_attribute_is_taken_and_has_the_same_default(schema):
    ours = our_defaults(operator_of(schema))
    assert not schema.attributes.keys() - dict(ours).keys()
    for name, default in ours:
        if name in schema.attributes and (want := their_default(schema, name)) is not None:
            assert (np.float32(default) if isinstance(want, float) else default) == want, name


@each(SCHEMAS)
def test_the_barest_node_and_the_fullest_are_valid(schema):
    operator, needed = operator_of(schema), NEEDED.get(schema.name, set())
    required = {name for name, attribute in schema.attributes.items() if attribute.required} | needed
    operator.validate([x.option.name != "Optional" for x in schema.inputs], dict.fromkeys(required, 1))
    operator.validate([True] * len(schema.inputs), dict.fromkeys(schema.attributes, 1))


@each([schema for schema in SCHEMAS if schema.domain == MICROSOFT])
def test_nothing_that_a_node_gives_is_ignored(schema):
    unread = set()
    for function in functions_of(operator_of(schema)):
        tree = ast.parse(inspect.getsource(function))
        taken = {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)} - {"xp", "ctx"}
        unread |= taken - {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}
    assert unread == UNREAD.get(schema.name, set())


@each([schema for schema in SCHEMAS if len(schema.outputs) > 1])
def test_a_node_may_name_every_output(schema):
    key = schema.domain, schema.name
    sample, feeds = next(s for s in SAMPLES if (s[0].graph.node[0].domain, s[0].graph.node[0].op_type) == key)
    proto = onnx.ModelProto.FromString(sample.SerializeToString())
    outputs = proto.graph.node[0].output
    outputs.extend(f"unread{index}" for index in range(len(outputs), len(schema.outputs)))
    assert jax.eval_shape(onnx2jax.compile(proto).run, feeds)


@pytest.mark.parametrize(
    ("outputs", "attributes", "reason"),
    [
        ("y, s", {"channels_last": 1}, "'channels_last' is supported only at 0, not 1"),
        ("y, s", {"state_window": 2}, "'state_window' is supported only at 0, not 2"),
        ("y, s, update", {}, "the output state_update"),
    ],
)
def test_what_is_taken_but_not_implemented_is_refused(outputs, attributes, reason):
    inputs = [normal(1, 3, 3), normal(3, 1, 2)]
    model, feeds = node(f"{M}CausalConvWithState", inputs, outputs, **attributes)
    with pytest.raises(onnx2jax.Unsupported, match=reason):
        onnx2jax.compile(model)(**feeds)


def test_an_unknown_attribute_is_refused_before_it_is_forwarded():
    with pytest.raises(onnx2jax.Unsupported, match="'colour'"):
        onnx2jax.compile(call(f"{M}Attention<num_heads=2, colour=1>", (1, 3, 4), (4, 12))[0])
