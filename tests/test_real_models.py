import numpy as np

from tests.support import assert_matches, downloaded


def test_minilm_matches_at_each_length():
    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for shape in [(1, 7), (2, 16)]:
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) < [[7], [12]][: shape[0]]).astype(np.int64)
        assert_matches(path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}, atol=1e-4)
