"""Inputs that are empty, or smaller than a window, where onnxruntime has an answer."""

import numpy as np
import pytest
from support.onnx_models import check_against_onnxruntime, floats, from_text

import fuseline

POOLS = [
    ("y = AveragePool<{}>(x)", 11),
    ("y = AveragePool<{}, count_include_pad=1, pads=[1,0,0,1]>(x)", 11),
    ("y = AveragePool<{}, count_include_pad=1, pads=[1,0,0,1]>(x)", 19),
    ("y = AveragePool<{}, ceil_mode=1>(x)", 19),
    ("y = LpPool<{}>(x)", 18),
    ("y = MaxPool<{}>(x)", 12),
    ("z, at = MaxPool<{}>(x)  y = Cast<to=1>(at)", 12),
]


@pytest.mark.parametrize(("nodes", "opset"), POOLS)
def test_a_pool_of_less_than_its_window(nodes, opset):
    text = f"(float[n,2,h,w] x) => (float[?,?,?,?] y) {{ {nodes.format('kernel_shape=[7,3], strides=[3,2]')} }}"
    sizes = (11, 6), (5, 6), (6, 2), (2, 6)
    check_against_onnxruntime(from_text(text, opset), *([floats(2, 2, *size) - 1] for size in sizes))


def test_a_pool_of_far_less_than_its_window_is_refused():
    model = fuseline.load(from_text("(float[1,1,n] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape=[5]>(x) }"))
    with pytest.raises(fuseline.FuselineError, match=r"window of \(5\) does not fit in shape \(1, 1, 3\)"):
        model(floats(1, 1, 3))


CONCAT = from_text("(float[a,b] x, float[c,d] z) => (float[?,?] y) { y = Concat<axis=0>(x, z) }")


def test_concat_skips_an_input_that_is_empty():
    shapes = [(2, 8), (1, 8)], [(0, 0), (1, 8)], [(3, 4), (0, 5)], [(0, 3), (0, 2)], [(3, 0), (2, 0)]
    model = check_against_onnxruntime(CONCAT, *([floats(*shape) for shape in pair] for pair in shapes))
    # onnxruntime gives four rows here, of which it leaves three unwritten.
    np.testing.assert_array_equal(model(floats(3, 0), floats(1, 8)), floats(1, 8))
    with pytest.raises(fuseline.FuselineError):
        model(floats(2, 3), floats(1, 8))


def test_a_cache_that_starts_empty_is_compiled_once():
    model = check_against_onnxruntime(CONCAT, *([floats(n, 8), floats(1, 8)] for n in (0, 1, 5)))
    assert model.stats.compilations == 1


@pytest.mark.parametrize(
    "empty",
    [
        "part = Compress<axis=0>(z, keep)",
        "rows = Compress<axis=0>(z, keep)  part = Compress<axis=1>(rows, keep)",
    ],
)
def test_concat_skips_what_the_data_leaves_empty(empty):
    text = f"(float[2,3] x, float[n,m] z, bool[n] keep) => (float[?,?] y) {{ {empty}  y = Concat<axis=0>(x, part) }}"
    calls = ([floats(2, 3), floats(n, n), np.full(n, keep)] for n, keep in ((3, True), (3, False), (4, False)))
    model = check_against_onnxruntime(from_text(text), *calls)
    with pytest.raises(fuseline.FuselineError, match=r"cannot join shapes \(2, 3\) and \(4, 4\)"):
        model(floats(2, 3), floats(4, 4), np.ones(4, bool))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("declared", ["{},{},{},{}", "a,b,c,d"])
def test_resize_keeps_an_empty_axis(mode, declared):
    for shape, sizes in ((0, 3, 4, 4), (0, 3, 8, 8)), ((2, 0, 4, 4), (2, 0, 8, 8)), ((1, 3, 0, 4), (1, 3, 0, 8)):
        inputs = f"float[{declared.format(*shape)}] x, int64[4] sizes"
        text = f'({inputs}) => (float[?,?,?,?] y) {{ y = Resize<mode="{mode}">(x, , , sizes) }}'
        model = check_against_onnxruntime(from_text(text), [floats(*shape), np.array(sizes)])
    with pytest.raises(fuseline.FuselineError):
        model(floats(*shape), np.array([1, 3, 2, 8]))
