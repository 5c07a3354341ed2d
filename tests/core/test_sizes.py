"""Formulas in true sizes, held against plain integers."""

import itertools
import operator
import random

import jax
import numpy as np
import pytest

from onnx2jax.core import sizes
from onnx2jax.core.sizes import Assumptions, Size, Undecided, Variable

STEPS = [
    *[operator.add, operator.sub, operator.mul, sizes.least, sizes.greatest],
    *[operator.lt, operator.le, operator.gt, operator.ge, sizes.equal],
    lambda a, b: a // 3 + b % 4,
    lambda a, b: a // -2 - b % -3,
    lambda a, b: a // (sizes.greatest(b, 0) + 1),
    lambda a, b: a % (sizes.greatest(b, 0) + 1),
    lambda a, b: sizes.chosen(a < b, a * 2, b - 1),
    lambda a, b: -(-a // 2) + (b + 7) // 2,
]


def recipe(seed):
    """A function from two numbers to all that a few random steps make of them."""
    draw = random.Random(seed)
    constants = [draw.randint(-6, 9) for _ in range(2)]
    steps = [(draw.choice(STEPS), draw.randrange(made), draw.randrange(made)) for made in range(4, 10)]

    def run(*given):
        values = [*constants, *given]
        for step, a, b in steps:
            values.append(step(values[a], values[b]) * 1)
        return values[4:]

    return run


def ranges_and_points(seed):
    """For odd seeds there are too many combinations to try, so limits are rough."""
    draw = random.Random(seed)
    ranges = [(low := draw.randint(-5, 9), low + (400 if seed % 2 else draw.randint(0, 6))) for _ in range(2)]
    inside = [tuple(draw.randint(*own) for own in ranges) for _ in range(20)]
    return ranges, [*inside, *itertools.product(*ranges)]


def hosted(ranges, example):
    assumptions = Assumptions(example)
    return [Variable(*own, None, assumptions, i).size for i, own in enumerate(ranges)], assumptions


def at(size, point):
    return size.at(point) if isinstance(size, Size) else size


def test_a_formula_is_right_and_within_its_limits_wherever_its_assumptions_hold():
    for seed in range(200):
        run, (ranges, points) = recipe(seed), ranges_and_points(seed)
        variables, assumptions = hosted(ranges, points[0])
        formulas = run(*variables)
        served = [x for x in points if all(bool(at(c, x)) == own for c, own in assumptions.settled.items())]
        assert points[0] in served
        for point in served:
            for formula, want in zip(formulas, run(*point), strict=True):
                low, high = sizes.limits_of(formula)
                assert low <= at(formula, point) == want <= high, (seed, point)


@pytest.mark.parametrize("seed", range(0, 24, 2))
def test_the_program_computes_sizes_that_the_host_does_not_know(seed):
    run, (ranges, points) = recipe(seed), ranges_and_points(seed)

    def program(point):
        formulas = run(*(Variable(*own, point[i]).size for i, own in enumerate(ranges)))
        return list(map(sizes.true_size, formulas))

    got = jax.jit(jax.vmap(program))(np.int32(points))
    np.testing.assert_array_equal(np.transpose(got), [run(*point) for point in points])


def test_what_is_provably_constant_is_an_integer():
    n = Variable(9, 16, None).size

    assert [n + 4 - n, (2 * n + 1) // 2 - n, n >= 9, n > 16, n // 17] == [4, 0, 1, 0, 0]
    assert sizes.least(n, 20) is n
    assert sizes.same((n + 2) // 2, n // 2 + 1)


def test_only_a_size_that_the_host_knows_can_be_asked_for_its_truth():
    (n,), assumptions = hosted([(9, 16)], (12,))

    assert not sizes.assumed(n > 13)
    assert not assumptions.settled
    assert n > 10
    assert list(assumptions.settled.values()) == [True]
    with pytest.raises(Undecided):
        bool(Variable(9, 16, None).size > 10)


def test_a_size_that_may_overflow_stays_out_of_the_program():
    n = Variable(0, 2**20, np.int32(5)).size

    with pytest.raises(Undecided):
        sizes.true_size(n * n)
