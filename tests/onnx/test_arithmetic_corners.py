"""Division by zero, large exponents, wide ranges and Clip's default bounds."""

import numpy as np
import pytest
from support.onnx_models import declare, make_graph, make_model, node, run_oracle, session

import fuseline
from fuseline.errors import RunError

LEAST, MOST = -(2**63), 2**63 - 1


def operator(kind, *arrays, opset=18, constants=(), **attrs):
    """A model of one node. The operands at the places `constants` are weights."""
    names = [f"x{place}" for place in range(len(arrays))]
    inputs = [
        declare(name, x.dtype, [None] * x.ndim)
        for place, (name, x) in enumerate(zip(names, arrays, strict=True))
        if place not in constants
    ]
    weights = {names[place]: arrays[place] for place in constants}
    return make_model([node(kind, names, ["y"], **attrs)], inputs, ["y"], opset, **weights)


def load(model):
    return fuseline.load(model.SerializeToString(), strict=True)


def run(kind, *arrays, constants=(), **options):
    model = load(operator(kind, *arrays, constants=constants, **options))
    return model(*(x for place, x in enumerate(arrays) if place not in constants))


@pytest.mark.parametrize("constants", [(), (1,), (0, 1)])
@pytest.mark.parametrize(("kind", "attrs"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_a_zero_divisor_is_an_error(kind, attrs, constants):
    with pytest.raises(RunError, match="division by zero"):
        run(kind, np.int32([5, 6]), np.int32([1, 0]), constants=constants, **attrs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_only_divisions_that_happen_can_fail(dtype):
    a, b = np.arange(1, 39, dtype=dtype).reshape(2, 19), np.arange(1, 20, dtype=dtype)
    model = load(operator("Div", a, b))
    np.testing.assert_array_equal(model(a, b), a // b)  # The lanes past the tail hold zeros.
    assert model(a[:0], b * 0).shape == (0, 19)
    with pytest.raises(RunError, match="division by zero"):
        model(a, b - 1)


@pytest.mark.parametrize("weights", [{}, {"b": np.int64([0])}], ids=["input", "constant"])
@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_a_block_that_does_not_run_does_not_divide(kind, weights):
    divide, quotient = node("Div", ["a", "b"], ["q"]), declare("q", np.int64, [1])
    if kind == "If":
        keep = make_graph([node("Identity", ["a"], ["k"])], [], ["k"])
        control = node("If", ["go"], ["y"], then_branch=make_graph([divide], [], [quotient]), else_branch=keep)
    else:
        ports = [declare("i", np.int64, []), declare("on", bool, []), declare("last", np.int64, [1])]
        body = make_graph([divide, node("Not", ["on"], ["again"])], ports, ["again", quotient])
        control = node("Loop", ["", "go", "a"], ["y"], body=body)
    names = ["a"] if weights else ["a", "b"]
    inputs = [declare("go", bool, []), *(declare(name, np.int64, [1]) for name in names)]
    model, arrays = load(make_model([control], inputs, ["y"], **weights)), [np.int64([7]), np.int64([0])][: len(names)]
    assert model(np.array(False), *arrays) == 7
    with pytest.raises(RunError, match="division by zero"):
        model(np.array(True), *arrays)


def test_a_constant_divisor_needs_no_kernel_to_check_it():
    nodes = [node("Shape", ["a"], ["shape"]), node("Expand", ["three", "shape"], ["b"]), node("Div", ["a", "b"], ["y"])]
    model = load(make_model(nodes, [declare("a", np.int32, ["n"])], ["y"], three=np.int32([3])))
    np.testing.assert_array_equal(model(np.int32([-7, 7])), [-2, 2])
    assert model.stats.kernels == 1


@pytest.mark.parametrize("constants", [(), (1,), (0, 1)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_over_minus_one_wraps(dtype, constants):
    least, divisor = np.array([np.iinfo(dtype).min], dtype), np.array(-1, dtype)
    assert run("Div", least, divisor, constants=constants) == least
    assert run("Mod", least, divisor, constants=constants) == 0


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize(
    ("base_dtype", "exponent_dtype", "odd"),
    [
        (np.float16, np.int32, 2**24 + 1),
        (np.float32, np.int64, 2**24 + 1),
        (np.float32, np.uint64, 2**64 - 1),
        (np.float32, np.float64, 2**24 + 1),
        (np.float64, np.int64, -(2**53) - 1),
    ],
)
def test_a_large_odd_exponent_keeps_the_sign(base_dtype, exponent_dtype, odd, constants):
    base = np.array([-1, -2, -0.5, 1], base_dtype)
    even = np.array([1, np.inf, 0, 1] if odd > 0 else [1, 0, np.inf, 1])
    actual = run("Pow", base, np.array([[odd], [odd - 1]], exponent_dtype), constants=constants)
    expected = np.array([np.copysign(even, base), even], base_dtype)
    assert actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()


def test_an_exponent_is_not_narrowed_to_an_integer_base():
    actual = run("Pow", np.int32([0, -1, -1]), np.int64([2**32, 2**32 + 1, 2**31]))
    np.testing.assert_array_equal(actual, [0, -1, 1])


@pytest.mark.parametrize("constants", [(), (2,), (0, 1, 2)])
def test_a_range_may_span_all_of_int64(constants):
    for limits in (LEAST, MOST, 2**62), (MOST, LEAST, LEAST), (MOST - 2, MOST, 1), (MOST, LEAST, 1), (3, -4, -3):
        assert run("Range", *map(np.array, limits), constants=constants).tolist() == list(range(*limits))
    with pytest.raises(fuseline.FuselineError, match="too large"):
        run("Range", *map(np.array, (LEAST, MOST, 1)), constants=constants)


def test_one_model_serves_small_ranges_and_wide_ones():
    model = load(operator("Range", *map(np.array, (0, 1, 1))))
    for limits in (0, 5, 2), (LEAST, MOST, MOST), (1, 9, 3), (-(2**62), 2**62, 2**61), (5, MOST, MOST):
        assert model(*map(np.array, limits)).tolist() == list(range(*limits))


@pytest.mark.parametrize("attrs", [{}, {"min": 0.0}, {"max": 0.0}])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_default_bounds_of_an_old_clip_are_the_limits_of_float32(dtype, attrs):
    x = np.array([-np.inf, -1, 1, np.inf], dtype)
    model = operator("Clip", x, opset=10, **attrs)
    np.testing.assert_array_equal(load(model)(x), run_oracle(session(model), [x])[0])
