"""Functions over primitives that source operators of every domain share. Importing the package registers them."""

from fuseline.ops.composites import (
    activations,
    attention,
    block_quantization,
    elimination,
    fourier,
    gguf,
    normalization,
    pairs,
    quantization,
    recurrent,
    segments,
    selection,
    special,
    winograd,
)

__all__ = [
    "activations",
    "attention",
    "block_quantization",
    "elimination",
    "fourier",
    "gguf",
    "normalization",
    "pairs",
    "quantization",
    "recurrent",
    "segments",
    "selection",
    "special",
    "winograd",
]
