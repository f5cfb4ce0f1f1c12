"""A bad call is refused by name, an odd one is answered, and neither harms the next."""

import numpy as np
import pytest
import torch
from support.scripted import saved
from support.small_models import from_text, random

import fuseline

SMALLEST = -(2**63)


def load(text, function, format, **weights):
    return fuseline.load(from_text(text, **weights).SerializeToString() if format == "onnx" else saved(function))


both_formats = pytest.mark.parametrize("format", ["onnx", "torchscript"])


def test_calls_that_do_not_fit(dense):
    reference = dense()
    model, (x, _) = fuseline.load(reference.data), reference.inputs()
    calls = [
        ({"x": x, "bias": x, "surplus": x}, "surplus"),
        ({"x": x}, "bias"),
        ({"x": x, "bias": x[:3]}, "shape|broadcast"),
        ({"x": x[:, :9], "bias": x}, "shape|size"),
        ({"x": x[0, 0], "bias": x}, "shape|rank|dimension"),
        ({"x": x.astype(float), "bias": x}, "float64"),
    ]
    for _ in "cold", "warm":
        for inputs, cause in calls:
            with pytest.raises(fuseline.FuselineError, match=cause):
                model(**inputs)
        reference.check(model)


def test_arrays_in_odd_layouts(dense):
    reference = dense()
    model = fuseline.load(reference.data)
    layouts = [
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x[::-1, ::-1],
        np.asfortranarray,
        lambda x: x[:0],
    ]
    for convert in layouts * 2:
        x, bias = map(convert, reference.inputs())
        np.testing.assert_allclose(model(x, bias), reference.expected(x, bias), atol=1e-5)
    x, bias = reference.inputs()
    np.testing.assert_allclose(model(x, bias[:1]), reference.expected(x, bias[:1]), atol=1e-5)


def gather(x, i):
    return x[i]


def scatter(x, i):
    return x.index_put([i[0]], torch.zeros(1, 3))


@both_formats
@pytest.mark.parametrize(("node", "function"), [("Gather(x, i)", gather), ("ScatterND(x, i, row)", scatter)])
def test_an_index_out_of_range(node, function, format):
    text = f"g (float[4, 3] x, int64[1, 1] i) => (float[] y) {{ y = {node} }}"
    model, x = load(text, function, format, row=np.zeros((1, 3), "float32")), random(4, 3)
    for index in 4, -5, 2**32, SMALLEST:
        with pytest.raises(fuseline.FuselineError, match="index"):
            model(x, np.array([[index]]))
        expected = function(torch.tensor(x), torch.tensor([[-1]]))
        np.testing.assert_array_equal(model(x, np.array([[-1]])), expected)


def divide(a, b):
    return torch.div(a, b, rounding_mode="trunc")


def remainder(a, b):
    return a % b


@both_formats
@pytest.mark.parametrize(("node", "function", "expected"), [("Div", divide, 3), ("Mod", remainder, 2)])
def test_integer_division_never_traps(node, function, expected, format):
    model = load(f"g (int64[n] a, int64[n] b) => (int64[n] y) {{ y = {node}(a, b) }}", function, format)
    for a, b in (SMALLEST, -1), (7, 0), (7, 1):
        try:
            assert model(np.array([a, 14]), np.array([b, 4]))[1] == expected
        except fuseline.FuselineError as error:
            assert b == 0 and "zero" in str(error).lower()


def zeros(shape):
    return torch.zeros([int(shape[0]), int(shape[1])])


@both_formats
def test_ten_terabytes_are_refused(format):
    model = load("g (int64[2] shape) => (float[a, b] y) { y = ConstantOfShape(shape) }", zeros, format)
    for _ in "cold", "warm":
        with pytest.raises(fuseline.FuselineError, match=r"memory|too large"):
            model(np.array([2_500_000, 10**6]))
        np.testing.assert_array_equal(model(np.array([2, 3])), np.zeros((2, 3)))
