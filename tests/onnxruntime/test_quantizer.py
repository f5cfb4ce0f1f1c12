"""A network with every layer that onnxruntime's static quantiser knows, as that quantiser writes it."""

import onnx
import pytest
from onnxruntime import quantization
from support.onnx_models import check_against_onnxruntime, declare, floats, make_model, node

from fuseline.target import host_target

LAYERS = [
    node("Conv", ["x", "filters", "bias"], ["features"], pads=[1] * 4),
    node("Sigmoid", ["features"], ["gate"]),
    node("Mul", ["features", "gate"], ["gated"]),
    node("LeakyRelu", ["features"], ["leaked"], alpha=0.2),
    node("Add", ["gated", "leaked"], ["sum"]),
    node("Where", ["mask", "sum", "gated"], ["chosen"]),
    node("Concat", ["chosen", "gate"], ["joined"], axis=1),
    node("AveragePool", ["joined"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
    node("GlobalAveragePool", ["pooled"], ["means"]),
    node("Flatten", ["means"], ["rows"]),
    node("Gemm", ["rows", "matrix", "offsets"], ["scores"], transB=1),
    node("Softmax", ["scores"], ["y"], axis=1),
]
WRITTEN = (
    "Conv",
    "Sigmoid",
    "Mul",
    "LeakyRelu",
    "Add",
    "Where",
    "Concat",
    "AveragePool",
    "GlobalAveragePool",
    "Softmax",
)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, **feeds):
        self.pending = iter([feeds])

    def get_next(self):
        return next(self.pending, None)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_static_quantization(form, activations, per_channel, tmp_path):
    x, path = floats(3, 4, 8, 8), str(tmp_path / "quantized.onnx")
    weights = {"filters": floats(8, 4, 3, 3) / 6, "bias": floats(8), "matrix": floats(5, 16) / 4, "offsets": floats(5)}
    ports = [declare("x", "float32", x.shape)], [declare("y", "float32", (3, 5))]
    quantization.quantize_static(
        make_model(LAYERS, *ports, mask=floats(8, 8) > 0, **weights),
        path,
        Samples(x=x),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # Or onnxruntime's sums saturate on AVX2.
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    if form == "QOperator":
        assert {each.op_type for each in onnx.load(path).graph.node} >= {"QGemm", *(f"QLinear{k}" for k in WRITTEN)}
    check_against_onnxruntime(path, [x], tolerance=0.02)


@pytest.mark.skipif(host_target().level == "baseline", reason="the two round alike only with x86's fused multiply-add")
def test_residual_network_gives_the_same_bytes(tmp_path):
    """One byte that rounds the other way grows, layer by layer, into a visible difference."""
    layers, weights = [], {}
    for n in range(6):
        weights |= {f"filters{n}": floats(16, 16, 3, 3, seed=n) / 12, f"bias{n}": floats(16, seed=n)}
        layers.append(node("Conv", [f"x{n}", f"filters{n}", f"bias{n}"], [f"features{n}"], pads=[1] * 4))
        layers.append(node("Add", [f"features{n}", f"x{n}"], [f"x{n + 1}"]))
    x, path = floats(1, 16, 48, 48), str(tmp_path / "quantized.onnx")
    quantization.quantize_static(
        make_model(layers, [declare("x0", "float32", x.shape)], [declare("x6", "float32", x.shape)], **weights),
        path,
        Samples(x0=x),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    check_against_onnxruntime(path, [x], tolerance=0)
