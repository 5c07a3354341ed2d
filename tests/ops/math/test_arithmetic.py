import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import FLOATS, INTEGERS, NUMBERS, seeded
from tests.support import INT64_MAX, INT64_MIN, check, graph, ints


def operands(draw, types, count=2, special=0.4):
    shape, dtype = draw.shape(), draw.choice(types)
    return [draw.tensor(draw.broadcast_from(shape), dtype, special=special) for _ in range(count)]


@seeded
def test_arithmetic_and_comparisons_broadcast(draw):
    kind = draw.one_of("Add", "Sub", "Mul", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    draw.agrees(kind, *operands(draw, NUMBERS))


@seeded
def test_division_and_remainders(draw):
    a, b = operands(draw, NUMBERS)
    whole = a.dtype.kind != "f"
    b = np.where(b == 0, np.ones_like(b), b) if whole else b
    if draw.flag():
        draw.agrees("Div", a, b)
    else:
        draw.agrees("Mod", a, b, fmod=draw.flag() if whole else 1)


@seeded
def test_pow_takes_any_two_types(draw):
    shape, types = draw.shape(), (*FLOATS, "int32", "int64")
    base = draw.tensor(shape, types, special=0.4)
    exponent = draw.tensor(draw.broadcast_from(shape), types, special=0.4)
    if draw.flag():
        exponent = np.full([1] * draw.flag(), draw.one_of(0, 0.5, 1, 2, 3, -1, -0.5, -2)).astype(
            exponent.dtype
        )
    if base.dtype.kind == "i":  # an infinite or NaN result has no integer
        base, exponent = np.abs(base) + 1, np.clip(np.nan_to_num(exponent), -3, 3)
    draw.agrees("Pow", base, exponent)


@seeded
def test_variadic_operators(draw):
    kind = draw.one_of("Max", "Min", "Sum", "Mean")
    types = (*FLOATS, "int32", "int64") if kind in ("Max", "Min") else FLOATS
    draw.agrees(kind, *operands(draw, types, draw.randint(1, 3)), opset=13)


@seeded
def test_logic_and_bits(draw):
    kind = draw.one_of("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", "Where")
    if kind == "BitShift":
        draw.agrees(kind, *operands(draw, ("uint8", "uint32")), direction=draw.one_of("LEFT", "RIGHT"))
    elif kind == "Where":
        a, b = operands(draw, NUMBERS)
        draw.agrees(kind, draw.tensor(draw.broadcast_from(a.shape), "bool"), a, b)
    else:
        draw.agrees(kind, *operands(draw, INTEGERS if "Bit" in kind else ("bool",)))


@seeded
def test_clip_with_either_bound_missing(draw):
    if draw.random() < 0.3:
        x = draw.tensor(draw.shape(), special=0.6)
        draw.agrees("Clip", x, min=draw.sometimes(-1.0), max=draw.sometimes(0.5), opset=9)
    else:
        x = draw.tensor(draw.shape(), NUMBERS, special=0.6)
        draw.agrees("Clip", x, *(draw.sometimes(draw.tensor([], x.dtype), 0.7) for _ in range(2)))


def test_integer_division_rounds_towards_zero_without_floats():
    a, b = np.int32([-9, 9, -1, 2**30 + 3]), np.int32([4, -4, 2, 7])
    check("y = Div(a, b) p = Mod(a, b) q = Mod<fmod=1>(a, b)", {"a": a, "b": b}, "y, p, q")


def test_floor_of_a_division_by_a_constant_lands_on_whole_numbers():
    check("q = Div(x, d) y = Floor(q)", {"x": np.arange(60, dtype=np.float32) * 47}, d=np.float32(47))


def test_clip_with_the_widest_int64_bounds_changes_nothing():
    check("y = Clip(x, low, high)", {"x": ints(-7, 0, 12)}, low=np.int64(INT64_MIN), high=np.int64(INT64_MAX))


def test_an_omitted_clip_bound_is_the_largest_finite_number():
    check("y = Clip(x, low)", {"x": np.float32([np.inf, -np.inf, np.nan])}, low=np.float32(0))


def test_nan_survives_on_either_side_of_max_and_min():
    a, b = np.float32([np.nan, 1, 2]), np.float32([0, np.nan, 3])
    check("y = Max(a, b) z = Min(a, b) r = Relu(a)", {"a": a, "b": b}, "y, z, r")


@pytest.mark.parametrize("kind", ["Div", "Mod"])
def test_check_catches_an_integer_division_by_zero(kind):
    model = onnx2jax.compile(graph(f"y = {kind}(a, b)", a="int32[2]", b="int32[2]"), check=True)
    with pytest.raises(onnx2jax.InvalidInput, match="division by zero"):
        model([4, 5], [2, 0])


def test_mixed_types_are_refused_rather_than_promoted():
    with pytest.raises(onnx2jax.InvalidModel, match="one type"):
        onnx2jax.compile(graph("y = Add(a, b)", a="float[1]", b="int32[1]"))([1.0], [1])
