"""What the node suite leaves out: dynamic sizes, old opsets, and attributes in combination."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.onnx_models import check_against_onnxruntime, declare, floats, make_graph, make_model, node

import fuseline
from fuseline import onnx_backend


def check_node(kind, shapes, opset=18, operands=(), outputs=1, **attrs):
    """One node whose first operand takes each of `shapes`, with the axes that differ declared dynamic."""
    sizes = [
        column[0] if len(set(column)) == 1 else f"n{axis}" for axis, column in enumerate(zip(*shapes, strict=True))
    ]
    names = ["" if array is None else f"w{place}" for place, array in enumerate(operands)]
    results = [f"y{place}" for place in range(outputs)]
    weights = {name: array for name, array in zip(names, operands, strict=True) if name}
    nodes = [node(kind, ["x", *names], results, **attrs)]
    model = make_model(nodes, [declare("x", "float32", sizes)], results, opset, **weights)
    assert check_against_onnxruntime(model, *([floats(*shape)] for shape in shapes)).stats.compilations == 1


IMAGES = [(1, 4, 7, 8), (2, 4, 10, 5)]


@pytest.mark.parametrize(
    "attrs",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 3], "output_padding": [1, 2]},
        {"strides": [2, 1], "dilations": [3, 2], "group": 2},
        {"strides": [4, 4], "group": 4},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ],
)
def test_conv_transpose(attrs):
    check_node("ConvTranspose", IMAGES, operands=[floats(4, 2, 3, 3)], **attrs)


@pytest.mark.parametrize(
    ("kind", "attrs"),
    [
        ("MaxPool", {"ceil_mode": 1, "pads": [1, 1, 1, 1], "outputs": 2}),
        ("MaxPool", {"auto_pad": "SAME_LOWER"}),
        ("AveragePool", {"ceil_mode": 1, "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("AveragePool", {"ceil_mode": 1, "pads": [1, 0, 1, 1]}),
    ],
)
def test_pools(kind, attrs):
    check_node(kind, IMAGES, kernel_shape=[3, 2], strides=[2, 3], **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, transformation):
    operands = [None, np.float32([1, 1, 2, 0.7])]
    check_node("Resize", IMAGES, operands=operands, mode=mode, coordinate_transformation_mode=transformation)


def test_old_opsets():
    check_node("Upsample", IMAGES, 7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")
    check_node("Resize", IMAGES, 10, [np.float32([1, 1, 0.6, 2])])
    check_node("Softmax", IMAGES, 11, axis=2)
    check_node("Pad", IMAGES, 7, pads=[0, 0, 2, 1, 0, 0, 1, 3], mode="reflect")
    check_node("Slice", IMAGES, 9, starts=[1, -4], ends=[1000, -1], axes=[2, 3])


def test_backward_slice_from_before_the_start():
    check_node("Slice", [(3,), (9,)], operands=[[-5], [-100], [0], [-2]])


def test_max_roi_pool():
    boxes = np.float32([[0, 0, 0, 9, 9], [0, 2, 3, 4, 30], [0, 40, 40, 50, 50]])
    check_node("MaxRoiPool", IMAGES, operands=[boxes], pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize(
    ("kind", "gates", "attrs"),
    [
        ("LSTM", 4, {"outputs": 3}),
        ("LSTM", 4, {"outputs": 3, "clip": 0.5, "input_forget": 1}),
        ("GRU", 3, {"outputs": 2}),
        ("GRU", 3, {"outputs": 2, "linear_before_reset": 1}),
        ("RNN", 1, {"outputs": 2, "activations": ["Relu", "Softsign"]}),
    ],
)
def test_recurrent_layers_with_ragged_lengths(kind, gates, attrs):
    operands = [floats(2, gates * 5, 4), floats(2, gates * 5, 5), floats(2, gates * 10), np.int32([4, 1, 3])]
    check_node(kind, [(4, 3, 4), (6, 3, 4)], operands=operands, hidden_size=5, direction="bidirectional", **attrs)


def loop_with_a_branch():
    halve, grow = (make_graph([node(kind, ["v", "v"], [kind])], [], [kind]) for kind in ("Add", "Mul"))
    steps = [
        node("ReduceSum", ["v"], ["total"], keepdims=0),
        node("Less", ["total", "zero"], ["negative"]),
        node("If", ["negative"], ["w"], then_branch=grow, else_branch=halve),
        node("Sin", ["w"], ["next"]),
        node("Identity", ["go"], ["again"]),
    ]
    inputs = [declare("i", "int64", []), declare("go", "bool", []), "v"]
    body = make_graph(steps, inputs, ["again", "next", "total"])
    ports = [declare("n", "int64", []), declare("x", "float32", ["size"])]
    return make_model(
        [node("Loop", ["n", "", "x"], ["y", "sums"], body=body)], ports, ["y", "sums"], zero=np.float32(0)
    )


def test_loop_with_a_branch_compiles_once():
    calls = [[np.array(count), floats(size)] for count, size in ((3, 5), (7, 1), (1, 40))]
    assert check_against_onnxruntime(loop_with_a_branch(), *calls).stats.compilations == 1


def test_nonzero_into_gather_compiles_once():
    nodes = [node("Relu", ["x"], ["r"]), node("NonZero", ["r"], ["at"]), node("Gather", ["x", "at"], ["y"])]
    model = make_model(nodes, [declare("x", "float32", ["n"])], ["y"])
    assert check_against_onnxruntime(model, [floats(9)], [floats(70)], [-np.ones(3, "f")]).stats.compilations == 1


def test_loop_that_appends_to_a_sequence_compiles_once():
    steps = [node("Gather", ["x", "i"], ["row"]), node("SequenceInsert", ["s", "row"], ["s2"])]
    inputs = [
        declare("i", "int64", []),
        declare("go", "bool", []),
        helper.make_tensor_sequence_value_info("s", 1, None),
    ]
    body = make_graph([*steps, node("Identity", ["go"], ["again"])], inputs, ["again", "s2"])
    nodes = [
        node("SequenceEmpty", [], ["empty"]),
        node("Loop", ["n", "", "empty"], ["rows"], body=body),
        node("ConcatFromSequence", ["rows"], ["y"], axis=0),
    ]
    model = make_model(nodes, [declare("n", "int64", []), declare("x", "float32", [9, 2])], ["y"])
    assert check_against_onnxruntime(model, *([np.array(n), floats(9, 2)] for n in (2, 9))).stats.compilations == 1


def test_sequences_in_and_out():
    inputs = [helper.make_tensor_sequence_value_info("s", 1, None), declare("x", "float32", None)]
    outputs = [helper.make_tensor_sequence_value_info("y", 1, None)]
    model = fuseline.load(make_model([node("SequenceInsert", ["s", "x"], ["y"])], inputs, outputs).SerializeToString())
    for items in [], [floats(2), floats(3, 1)]:
        assert [x.tolist() for x in model(items, floats(4))] == [x.tolist() for x in (*items, floats(4))]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_float16_rounds_to_float8_as_ml_dtypes_does(name):
    x, dtype = np.arange(2**16, dtype=np.uint16).view(np.float16), np.dtype(getattr(ml_dtypes, name))
    cast = node("Cast", ["x"], ["y"], to=helper.np_dtype_to_tensor_dtype(dtype), saturate=0)
    model = make_model([cast], [declare("x", "float16", [None])], [declare("y", dtype, [None])], 21)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(onnx_backend.run_model(model, [x])["y"].astype("f"), x.astype(dtype).astype("f"))
