import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.api import outputs
from onnx2jax.api.model import program_of
from onnx2jax.core.values import fits_32_bits
from onnx2jax.passes.analysis.ranges import small_integers
from tests.support import assert_close, assert_matches, graph, ints, reference

FLAGS = "b = Less(x, zero) f = Cast<to=7>(b) "
STORED = {"zero": np.float32(0), "one": ints(1), "two": ints(2), "table": ints(5, 7, 9, 2**29)}
X = np.float32([[-1, -2, 1.5], [-3, -1, -2]])


@pytest.mark.parametrize(
    ("body", "needs"),
    [
        (FLAGS + "i = Add(f, two) t = Gather(table, i) y = Mul(t, two)", False),
        (FLAGS + "n = ReduceSum(f, one) y = Sub(n, one)", False),
        ("i = Cast<to=7>(x) r = Transpose(i) y = Gather(table, r)", False),
        (FLAGS + "i = Add(f, two) t = Gather(table, i) y = Mul(t, t)", True),
        (FLAGS + "i = Add(f, two) t = Gather(table, i) y = ReduceSum(t, one)", True),
        (FLAGS + "n = ReduceSum(f, one) y = Add(n, one)", True),
        ("y = Cast<to=7>(x)", True),
        ("i = Cast<to=7>(x) j = Mul(i, one) y = Gather(table, j)", True),
    ],
)
def test_x64_is_for_what_may_not_fit(body, needs):
    proto = graph(body, x="float[2,3]", **STORED)
    model = assert_matches(proto, {"x": X})
    assert program_of(model).lowered().needs_64_bits == needs
    if not needs:  # and with no warning
        assert_close([jax.jit(model)(X)], reference(proto, {"x": X}))


NUMBERS = st.sampled_from([-(2**31), -(2**16), -3, 0, 2, 2**15, 2**30, 2**31 - 1])


@given(
    st.lists(st.tuples(st.sampled_from(["Add", "Sub", "Mul", "Max", "Min"]), NUMBERS), min_size=1, max_size=4)
)
def test_what_is_called_small_fits(steps):
    body = " ".join(f"v{i + 1} = {kind}(v{i}, c{i})" for i, (kind, _) in enumerate(steps))
    names = [f"v{i + 1}" for i in range(len(steps))]
    stored = {f"c{i}": ints(number) for i, (_, number) in enumerate(steps)}
    proto = graph(f"v0 = Cast<to=7>(b) {body}", ", ".join(names), b="bool[2]", **stored)
    program = program_of(onnx2jax.compile(proto))
    small = small_integers(program.graph, program.stored)

    assert "v0" in small
    for name, y in zip(names, reference(proto, {"b": np.array([False, True])}), strict=True):
        assert name not in small or np.abs(y.astype(float)).max() < 2**31


def test_under_x64_only_an_output_that_may_not_fit_is_fetched(monkeypatch):
    checked = []
    monkeypatch.setattr(outputs, "fits_32_bits", lambda x: checked.append(x.shape) or fits_32_bits(x))
    proto = graph("i = ArgMax<axis=1>(x) y = Cast<to=7>(x)", "i, y", x="float[2,3]")
    model = assert_matches(proto, {"x": X * 1e10})

    assert checked == [(2, 3)] and model(X)["i"].dtype == np.int32
    with jax.enable_x64(True):
        assert model(X)["i"].dtype == np.int64


@pytest.mark.parametrize(
    ("body", "shape", "want"),
    [
        ("y = Size(e) z = Cast<to=11>(x)", (70_000, 70_000), 70_000**2),  # a double turns x64 on
        ("y = Shape(e) z = Cast<to=11>(x)", (2**32 + 5,), 2**32 + 5),
        ("n = Size(e) z = Less(x, x) f = Cast<to=7>(z) y = Sub(n, f)", (70_000, 70_000), 70_000**2),
    ],
)
def test_a_size_past_32_bits_is_kept(body, shape, want):
    proto = graph(f"e = Expand(x, s) {body}", "y, z", x="float[1]", s=ints(*shape))
    assert onnx2jax.compile(proto)(np.float32([1]))["y"].item() == want
