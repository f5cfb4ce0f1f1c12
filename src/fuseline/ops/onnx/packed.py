"""Tensors that are stored as the bytes of a block format."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from fuseline.ops.composites.gguf import FORMATS
from fuseline.ops.onnx.define import Ints, onnx
from fuseline.ops.onnx.halves import as_stored, rounded
from fuseline.trace import Tensor


@onnx("DequantizePacked")
@as_stored
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: int = 1) -> Tensor:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise UnsupportedError(f"format '{format}' is not supported. Use 'gguf:' and one of {', '.join(FORMATS)}")
    layout, dtype = FORMATS[name], dtype_of(output_dtype)
    if dtype not in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64):
        raise OperandError(f"output_dtype is {dtype}, but must be float32, float16, bfloat16 or float64")
    if x.dtype != UINT8 or x.rank != 1:
        raise OperandError(f"x is {x.dtype} of rank {x.rank}, but must be a vector of uint8")
    if not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise OperandError(f"shape is {list(shape)}, but must be sizes that end in a multiple of {layout.elements}")
    rows = (*shape[:-1], shape[-1] // layout.elements * layout.size)
    t.require(dims.equal(x.size, math.prod(rows)), "x has {} bytes, but its shape takes {}", x.size, math.prod(rows))
    y = t.emit("dequantize_gguf", t.reshape(x, rows), format=name)
    return t.cast(y, dtype) if dtype == FLOAT64 else rounded(y, dtype)
