"""Values of generated code, and how LLVM spells their types and constants."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, DType

if TYPE_CHECKING:
    from fuseline.codegen.builder import Code

POINTER: DType = np.dtype(object)
Operand: TypeAlias = "Register | float"
_SPELLED = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double", POINTER: "ptr"}


@functools.cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    element = _SPELLED.get(dtype) or f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def type_suffix(dtype: DType, lanes: int) -> str:
    """The type as it stands in an intrinsic's name."""
    element = f"f{dtype.itemsize * 8}" if dtype in FLOATS else type_text(dtype).replace("ptr", "p0")
    return element if lanes == 1 else f"v{lanes}{element}"


def literal_text(value: float, dtype: DType) -> str:
    if dtype in FLOATS:
        rounded = ctypes.c_float(value).value if dtype == FLOAT32 else value
        return f"0x{struct.pack('>d', rounded).hex()}"
    return _integer_text(value, dtype)


@functools.lru_cache(maxsize=4096)
def _integer_text(value: float, dtype: DType) -> str:
    if dtype == POINTER:
        return "null"
    if dtype == BOOL:
        return "true" if value else "false"
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(value) + half) % (2 * half) - half)


@functools.lru_cache(maxsize=1024)
def picks_text(picks: tuple[int, ...]) -> str:
    """A shuffle's last operand."""
    return f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"


def _binary(name: str, reflected: bool = False) -> Callable[[Register, Operand], Register]:
    if reflected:
        return lambda self, other: self.code.binary(name, other, self)
    return lambda self, other: self.code.binary(name, self, other)


def _comparison(name: str) -> Callable[[Register, Operand], Register]:
    return lambda self, other: self.code.compare(name, self, other)


class Register:
    """A scalar or vector. Arithmetic follows the dtype, and a scalar or Python number is spread over the lanes.

    Integer `/` and `%` truncate and trap on zero. Float operations round one by one: nothing is fused unasked.
    Comparisons with NaN are false, but for `ne`. Half-precision values are held as float32.
    """

    __slots__ = ("code", "depth", "dtype", "lanes", "literal", "text", "type")
    __array_ufunc__ = None

    def __init__(
        self, code: Code, text: str, dtype: DType, lanes: int = 1, depth: int = 0, literal: float | None = None
    ) -> None:
        self.code = code
        self.text = text
        self.dtype = dtype
        self.lanes = lanes
        self.type = type_text(dtype, lanes)
        self.depth = depth  # How many scopes are open around its definition.
        self.literal = literal  # The value of every lane, if it is a constant.

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register's truth is not known until run time")

    def __neg__(self) -> Register:
        if self.dtype in FLOATS:
            return self.code.pure(f"fneg {self}", self.dtype, self.lanes, self)
        return 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", reflected=True)
    __mod__, __rshift__ = _binary("rem"), _binary("shr")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    eq, ne = _comparison("eq"), _comparison("ne")
