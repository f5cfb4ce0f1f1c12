"""A convolution's output depends on its own window alone, whatever form the convolution takes."""

import numpy as np
import pytest
from support import native
from support.convolutions import CONVOLUTIONS, in_float64, traced
from support.seeded import RNG, normal

from fuseline import trace as t

WINOGRAD = {"winograd-one-kernel": ((1, 64, 33, 30), (64, 64, 3, 3), {"padding": 1})}
WINOGRAD |= {name: case for name, case in CONVOLUTIONS.items() if name.startswith("winograd")}
PAIRS = [name for name in CONVOLUTIONS if name.startswith("pairs")]
FORMS = ["stem", "depthwise", "depthwise-long", "groups-of-2", "groups-of-3", "edges", "head", "head-large", "narrow"]


def compiled(function, x, containing=""):
    graph = native.trace(lambda x: [function(x)], [x])
    native.optimize(optimized := graph.copy())
    assert containing in str(optimized)
    return native.compile_graph(graph)[0]


def assert_keeps_outliers_in_their_windows(version, reference, x):
    clean, spots = version(x), RNG.integers(0, x.shape, (3, x.ndim))
    spots[0] = 0
    for outlier in np.nan, np.inf, -np.inf, 1e9:
        spoiled = x.copy()
        spoiled[tuple(spots.T)] = outlier
        actual, expected = version(spoiled), reference(spoiled)
        if np.isnan(outlier):
            outside = ~np.isnan(expected)
        np.testing.assert_array_equal(actual[outside], clean[outside])
        native.assert_close(actual, expected)


@pytest.mark.parametrize("case", [*WINOGRAD, *PAIRS, *FORMS])
def test_an_outlier_changes_only_the_outputs_that_see_it(case):
    shape, weight_shape, options = (CONVOLUTIONS | WINOGRAD)[case]
    x, weight = normal(*shape), normal(*weight_shape)
    version = compiled(
        lambda x: traced(x, weight, **options), x, "winograd" * (case in WINOGRAD) + "paired" * (case in PAIRS)
    )
    assert_keeps_outliers_in_their_windows(version, lambda x: in_float64(x, weight, **options), x)


def test_an_outlier_in_a_chain_changes_only_the_outputs_that_see_it():
    x, expand, blur = normal(1, 12, 80, 80), normal(96, 12, 1, 1), abs(normal(96, 1, 3, 3))
    version = compiled(lambda x: traced(traced(x, expand), blur, padding=1, groups=96), x)
    assert_keeps_outliers_in_their_windows(version, lambda x: in_float64(in_float64(x, expand), blur, 1, groups=96), x)


@pytest.mark.parametrize(("shape", "kernel"), [((1, 64, 300), (7,)), ((1, 64, 32, 32), (3, 3))])
def test_a_masked_convolution_takes_no_bit_from_later_inputs(shape, kernel):
    x, weight = normal(*shape), normal(64, 64, *kernel)
    weight[..., kernel[-1] // 2 + 1 :] = 0
    version = compiled(lambda x: traced(x, weight, padding=kernel[-1] // 2), x)
    for first in 14, 15:
        later = x.copy()
        later[..., first:] = 1e6
        np.testing.assert_array_equal(version(later)[..., :first], version(x)[..., :first])


def test_a_window_of_zeros_is_exactly_zero():
    mask, weight = abs(normal(1, 64, 32, 32)), abs(normal(64, 64, 3, 3))
    mask[..., 5:18, 7:22] = 0
    holes = compiled(lambda x: t.equal(traced(x, weight, padding=1), 0), mask, "winograd")
    np.testing.assert_array_equal(holes(mask), in_float64(mask, weight, 1) == 0)


def test_large_pixels_do_not_overflow_in_the_transforms():
    x, weight = np.full((1, 64, 32, 32), 3e38, np.float32), normal(64, 64, 3, 3) / 1000
    native.assert_close(compiled(lambda x: traced(x, weight), x, "winograd")(x), in_float64(x, weight))


@pytest.mark.parametrize(
    "case", ["winograd", "pairs-of-an-image", "stem", "depthwise", "groups-of-3", "edges", "head", "head-large"]
)
def test_a_weight_that_is_not_finite_acts_as_in_a_direct_convolution(case):
    """Over the padding it may give NaN or be skipped: PyTorch and onnxruntime each do both, by shape."""
    shape, weight_shape, options = CONVOLUTIONS[case]
    x, weight, options = normal(*shape), normal(*weight_shape), options | {"padding": 0}
    weight[0, 0, 0, 0], weight[1, 0, 1, 1] = np.inf, np.nan
    native.assert_close(compiled(lambda x: traced(x, weight, **options), x)(x), in_float64(x, weight, **options))
