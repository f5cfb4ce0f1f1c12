"""The two kernels of Gaussian elimination against its definition, between guard pages."""

from dataclasses import replace

import numpy as np
import pytest
from support.native import check, targets

from fuseline import trace as t
from fuseline.ops.composites import elimination


def solve(a, b):
    x, pivots = elimination.eliminate(a, b)
    return [x, t.reduce(pivots, "mul", [-1])]


def system(count, size, sides):
    random = np.random.default_rng(size)
    a = np.linalg.qr(random.standard_normal((count, size, size)))[0]
    return a.astype(np.float32), random.standard_normal((count, size, sides), np.float32)


@pytest.mark.parametrize("level", targets())
def test_a_batch_of_any_size(level):
    calls, target = [system(count, 4, 2) for count in (19, 1, 0, 32)], replace(targets()[level], guard_pages="after")
    check(solve, *calls, symbols=[("batch", None, None)] * 2, target=target)


@pytest.mark.parametrize("level", targets())
def test_matrices_of_any_size(level):
    calls = [system(2, size, sides) for size, sides in [(21, 3), (1, 1), (16, 17), (49, 0)]]
    symbols = [(None, "size", "size"), (None, "size", "sides")]
    check(solve, *calls, symbols=symbols, target=replace(targets()[level], guard_pages="after"))
