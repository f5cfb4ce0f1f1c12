"""onnxruntime's own operators, which its tools write into files. Importing the package registers them."""

from fuseline.ops.microsoft import (
    attention,
    block_quantization,
    diffusion,
    distances,
    fused_layers,
    grouped_attention,
    layers,
    legacy,
    normalization,
    quantized,
    recurrent,
    rotary,
)

__all__ = [
    "attention",
    "block_quantization",
    "diffusion",
    "distances",
    "fused_layers",
    "grouped_attention",
    "layers",
    "legacy",
    "normalization",
    "quantized",
    "recurrent",
    "rotary",
]
