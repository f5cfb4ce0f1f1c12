"""Every elementwise primitive on registers, against its NumPy reference."""

import itertools

import numpy as np
import pytest
from support.registers import LEVELS, map_registers, new_module

from fuseline.codegen import arithmetic
from fuseline.codegen.builder import Code
from fuseline.errors import OperandError
from fuseline.ir import registry
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INTEGERS,
    NATIVE_DTYPES,
    UINT64,
    TensorType,
)
from fuseline.prims import elementwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_level = pytest.mark.parametrize("level", LEVELS)

BINARY = {"add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "and", "or", "xor", "shl", "shr"}
BINARY |= {"eq", "lt", "le"}
APPROXIMATE = {"exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "pow", "atan2"}
NAMES = sorted({kind.removeprefix("fsl::") for kind in elementwise.ELEMENTWISE} - {"cast", "bitcast", "select"})
DTYPES = sorted(NATIVE_DTYPES, key=str)


def reference(name, *arrays):
    return registry.find(f"fsl::{name}").evaluate(*arrays)


def accepts(name, dtype):
    node = Node(f"fsl::{name}", [Value(TensorType(dtype, ()))] * (1 + (name in BINARY)))
    try:
        registry.operator_of(node).infer(node)
    except OperandError:
        return False
    return True


def values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0, 1e-6, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 63, 300.7, 65519, 65520, 3e9, 1e18, np.inf, np.nan]
        return np.array([sign * size for size in sizes for sign in (1.0, -1.0)]).astype(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, -1, -2, -3, -7, -64]).astype(dtype)
    return np.concatenate([small, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)])


def combinations(dtype, count):
    return [x.ravel() for x in np.meshgrid(*[values(dtype)] * count)]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(elementwise.widen(actual), elementwise.widen(expected))


@every_level
@pytest.mark.parametrize("lanes", [1, None], ids=["scalar", "vector"])
@pytest.mark.parametrize("dtype", [BOOL, *sorted(INTEGERS, key=str), FLOAT32, FLOAT64], ids=str)
def test_primitives_match_their_reference(dtype, lanes, level):
    for name in (name for name in NAMES if accepts(name, dtype)):
        arrays = combinations(dtype, 1 + (name in BINARY))
        actual = map_registers(lambda *operands, name=name: arithmetic.apply(name, operands), arrays, level, lanes)
        expected = reference(name, *arrays)
        if dtype in FLOATS and name in APPROXIMATE:
            info = np.finfo(dtype)
            np.testing.assert_allclose(actual, expected, 6 * info.eps, info.smallest_normal, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, name, strict=True)


@every_level
@pytest.mark.parametrize(
    ("name", "dtype", "literal"),
    [(name, INT32, literal) for name in ("div", "rem", "pow", "shl") for literal in (0, -1, 3)]
    + [(name, FLOAT32, literal) for name in ("max", "min") for literal in (0.0, np.nan)],
)
def test_a_scalar_literal_on_either_side(name, dtype, literal, level):
    x = values(dtype)
    for order in 1, -1:

        def emit(x, order=order):
            return arithmetic.apply(name, [x, x.code.constant(literal, dtype)][::order])

        assert_same(map_registers(emit, [x], level), reference(name, *[x, np.full_like(x, literal)][::order]))


def test_relu_is_one_comparison_and_one_select():
    code = Code(new_module(LEVELS[-1]), [FLOAT32])
    arithmetic.apply("max", [code.constant(0, FLOAT32), code.parameters[0]])
    assert code.cost == 2


@every_level
def test_select_spreads_its_operands(level):
    x = values(FLOAT32)

    def emit(x):
        return arithmetic.apply("select", [x > 1, x.code.constant(5, FLOAT32), x])

    assert_same(map_registers(emit, [x], level), np.where(x > 1, np.float32(5), x))


@every_level
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, level):
    for target in DTYPES:
        x = values(source)
        if source in FLOATS and target in INTEGERS:
            x = x[np.isfinite(x) & ((x >= 0) | (target != UINT64))]
        actual = map_registers(lambda x, target=target: arithmetic.cast(x, source, target), [x], level, dtype=target)
        assert_same(actual, elementwise.cast(x, target))


@every_level
def test_a_cast_to_float16_rounds_once_and_in_the_register(level):
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 1 + 3 * 2.0**-11 - 2.0**-40, 2.0**-25 + 2.0**-70])
    actual = map_registers(lambda x: arithmetic.cast(x, FLOAT64, FLOAT16), [x], level)
    assert_same(actual, x.astype(FLOAT16).astype(FLOAT32))


@every_level
def test_bitcasts(level):
    for pair in itertools.permutations(sorted(NATIVE_DTYPES - {BOOL}, key=str), 2):
        source, target = pair
        if source.itemsize == target.itemsize:
            x = values(source)
            x = x[~np.isnan(x)]
            actual = map_registers(lambda x, pair=pair: arithmetic.bitcast(x, *pair), [x], level, dtype=target)
            assert_same(actual, x.view(target))


@every_level
@pytest.mark.parametrize("lanes", [1, 2, 7, 16])
@pytest.mark.parametrize(("name", "fold"), [("add", np.sum), ("mul", np.prod), ("max", np.max), ("min", np.min)])
def test_fold_lanes(name, fold, lanes, level):
    x = np.random.default_rng(0).choice([-2, -1, 0.5, 1, 2], (2 * lanes, lanes)).astype(FLOAT32)
    np.fill_diagonal(x, np.nan)
    actual = map_registers(lambda x: arithmetic.fold_lanes(name, x), [x.ravel()], level, lanes)
    assert_same(actual[::lanes], fold(x, axis=1))


@every_level
@pytest.mark.parametrize("dtype", [INT32, np.dtype("uint32"), np.dtype("int64"), UINT64], ids=str)
def test_integer_division_is_exact_beside_every_multiple(dtype, level):
    """Neighbours have the same number of digits, so that whole vectors fall on each side of what a float holds."""
    random, widths = np.random.default_rng(0), np.repeat(np.arange(2, 8 * dtype.itemsize), 256).astype(dtype)
    a = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, widths.size, dtype) >> (
        8 * dtype.itemsize - 1 - widths
    )
    b = random.permutation(a.reshape(-1, 256), axis=1).ravel() >> random.integers(0, widths, dtype=dtype)
    a = a - np.fmod(a, b) + random.integers(-1, 2, a.size).astype(dtype)
    for name in ("div", "rem"):
        actual = map_registers(lambda *pair, name=name: arithmetic.apply(name, pair), [a, b], level)
        np.testing.assert_array_equal(actual, reference(name, a, b))
        for literal in (7, 1024, 2**31 - 1):

            def by_literal(x, name=name, literal=literal):
                return arithmetic.apply(name, [x, x.code.constant(literal, dtype)])

            np.testing.assert_array_equal(
                map_registers(by_literal, [a], level), reference(name, a, np.array(literal, dtype))
            )
