"""The words of IR text, which the printer and the parser share."""

from __future__ import annotations

import re

import ml_dtypes
import numpy as np

from fuseline.ir.types import DType, TensorType, Type

_TORCH_NAMES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_SMALL_DTYPES = [name for name in ml_dtypes.__all__ if re.fullmatch(r"float\d_\w+|u?int\d", name)]

# NumPy has no such dtypes, so each is a record of one field that bears its name.
_FOREIGN_STORAGE = {
    "QInt8": "i1",
    "QUInt8": "u1",
    "QInt32": "i4",
    "QUInt4x2": "u1",
    "QUInt2x4": "u1",
    "ComplexHalf": "u4",
}

# A dtype as an attribute spells it, and as a tensor type does.
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in (*_TORCH_NAMES, *_SMALL_DTYPES, "object")}
TENSOR_DTYPES: dict[str, DType] = {_TORCH_NAMES.get(name, name.capitalize()): dtype for name, dtype in DTYPES.items()}
TENSOR_DTYPES |= {name: np.dtype([(name, storage)]) for name, storage in _FOREIGN_STORAGE.items()}
TENSOR_DTYPE_NAMES: dict[DType, str] = {dtype: name for name, dtype in TENSOR_DTYPES.items()}

KEYWORDS = {"True": True, "False": False, "None": None, "inf": float("inf"), "nan": float("nan")}

BARE_NAME = re.compile(r"(?:[\w./+*@$&|~!-]|::)+")
BARE_KIND = re.compile(r"[\w.]+::[\w.]+")
BARE_KEY = re.compile(r"[\w.]+(?:::\w+)?")
TORCH_SYMBOL = re.compile(r"SS\(-?\d+\)")
LOCATION = re.compile(r".+:\d+")  # Any other comment after a node is only a comment.
PYTHON_OP = "prim::PythonOp"

ESCAPES = {"\\": "\\", '"': '"', "'": "'", "a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ESCAPED = {ord(character): "\\" + letter for letter, character in ESCAPES.items()}


def quote(text: str | bytes, mark: str = '"') -> str:
    """A string literal as TorchScript prints it: UTF-8, with octal escapes for what is not printable ASCII."""
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return (
        mark + "".join(_ESCAPED.get(byte, chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data) + mark
    )


def type_of_braced(number: object, stated: Type | None) -> TensorType:
    """The type of the tensor `{number}`. With no stated dtype it is Double or Long, as in a trace."""
    stated = stated if isinstance(stated, TensorType) else TensorType()
    shape = tuple(size if isinstance(size, int) else 1 for size in stated.shape or ())
    return TensorType(np.asarray(number).dtype if stated.dtype is None else stated.dtype, shape)


def is_bare_symbol(name: str) -> bool:
    """Whether a symbol's name can stand unquoted without being read as something else."""
    if not name.isidentifier():
        return TORCH_SYMBOL.fullmatch(name) is not None
    reserved = name in KEYWORDS or name in DTYPES or name in TENSOR_DTYPES or name.endswith("Tensor")
    return name.isascii() and not reserved and name not in ("min", "max", "annotate", "SS")
