"""Small decoders in the layouts that exporters give them, and ONNX Runtime's loop over one."""

import numpy as np
import onnxruntime as ort

from tests.support import graph, ints, normal

CONTEXT, WORDS = 9, 11
CACHES = {"past_key_values.0.key": "present.0.key", "past_key_values.0.value": "present.0.value"}
CROSS = "past_key_values.0.encoder.key"

_PROJECTIONS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) "
_HEADS = "".join(f"{x}4 = Reshape({x}, split) {x}h = Transpose<perm=[0,2,1,3]>({x}4) " for x in "qkv")
_CAUSAL = """
    sizes = Shape(PK) past = Gather(sizes, two) own = Shape(input_ids) new = Gather(own, one)
    total = Add(past, new) keys = Range(zero, total, one) at = Range(past, total, one)
    queries = Unsqueeze(at, ones) causal = LessOrEqual(keys, queries) """
_MASKED = "real = Cast<to=9>(attention_mask) real4 = Unsqueeze(real, middle) visible = And(causal, real4) "
_SPELLED = """
    NK = Concat<axis=-2>(PK, kh) NV = Concat<axis=-2>(PV, vh) kt = Transpose<perm=[0,1,3,2]>(NK)
    scores = MatMul(qh, kt) hidden = Where(visible, scores, low) weights = Softmax(hidden)
    mixed = MatMul(weights, NV) turned = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(turned, joined) """
_BY_POSITION = "e = Gather(words, input_ids) p = Gather(places, position_ids) x = Add(e, p) "
_LENGTHS = """
    counts = ReduceSum(attention_mask, ones) less = Sub(counts, one) seqlens = Cast<to=6>(less)
    width = Shape(attention_mask) longest = Gather(width, one) total = Cast<to=6>(longest) """
_GROUP_QUERY = """
    y, NK, NV = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
        (wide, k, v, PK, PV, seqlens, total, cos, sin) """

MASK, POSITIONS = {"attention_mask": "int64[batch,total]"}, {"position_ids": "int64[batch,new]"}
UNMASKED = (
    _CAUSAL
    + "e = Gather(words, input_ids) p = Gather(places, at) x = Add(e, p) visible = Identity(causal) "
    + _PROJECTIONS
    + _HEADS
    + _SPELLED
)
SPELLED = _BY_POSITION + _PROJECTIONS + _HEADS + _CAUSAL + _MASKED + _SPELLED
_GROUPED = """
    wide = Concat<axis=2>(q, k) wide4 = Reshape(wide, split) wideh = Transpose<perm=[0,2,1,3]>(wide4)
    old = Concat<axis=-2>(PK) NK = Concat<axis=-2>(old, kh) NV = Concat<axis=-2>(PV, vh)
    k5 = Unsqueeze(NK, spot) k6 = Expand(k5, twice) v5 = Unsqueeze(NV, spot) v6 = Expand(v5, twice)
    batch = Shape<end=1>(NK) matrix = Shape<start=2>(NK) repeated = Concat<axis=0>(batch, four, matrix)
    kr = Reshape(k6, repeated) vr = Reshape(v6, repeated) kt = Transpose<perm=[0,1,3,2]>(kr)
    ks = Mul(kt, root) qs = Mul(wideh, root) products = MatMul(qs, ks) bias = Where(visible, nought, low)
    scores = Add(products, bias) weights = Softmax(scores) mixed = MatMul(weights, vr)
    turned = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(turned, joined) """
GROUPED = _BY_POSITION + _PROJECTIONS + _HEADS + _CAUSAL + _MASKED + _GROUPED
"""As PyTorch exports attention with grouped heads: it repeats them, and scales the keys."""
STANDARD = (
    _BY_POSITION
    + _PROJECTIONS
    + _CAUSAL
    + _MASKED
    + "bias = Where(visible, nought, low) "
    + "y, NK, NV = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, bias, PK, PV) "
)
MULTI_HEAD = (
    _BY_POSITION
    + _PROJECTIONS
    + "mask = Cast<to=6>(attention_mask) "
    + "y, NK, NV = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>"
    + '(q, k, v, "", mask, "", PK, PV) '
)
GENAI = f"x = Gather(words, input_ids) {_PROJECTIONS} wide = Concat<axis=2>(q, k) {_LENGTHS} {_GROUP_QUERY}"


def decoder(body, *, past="past", outputs="", **values):
    """One layer with 2 heads of 16. In `body`, PK and PV are the past, and NK and NV the present."""
    names = dict(zip(("PK", "PV", "NK", "NV"), (*CACHES, *CACHES.values()), strict=True))
    for short, name in names.items():
        body = body.replace(short, f'"{name}"')
    angles = np.arange(CONTEXT)[:, None] * np.float32(0.5) ** np.arange(8)
    stored = {
        **{name: normal(32, 32, seed=seed) / 6 for seed, name in enumerate(("wq", "wk", "wv"))},
        **{name: np.int64(n) for n, name in enumerate(("zero", "one", "two"))},
        "words": normal(WORDS, 32),
        "places": normal(CONTEXT, 32),
        "cos": np.cos(angles, dtype=np.float32),
        "sin": np.sin(angles, dtype=np.float32),
        "split": ints(0, 0, -1, 16),
        "joined": ints(0, 0, -1),
        "spot": ints(2),
        "twice": ints(1, 1, 2, 1, 1),
        "four": ints(4),
        "root": np.float32(0.5),
        "ones": ints(1),
        "middle": ints(1, 2),
        "low": np.float32(-1e9),
        "nought": np.float32(0),
    }
    inputs = {"input_ids": "int64[batch,new]"} | {k: x for k, x in values.items() if isinstance(x, str)}
    inputs |= dict.fromkeys(CACHES, f"float[batch,2,{past},16]")
    presents = ", ".join(f'float[batch,2,?,16] "{name}"' for name in CACHES.values())
    stored |= {name: x for name, x in values.items() if not isinstance(x, str)}
    quoted = {f'"{name}"': declared for name, declared in inputs.items()}
    return graph(body, f"float[batch,new,?] y, {presents}{outputs}", opset=23, **quoted, **stored)


def tokens(rows, length=CONTEXT):
    return np.random.default_rng(rows).integers(0, WORDS, (rows, length))


def spans(*counts):
    stops = np.cumsum(counts).tolist()
    return [slice(stop - count, stop) for stop, count in zip(stops, counts, strict=True)]


def decoded(proto, ids, mask, counts, *, room=0, **extra):
    """ONNX Runtime's result for each step of `counts` tokens. With `room`, the cache has that fixed size."""
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    names, outputs = [x.name for x in session.get_inputs()], [y.name for y in session.get_outputs()]
    state = dict.fromkeys(CACHES, np.zeros((len(ids), 2, room, 16), np.float32)) | extra
    positions, results = np.maximum(mask.cumsum(1) - 1, 0), []
    for span in spans(*counts):
        feeds = {
            "input_ids": ids[:, span],
            "attention_mask": mask[:, : span.stop],
            "position_ids": positions[:, span],
            "use_cache_branch": np.array([span.start > 0]),
            CROSS: np.zeros((len(ids), 0, 32), np.float32),
        } | state
        got = dict(zip(outputs, session.run(None, {name: feeds[name] for name in names}), strict=True))
        state |= {name: got[output] for name, output in CACHES.items()}
        if not span.start and "present.0.encoder.key" in got:
            state[CROSS] = got["present.0.encoder.key"]
        results.append(got["y"])
    return results
