"""The vector math against NumPy and PyTorch in a wider type."""

import itertools

import mpmath
import numpy as np
import pytest
from support.registers import LEVELS, map_registers

from fuseline import target
from fuseline.codegen import linker, math, memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER
from fuseline.ir.types import FLOAT32, FLOAT64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_level = pytest.mark.parametrize("level", LEVELS)
every_dtype = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


def wide_erf(x):
    import torch

    return torch.erf(torch.from_numpy(x.astype(FLOAT64))).numpy()


UNARY = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": wide_erf,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "sin": np.sin,
    "cos": np.cos,
}
BINARY = {"power": np.power, "atan2": np.arctan2, "remainder": np.fmod}


def widen(x):
    return x.astype(FLOAT64 if x.dtype == FLOAT32 else np.longdouble)


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps]
    sizes += [2, 2.5, 3, 2**20, 2 / info.eps - 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype)


def any_bits(random, dtype, count):
    x = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    return np.where(np.isnan(x), np.nan, x).astype(dtype)


def samples(dtype, seed=0, count=30_000):
    random = np.random.default_rng(seed)
    ranges = [random.uniform(-limit, limit, count) for limit in (0.01, 1, 4, 20, 110, 750, 2e6)]
    near_zeros_of_sine = random.integers(1, 2**21, count) * (np.pi / 2)
    return np.concatenate([*ranges, near_zeros_of_sine, any_bits(random, dtype, count), edges(dtype)], dtype=dtype)


def assert_within(ulps, actual, exact, *arguments):
    rounded = exact.astype(actual.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(rounded))
    np.testing.assert_array_equal(np.signbit(actual)[exact == 0], np.signbit(rounded)[exact == 0])
    last_place = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(actual.dtype).max, 0)))
    errors = np.where((actual == rounded) | np.isnan(rounded), 0, abs(actual - exact) / last_place)
    worst = errors.argmax()
    assert errors[worst] <= ulps, f"{[x[worst] for x in arguments]} gives {actual[worst]}, not {rounded[worst]}"


@every_level
@every_dtype
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_within_4_ulp(name, dtype, level):
    x = samples(dtype)
    assert_within(4, map_registers(getattr(math, name), [x], level), UNARY[name](widen(x)), x)


@every_level
@every_dtype
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_are_within_4_ulp_and_the_remainder_is_exact(name, dtype, level):
    random = np.random.default_rng(1)
    a, b = samples(dtype, 1, 4000), samples(dtype, 2, 4000)
    bases = random.uniform(0.5, 2, 20_000)
    extreme_powers = bases, random.uniform(-1.1, 1.1, bases.size) * np.log(np.finfo(dtype).max) / np.log(bases)
    corners = np.array(list(itertools.product(edges(dtype), repeat=2))).T
    pairs = [(a, b), (a, random.permutation(b)), (a, np.rint(b)), (a * 7, a), extreme_powers, corners]
    x, y = (np.concatenate(side, dtype=dtype) for side in zip(*pairs, strict=True))
    actual = map_registers(getattr(math, name), [x, y], level)
    assert_within(0 if name == "remainder" else 4, actual, BINARY[name](widen(x), widen(y)), x, y)


@every_level
@every_dtype
def test_powers_of_two_are_within_4_ulp_and_whole_ones_are_exact(dtype, level):
    def power_of_two(x):
        return math.power(x.code.constant(2, dtype, x.lanes), x)

    x, whole = samples(dtype), np.arange(-1100, 1100, dtype=dtype)
    assert_within(4, map_registers(power_of_two, [x], level), np.exp2(widen(x)), x)
    np.testing.assert_array_equal(map_registers(power_of_two, [whole], level), np.exp2(widen(whole)).astype(dtype))


@every_level
def test_cosine_of_the_float64_nearest_to_one_of_its_zeros(level):
    x = 6381956970095103 * 2.0**797
    with mpmath.workprec(1200):
        exact = float(mpmath.cos(x))
    assert_within(4, map_registers(math.cos, [np.array([x])], level), np.array([exact]))


@every_level
@every_dtype
def test_saturating_functions_reach_their_limits_and_never_pass_them(dtype, level):
    x = np.concatenate([[-np.inf, np.inf], np.linspace(-45, 45, 400_001)], dtype=dtype)
    for function, low in (math.tanh, -1), (math.erf, -1), (math.sigmoid, 0):
        y = map_registers(function, [x], level)
        assert (y[0], y[1]) == (y.min(), y.max()) == (low, 1)


@every_level
@every_dtype
def test_exp_of_negative_may_flush_only_below_the_normal_range(dtype, level):
    x = -abs(samples(dtype))
    actual, exact = map_registers(math.exp_of_negative, [x], level), np.exp(widen(x))
    flushed = (actual == 0) & (exact < np.finfo(dtype).smallest_normal)
    assert_within(4, actual, np.where(flushed, 0, exact), x)
    assert not actual[x < -1000].any()


@every_level
@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 2e-7), (FLOAT64, 1e-15)])
def test_gelu(dtype, tolerance, level):
    x = samples(dtype)
    actual, finite = map_registers(math.gelu, [x], level), np.isfinite(x)
    exact = widen(x) * 0.5 * (1 + wide_erf(widen(x) / np.sqrt(2)))
    assert (abs(actual - exact) / np.maximum(1, abs(x)))[finite].max() < tolerance
    assert abs(actual[finite & (x < -10)]).max() < 1e-20
    np.testing.assert_array_equal(actual[~(x < np.inf)], x[~(x < np.inf)])


@pytest.mark.slow
@every_level
@pytest.mark.parametrize("name", UNARY)
def test_a_dense_sweep_of_float32(name, level):
    x = np.arange(0, 2**32, 251, dtype=np.uint32).view(FLOAT32)
    assert_within(4, map_registers(getattr(math, name), [x], level), UNARY[name](widen(x)), x)


@pytest.mark.parametrize(
    "cpu",
    [
        target.generic_target("avx512", "x86_64-unknown-linux-gnu"),
        target.generic_target("baseline", "arm64-apple-darwin"),
    ],
    ids=["avx512", "arm64"],
)
@every_dtype
def test_other_cpus_need_no_math_library(cpu, dtype):
    module = Module(cpu)
    code = Code(module, [POINTER])
    x = first = memory.load(code.parameters[0], dtype, cpu.lanes)
    for name in UNARY:
        x = getattr(math, name)(x)
    for name in BINARY:
        x = getattr(math, name)(x, first)
    memory.store(code.parameters[0], x)
    code.define("everything")
    image = linker.assemble(module)
    assert b"everything" in image
    assert not [name for name in (b"fma", b"trunc", b"fmod", b"copysign") if name in image]
