from collections import Counter

import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import program_of
from tests.support import assert_matches, downloaded

pytestmark = pytest.mark.optimised


def test_minilm_matches_at_each_length():
    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for shape in [(1, 7), (2, 16)]:
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) < [[7], [12]][: shape[0]]).astype(np.int64)
        assert_matches(path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}, atol=1e-4)


def test_all_of_minilms_layers_are_recovered():
    model = onnx2jax.compile(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    counts = Counter(
        node.get("activation") or node.op.name for node in program_of(model).lowered().stages.graph.nodes
    )
    assert [counts[name] for name in ("DotProductAttention", "Gelu", "LayerNormalization")] == [6, 6, 13]
