"""PyTorch's quantised tensors and packed parameters.

They are named tuples, so they are stored, folded, and passed between partitions and through branches as any tuple is.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.ir.objects import Item, named_tuple

# `axis` is None where `scale` and `zero_point` are numbers. Otherwise they are vectors along that axis of `int_repr`.
QuantizedTensor = named_tuple("QuantizedTensor", ("int_repr", "scale", "zero_point", "axis"))
# A `weight` that is not a `QuantizedTensor` is to be rounded to float16.
PackedLinear = named_tuple("PackedLinear", ("weight", "bias"))
PackedConv = named_tuple("PackedConv", ("weight", "bias", "stride", "padding", "dilation", "output_padding", "groups"))
PackedCell = named_tuple("PackedCell", ("input", "hidden", "reduce_range"))
PackedEmbedding = named_tuple("PackedEmbedding", ("weight",))

_TYPES = frozenset((QuantizedTensor, PackedLinear, PackedConv, PackedCell, PackedEmbedding))


def any_quantized(args: Sequence[Item]) -> bool:
    """Whether an operand, or a member of one that is a list, is a quantised tensor or packed parameters."""
    return any(type(x) in _TYPES or (type(x) is list and not _TYPES.isdisjoint(map(type, x))) for x in args)
