"""An output depends only on its own window, even where the input holds an infinity or NaN."""

import numpy as np
import pytest
import torch
from support.onnx_models import declare, floats, make_model, node, run_oracle, session
from torch.nn import functional

import fuseline


def spoiled(*shape):
    x = floats(*shape)
    x[(0, 0, *(size // 2 for size in shape[2:]))] = np.inf
    x[(-1, -1, *[0] * len(shape[2:]))] = np.nan
    return x


def check(model, *inputs):
    loaded, oracle = fuseline.load(model.SerializeToString(), strict=True), session(model)
    for x in inputs:
        np.testing.assert_allclose(loaded(x), run_oracle(oracle, [x])[0], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("kernel", "attrs"),
    [
        ([3, 3], {"strides": [2, 2]}),
        ([3, 3], {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1], "group": 2}),
        ([4, 2], {"strides": [2, 3], "pads": [1, 0, 1, 0]}),
        ([3, 3], {"strides": [2, 1], "dilations": [2, 3]}),
        ([5], {"strides": [4], "dilations": [6], "pads": [13, 2]}),
        ([4], {"strides": [2], "dilations": [3], "pads": [0, 8]}),
        ([3], {"strides": [2], "pads": [1, 1], "output_padding": [1], "group": 4}),
        ([2, 2], {"strides": [2, 2], "pads": [1, 0, 0, 1]}),
        ([2], {"strides": [2], "output_padding": [1]}),
        ([1], {"strides": [3], "output_padding": [2]}),
        ([2, 3, 1], {"strides": [2, 2, 1], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_transposed_convolution(kernel, attrs):
    x = declare("x", "float32", ["n", 4, *"dhw"[: len(kernel)]])
    model = make_model([node("ConvTranspose", ["x", "w"], ["y"], **attrs)], [x], ["y"], w=floats(4, 3, *kernel))
    check(model, spoiled(2, 4, *[5] * len(kernel)), floats(1, 4, *[1] * len(kernel)))
    weight = spoiled(4, 3, *kernel)
    check(
        make_model([node("ConvTranspose", ["x", "w"], ["y"], **attrs)], [x], ["y"], w=weight),
        floats(2, 4, *[5] * len(kernel)),
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_transposed_convolution_with_an_infinite_weight(dtype, tmp_path):
    operator, x, weight = node("ConvTranspose", ["x", "w"], ["y"], strides=[2]), floats(1, 4, 5), spoiled(4, 5, 4)
    inputs = [declare("x", dtype, [1, 4, "n"]), declare("w", dtype, weight.shape)]
    x, weight, given = x.astype(dtype), weight.astype(dtype), make_model([operator], inputs, ["y"])
    model = fuseline.load(given.SerializeToString(), strict=True)
    model.export_onnx(tmp_path / "again.onnx", (x, weight), 11)
    for w in weight, np.ones_like(weight):
        (expected,) = run_oracle(session(given), [x, w])
        constant = fuseline.load(make_model([operator], inputs[:1], ["y"], w=w).SerializeToString(), strict=True)
        for y in model(x, w), constant(x), run_oracle(session(tmp_path / "again.onnx"), [x, w])[0]:
            np.testing.assert_allclose(y, expected, atol=1e-4, rtol=2e-3, strict=True)


def test_transposed_convolution_with_weights_as_an_input():
    def upsample(x, weight):
        return functional.conv_transpose2d(x, weight, stride=(2, 3), padding=1, dilation=(1, 2))

    operands = torch.from_numpy(spoiled(2, 4, 5, 5)), torch.randn(4, 3, 3, 4)
    torch.testing.assert_close(fuseline.compile(upsample, operands)(*operands), upsample(*operands), equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_has_no_spare_taps(mode):
    def shrink(x):
        return functional.interpolate(x, size=(1, 9), mode=mode, antialias=True)

    x = torch.where(torch.eye(20) > 0, torch.inf, 1.0).reshape(1, 20, 1, 20)
    torch.testing.assert_close(fuseline.compile(shrink, (x,))(x), shrink(x))
