"""The part of TorchScript that is not about tensors: numbers, strings, containers and objects.

Each operator serves the host interpreter, where a tensor is an array, and lowering, where it is a `TorchTensor`, an int
may be a dimension expression, and a float or bool may be a `Number` that is known only at run time.
"""

from fuseline.ops.script import (
    autocast,
    containers,
    gradients,
    nested,
    numbers,
    rows,
    string_methods,
    strings,
    structure,
    tensors,
)

__all__ = [
    "autocast",
    "containers",
    "gradients",
    "nested",
    "numbers",
    "rows",
    "string_methods",
    "strings",
    "structure",
    "tensors",
]
