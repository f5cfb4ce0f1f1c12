"""The special functions against mpmath, and against PyTorch in float64."""

from functools import partial

import mpmath
import numpy as np
import pytest
from support.registers import LEVELS, map_registers

import fuseline
from fuseline.codegen.math.special import FUNCTIONS
from fuseline.ir.types import FLOAT32, FLOAT64

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def exact_ndtri(p):
    start = torch.special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item()
    return mpmath.findroot(lambda x: mpmath.log(mpmath.ncdf(x) / p), (start, start * (1 + 1e-12)))


EXACT = {
    "digamma": mpmath.digamma,
    "erfc": mpmath.erfc,
    "erfcx": lambda x: mpmath.erfc(x) * mpmath.exp(x * x),
    "erfinv": mpmath.erfinv,
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)),
    "ndtr": mpmath.ncdf,
    "ndtri": exact_ndtri,
}


def by_torch(name, x):
    x = torch.from_numpy(x.astype(FLOAT64))
    if name == "ndtr":  # PyTorch's own loses the left tail.
        return (torch.erfc(x * -(0.5**0.5)) / 2).numpy()
    if name == "digamma":  # And this its digits beside the poles, and at the root.
        reflected = torch.digamma(1 - x) - torch.pi / torch.tan(torch.pi * (x - x.round()))
        return torch.where((x < 0) & (x != x.round()), reflected, torch.digamma(x)).numpy()
    return getattr(torch.special, name.replace("lgamma", "gammaln"))(x).numpy()


def samples(name, dtype, count):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    tiny = np.exp(random.uniform(np.log(info.smallest_subnormal), 0, count))
    if name in ("erfinv", "ndtri"):
        near_one = 1 - np.exp(random.uniform(np.log(info.eps), 0, count))
        parts = [random.uniform(0, 1, 3 * count), tiny, near_one, -near_one if name == "erfinv" else 1 - near_one]
    else:
        parts = [*(random.uniform(-limit, limit, count) for limit in (1, 3, 10, 40)), tiny, -tiny]
    return np.concatenate(parts).astype(dtype)


def ulps(actual, exact, floor=0):
    rounded = exact.astype(actual.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(rounded))
    size = np.minimum(np.maximum(abs(rounded), floor), np.nextafter(np.finfo(actual.dtype).max, 0))
    return np.where((actual == rounded) | np.isnan(rounded), 0, abs(actual - exact) / np.spacing(size))


@every_function
@pytest.mark.parametrize("level", LEVELS)
def test_float32_is_within_4_ulp(name, level):
    anything = np.frombuffer(np.random.default_rng(1).bytes(200_000), FLOAT32)
    x = np.concatenate([samples(name, FLOAT32, 40_000), anything[np.isfinite(anything)]])
    errors = ulps(map_registers(FUNCTIONS[name], [x], level), by_torch(name, x))
    assert errors.max() <= 4, x[errors.argmax()]


@every_function
def test_float64_is_within_5_ulp(name):
    x = samples(name, FLOAT64, 60)
    with mpmath.workdps(40):
        exact = np.array([np.longdouble(str(EXACT[name](mpmath.mpf(value)))) for value in x])
    # A reflection is as exact as its terms, which may cancel.
    floor = np.where(x < 0, 2 + abs(by_torch(name, np.maximum(-x, 1))), 0) if "gamma" in name else 0
    for level in LEVELS:
        errors = ulps(map_registers(FUNCTIONS[name], [x], level), exact, floor)
        assert errors.max() <= 5, (level, x[errors.argmax()])


@every_function
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_edges(name, dtype):
    sizes = [0, np.finfo(dtype).smallest_normal, 0.5, 1, 2, 8, 1e10, 1e30, np.finfo(dtype).max, np.inf, np.nan]
    x = np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype)
    expected = by_torch(name, x).astype(dtype)
    for lanes in (1, None):
        actual = map_registers(FUNCTIONS[name], [x], LEVELS[-1], lanes)
        np.testing.assert_allclose(actual, expected, rtol=100 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


SERIES = {
    "i0": (torch.special.i0, lambda x: mpmath.besseli(0, x)),
    "i1": (torch.special.i1, lambda x: mpmath.besseli(1, x)),
    "i0e": (torch.special.i0e, lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x))),
    "i1e": (torch.special.i1e, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x))),
    **{f"polygamma_{n}": (partial(torch.polygamma, n), partial(mpmath.polygamma, n)) for n in (1, 2, 5)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize(("dtype", "bound"), [(FLOAT32, 1), (FLOAT64, 64)], ids=str)
def test_functions_that_are_series(name, dtype, bound):
    function, exact = SERIES[name]
    x = np.random.default_rng(0).uniform(-1, 1, (50, 4)) * [1e-3, 3, 25, 80]
    x = torch.from_numpy(x.astype(dtype).ravel())
    actual = fuseline.compile(lambda x: function(x), [x], strict=True)(x).numpy()
    with mpmath.workdps(30):
        expected = np.array([np.longdouble(str(exact(mpmath.mpf(value)))) for value in x.tolist()])
    assert ulps(actual, expected).max() <= bound
