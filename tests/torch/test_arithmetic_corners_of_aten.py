"""Division by zero, large exponents and wide ranges, in tensors and in a script's own integers."""

import pytest
import torch
from support.scripted import saved

import fuseline
from fuseline.errors import FuselineError

LEAST, MOST = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    "divide",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: torch.div(a, b, rounding_mode="trunc")],
    ids=["floor_divide", "remainder", "fmod", "trunc"],
)
def test_only_divisions_that_happen_can_fail(divide):
    a, b = torch.arange(-19, 19).reshape(2, 19), torch.arange(1, 20)
    model = fuseline.compile(lambda a, b: divide(a, b), (a, b), strict=True)
    assert torch.equal(model(a, b), divide(a, b))
    assert torch.equal(model(a[:0], b * 0), divide(a[:0], b * 0))
    with pytest.raises(FuselineError, match="division by zero"):
        model(a, b - 1)


def test_a_script_divides_only_on_the_path_that_it_takes():
    def guarded(x, divisor, steps: int):
        if bool(divisor != 0):
            x = x // divisor + 12 % int(divisor)
        for _ in range(steps):
            x = x % divisor
        return x

    model, x = fuseline.load(saved(guarded), strict=True), torch.tensor([7, -7])
    for divisor, steps in (5, 4), (5, 5), (5, 6), (0, 0):
        assert torch.equal(model(x, torch.tensor(divisor), steps), guarded(x, torch.tensor(divisor), steps))
    with pytest.raises(FuselineError, match="division by zero"):
        model(x, torch.tensor(0), 7)


def floor_quotient(x, a: int, b: int):
    return x + a // b


def rest(x, a: int, b: int):
    return x + a % b


def both(x, a: int, b: int):
    return x + divmod(a, b)[0]


@pytest.mark.parametrize(("function", "wrapped"), [(floor_quotient, LEAST), (rest, 0), (both, LEAST)])
def test_integers_of_a_script_never_trap(function, wrapped):
    model, x = fuseline.load(saved(function), strict=True), torch.tensor([0])
    for _ in range(2):  # As constants, and then as inputs of the native code.
        with pytest.raises(FuselineError, match="by zero"):
            model(x, 7, 0)
        assert model(x, LEAST, -1) == wrapped
        for a, b in (9, 2), (-8, 3), (5, -4):
            assert model(x, a, b) == function(x, a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_a_large_odd_exponent_keeps_the_sign(dtype):
    def raised(x, n: int):
        return x**n

    model, x = fuseline.load(saved(raised), strict=True), torch.tensor([-1, 1], dtype=dtype)
    for n in 2**24 + 1, 2**53 + 1, 2**24 + 2, 2**40 + 1, 3:
        assert model(x, n).dtype == dtype and model(x, n).tolist() == [-1 if n % 2 else 1, 1]


def test_a_range_may_span_all_of_int64():
    def ramp(start: int, end: int, step: int):
        return torch.arange(start, end, step)

    model = fuseline.load(saved(ramp), strict=True)
    for limits in (LEAST, MOST, 2**62), (0, 5, 2), (9, 1, -3), (4, 4, 1), (MOST, LEAST, LEAST), (LEAST + 1, MOST, MOST):
        assert model(*limits).tolist() == list(range(*limits))
