"""ONNX's operators as functions over primitives, a file per family. Importing the package registers them.

A sequence is a Python sequence of tensors, and an empty optional or an input left out is None.
"""

from fuseline.ops.onnx import (
    attention,
    casts,
    constants,
    control,
    elementwise,
    images,
    indexing,
    layers,
    movement,
    packed,
    quantization,
    random,
    recurrent,
    reductions,
    sequences,
    signals,
    windows,
)

__all__ = [
    "attention",
    "casts",
    "constants",
    "control",
    "elementwise",
    "images",
    "indexing",
    "layers",
    "movement",
    "packed",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "sequences",
    "signals",
    "windows",
]
