"""If, Loop and Scan, whose bodies read weights and tensors of the main graph."""

import numpy as np

from tests.graphs.patterns.layers import batch_norm
from tests.graphs.patterns.plain import activate
from tests.graphs.patterns.registry import pattern


def _same_shape_step(builder, x):
    """Work that passes rewrite inside a body too."""
    kind = builder.choice("projections", "conv", "singular", "gain", "activation")
    if kind == "projections" and x.rank:
        depth = x.shape[-1]
        first, second = (builder.op("MatMul", x, builder.weight(depth, depth, terms=depth)) for _ in range(2))
        return builder.op("Mul", builder.op("Tanh", first), builder.op("Sigmoid", second))
    if kind == "conv" and x.rank > 2:
        channels, spatial = x.shape[1], x.rank - 2
        kernel = builder.weight(channels, channels, *[3] * spatial, terms=channels * 3**spatial)
        return batch_norm(builder, builder.op("Conv", x, kernel, pads=[1] * 2 * spatial))
    if kind == "singular":
        return builder.op("Where", builder.op("Greater", x, 0.1), builder.op("Sqrt", x), x)
    if kind == "gain" and x.rank:
        return builder.op("Mul", x, builder.op("Tanh", builder.weight(x.shape[-1])))
    return activate(builder, x)


def _type_of(x):
    return x.dtype, x.shape


def _choose(builder, condition, x):
    branches = {
        name: builder.subgraph(lambda: [_same_shape_step(builder, x)])
        for name in ("then_branch", "else_branch")
    }
    return builder.control("If", [condition], [_type_of(x)], **branches)[0]


def _mean_exceeds(builder, x, threshold):
    return builder.op("Greater", builder.op("ReduceMean", x, keepdims=0), threshold)


@pattern()
def branch(builder):
    x = builder.operand()
    source = builder.choice("values", "values", "input", "shape")
    if source == "shape":
        first_size = builder.op("Gather", builder.shape_of(x), builder.literal(0, np.int64))
        condition = builder.op("Greater", first_size, 2)
    else:
        condition = builder.input((), bool) if source == "input" else _mean_exceeds(builder, x, 0.05)
    return _choose(builder, condition, x)


@pattern()
def loop(builder):
    x = builder.operand(ranks=(1, 2, 3))
    trips = builder.choice(0, 1, 3, 3, 4)
    exits_early, collects = builder.chance(0.35), trips > 0 and builder.chance(0.5)

    def body(counter, going, state):
        state = _same_shape_step(builder, state)
        extra = builder.choice("outer", "counter", "row", "branch")
        if extra == "row" and trips <= x.shape[0] and builder.opset >= 10:
            start = builder.op("Unsqueeze", counter, axes=[0])
            window = start, builder.op("Add", start, 1), builder.ints(0)
            state = builder.op("Add", state, builder.op("Slice", x, *window, shape=[1, *x.shape[1:]]))
        elif extra == "branch":
            state = _choose(builder, builder.op("Less", counter, 2), state)
        else:
            state = builder.op("Sub", state, builder.cast(counter) if extra == "counter" else x)
        going = _mean_exceeds(builder, state, -0.1) if exits_early else builder.op("Identity", going)
        return [going, state, *([builder.op("Neg", state)] if collects else [])]

    graph = builder.subgraph(body, (np.int64, ()), (bool, ()), _type_of(x))
    collected = [(x.dtype, (None if exits_early else trips, *x.shape))] if collects else []
    operands = builder.literal(trips, np.int64), builder.literal(True, bool), x
    results = builder.control("Loop", operands, [_type_of(x), *collected], body=graph)
    if exits_early and collects:
        builder.case.bounds[results[1].name] = trips
    return results


@pattern()
def scan(builder):
    x = builder.operand(ranks=(2, 3, 4))
    axis = builder.random.randrange(x.rank)
    item = x.dtype, x.shape[:axis] + x.shape[axis + 1 :]
    initial = (
        builder.weight(*item[1])
        if builder.chance(0.5)
        else builder.op("ReduceMax", x, axes=[axis], keepdims=0)
    )

    def body(state, frame):
        state = builder.op("Tanh", builder.op("Add", _same_shape_step(builder, state), frame))
        return [state, builder.op("Mul", state, frame)]

    return builder.control(
        "Scan",
        [initial, x],
        [item, _type_of(x)],
        body=builder.subgraph(body, item, item),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_output_axes=[axis],
        scan_input_directions=[builder.choice(0, 1)],
        scan_output_directions=[builder.choice(0, 1)],
    )
