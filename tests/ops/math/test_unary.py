from tests.ops.drawn import FLOATS, INTEGERS, NUMBERS, seeded

_FLOAT_FUNCTIONS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor"),
    *("IsNaN", "Log", "Reciprocal", "Round", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)


@seeded
def test_float_functions_at_special_values(draw):
    draw.agrees(draw.choice(_FLOAT_FUNCTIONS), draw.tensor([4, 6], FLOATS, special=0.8))


@seeded
def test_signs_of_every_type(draw):
    kind = draw.one_of("Abs", "Neg", "Sign", "BitwiseNot", "IsInf")
    if kind == "IsInf":
        x = draw.tensor([4, 6], FLOATS, special=1)
        draw.agrees(kind, x, detect_negative=draw.flag(), detect_positive=draw.flag())
    else:
        types = {"Neg": (*FLOATS, "int8", "int32", "int64"), "BitwiseNot": INTEGERS}.get(kind, NUMBERS)
        draw.agrees(kind, draw.tensor(draw.shape(), types, special=0.8))
