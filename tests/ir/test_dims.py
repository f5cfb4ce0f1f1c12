"""The algebra of dimensions against Python's integers, on seeded random expressions."""

import operator
import random

import pytest

from fuseline.ir import dims
from fuseline.ir.dims import Symbol

COLUMNS, ROWS = Symbol("columns", 0, 12), Symbol("rows", 1, 9)
SHIFT, SIZE = Symbol("shift", -7, 7), Symbol("size")
COLUMN = Symbol("column", below=COLUMNS)


def divide(a, b):
    return a // b if b else 0


# Each operation on dimensions, and what it means for integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floor_divide, divide),
    (lambda a, b: a - b * dims.floor_divide(a, b), lambda a, b: a - b * divide(a, b)),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, operator.lt),
    (dims.at_most, operator.le),
    (dims.equal, operator.eq),
]
DIVISIONS = OPERATIONS[3:5]


def random_point(rng):
    columns = rng.randint(1, 12)
    size = rng.choice([0, 1, 2, rng.randint(0, 100), dims.LARGEST_SIZE])
    return {
        COLUMNS: columns,
        COLUMN: rng.randrange(columns),
        ROWS: rng.randint(1, 9),
        SHIFT: rng.randint(-7, 7),
        SIZE: size,
    }


def random_expression(rng, points, depth):
    """An expression and its value at each point, or None for one where it divides by zero."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*points[0], rng.randint(-4, 4), rng.choice([2, 3, 4, 6, 8, 16])])
        return leaf, [point.get(leaf, leaf) for point in points]
    operation = symbolic, plain = rng.choice(OPERATIONS[:5] * 2 + OPERATIONS)
    (left, lefts), (right, rights) = (random_expression(rng, points, rng.randrange(depth)) for _ in range(2))
    values = [
        None if None in (a, b) or (b == 0 and operation in DIVISIONS) else int(plain(a, b))
        for a, b in zip(lefts, rights, strict=True)
    ]
    return symbolic(left, right), values


def cases(seed, count=1500):
    rng = random.Random(seed)
    for _ in range(count):
        points = [random_point(rng) for _ in range(6)]
        expression, values = random_expression(rng, points, 6)
        yield expression, [(point, value) for point, value in zip(points, values, strict=True) if value is not None]


@pytest.mark.parametrize("seed", range(2))
def test_an_expression_has_the_value_of_its_integers_and_lies_in_its_interval(seed):
    for expression, samples in cases(seed):
        low, high = dims.interval(expression)
        is_never_negative = dims.never_negative(expression)
        for point, value in samples:
            assert dims.evaluate(expression, point) == value, (expression, point)
            assert (0 if is_never_negative else low) <= value <= high, (expression, point)


def test_substituting_in_two_steps_gives_the_same_value():
    for expression, samples in cases(2, 500):
        for point, value in samples:
            partly = dims.substitute(expression, {ROWS: point[ROWS], SHIFT: point[SHIFT]})
            assert dims.evaluate(partly, point) == value, (expression, point)


def test_a_coefficient_is_the_step_between_neighbours():
    for expression, samples in cases(3, 500):
        slope = dims.coefficient(expression, SHIFT)
        for point, value in samples if slope is not None else ():
            neighbour = dims.evaluate(expression, point | {SHIFT: point[SHIFT] + 1})
            assert neighbour - value == dims.evaluate(slope, point), (expression, point)


def test_the_digits_of_a_reshaped_index_cancel():
    index = Symbol("row", below=ROWS) * COLUMNS + COLUMN
    assert index % COLUMNS == COLUMN
    assert SIZE // 4 * 4 + SIZE % 4 == SIZE


def test_dividing_by_zero_does_not_trap():
    assert dims.evaluate(ROWS // SIZE, {ROWS: 3, SIZE: 0}) == 0
