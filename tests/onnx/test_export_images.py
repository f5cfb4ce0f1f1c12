"""Exports with a dynamic height and width, and of functions that onnxruntime has only in float32."""

import pytest
import torch
import torch.nn.functional as F
from support.onnx_models import run_oracle, session
from support.scripted import assert_same, random

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore")

# 0.7 times 90 or 170 falls just short of a whole number, and 1.3 leaves a size of 3 as it is.
SIZES = [(10, 12), (13, 21), (90, 170), (3, 3), (4, 3)]
SMALL = [(1, 1), (2, 2), (3, 2), (1, 3), (2, 1)]
WAYS = [torch.jit.script, pytest.param(lambda function: function, marks=pytest.mark.slow, id="captured")]


def check(function, way, path, inputs, tolerance=1e-4):
    fuseline.compile(way(function), inputs[:1]).export_onnx(path, inputs[:1], dynamic={0: {2: "h", 3: "w"}})
    oracle = session(path)
    for x in inputs:
        assert_same(torch.tensor(run_oracle(oracle, [x.numpy()])[0]), function(x), tolerance)


def images(sizes):
    return tuple(random(1, 2, *size) for size in sizes)


def shrink(x):
    return F.interpolate(x, scale_factor=0.7)


def enlarge(x):
    return F.interpolate(x, scale_factor=1.3, mode="bilinear")


def shrink_smoothly_and_pool(x):
    return F.max_pool2d(F.interpolate(x, scale_factor=(0.7071, 0.7), mode="bicubic", antialias=True), 3, 1, 1)


def write_in_strides(x):
    y = torch.zeros_like(x)
    y[..., 1::2] = x[..., 1::2] * 2
    y[:, :, ::3] += 1
    return y


def write_inside(x):
    y = x + 0
    y[:, :, 1:-1, 1:-1] *= 2
    return y


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [shrink, enlarge, shrink_smoothly_and_pool])
def test_fractional_scales(function, way, tmp_path):
    check(function, way, tmp_path / "model.onnx", images(SIZES))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [write_in_strides, write_inside])
def test_strided_writes(function, way, tmp_path):
    check(function, way, tmp_path / "model.onnx", images(SIZES + SMALL))


def test_a_fractional_scale_shares_a_compilation_between_sizes():
    model = fuseline.compile(torch.jit.script(shrink), images(SIZES[:1]))
    for x in images((size, 5) for size in (11, 12, 13, 14, 15, 16, 90)):
        assert_same(model(x), shrink(x))
    assert model.stats.compilations == 3


def test_error_functions_and_atan_in_float64(tmp_path):
    def function(x):
        return torch.stack([torch.erf(x * 3), torch.erfc(x * 3), torch.erfinv(x.tanh() * 0.99), torch.atan(x * 3)])

    x = random(1, 2, 30, 30).double()
    x[0, 0, 0, :4] = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    check(function, torch.jit.script, tmp_path / "model.onnx", (x,), 1e-13)
