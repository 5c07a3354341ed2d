"""Cells whose state grows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import InvalidInput, Unsupported
from tests.cells import decoders
from tests.cells.decoders import CACHES, CONTEXT, CROSS, MASK, POSITIONS, decoded, decoder, spans, tokens
from tests.support import assert_close, graph, ints, normal, reference

LAYOUTS = {
    "spelled": decoder(decoders.SPELLED, **MASK, **POSITIONS),
    "grouped": decoder(decoders.GROUPED, **MASK, **POSITIONS),
    "no mask": decoder(decoders.UNMASKED),
    "Attention": decoder(decoders.STANDARD, **MASK, **POSITIONS),
    "MultiHeadAttention": decoder(decoders.MULTI_HEAD, **MASK, **POSITIONS),
    "GroupQueryAttention": decoder(decoders.GENAI, **MASK),
}


def cell_of(proto, rows=1, **options):
    options = {"dims": {"batch": rows}, "max_context": CONTEXT} | options
    return onnx2jax.stateful(onnx2jax.compile(proto), **options)


@pytest.fixture(scope="module")
def cell():
    return cell_of(LAYOUTS["spelled"])


def stepped(cell, ids, counts, mask=None, state=None, **extra):
    state, results = state or cell.init(), []
    for span in spans(*counts):
        own = {} if mask is None or mask[:, span].all() else {"attention_mask": mask[:, span]}
        state, y = cell.step(state, {"input_ids": ids[:, span]} | own | extra)
        results.append(y)
    return results


def assert_same_at_real_tokens(got, want, mask):
    assert_close(np.concatenate(got, 1)[mask == 1], np.concatenate(want, 1)[mask == 1])


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "spelled"])
def test_a_padded_batch_decodes_as_in_onnx_runtime_until_the_cache_is_full(layout):
    ids, mask, counts = tokens(3), np.ones((3, CONTEXT), np.int64), [4, 1, 1, 1, 1, 1]
    if layout != "no mask":
        mask[1, :2] = mask[2, 1:4] = 0  # on the left, and on the right
    got = stepped(cell_of(LAYOUTS[layout], 3), ids, counts, mask)
    assert_same_at_real_tokens(got, decoded(LAYOUTS[layout], ids, mask, counts), mask)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scan_updates_the_cache_in_place_and_never_calls_back(layout):
    cell = cell_of(LAYOUTS[layout], max_context=77)
    run = jax.jit(lambda cell, state, ids: jax.lax.scan(cell.step, state, ids), donate_argnums=1)
    text = run.lower(cell, cell.init(), tokens(1).T[..., None]).compile().as_text()
    whole = re.findall(r"= f32\[[\d,]*(?:7[67],16|16,7[67])\]\S* ([\w-]+)\(", text)
    assert "callback" not in text
    assert not {"concatenate", "pad", "slice", "gather", "select", "multiply", "transpose", "copy"} & set(
        whole
    )


@pytest.mark.parametrize(
    "changed",
    [
        {"spot": ints(1), "twice": ints(1, 2, 1, 1, 1)},  # the heads are tiled, and not repeated
        {"root": normal(4, 1, 1)},
    ],
)
def test_keys_that_only_look_like_a_repeated_cache_are_computed(changed):
    proto, ids = decoder(decoders.GROUPED, **MASK, **POSITIONS, **changed), tokens(2, 4)
    assert_close(stepped(cell_of(proto, 2), ids, [2, 2]), decoded(proto, ids, np.ones_like(ids), [2, 2]))


@pytest.mark.parametrize("counts", [[CONTEXT], [3, 3, 3]])
def test_a_step_takes_any_number_of_tokens(cell, counts):
    ids = tokens(1)
    assert_close(stepped(cell, ids, counts), decoded(LAYOUTS["spelled"], ids, np.ones_like(ids), counts))


def test_a_buffer_of_fixed_size_needs_no_max_context():
    """The length also comes from the mask's values here, as in files for graph capture."""
    body = decoders.GENAI.replace("longest = Gather(width, one)", "longest = ReduceMax<keepdims=0>(counts)")
    proto, ids, mask = decoder(body, past=CONTEXT, **MASK), tokens(2, 5), np.ones((2, 5), np.int64)
    mask[1, 2] = 0
    got = stepped(cell_of(proto, 2, max_context=None), ids, [3, 1, 1], mask)
    assert_same_at_real_tokens(got, decoded(proto, ids, mask, [3, 1, 1], room=CONTEXT), mask)
    with pytest.raises(InvalidInput, match="has room for only 9"):
        cell_of(proto, max_context=10)


def test_a_counted_mask_may_pad_only_the_first_piece_of_a_prompt():
    proto, ids, mask = LAYOUTS["GroupQueryAttention"], tokens(2, 6), np.ones((2, 6), np.int64)
    cell = cell_of(proto, 2)
    state, _ = cell.step(cell.init(), (ids[:, :3], mask[:, :3]))
    assert_close(cell.step(state, (ids[:, 3:], mask[:, 3:]))[1], decoded(proto, ids, mask, [6])[0][:, 3:])
    mask[1, 4:] = 0
    with pytest.raises(InvalidInput, match="only the first may have padding"):
        cell.step(state, (ids[:, 3:], mask[:, 3:]))


def test_sizes_that_the_cell_guessed_are_named_and_can_be_given():
    proto, ids = decoder(decoders.GENAI, **MASK), tokens(2, 1)
    for x in proto.graph.input:
        x.type.tensor_type.shape.dim[0].Clear()
        if x.name in CACHES:
            x.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    for dims, message in [({}, r"dims=\{'batch': 2\}"), ({"batch": 2}, "'kv_cache_dim' is 1")]:
        cell = cell_of(proto, dims=dims)
        with pytest.raises(InvalidInput, match=message):
            cell.step(cell.init(), ids)
    cell = cell_of(proto, dims={"batch": 2, "kv_cache_dim": 16})
    assert jax.eval_shape(cell.step, cell.init(), ids)[1].shape == (2, 1, 64)


def test_past_max_context_a_step_raises_or_gives_nan_for_good(cell):
    ids = tokens(1)
    state = cell.init()
    for span in spans(3, 3, 1):
        state, _ = cell.step(state, ids[:, span])
    with pytest.raises(InvalidInput, match="past max_context, 9"):
        cell.step(state, ids[:, :3])
    with pytest.raises(InvalidInput, match="10 items is longer than max_context"):
        jax.jit(cell.step)(cell.init(), tokens(1, 10))

    state, y = jax.jit(onnx2jax.Cell.step)(cell, state, ids[:, :3])
    assert np.isnan(y).all()
    with pytest.raises(InvalidInput, match="a step that failed"):  # although one token would have fitted
        cell.step(state, ids[:, :1])


def test_under_vmap_each_row_has_its_own_length(cell):
    ids = tokens(1)
    short, long = cell.init(), cell.step(cell.init(), ids[:, :3])[0]
    states = jax.tree.map(lambda *rows: jnp.stack(rows), short, long)
    _, ys = jax.vmap(cell.step)(states, np.stack([ids[:, :1], ids[:, 3:4]]))
    (whole,) = decoded(LAYOUTS["spelled"], ids, np.ones_like(ids), [CONTEXT])
    assert_close(ys[:, :, 0], np.stack([whole[:, 0], whole[:, 3]]))


def test_gradients_through_the_cache_are_those_of_the_whole_sequence():
    model, ids = onnx2jax.compile(LAYOUTS["grouped"]), tokens(1, 4)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(4)[None]}
    feeds |= dict.fromkeys(CACHES, np.zeros((1, 2, 0, 16), np.float32))

    def by_steps(model):
        cell = onnx2jax.stateful(model, max_context=CONTEXT)
        return jnp.square(jax.lax.scan(cell.step, cell.init(), ids.T[..., None])[1]).mean()

    def at_once(model):
        return jnp.square(model.run({name: feeds[name] for name in model.inputs})["y"]).mean()

    got, want = (list(jax.jit(jax.grad(loss))(model).params.values()) for loss in (by_steps, at_once))
    assert_close(got, want)


def test_init_takes_a_cache_that_has_items(cell):
    ids, empty = tokens(1, 4), dict.fromkeys(CACHES, np.zeros((1, 2, 0, 16), np.float32))
    prompt = {
        "input_ids": ids[:, :3],
        "attention_mask": ints(1, 1, 1)[None],
        "position_ids": ints(0, 1, 2)[None],
    }
    _, *cache = reference(LAYOUTS["spelled"], prompt | empty)
    _, y = cell.step(cell.init(dict(zip(CACHES, cache, strict=True))), ids[:, 3:])
    assert_close(y, decoded(LAYOUTS["spelled"], ids, np.ones_like(ids), [3, 1])[1])
    with pytest.raises(InvalidInput, match="at one length"):
        cell.init({next(iter(CACHES)): cache[0]})
    with pytest.raises(InvalidInput, match="10 items, but max_context is 9"):
        cell.init(dict.fromkeys(CACHES, normal(1, 2, 10, 16)))


def test_given_positions_replace_the_counted_ones(cell):
    ids, empty = tokens(1, 3), dict.fromkeys(CACHES, np.zeros((1, 2, 0, 16), np.float32))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ints(4, 2, 7)[None]}
    assert_close(
        cell.step(cell.init(), tuple(feeds.values()))[1], reference(LAYOUTS["spelled"], feeds | empty)[0]
    )


WITH_CROSS = decoders.UNMASKED.replace("y = Reshape", "self = Reshape") + (
    "ct = Transpose<perm=[0,2,1]>(cross) cs = MatMul(self, ct) cw = Softmax(cs) y = MatMul(cw, cross) "
)


def test_a_cache_of_cross_attention_comes_from_init_and_stays():
    proto = decoder(WITH_CROSS.replace("cross", f'"{CROSS}"'), **{CROSS: "float[batch,source,32]"})
    cell, ids, cross = cell_of(proto, 1, dims=None), tokens(2, 3), {CROSS: normal(2, 5, 32)}
    got = stepped(cell, ids, [1, 1, 1], state=cell.init(cross))  # its batch is that of the other caches too
    assert_close(got, decoded(proto, ids, np.ones_like(ids), [1, 1, 1], **cross))
    with pytest.raises(InvalidInput, match="does not compute them, so init needs them"):
        cell.init()


def merged():
    """As in Optimum's files, only the first branch is causal, and the second gives a dummy cross cache."""
    first = WITH_CROSS.replace("Concat<axis=-2>(PK, kh)", "Identity(kh)")
    first = "cross = MatMul(source, wk) " + first.replace("Concat<axis=-2>(PV, vh)", "Identity(vh)")
    later = WITH_CROSS.replace("cross", f'"{CROSS}"').replace(
        "Where(visible, scores, low)", "Identity(scores)"
    )

    def branch(body):
        body = body.replace("NK", "nk").replace("NV", "nv").replace(" y =", " out =")
        return f"g () => (out, nk, nv, cross) {{ {body} }}"

    body = f"""y, NK, NV, "present.0.encoder.key" = If(use_cache_branch)
        <then_branch = {branch(later + "cross = Identity(dummy)")}, else_branch = {branch(first)}>"""
    inputs = {"source": "float[batch,S,32]", CROSS: "float[batch,S_out,32]", "use_cache_branch": "bool[1]"}
    dummy = np.zeros((0, 1, 32), np.float32)
    return decoder(body, outputs=', float[?,?,32] "present.0.encoder.key"', dummy=dummy, **inputs)


def test_a_merged_decoder_takes_its_first_branch_once():
    ids, source = tokens(1, 5), normal(1, 5, 32)
    want = decoded(merged(), ids, np.ones_like(ids), [3, 1, 1], source=source)
    assert_close(stepped(cell_of(merged()), ids, [3, 1, 1], source=source), want)

    cell = cell_of(merged(), dims={"S_out": 5})  # its state then has one shape from the start
    _, ys = jax.lax.scan(lambda state, x: cell.step(state, (x, source)), cell.init(), ids.T[..., None])
    assert_close(np.concatenate(ys, 1), np.concatenate(want, 1))


def test_a_merged_decoder_needs_the_cross_caches_that_are_not_paired():
    """Left empty, they would make every step look like the first."""
    with pytest.raises(InvalidInput, match="pair them in state="):
        cell_of(merged(), state=CACHES).init()


def growing(body, **values):
    return graph(body, "y, float[?,?] past_out", x="float[T,3]", past="float[P,3]", **values)


def test_any_state_may_grow_by_what_the_graph_adds():
    """No tokens, two rows for each frame, and a spelling that hides the axis."""
    body = "c = Concat<axis=0>(past, x, x) past_out = Tanh(c) y = ReduceMean<axes=[0]>(past_out)"
    proto = growing(body, opset=13)
    cell = onnx2jax.stateful(onnx2jax.compile(proto), max_context=8)
    state, past = cell.init(), np.zeros((0, 3), np.float32)
    for seed in range(2):
        state, y = cell.step(state, x := normal(2, 3, seed=seed))
        want, past = reference(proto, {"x": x, "past": past})
        assert_close(y, want)
    assert_close(state["past"], past)


def test_a_length_may_be_state_and_a_padded_output_overflows_to_nan():
    body = "past_out = Concat<axis=0>(past, x) n_out = Shape<end=1>(past_out) y = Neg(past_out)"
    proto = graph(body, "y, past_out, n_out", x="float16[T]", past="float16[P]", n="int64[1]")
    cell, x = onnx2jax.stateful(onnx2jax.compile(proto), max_context=3), np.ones(2, np.float16)
    step = jax.jit(cell.step)
    state, y = step(cell.init(), x)
    assert state["n"].tolist() == [2]
    assert_close(y.trim(), -x)
    assert np.isnan(step(state, x)[1].trim()).all()


def test_a_window_is_refused_unless_it_never_slides_or_has_a_fixed_size():
    body = "c = Concat<axis=0>(past, x) past_out = Slice(c, start, end) y = ReduceSum(c)"
    model = onnx2jax.compile(growing(body, start=ints(-4), end=ints(99)))
    cell, x = onnx2jax.stateful(model, max_context=8), normal(1, 3)
    with pytest.raises(Unsupported, match=r"must grow by 1 along axis 0.* no longer than that"):
        cell.step(cell.init(), x)
    for cell in (onnx2jax.stateful(model, max_context=4), onnx2jax.stateful(model, dims={"P": 4})):
        assert_close(cell.step(cell.init(), x)[1], x.sum(keepdims=True))


def test_what_the_graph_rejects_at_some_length_raises_there():
    body = "past_out = Concat<axis=0>(past, x) y = Reshape(past_out, pairs)"
    cell = onnx2jax.stateful(onnx2jax.compile(growing(body, pairs=ints(-1, 6))), max_context=8)
    state, y = cell.step(cell.init(), normal(2, 3))
    assert_close(y.trim(), normal(2, 3).reshape(1, 6))
    with pytest.raises(InvalidInput, match=r"Reshape.*does not fit"):
        cell.step(state, normal(1, 3))


def test_a_size_that_depends_on_values_is_padded_beside_the_cache():
    body = """past_out = Concat<axis=0>(past, x) sums = ReduceSum<keepdims=0>(x, ones)
        keep = Greater(sums, zero) kept = Compress<axis=0>(x, keep)
        a = ReduceSum(kept) b = ReduceSum(past_out) y = Add(a, b)"""
    proto, x = growing(body, ones=ints(1), zero=np.float32(0)), normal(4, 3)
    cell = onnx2jax.stateful(onnx2jax.compile(proto), max_context=8)
    assert_close(cell.step(cell.init(), x)[1], reference(proto, {"x": x, "past": x[:0]})[0])


def test_mistakes_with_a_decoder_are_named(cell):
    ids, model = tokens(1, 2), onnx2jax.compile(LAYOUTS["spelled"])
    with pytest.raises(InvalidInput, match="grows with each step, so give max_context"):
        onnx2jax.stateful(model)
    with pytest.raises(InvalidInput, match=r"batch of 2.*dims=\{'batch': 2\}"):
        cell.step(cell.init(), tokens(2, 2))
    with pytest.raises(InvalidInput, match="must cover only this step's tokens"):
        cell.step(cell.init(), {"input_ids": ids, "attention_mask": np.ones((1, 5), np.int64)})
    with pytest.raises(InvalidInput, match="one model and one max_context"):
        cell.step(onnx2jax.stateful(model, max_context=5).init(), ids)
    with pytest.raises(
        InvalidInput, match="takes 'input_ids', and optionally 'attention_mask', 'position_ids'"
    ):
        cell.step(cell.init(), {"ids": ids})
    with pytest.raises(Unsupported, match=r"only of a mask of \[batch, tokens\]"):
        cell_of(decoder(decoders.SPELLED, attention_mask="int64[batch,1,new,total]", **POSITIONS))
