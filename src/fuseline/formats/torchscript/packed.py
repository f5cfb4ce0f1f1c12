"""Quantised tensors and packed parameters, from the state that PyTorch pickles for them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fuseline.errors import UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ir.quantized import PackedCell, PackedConv, PackedEmbedding, PackedLinear, QuantizedTensor
from fuseline.prims.define import Array

SCHEMES = ("torch.per_tensor_affine", "torch.per_channel_affine", "torch.per_channel_affine_float_qparams")
_OUTDATED = "it holds {} in an outdated form. Load and save it again with a recent PyTorch"


def quantized_tensor(values: Array, quantizer: tuple[Item, ...]) -> Item:
    match quantizer:
        case "torch.per_tensor_affine", float(scale), int(zero_point):
            return QuantizedTensor(values, scale, zero_point, None)
        case _, scales, zero_points, int(axis):
            return QuantizedTensor(values, np.asarray(scales), np.asarray(zero_points), axis)
    raise ValueError("a quantised tensor has no scale and zero point")


def _convolution(state: Item) -> Item:
    if not isinstance(state[0], str) or state[0] != "2":
        raise UnsupportedError(_OUTDATED.format("a quantised convolution"))
    _, (settings, weight), (bias,) = state
    rank, *sizes, groups, _ = settings.tolist()
    if len(sizes) != 4 * rank:
        raise ValueError(f"a quantised convolution in {rank} dimensions has {len(sizes)} settings")
    return PackedConv(weight, bias, *(tuple(sizes[n * rank : (n + 1) * rank]) for n in range(4)), groups)


def _cell(state: Item) -> Item:
    kind, _, _, flags, layers = state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise UnsupportedError(_OUTDATED.format("a quantised recurrent layer"))
    return PackedCell(*layers, any(flags))


# For each C++ class, what stands for an object that has a given state.
PACKED_CLASSES: dict[str, Callable[[Item], Item]] = {
    "__torch__.torch.classes.quantized.LinearPackedParamsBase": lambda state: PackedLinear(*state),
    "__torch__.torch.classes.quantized.Conv2dPackedParamsBase": _convolution,
    "__torch__.torch.classes.quantized.Conv3dPackedParamsBase": _convolution,
    "__torch__.torch.classes.quantized.EmbeddingPackedParamsBase": lambda state: PackedEmbedding(*state[1]),
    "__torch__.torch.classes.rnn.CellParamsBase": _cell,
}
