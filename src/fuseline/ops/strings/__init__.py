"""ONNX's operators on strings and maps, which the host runs. Importing the package registers them.

A tensor of strings is an array of `str` objects. These operators move, compare, parse and hash them.
"""

from fuseline.ops.strings import hashing, labels, maps, tensors, text

__all__ = ["hashing", "labels", "maps", "tensors", "text"]
