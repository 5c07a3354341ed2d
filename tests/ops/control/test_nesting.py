"""Random nests of If, Loop and Scan, whose bodies read values from any enclosing graph."""

import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.support import INT64_MAX, assert_close, graph, ints, normal, reference

CONSTANTS = {"w": normal(2), "table": normal(3, 2), "zero": ints(0), "one": ints(1), "two": np.int64(2)}
CONSTANTS |= {"n0": np.int64(0), "n3": np.int64(3), "endless": np.int64(INT64_MAX), "low": np.float32(-0.3)}
CONSTANTS |= {"yes": np.array(True), "no": np.array(False)}


class Writer:
    """Each method gives some nodes, and the name of the float[2] that they compute from `scope`."""

    def __init__(self, draw):
        self.draw, self.numbers, self.is_traceable = draw, itertools.count(), True

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def names(self, count):
        return [f"v{next(self.numbers)}" for _ in range(count)]

    def block(self, scope, depth):
        forms = (self.branch, self.loop, self.loop, self.scan, self.leaf) if depth else (self.leaf,)
        nodes, value = self.pick(*forms)(scope, depth - 1)
        mixed, result = self.names(2)
        return f"{nodes} {mixed} = Add({value}, {self.pick(*scope)}) {result} = Sin({mixed})", result

    def leaf(self, scope, depth):
        (result,) = self.names(1)
        return f"{result} = {self.pick('Mul', 'Sub')}({scope[-1]}, {self.pick(*scope)})", result

    def test(self, value):
        total, result = self.names(2)
        return f"{total} = ReduceSum<keepdims=0>({value}) {result} = Greater({total}, low)", result

    def branch(self, scope, depth):
        nodes, computed = self.test(self.pick(*scope))
        (result,), sides = self.names(1), [self.block(scope, depth) for _ in range(2)]
        then, otherwise = (f"g () => (float[2] {name}) {{ {body} }}" for body, name in sides)
        condition = self.pick(computed, computed, "flag", "no")
        return f"{nodes} {result} = If({condition}) <then_branch = {then}, else_branch = {otherwise}>", result

    def loop(self, scope, depth):
        i, c, old, more, soon, at, end, window, row, emitted, last, rows, total, result = self.names(14)
        trips = self.pick("n3", "n3", "n0", "count", "endless", '""')
        start, computed = self.test(self.pick(*scope))
        sliced = trips == "n3" and self.pick(True, False)
        head = (
            f"{at} = Unsqueeze({i}, zero) {end} = Add({at}, one) {window} = Slice(table, {at}, {end}) "
            f"{row} = Squeeze({window}, zero)"
            if sliced
            else f"{row} = Cast<to=1>({i}) {window} = Mul({row}, w)"
        )
        body, new = self.block([*scope, row if sliced else window, old], depth)
        tail, big = self.test(new)
        exits = [f"{more} = Identity({soon})", f"{more} = And({soon}, {big})"]
        if trips not in ("endless", '""'):
            exits += [f"{more} = Identity({c})", f"{more} = Identity({big})"]
        go = self.pick("yes", '""', computed)
        nodes = f"""{start} {last}, {rows} = Loop({trips}, {go}, {scope[-1]})
            <body = g (int64 {i}, bool {c}, float[2] {old})
            => (bool {more}, float[2] {new}, float[2] {emitted})
            {{ {head} {body} {tail} {soon} = Less({i}, two) {self.pick(*exits)} {emitted} = Neg({new}) }}>"""
        if self.pick(True, False):
            return nodes, last
        self.is_traceable = False
        return (
            f"{nodes} {total} = ReduceSum<keepdims=0>({rows}, zero) {result} = Add({last}, {total})",
            result,
        )

    def scan(self, scope, depth):
        old, frame, emitted, last, rows, first, result = self.names(7)
        body, new = self.block([*scope, frame, old], depth)
        axis, backwards = self.pick(0, 1, -1), self.pick(0, 1)
        nodes = f"""{last}, {rows} = Scan({scope[-1]}, table) <num_scan_inputs=1, scan_output_axes=[{axis}],
            scan_input_directions=[{self.pick(0, 1)}], scan_output_directions=[{backwards}],
            body = g (float[2] {old}, float[2] {frame}) => (float[2] {new}, float[2] {emitted})
            {{ {body} {emitted} = Mul({new}, {frame}) }}>"""
        return f"{nodes} {first} = Gather<axis={axis}>({rows}, n0) {result} = Add({last}, {first})", result


@given(st.data())
def test_nested_control_flow_matches_onnx_runtime(data):
    writer = Writer(data.draw)
    nodes, result = writer.block(["w", "x"], data.draw(st.integers(2, 3)))
    proto = graph(f"{nodes} y = Identity({result})", x="float[2]", flag="bool", count="int64", **CONSTANTS)
    model = onnx2jax.compile(proto)
    call = jax.jit(model.run) if writer.is_traceable and data.draw(st.booleans()) else model.run

    for seed in range(2):
        feeds = {"x": normal(2, seed=seed), "flag": np.array(seed == 0), "count": np.array(2 * seed)}
        assert_close(list(call(feeds).values()), reference(proto, feeds), atol=1e-4)
