"""Functions over primitives that source operators of every domain share. Importing the package registers them."""

from fuseline.ops.composites import (
    activations,
    attention,
    block_quantization,
    gguf,
    normalization,
    quantization,
    recurrent,
    segments,
    selection,
    winograd,
)

__all__ = [
    "activations",
    "attention",
    "block_quantization",
    "gguf",
    "normalization",
    "quantization",
    "recurrent",
    "segments",
    "selection",
    "winograd",
]
