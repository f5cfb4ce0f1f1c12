"""`Tensor`, the handle that operators are written against, and how Python values become one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Shape
from fuseline.ir.graph import Value
from fuseline.ir.sealed import Contents, Sealed
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT64, NATIVE_DTYPES, DType
from fuseline.prims.define import Array
from fuseline.prims.sources import constant_of, contents_of
from fuseline.trace.context import current

Operand: TypeAlias = "Tensor | Expr | float"


def _method(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: Operand) -> Tensor:
        from fuseline.trace.elementwise import apply

        return apply(name, *others, self) if reflected else apply(name, self, *others)

    return method


class Tensor:
    """A value of the primitive graph being built.

    Operands broadcast and must share a dtype; a Python number or a dimension takes that of the tensor beside it.
    `/` on integers rounds towards zero. `==` is identity, so compare elements with `equal`.
    """

    __array_ufunc__ = None

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        return self._value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def array(self) -> Array | None:
        """A constant's array. Other weights can then not take its place, as they can after `ask` and `derive`."""
        return constant_of(self.value)

    @property
    def is_constant(self) -> bool:
        return contents_of(self.value) is not None

    @property
    def contents(self) -> Contents:
        """Of a constant, for `ask` and `derive`."""
        contents = contents_of(self.value)
        assert contents is not None
        return contents

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        return normalize_axis(axis, self.rank)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        raise TypeError("a tensor's truth is not known until run time")

    def __getitem__(self, key: Any) -> Tensor:
        """NumPy's basic indexing: integers, dimensions, slices, `None` and `...`."""
        from fuseline.trace.movement import index

        return index(self, key if isinstance(key, tuple) else (key,))

    def __iter__(self) -> Any:
        raise TypeError("a tensor is not iterable")

    def __matmul__(self, other: Tensor) -> Tensor:
        from fuseline.trace.contractions import matmul

        return matmul(self, other)

    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("not")
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __and__, __rand__ = _method("and"), _method("and", reflected=True)
    __or__, __ror__ = _method("or"), _method("or", reflected=True)
    __xor__, __rxor__ = _method("xor"), _method("xor", reflected=True)
    __lshift__, __rshift__ = _method("shl"), _method("shr")
    __lt__, __gt__ = _method("lt"), _method("lt", reflected=True)
    __le__, __ge__ = _method("le"), _method("le", reflected=True)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OperandError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def as_shape(sizes: Sequence[Dim]) -> Shape:
    """A tuple in which NumPy's integers have become Python's."""
    return tuple(size if isinstance(size, Expr) else int(size) for size in sizes)


def emit(name: str, *operands: Tensor, **attrs: Any) -> Tensor:
    """The result of the primitive `fsl::name`."""
    return Tensor(current().emit(f"fsl::{name}", [x.value for x in operands], attrs)[0])


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """An array or number as a tensor. The array is not copied. A Python float is float32 unless `dtype` says."""
    if type(value := current().sealed.get(id(value), value)) is Sealed:
        return cast(emit("constant", value=value), value.dtype if dtype is None else dtype)
    array = np.asarray(value)
    if dtype is None and array.dtype == FLOAT64 and not isinstance(value, (np.ndarray, np.generic)):
        dtype = FLOAT32
    with np.errstate(all="ignore"):
        array = array if dtype is None else array.astype(dtype, copy=False)
    if array.dtype not in NATIVE_DTYPES:
        raise UnsupportedError(f"tensors of {array.dtype} are not supported")
    return emit("constant", value=array)


def from_dims(values: Dim | Sequence[Dim]) -> Tensor:
    """One dimension as an int64 scalar, or several as a vector."""
    if isinstance(values, Sequence):
        return emit("dims", values=as_shape(values), shape=(len(values),))
    return emit("dims", values=as_shape([values]), shape=())


def cast(x: Tensor, dtype: DType) -> Tensor:
    if dtype not in NATIVE_DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return x if x.dtype == dtype else emit("cast", x, dtype=dtype)


def as_tensor(x: Operand, dtype: DType) -> Tensor:
    """`x` itself if it is a tensor, and otherwise a scalar of `dtype`."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Expr):
        return cast(from_dims(x), dtype)
    if isinstance(x, float) and dtype not in FLOATS and not x.is_integer():
        raise OperandError(f"{x} is not a value of {dtype}")
    return constant(x, dtype)


def iota(size: Dim, dtype: DType = INT64) -> Tensor:
    """0, 1, ... up to `size`."""
    return cast(emit("iota", size=as_shape([size])[0]), dtype)
