"""Conversions, and the element types of eight bits or fewer that no primitive holds."""

from __future__ import annotations

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.dims import Shape
from fuseline.ir.onnx_dtypes import NARROW_FLOATS, NARROW_INTEGERS, bit_width, dtype_of, is_narrow, limits_of
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, UINT8, DType
from fuseline.ops.onnx.define import onnx, pick
from fuseline.ops.onnx.halves import as_stored, unrounded
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.trace import Tensor


@frozen
class Narrow:
    """A tensor of a narrow type. `bits` has a byte for each element, as an array of that type does."""

    bits: Tensor
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.bits.shape

    def __getattr__(self, name: str) -> None:
        raise UnsupportedError(f"tensors of {self.dtype} can only be cast, quantised and dequantised")


def from_array(array: Array) -> Tensor | Narrow:
    if array.dtype.kind == "O":
        raise UnsupportedError("tensors of strings are not supported")
    return Narrow(t.constant(array.view(UINT8)), array.dtype) if is_narrow(array.dtype) else t.constant(array)


def decode(x: Tensor | Narrow) -> Tensor:
    """The same values in a type that primitives hold."""
    if isinstance(x, Tensor):
        return x
    if x.dtype in NARROW_FLOATS:
        with np.errstate(invalid="ignore"):
            table = np.arange(2 ** bit_width(x.dtype), dtype=UINT8).view(x.dtype).astype(FLOAT32)
        return t.gather(t.constant(table), [x.bits & (table.size - 1)])
    spare = 8 - bit_width(x.dtype)
    return t.bitcast(x.bits << spare, UINT8 if x.dtype.name.startswith("u") else INT8) >> spare


def convert(x: Tensor | Narrow, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor | Narrow:
    if x.dtype == dtype:  # As on onnxruntime, a cast from float16 to itself does not round.
        return x
    if dtype.kind == "O":
        raise UnsupportedError("tensors of strings are not supported")
    x = unrounded(decode(x))
    if dtype in NARROW_INTEGERS:
        if x.dtype in FLOATS:  # The standard leaves a value out of range open, and its tests expect it to wrap.
            x = t.cast(x, INT64)
        return Narrow(t.cast(x, UINT8) & (2 ** bit_width(dtype) - 1), dtype)
    if dtype not in NARROW_FLOATS:
        return t.cast(x, dtype)
    x = t.widen(x) if x.dtype in FLOATS else t.cast(x, FLOAT64)
    is_exponent = dtype.name == "float8_e8m0fnu"
    codes = _encode_exponent(x, saturate, round_mode) if is_exponent else _encode_float(x, dtype, saturate)
    return Narrow(t.cast(codes, UINT8), dtype)


def _fields(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A float's sign, its unbiased exponent, and its fraction as an integer."""
    info, bits = np.finfo(x.dtype), t.bitcast(x, INT32 if x.dtype == FLOAT32 else INT64)
    return bits < 0, ((bits >> info.nmant) & (2**info.nexp - 1)) + (info.minexp - 1), bits & (2**info.nmant - 1)


def _encode_float(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    def code(value: float) -> int:
        return int(np.array(value, FLOAT32).astype(dtype).view(UINT8))

    info, wide = limits_of(dtype), np.finfo(x.dtype)
    largest, sign_bit = code(float(info.max)), 2 ** (bit_width(dtype) - 1)
    magnitude = t.where(abs(x) < 2 * float(info.max), abs(x), 2 * float(info.max))
    exponent = t.maximum(_fields(magnitude)[1], info.minexp)
    per_step = t.bitcast((info.nmant + 1 - wide.minexp - exponent) << wide.nmant, x.dtype)
    # The count of steps includes the leading one, so rounding up into the next exponent needs no special case.
    codes = ((exponent - info.minexp) << info.nmant) + t.cast(t.round_even(magnitude * per_step), exponent.dtype)
    codes = t.where(codes > largest, largest if saturate else code(np.inf), codes)
    negative = _fields(x)[0] if code(-0.0) else _fields(x)[0] & (codes > 0)
    return t.where(t.is_nan(x), code(np.nan), t.where(negative, codes | sign_bit, codes))


def _encode_exponent(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    _, exponent, fraction = _fields(t.cast(x, FLOAT64))
    rounds_up_from = pick("round_mode", round_mode, {"up": 1, "nearest": 2**51, "down": 2**52})
    codes = t.maximum(exponent + t.cast(fraction >= rounds_up_from, INT64) + 127, 0)
    return t.where(t.is_nan(x), 255, t.minimum(codes, 254 if saturate else 255))


@onnx("Cast")
@as_stored
def cast(x: Tensor | Narrow, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Narrow:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@onnx("CastLike")
@as_stored
def cast_like(
    x: Tensor | Narrow, like: Tensor | Narrow, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor | Narrow:
    return convert(x, like.dtype, bool(saturate), round_mode)


@onnx("BitCast")
@as_stored
def bit_cast(x: Tensor | Narrow, *, to: int) -> Tensor | Narrow:
    dtype, bits = dtype_of(to), x.bits if isinstance(x, Narrow) else x
    if dtype.itemsize != x.dtype.itemsize:
        raise OperandError(f"cannot view {x.dtype} as {dtype}, which has another width")
    if is_narrow(dtype):
        return Narrow(t.cast(bits, UINT8), dtype)
    return t.cast(bits, dtype) if BOOL in (bits.dtype, dtype) else t.bitcast(bits, dtype)
