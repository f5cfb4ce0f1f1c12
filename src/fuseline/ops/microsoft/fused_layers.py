"""Convolutions and Gemm with an activation fused in, and the layers that the optimiser makes channels-last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ops.composites import arithmetic
from fuseline.ops.microsoft.define import in_channels_last, microsoft, plus
from fuseline.ops.microsoft.legacy import parametric_softplus, scaled_tanh
from fuseline.ops.onnx import elementwise, layers, quantization, windows
from fuseline.ops.onnx.define import pick
from fuseline.trace import Tensor

# Each function, and the names of its parameters in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (elementwise.clip_by_attributes, ("min", "max")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (arithmetic.hard_swish, ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (parametric_softplus, ("alpha", "beta")),
    "Relu": (lambda x: t.maximum(x, 0), ()),
    "ScaledTanh": (scaled_tanh, ("alpha", "beta")),
    "Selu": (elementwise.selu, ("alpha", "gamma")),
    "Sigmoid": (t.sigmoid, ()),
    "Softplus": (arithmetic.softplus, ()),
    "Softsign": (arithmetic.softsign, ()),
    "Tanh": (t.tanh, ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


@microsoft("FusedConv", activation=list(_ACTIVATIONS))
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    activate, names = pick("activation", activation, _ACTIVATIONS)
    if len(activation_params) < len(names):
        raise OperandError(f"{activation} takes {len(names)} activation_params, but has {len(activation_params)}")
    y = windows.conv(x, weight, bias, **attrs)
    y = plus(y, None if residual is None else t.assume_shape(residual, y.shape))
    return activate(y, **dict(zip(names, activation_params, strict=False)))


@microsoft("FusedGemm", activation=list(_ACTIVATIONS))
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Tensor:
    activate, names = pick("activation", activation, _ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if name in names and value is not None}
    return activate(layers.gemm(a, b, c, **attrs), **parameters)


@microsoft("NhwcConv")
def nhwc_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    """Here alone the weight is channels-last too."""
    return in_channels_last(lambda image: windows.conv(image, t.move_axis(weight, -1, 1), bias, **attrs), x)


@microsoft("NhwcMaxPool")
def nhwc_max_pool(x: Tensor, **attrs: Any) -> Tensor:
    return in_channels_last(lambda image: windows.max_pool(image, outputs=1, **attrs)[0], x)


@microsoft("QLinearConv")
def quantized_conv(x: Tensor, *operands: Any, channels_last: int = 0, **attrs: Any) -> Tensor:
    return in_channels_last(lambda image: quantization.quantized_conv(image, *operands, **attrs), x, channels_last)
