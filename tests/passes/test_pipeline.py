"""Every pass leaves a well-formed graph with the same inputs and outputs."""

import numpy as np

import onnx2jax
from onnx2jax.api.model import program_of
from onnx2jax.passes.pipeline import PREPARE, TUNE, TUNE_STREAMS
from onnx2jax.passes.prepare.validate import validate
from onnx2jax.passes.tune.packing import split_packing
from tests.graphs.drawing import draw
from tests.passes.prepare.test_appends import SCANS
from tests.passes.prepare.test_trip_counts import COUNTED
from tests.passes.tune.spellings import ATTENTION, GELU, LAYER_NORM, spelled
from tests.passes.tune.test_finishes import FINISHES, finished
from tests.support import graph

QDQ = """a = QuantizeLinear(x, s, z) d = DequantizeLinear(a, s, z) v = DequantizeLinear(q, s, z)
    m = MatMul(d, v) y = MatMul(m, v)"""


def assert_well_formed(graph, visible, defined):
    """Each name is defined once and before it is read, and each node is needed."""
    visible = {*visible, *graph.inputs}
    assert defined.isdisjoint(graph.inputs)
    defined.update(graph.inputs)
    for node in graph.nodes:
        assert visible.issuperset(filter(None, node.inputs)), node.label
        for body in node.subgraphs.values():
            assert_well_formed(body, visible, defined)
        outputs = [name for name in node.outputs if name]
        assert defined.isdisjoint(outputs), node.label
        assert any(name in graph.readers for name in outputs), node.label
        visible.update(outputs)
        defined.update(outputs)
    assert visible.issuperset(graph.outputs)


def passes_that_act(proto, **options):
    program = program_of(onnx2jax.compile(proto, **options))
    graph, stored, acted = program.graph, program.stored, set()
    for each in (lambda graph, _: graph, *PREPARE, *TUNE):
        before, graph = graph, each(graph, stored)
        validate(graph)
        assert_well_formed(graph, stored.tensors, set(stored.tensors))
        assert (graph.inputs, graph.outputs) == (before.inputs, before.outputs)
        old, new = ([(n.kind, n.inputs, n.exact, n.widens) for n in g.walk()] for g in (before, graph))
        acted |= {each} if old != new else set()
    packing, main = split_packing(graph, stored)
    assert_well_formed(packing, stored.tensors, set(stored.tensors))
    assert_well_formed(main, {*stored.constants, *packing.outputs}, set(packing.producers))
    return acted


def test_each_pass_keeps_the_invariants():
    quantised = graph(QDQ, x="float[2,4]", s=np.float32(0.1), z=np.uint8(9), q=np.ones((4, 4), np.uint8))
    acted = passes_that_act(quantised)
    for body in (*ATTENTION.values(), *GELU.values(), *LAYER_NORM.values()):
        acted |= passes_that_act(spelled(body)[0])
    for finish in FINISHES:
        acted |= passes_that_act(finished("dense", finish)[0])
    for proto in (*COUNTED.values(), *SCANS.values()):
        acted |= passes_that_act(proto)
    for case in map(draw, range(150)):
        acted |= passes_that_act(case.model(), bounds=case.bounds)
    assert acted == {*PREPARE, *TUNE}


def test_streams_get_a_part_of_the_tuning():
    assert set(TUNE_STREAMS) < set(TUNE)
