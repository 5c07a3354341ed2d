"""Random graphs agree with ONNX Runtime. `python -m tests.graphs.hunt SEED 1` shrinks one that fails."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import Model
from tests.graphs.builder import Builder
from tests.graphs.case import Case
from tests.graphs.drawing import OPSETS, draw
from tests.graphs.patterns import PATTERNS, transformer
from tests.graphs.trials import TRIALS, Outcome, applies, attempt

# How many graphs each trial takes. Each starts at another seed, so that together they see more graphs.
GRAPHS = {
    "plain": len(PATTERNS),
    "cuda_lowerings": 12,
    "other_params": 10,
    "bounded": 8,
    "jit": 14,
    "vmap": 14,
    "grad": 14,
    "traced_params": 10,
    "bounded_jit": 10,
    "bounded_grad": 6,
    "buckets": 10,
    "padded_jit": 10,
    "padded_grad": 5,
}


def seeds_for(name):
    first = sum(list(GRAPHS.values())[: list(GRAPHS).index(name)])
    suitable = (seed for seed in itertools.count(first) if applies(TRIALS[name], draw(seed)))
    return list(itertools.islice(suitable, GRAPHS[name]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.optimised] * (name == "plain")) for name in TRIALS]
)
def test_random_graphs_agree_with_onnx_runtime(name):
    verdicts = {seed: attempt(TRIALS[name], draw(seed)) for seed in seeds_for(name)}
    jax.clear_caches()

    assert {seed: verdict.reason for seed, verdict in verdicts.items() if verdict.failed} == {}
    judged = [seed for seed, verdict in verdicts.items() if verdict.outcome is Outcome.RIGHT]
    assert len(judged) > len(verdicts) / 2, verdicts


def test_the_graphs_are_valid_and_varied():
    cases = [draw(seed) for name in TRIALS for seed in seeds_for(name)]
    for case in cases:
        onnx.checker.check_model(case.model(), full_check=True)

    assert {case.opset for case in cases} == set(OPSETS)
    assert {name for case in cases for name in case.patterns} == {x.write.__name__ for x in PATTERNS}
    output_types = {case.tensors[name].dtype.name for case in cases for name in case.outputs}
    assert output_types >= {"float32", "float16", "int64", "bool"}


def test_a_seed_always_gives_the_same_graph():
    for seed in range(len(PATTERNS)):
        assert draw.__wrapped__(seed).model() == draw(seed).model()


def _slightly_larger(y):
    return y * np.float32(1.001)


def _slightly_steeper(y):
    return y + 0.02 * (y - jax.lax.stop_gradient(y))


@pytest.mark.parametrize(("name", "spoil"), [("plain", _slightly_larger), ("grad", _slightly_steeper)])
def test_a_small_fault_is_noticed(name, spoil, monkeypatch):
    builder = Builder(Case(opset=21), seed=0)
    builder.results.append(transformer.attention(builder))
    case = replace(builder.case, outputs=[transformer.layer_norm(builder).name]).pruned()
    assert attempt(TRIALS[name], case).outcome is Outcome.RIGHT

    run = Model.run
    monkeypatch.setattr(Model, "run", lambda model, feed: jax.tree.map(spoil, run(model, feed)))
    assert attempt(TRIALS[name], case).outcome is Outcome.WRONG
