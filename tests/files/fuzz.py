"""Loads and traces seeded mutations of small valid models, under a cap on memory and time.

The outcome of each must be a model or an `onnx2jax.Error`. For a longer hunt than the tests':

    python -m tests.files.fuzz FIRST_SEED COUNT
"""

import faulthandler
import random
import resource
import sys
import traceback
import warnings

import jax
import numpy as np
import onnx

import onnx2jax
from tests.support import graph, ints, normal

MEMORY, SECONDS = 4 * 2**30, 60
NUMBERS = [0, 1, -1, 2, 3, 7, -5, 64, 2**20, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
WORDS = [
    "",
    "x",
    "y",
    "w",
    "If",
    "Loop",
    "Scan",
    "Constant",
    "Identity",
    "MatMul",
    "Conv",
    "Add",
    "Div",
    "Where",
]
WORDS += [
    "Reshape",
    "NonZero",
    "Dropout",
    "BatchNormalization",
    "local",
    "ai.onnx.ml",
    "value",
    "body",
    "\x1b[2J",
]


def models():
    sparse = graph("y = Add(x, s)", x="float[2,4]")
    values, places = onnx.numpy_helper.from_array(normal(2), "s"), onnx.numpy_helper.from_array(ints(0, 3))
    sparse.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    return [
        sparse,
        graph("y = MatMul(x, w)", x="float[2,4]", w=normal(4, 2048)),
        graph(
            "c = Conv<pads=[1,1], group=1>(x, w, b) n = BatchNormalization(c, b, b, b, v) r = Relu(n) "
            "y = MaxPool<kernel_shape=[2]>(r)",
            x="float[1,2,T]",
            w=normal(3, 2, 3),
            b=normal(3),
            v=abs(normal(3)),
        ),
        graph(
            "q = MatMul(x, w) k = MatMul(x, u) a = Add(q, b) c = Add(k, b) d = Div(a, c) f = Floor(d) "
            "s = Shape(f) n = Gather(s, i) t = Concat<axis=0>(n, m) y = Reshape(f, t)",
            x="float[B,4]",
            w=normal(4, 4),
            u=normal(4, 4, seed=1),
            b=normal(4),
            i=ints(1),
            m=ints(-1),
        ),
        graph(
            "y, z = Loop<body = b (int64 i, bool c, float[2] a) => (bool d, float[2] e, float[2] o) {"
            " d = Identity(c) e = Mul(a, x) o = If<then_branch = t () => (float[2] p) { p = Neg(e) },"
            " else_branch = f () => (float[2] q) { q = Constant<value_floats=[1.0, 2.0]>() }>(c) }>(n, , x)",
            "y, z",
            x="float[2]",
            n=np.array(3),
        ),
        graph(
            "t = local.twice<gain=2.0>(x) y = local.twice<gain=3.0>(t)",
            functions='<domain: "local", opset_import: ["": 21]> twice <gain> (a) => (b) {'
            " g = Constant<value_float: float = @gain>() h = Mul(a, g) b = Softmax<axis=-1>(h) }",
            x="float[2,4]",
        ),
        graph(
            "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) e = DequantizeLinear(w, s, z) "
            "m = MatMul(d, e) y = Dropout(m)",
            x="float[2,4]",
            w=np.ones((4, 2), np.uint8),
            s=np.float32(0.1),
            z=np.uint8(3),
        ),
        graph(
            "m = Greater(x, b) i = NonZero(m) t = Transpose(i) g = GatherND(x, t) e = Exp(g) "
            "s = ScatterND(x, t, e) l = Log(s) w = Where(m, l, x) y = Cast<to=7>(w)",
            x="float[2,4]",
            b=normal(4),
        ),
        graph(
            "s = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)"
            " y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1,"
            ' nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_modes=["BRANCH_LT","LEAF","LEAF"],'
            " nodes_featureids=[1,0,0], nodes_values=[0.5,0.0,0.0], nodes_truenodeids=[1,0,0],"
            " nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0],"
            " target_weights=[1.0,2.0]>(s)",
            x="float[2,4]",
        ),
    ]


def mutated(model, rng):
    if rng.random() < 0.25:
        return _with_other_bytes(bytearray(model.SerializeToString()), rng)
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        _change_a_field(rng.choice(list(_messages(model))), rng)
    return model.SerializeToString()


def _with_other_bytes(data, rng):
    start = rng.randrange(-min(len(data), 300), min(len(data), 300)) % len(data)  # not inside a large weight
    replaced = rng.choice([1, 1, 1, 0, 4, len(data)])
    data[start : start + replaced] = rng.randbytes(1 if replaced == 1 else rng.randrange(3))
    return bytes(data)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _change_a_field(message, rng):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.is_repeated and len(value) and rng.random() < 0.4:
        index = rng.randrange(len(value))
        value.pop(index) if rng.random() < 0.5 else value.append(value[index])
    elif field.message_type is not None:
        value.add() if field.is_repeated else value.SetInParent()
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, value, rng))
    elif len(value):
        value[rng.randrange(len(value))] = _scalar(field, value[0], rng)
    else:
        value.append(_scalar(field, b"", rng))


def _scalar(field, old, rng):
    match field.type:
        case field.TYPE_STRING:
            return rng.choice(WORDS)
        case field.TYPE_BYTES:
            return np.full(max(len(old) // 8, 1), rng.choice(NUMBERS), np.int64).tobytes()
        case field.TYPE_FLOAT | field.TYPE_DOUBLE:
            return rng.choice([0.0, -1.0, 1e30, float("nan"), float("inf")])
        case field.TYPE_ENUM:
            return rng.choice(field.enum_type.values).number
        case field.TYPE_INT64:
            return rng.choice(NUMBERS)
    return rng.randrange(30)


def load_and_trace(data):
    model = onnx2jax.compile(data)
    repr(model)
    feeds = {}
    for name, spec in model.inputs.items():
        shape = [size if isinstance(size, int) else 4 for size in spec.shape or ()]
        if (
            spec.containers
            or spec.dtype is None
            or spec.dtype.kind not in "fiub"
            or max(shape, default=0) > 64
        ):
            return
        feeds[name] = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    jax.eval_shape(lambda inputs: model.run(inputs), feeds)


def main(first, count):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    warnings.simplefilter("ignore")
    originals, outcomes = models(), {"model": 0, "error": 0, "crash": 0}
    for original in originals:
        load_and_trace(original.SerializeToString())
    for seed in range(first, first + count):
        print(f"seed {seed}", file=sys.stderr, flush=True)  # for a hang, or a crash of the process
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            load_and_trace(mutated(originals[seed % len(originals)], random.Random(seed)))
            outcomes["model"] += 1
        except onnx2jax.Error:
            outcomes["error"] += 1
        except Exception:
            outcomes["crash"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(outcomes)
    return outcomes["crash"] or not (outcomes["model"] and outcomes["error"])


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
