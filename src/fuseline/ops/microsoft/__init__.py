"""onnxruntime's own operators, which its optimiser writes into files. Importing the package registers them."""

from fuseline.ops.microsoft import attention, block_quantization, grouped_attention, layers, normalization, rotary

__all__ = ["attention", "block_quantization", "grouped_attention", "layers", "normalization", "rotary"]
