"""ONNX's operators as functions over primitives, a file per family. Importing the package registers them.

A sequence is a Python list, and an empty optional or an input left out is None.
"""

from fuseline.ops.onnx import (
    constants,
    control,
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    windows,
)

__all__ = [
    "constants",
    "control",
    "elementwise",
    "indexing",
    "layers",
    "movement",
    "recurrent",
    "reductions",
    "windows",
]
