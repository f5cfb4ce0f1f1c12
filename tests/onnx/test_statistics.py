"""Means and norms on rows that are constant or far from zero, against exact arithmetic."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_models import check_against_onnxruntime, declare, floats, make_model, node

import fuseline

SHAPE = 2, 4, 6, 50
ELEMENT_TYPES = {"float32": "float", "float64": "double"}
SPELLED_OUT = """
    mean = ReduceMean(x, last)  centred = Sub(x, mean)  squares = Mul(centred, centred)
    variance = ReduceMean(squares, last)  padded = Add(variance, small)  root = Sqrt(padded)  y = Div(centred, root)"""
GROUPS = "GroupNormalization<epsilon=1e-12, num_groups=2>"

# Each body, the shape in which it sees its input, and the axes of that shape which it normalises.
NORMS = {
    "layer": ("y = LayerNormalization<epsilon=1e-12>(x, row)", SHAPE, 3),
    "spelled out": (SPELLED_OUT, SHAPE, 3),
    "skip": ("none = Sub(x, x)  y = com.microsoft.SkipLayerNormalization(x, none, row)", SHAPE, 3),
    "instance": ("y = InstanceNormalization<epsilon=1e-12>(x, ones, zeros)", SHAPE, (2, 3)),
    "group": (f"y = {GROUPS}(x, ones, zeros)", (2, 2, -1), 2),
    "group after a convolution": (f"same = Conv(x, eye)  y = {GROUPS}(same, ones, zeros)", (2, 2, -1), 2),
    "batch": (
        "y, a, b = BatchNormalization<epsilon=1e-12, training_mode=1>(x, ones, zeros, zeros, ones)",
        SHAPE,
        (0, 2, 3),
    ),
    "mean and variance": ("y = MeanVarianceNormalization(x)", SHAPE, (0, 2, 3)),
}


def load(body, x, **weights):
    element = ELEMENT_TYPES.get(x.dtype.name, x.dtype.name)
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph ({element}{list(x.shape)} x) => (y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return fuseline.load(model.SerializeToString(), strict=True)


def load_norm(name, dtype):
    weights = {"row": np.ones(50), "ones": np.ones(4), "zeros": np.zeros(4), "small": np.array(1e-12)}
    weights = {key: x.astype(dtype) for key, x in (weights | {"eye": np.eye(4)[..., None, None]}).items()}
    return load(NORMS[name][0], np.zeros(SHAPE, dtype), last=np.int64([-1]), **weights)


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_constant_and_offset_rows(name):
    model, (_, shape, axes) = load_norm(name, np.float32), NORMS[name]
    for value in 17.3, -0.1, 123456.7, 1.73e30, 3e38:
        assert not model(np.full(SHAPE, value, np.float32)).any()
    x = floats(*SHAPE) + 1e4
    exact = x.astype(np.float64).reshape(shape)
    exact = (exact - exact.mean(axes, keepdims=True)) / exact.std(axes, keepdims=True)
    np.testing.assert_allclose(model(x), exact.reshape(SHAPE), atol=1e-3)  # The mean is good to 5e-4 in float32.
    huge = floats(*SHAPE) * 1e25  # Its squares overflow float32.
    exact = huge.astype(np.float64).reshape(shape)
    exact = (exact - exact.mean(axes, keepdims=True)) / exact.std(axes, keepdims=True)
    np.testing.assert_allclose(model(huge), exact.reshape(SHAPE), atol=1e-5)


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_norms_of_constant_rows_in_float64(name):
    model = load_norm(name, np.float64)
    for value in 17.3, 1.73e30, 1e200:
        assert not model(np.full(SHAPE, value)).any()


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_the_mean_of_integers_is_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high] * 3, [low] * 3, [high, high - 1, high], [low, high, 0], [low, low + 1, 7], [high, low // 2, 1]]
    rows += [[3, -1, 0], [-3, 1, 0], [-4, -3, -3]] * (low < 0)
    x = np.array(rows, dtype)
    means = load("y = ReduceMean<keepdims=0>(x, last)", x, last=np.int64([-1]))(x)
    assert means.dtype == dtype
    assert means.tolist() == [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("Sum", [2**31 - 1, 2**31 - 1, 1 - 2**31]),
        ("Prod", [2**30, 2**30, 0]),
        ("L2", [50_000, 50_000, 0]),
    ],
)
def test_an_integer_reduction_may_overflow_on_the_way(name, row):
    x = np.int32([row])
    nodes = [node(f"Reduce{name}", ["x"], ["y"])]
    check_against_onnxruntime(make_model(nodes, [declare("x", "int32", x.shape)], ["y"]), [x], tolerance=0)
