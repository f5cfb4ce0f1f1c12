"""Activations and matrix products with their neighbours fused in."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ops.composites.activations import gelu
from fuseline.ops.composites.quantization import quantize_dynamically
from fuseline.ops.microsoft.define import microsoft, plus
from fuseline.ops.onnx.quantization import matmul_integer, rescaled
from fuseline.trace import Tensor

microsoft("Gelu")(lambda x: gelu(x, approximate=False))
microsoft("BiasGelu")(lambda x, bias: gelu(x + bias, approximate=False))
microsoft("FastGelu")(lambda x, bias=None: gelu(plus(x, bias), approximate=True))
microsoft("GemmFastGelu")(lambda x, weight, bias=None: gelu(plus(x @ weight, bias), approximate=True))


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * t.sigmoid(x * alpha)


def _arranged(x: Tensor, transposed: int, batch_transposed: int) -> Tensor:
    x = t.move_axis(x, 0, -2) if batch_transposed else x
    return t.swap_axes(x, -1, -2) if transposed and x.rank > 1 else x


@microsoft("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = _arranged(a, transA, transBatchA) @ _arranged(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = rescaled(matmul_integer(a, b, a_zero, b_zero), t.widen(a_scale) * t.widen(b_scale))
    return plus(t.cast(y, a_scale.dtype), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, a_scale, a_zero = quantize_dynamically(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)
