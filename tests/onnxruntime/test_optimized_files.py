"""Files as onnxruntime's optimiser saves them, and the operators in them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import GraphOptimizationLevel, quantization
from support.onnx_models import check_against_onnxruntime, declare, floats, from_text, make_model, node
from torch.nn import functional

import fuseline

ACTIVATIONS = {
    "Relu": {},
    "Sigmoid": {},
    "Tanh": {},
    "LeakyRelu": {"alpha": 0.3},
    "HardSigmoid": {"alpha": 0.4, "beta": 0.3},
}
OF_GEMM = {"Elu": {"alpha": 0.7}, "Selu": {"gamma": 1.5}, "Softplus": {}, "Softsign": {}, "ThresholdedRelu": {}}


def optimized(model, path, level=GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath, options.log_severity_level = level, str(path), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def kinds(model):
    return [f"{x.domain}::{x.op_type}".removeprefix("com.microsoft::") for x in model.graph.node]


def branches(layer, activations, shape, **weights):
    """A model with an output for each activation, each after a layer with its own weights."""
    nodes, tensors = [], {}
    for number, (name, (inputs, attrs)) in enumerate(activations.items()):
        tensors |= {f"{key}{name}": floats(*size, seed=number) for key, size in weights.items()}
        nodes.append(node(layer[0], ["x", *(key + name for key in weights)], [f"before{name}"], **layer[1]))
        nodes.append(node(name, [f"before{name}", *inputs], [name], **attrs))
    bounds = {"low": np.float32(-0.5), "high": np.float32(2)}
    return make_model(nodes, [declare("x", "float32", shape)], list(activations), **tensors, **bounds)


def test_fused_conv(tmp_path):
    activations = {name: ([], attrs) for name, attrs in ACTIVATIONS.items()} | {"Clip": (["low", "high"], {})}
    layer = "Conv", {"pads": [1, 0, 1, 2], "strides": [2, 1], "group": 2}
    model = optimized(branches(layer, activations, ["n", 4, 7, 6], w=(6, 2, 3, 3), b=(6,)), tmp_path / "m.onnx")
    assert set(kinds(model)) == {"FusedConv"}
    check_against_onnxruntime(model, [floats(2, 4, 7, 6)])


def test_fused_gemm(tmp_path):
    activations = {name: ([], attrs) for name, attrs in (ACTIVATIONS | OF_GEMM).items()}
    layer = "Gemm", {"alpha": 0.5, "beta": 2.0, "transB": 1}
    model = optimized(branches(layer, activations, ["n", 9], w=(5, 9), b=(5,)), tmp_path / "m.onnx")
    assert set(kinds(model)) == {"FusedGemm"}
    check_against_onnxruntime(model, [floats(3, 9)])


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.pending = iter([{"x": x}])

    def get_next(self):
        return next(self.pending, None)


def small_network():
    layers = [
        node("Conv", ["x", "first"], ["a"], pads=[1] * 4),
        node("MaxPool", ["a"], ["b"], kernel_shape=[3, 3], strides=[2, 2]),
        node("Conv", ["b", "second"], ["y"]),
    ]
    ports = [declare("x", "float32", ["n", 16, 9, 9])], [declare("y", "float32", ["n", 16, 4, 4])]
    return make_model(layers, *ports, first=floats(16, 16, 3, 3) / 12, second=floats(16, 16, 1, 1) / 4)


def test_a_quantised_network_at_the_highest_level_is_channels_last(tmp_path):
    x, path = floats(2, 16, 9, 9), tmp_path / "m.onnx"
    quantization.quantize_static(
        small_network(), path, Samples(x), quantization.QuantFormat.QOperator, reduce_range=True
    )
    model = optimized(onnx.load(path), path, GraphOptimizationLevel.ORT_ENABLE_ALL)
    assert {"QLinearConv", "NhwcMaxPool"} <= set(kinds(model))
    check_against_onnxruntime(model, [x], tolerance=1 / 100)  # One step of the output's bytes.


def test_a_layout_for_one_processor_is_refused_with_the_remedy():
    nodes = [node("ReorderInput", ["x"], ["y"], domain="com.microsoft.nchwc")]
    model = make_model(nodes, [declare("x", "float32", [1, 16, 2, 2])], ["y"])
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(fuseline.FuselineError, match=r"nchwc::ReorderInput.*ORT_ENABLE_EXTENDED"):
        fuseline.load(model.SerializeToString())


def one_node(call, arrays, opset=18):
    types = {"float32": "float"}
    inputs = (f"{types.get(x.dtype.name, x.dtype.name)}[] {name}" for name, x in zip("abcde", arrays, strict=False))
    return from_text(f"({', '.join(inputs)}) => (float[] y) {{ y = {call} }}", opset)


IMAGE = floats(2, 4, 5, 6)


@pytest.mark.parametrize(
    ("call", "arrays"),
    [
        ('com.microsoft.FusedConv<activation="Relu">(a, b, , c)', [IMAGE, floats(4, 4, 1, 1), IMAGE * 2]),
        ('com.microsoft.FusedConv<activation="HardSwish">(a, b)', [IMAGE, floats(4, 4, 1, 1)]),
        ("com.microsoft.TransposeMatMul<transA=1, alpha=2.0>(a, b)", [floats(3, 4), floats(3, 5)]),
        ("com.microsoft.ExpandDims(a, b)", [IMAGE, np.array(-2, np.int32)]),
        ("com.microsoft.GatherND(a, b)", [IMAGE, np.array([[1, 3], [0, 2]])]),
        ("com.microsoft.GridSample(a, b)", [IMAGE, floats(2, 3, 3, 2)]),
        ("com.microsoft.Trilu<upper=0>(a)", [IMAGE]),
        ("com.microsoft.Range(a, b)", [np.array(1, np.float32), np.array(4.5, np.float32)]),
        ("Affine<alpha=2.0, beta=0.5>(a)", [IMAGE]),
        ("Scale<scale=3.0>(a)", [IMAGE]),
        ("ScaledTanh<alpha=2.0, beta=0.5>(a)", [IMAGE]),
        ("ParametricSoftplus<alpha=2.0, beta=0.5>(a)", [IMAGE]),
        ("ImageScaler<scale=2.0, bias=[1.0, 2.0, 3.0, 4.0]>(a)", [IMAGE]),
        ("Crop<border=[1, 2, 0, 1]>(a)", [IMAGE]),
        ("Crop<border=[1, 2, 0, 0], scale=[2, 4]>(a)", [IMAGE]),
        ("DynamicSlice(a, b, c, d)", [IMAGE, np.array([1]), np.array([-1]), np.array([3])]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_node(call, arrays):
    check_against_onnxruntime(one_node(call, arrays, opset=9), arrays)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_weights_in_the_formats_of_bitsandbytes(quant_type):
    attrs = {"K": 23, "N": 7, "block_size": 16, "quant_type": quant_type}
    weights = {"codes": (np.arange(81) * 37).astype(np.uint8), "absmax": abs(floats(11))}
    product = node("MatMulBnb4", ["x", "codes", "absmax"], ["y"], domain="com.microsoft", **attrs)
    model = make_model([product], [declare("x", "float32", [2, "n", 23])], ["y"], **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    check_against_onnxruntime(model, [floats(2, 3, 23)], tolerance=1e-6)


def channels_last(layer):
    return lambda x, *others: layer(x.movedim(-1, 1), *others).movedim(1, -1)


def skip_group_norm(x, gamma, beta, skip, bias):
    return channels_last(functional.group_norm)(x + skip[:, None, None] + bias, 3, gamma, beta)


@pytest.mark.parametrize(
    ("call", "shapes", "oracle"),
    [
        ("BiasAdd(a, b, c)", [(2, 5, 6), (6,), (2, 5, 6)], lambda x, bias, skip: x + bias + skip),
        ("BiasSplitGelu(a, b)", [(2, 5, 6), (6,)], lambda x, b: (x + b)[..., :3] * functional.gelu((x + b)[..., 3:])),
        ("GemmFastGelu(a, b)", [(2, 6), (6, 3)], lambda x, w: functional.gelu(x @ w, approximate="tanh")),
        (
            "GroupNorm<groups=3, activation=1>(a, b, c)",
            [(2, 4, 5, 6), (6,), (6,)],
            channels_last(lambda x, gamma, beta: functional.silu(functional.group_norm(x, 3, gamma, beta))),
        ),
        (
            "SkipGroupNorm<groups=3, activation=0>(a, b, c, d, e)",
            [(2, 4, 5, 6), (6,), (6,), (2, 6), (6,)],
            skip_group_norm,
        ),
        (
            "NhwcConv<strides=[2, 1]>(a, b)",
            [(2, 5, 5, 6), (4, 3, 2, 6)],
            channels_last(lambda x, weight: functional.conv2d(x, weight.movedim(-1, 1), stride=(2, 1))),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_onnxruntime_runs_only_on_a_gpu(call, shapes, oracle):
    arrays = [floats(*shape, seed=place) for place, shape in enumerate(shapes)]
    model = fuseline.load(one_node(f"com.microsoft.{call}", arrays), strict=True)
    np.testing.assert_allclose(model(*arrays), oracle(*map(torch.from_numpy, arrays)), atol=1e-4, strict=True)
