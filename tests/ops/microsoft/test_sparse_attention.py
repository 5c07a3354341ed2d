import jax
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx2jax
from tests.cells import decoders
from tests.ops.quantised.support import node
from tests.runtime.tags import varying
from tests.support import assert_close, normal, session

BLOCK, BLOCKS = 4, 4
ROW, COLUMN = np.indices((BLOCKS, BLOCKS))
LOCAL, STRIDED, DENSE = ROW == COLUMN, (ROW == COLUMN) | (COLUMN % 2 == 0), ROW >= 0
ROTARY = {"do_rotary": 1, "tables": (np.cos(normal(16, 8)), np.sin(normal(16, 8)))}

# The new tokens, and each sequence's length with them.
STEPS = {
    "prompt": (11, [11, 11]),
    "padded prompt": (11, [11, 6]),
    "token": (1, [13, 4]),
    "chunk": (3, [10, 7]),
}


def compressed(layouts):
    """The row and column indices of causal layouts."""
    layouts = np.tril(layouts)
    starts = np.pad(layouts.sum(2).cumsum(1), [(0, 0), (1, 0)])
    columns = [np.nonzero(layout)[1] for layout in layouts]
    filled = [np.pad(own, (0, starts.max() - len(own))) for own in columns]
    return starts.astype(np.int32), np.int32(filled)


def step(name, layouts=(LOCAL, STRIDED), tables=(), *, packed=False, dtype=np.float32, **attributes):
    length, totals = STEPS[name] if isinstance(name, str) else name
    qkv = [normal(len(totals), length, 16 * heads, seed=n) for n, heads in enumerate((4, 2, 2))]
    inputs = [np.concatenate(qkv, -1), None, None] if packed else qkv
    inputs += [normal(len(totals), 2, 14, 16, seed=n) for n in (0, 1)]
    inputs += [*compressed(layouts), np.int32(max(totals)), np.int32(totals), *tables]
    inputs = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": BLOCK}
    return node("com.microsoft.SparseAttention", inputs, "y, k, v", fed=(*range(5), 7, 8), **attributes)


def in_place(model, feeds, caches=(("i3", "k"), ("i4", "v"))):
    """ONNX Runtime's results. It insists that each cache is one buffer, as an input and as an output."""
    running = session(model)
    binding = running.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    for past, present in caches:
        binding.bind_ortvalue_output(present, values[past])
    running.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def by_sequence(model, feeds):
    """In a batch, ONNX Runtime misplaces the weights and positions of a sequence shorter than the longest.

    So each runs alone, without a prompt's padding. Its results there are zeros.
    """
    y, *caches = in_place(model, feeds)
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for declared in model.graph.input:
        declared.type.tensor_type.ClearField("shape")
    for row, length in enumerate(feeds["i8"]):
        own = {name: x[row : row + 1] if x.ndim else np.array(length) for name, x in feeds.items()}
        (alone,), *own_caches = in_place(
            model, {name: x[:, :length] if x.ndim == 3 else x for name, x in own.items()}
        )
        y[row] = np.pad(alone, [(0, y.shape[1] - len(alone)), (0, 0)])
        for cache, (own_cache,) in zip(caches, own_caches, strict=True):
            cache[row, :, :length] = own_cache[:, :length]
    return [y, *caches]


def check_step(model, feeds, **tolerances):
    y, *caches = onnx2jax.compile(model)(**feeds)
    is_real = np.arange(y.shape[1]) < feeds["i8"][:, None]
    assert_close([np.asarray(y) * is_real[..., None], *caches], by_sequence(model, feeds), **tolerances)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("prompt", {"layouts": [STRIDED, DENSE, LOCAL & (ROW != 1), COLUMN == 0], "scale": 0.1}),
        ("padded prompt", ROTARY),
        ("chunk", ROTARY | {"layouts": [STRIDED], "rotary_interleaved": 1}),
    ],
)
def test_each_kind_of_step(name, options):
    check_step(*step(name, **options))


def test_half_precision():
    check_step(*step("token", dtype=np.float16), atol=4e-3)


def test_lengths_may_be_traced_and_the_unused_cache_may_hold_anything():
    model, feeds = step("token", packed=True, **ROTARY)
    feeds["i3"][1, :, 4:] = feeds["i4"][1, :, 4:] = np.nan
    got = jax.jit(jax.vmap(onnx2jax.compile(model).run))({name: x[None] for name, x in feeds.items()})
    assert_close([got[name][0] for name in "ykv"], by_sequence(model, feeds))


def test_a_length_past_the_cache_is_no_answer():
    model, feeds = step((1, [6, 15]))
    y = onnx2jax.compile(model)(**feeds)[0]
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()
    with pytest.raises(onnx2jax.InvalidInput, match="does not fit the cache"):
        onnx2jax.compile(model, check=True)(**feeds)


def test_layouts_must_divide_the_heads():
    model, feeds = step("token", [LOCAL] * 3)
    with pytest.raises(onnx2jax.InvalidInput, match="4 heads must share them evenly"):
        onnx2jax.compile(model)(**feeds)


def test_a_bucket_serves_every_batch_chunk_and_cache(monkeypatch):
    starts, columns = compressed([LOCAL, STRIDED])
    case = varying.Varying(
        "y, k, v = com.microsoft.SparseAttention<num_heads=2, kv_num_heads=2, sparse_block_size=4>"
        "(x, x, x, i3, i4, starts, columns, i7, i8)",
        {
            "x": "B,P,16",
            **dict.fromkeys(("i3", "i4"), "B,2,T,8"),
            "i7": ("", lambda x, sizes: np.int32(sizes["P"] + sizes["B"] - 1)),
            "i8": ("B", lambda x, sizes: np.int32(sizes["P"] + np.arange(len(x)))),
        },
        {"starts": starts, "columns": columns},
        "y, k, v",
    )
    varying.forbid_exact_programs(monkeypatch)
    varying.assert_buckets_are_invisible(
        case, oracle=by_sequence, sizes=[varying.SIZES[0], *varying.SIZES[2:]]
    )


@pytest.mark.parametrize(("past", "counts"), [("past", [5, 1, 1, 1, 1]), (9, [9])])
def test_a_cell_decodes_with_it(past, counts):
    body = decoders.GENAI.partition("y, NK, NV")[0].replace("Cast<to=6>(less)", "Cast<to=6>(sums)")
    body += """sums = Squeeze(counts, ones) y, NK, NV = com.microsoft.SparseAttention
        <num_heads=4, kv_num_heads=2, sparse_block_size=3, do_rotary=1>
        (wide, k, v, PK, PV, starts, columns, total, seqlens, cos, sin)"""
    starts, columns = compressed([LOCAL, STRIDED])
    proto = decoders.decoder(body, past=past, **decoders.MASK, starts=starts, columns=columns)
    cell = onnx2jax.stateful(onnx2jax.compile(proto), dims={"batch": 2}, max_context=9)
    ids, mask = decoders.tokens(2), np.ones((2, 9), np.int64)
    mask[1, 3 : counts[0]] = 0
    state, results = cell.init(), []
    for span in decoders.spans(*counts):
        state, y = cell.step(state, (ids[:, span], mask[:, span]))
        results.append(y)
    for row, got in enumerate(np.concatenate(results, 1)):
        (real,) = np.nonzero(mask[row, : len(got)])
        feeds = {"input_ids": ids[row, real][None], "attention_mask": mask[row, real][None]}
        feeds |= dict.fromkeys(decoders.CACHES, np.zeros((1, 2, 9, 16), np.float32))
        assert_close(got[real], in_place(proto, feeds, decoders.CACHES.items())[0][0])
