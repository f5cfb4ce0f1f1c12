"""Which pixel a nearest resize picks, above all when a sample lies halfway between two."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.onnx_models import declare, floats, make_model, node, run_oracle, session
from torch.nn import functional

import fuseline

HALF = Fraction(1, 2)
POSITIONS = {
    "asymmetric": lambda i, size, length: Fraction(i * size, length),
    "half_pixel": lambda i, size, length: (i + HALF) * size / length - HALF,
    "half_pixel_symmetric": lambda i, size, length: (i + HALF) * size / length - HALF,
    "pytorch_half_pixel": lambda i, size, length: ((i + HALF) * size / length - HALF) * (length > 1),
    "tf_half_pixel_for_nn": lambda i, size, length: (i + HALF) * size / length,
    "align_corners": lambda i, size, length: Fraction(i * (size - 1), max(length - 1, 1)),
}
ROUNDINGS = {
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}
SIZES = [pair for pair in itertools.product([*range(2, 24), 100, 226], [*range(1, 24), 150]) if pair[0] != pair[1]]


def resize(transformation, rounding, scale=None):
    """Takes a row, and the new length unless there is a `scale`."""
    modes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    inputs = [declare("x", "float32", [1, 1, "n"]), declare("sizes", "int64", [3])]
    if scale is None:
        return make_model([node("Resize", ["x", "", "", "sizes"], ["y"], **modes)], inputs, ["y"], 19)
    return make_model(
        [node("Resize", ["x", "", "s"], ["y"], **modes)], inputs[:1], ["y"], 19, s=np.float32([1, 1, scale])
    )


def row(size):
    return np.arange(size, dtype=np.float32).reshape(1, 1, size)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation", POSITIONS)
def test_ties_are_those_of_exact_arithmetic(transformation, rounding):
    model = fuseline.load(resize(transformation, rounding).SerializeToString())
    for size, length in SIZES:
        picks = [ROUNDINGS[rounding](POSITIONS[transformation](i, size, length)) for i in range(length)]
        np.testing.assert_array_equal(model(row(size), np.int64([1, 1, length]))[0, 0], np.clip(picks, 0, size - 1))


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
def test_floor_and_ceil_are_onnxruntimes(transformation, rounding):
    proto = resize(transformation, rounding)
    model, oracle = fuseline.load(proto.SerializeToString()), session(proto)
    for size, length in SIZES:
        call = row(size), np.int64([1, 1, length])
        np.testing.assert_array_equal(model(*call), run_oracle(oracle, call)[0])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("transformation", "scale"), [("asymmetric", 2 / 7), ("half_pixel", 0.3), ("half_pixel", 1.5)])
def test_ties_by_scales(transformation, scale, rounding):
    proto = resize(transformation, rounding, scale)
    model, oracle = fuseline.load(proto.SerializeToString()), session(proto)
    for size in range(4, 40):
        np.testing.assert_array_equal(model(row(size)), run_oracle(oracle, [row(size)])[0])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pytorch_picks_as_eager_does(mode, dtype, layout):
    def resized(x):
        asked = [{"size": (41, 46)}, {"size": (41, 138)}, {"scale_factor": (70.0, 2.03)}]
        return [functional.interpolate(x, mode=mode, **each) for each in asked]

    x = torch.arange(4 * 2 * 26, dtype=dtype).reshape(1, 4, 2, 26).contiguous(memory_format=layout)
    torch.testing.assert_close(fuseline.compile(resized, (x,))(x), resized(x), rtol=0, atol=0)


@pytest.mark.parametrize("given", [np.float32([1, 1, 2, 3]), np.int64([1, 1, 4, 6])], ids=["scales", "sizes"])
def test_scales_or_sizes_whose_length_is_declared_dynamic(given):
    inputs = [declare("x", np.float32, [1, 1, 2, 2]), declare("given", given.dtype, ["n"])]
    operands = ["x", "", "given"] if given.dtype == np.float32 else ["x", "", "", "given"]
    model, x = make_model([node("Resize", operands, ["y"])], inputs, ["y"]), floats(1, 1, 2, 2)
    result = fuseline.load(model.SerializeToString(), strict=True)(x, given)
    np.testing.assert_array_equal(result, x.repeat(2, 2).repeat(3, 3))
