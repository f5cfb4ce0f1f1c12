"""PyTorch's quantised operators, as float code between `dequantize` and `quantize`.

What `aten::relu` does to a quantised tensor is registered as `quantized::aten::relu`. An operator with no such entry is
refused, so none can mistake the integers for the values that they stand for.
"""

from fuseline.ops.quantized import arithmetic, layers, recurrent, tensors

__all__ = ["arithmetic", "layers", "recurrent", "tensors"]
