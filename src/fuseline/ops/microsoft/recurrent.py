"""The LSTM whose weights are bytes, and whose input and state are quantised as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ops.composites.quantization import dequantize
from fuseline.ops.composites.recurrent import quantized_linear, reorder_gates
from fuseline.ops.microsoft.define import microsoft
from fuseline.ops.onnx.quantization import require_quantized
from fuseline.ops.onnx.recurrent import LSTM_ACTIVATIONS, Layer, run_lstm
from fuseline.trace import Tensor


class _QuantizedLayer(Layer):
    """Dequantises each weight after its gates are in order, so that the product still finds the bytes."""

    def __init__(self, *operands: Any, scales_and_zeros: Sequence[Tensor], **attrs: Any) -> None:
        super().__init__(*operands, **attrs)
        count = len(self.directions)
        self.scales_and_zeros = [t.assume_shape(x, (count, self.width)[: max(x.rank, 1)]) for x in scales_and_zeros]

    def parameters(self, place: int, order: Sequence[int]) -> list[Tensor]:
        weights, recurrence, *biases = super().parameters(place, order)
        own = [x[place] if x.rank == 1 else reorder_gates(x[place], order)[:, None] for x in self.scales_and_zeros]
        return [dequantize(weights, *own[:2]), dequantize(recurrence, *own[2:]), *biases]


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    weight_scale: Tensor,
    weight_zero: Tensor,
    recurrence_scale: Tensor,
    recurrence_zero: Tensor,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    """Its weights have their gates last, where LSTM's have them in the middle."""
    if weights.rank != 3 or recurrence.rank != 3:
        raise OperandError(f"the weights must have rank 3, but have shapes {weights.shape} and {recurrence.shape}")
    require_quantized(weights.dtype, weight_zero)
    require_quantized(recurrence.dtype, recurrence_zero)
    layer = _QuantizedLayer(
        *(x, t.swap_axes(weights, 1, 2), t.swap_axes(recurrence, 1, 2), biases, lengths, LSTM_ACTIVATIONS),
        scales_and_zeros=(weight_scale, weight_zero, recurrence_scale, recurrence_zero),
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
    )
    return run_lstm(layer, hidden, cell, peepholes, input_forget, linear=quantized_linear)
