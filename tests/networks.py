"""Small whole networks, for tests of the interface and of JAX's transformations."""

import numpy as np

from tests.support import graph, ints, normal

IMAGE = normal(2, 2, 6, 6)
TOKENS = np.arange(12).reshape(4, 3) % 8
FRAMES = normal(4, 5, 3)


def dense():
    body = "t = MatMul(x, w) u = Add(t, b) y = Tanh(u)"
    return graph(body, "float[batch,2] y", x="float[batch,4]", w=normal(4, 2), b=normal(2))


def conv_net(batch="batch"):
    """Its weights are transposed and folded before they are used."""
    return graph(
        """c = Conv<pads=[1,1,1,1]>(x, kernel)
        n = BatchNormalization(c, scale, shift, mean, var)
        t = Tanh(n)
        d = Conv<group=4>(t, depthwise)
        p = GlobalAveragePool(d)
        f = Flatten(p)
        y = Gemm<transB=1>(f, head)""",
        f"float[{batch},2] y",
        x=f"float[{batch},2,6,6]",
        kernel=normal(4, 2, 3, 3) / 4,
        scale=normal(4),
        shift=normal(4, seed=1),
        mean=normal(4, seed=2),
        var=1 + normal(4, seed=3) ** 2,
        depthwise=normal(4, 1, 3, 3),
        head=normal(2, 4),
    )


def attention_net():
    """A lookup, fused projections and shape arithmetic."""
    return graph(
        """e = Gather(table, x)
        q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv)
        kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt) a = Softmax(s) m = MatMul(a, v)
        flat = Reshape(m, rows) n = LayerNormalization(flat, gain)
        shape = Shape(m) y = Reshape(n, shape)""",
        "float[batch,T,4] y",
        x="int64[batch,T]",
        table=normal(8, 4),
        wq=normal(4, 4, seed=1) / 2,
        wk=normal(4, 4, seed=2) / 2,
        wv=normal(4, 4, seed=3),
        gain=normal(4),
        rows=ints(-1, 4),
    )


def recurrent_net():
    return graph(
        """t = Transpose<perm=[1,0,2]>(x)
        all, last = LSTM<hidden_size=2>(t, w, r)
        y = Squeeze(last, first)""",
        "float[batch,2] y",
        x="float[batch,T,3]",
        w=normal(1, 8, 3),
        r=normal(1, 8, 2),
        first=ints(0),
    )


NETWORKS = {
    "conv": (conv_net, IMAGE),
    "attention": (attention_net, TOKENS),
    "recurrent": (recurrent_net, FRAMES),
}
