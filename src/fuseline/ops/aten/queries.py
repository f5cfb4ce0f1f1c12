"""Operators that give numbers: a tensor's sizes, strides and dtype, and its elements as scalars."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOAT64, FLOATS, INT64, DType
from fuseline.ops.aten import dtypes, layouts
from fuseline.ops.aten.arguments import Compared, Ignored, Numeric
from fuseline.ops.aten.arithmetic import isclose
from fuseline.ops.aten.define import aten
from fuseline.trace import Tensor, strides, views
from fuseline.trace.views import Number, TorchTensor


@aten("size", "sym_size")
def size(x: TorchTensor, dim: int | None = None) -> Dim | list[Dim]:
    return list(x.shape) if dim is None else x.shape[x.axis(dim)]


@aten("stride", "sym_stride")
def stride(x: TorchTensor, dim: int | None = None) -> Dim | list[Dim]:
    steps = views.observed_strides(x)
    return list(steps) if dim is None else steps[x.axis(dim)]


@aten("storage_offset", "sym_storage_offset")
def storage_offset(x: TorchTensor) -> Dim:
    views.observed_strides(x)
    return x.offset


@aten("dim")
def dim(x: TorchTensor) -> int:
    return x.rank


@aten("numel", "sym_numel")
def numel(x: TorchTensor) -> Dim:
    return x.size


@aten("len")
def length(x: TorchTensor) -> Dim:
    if not x.rank:
        raise OperandError("a tensor of rank 0 has no length")
    return x.shape[0]


@aten("element_size")
def element_size(x: TorchTensor) -> int:
    return x.dtype.itemsize


@aten("is_floating_point")
def is_floating_point(x: TorchTensor) -> bool:
    return x.dtype in FLOATS


@aten("is_complex")
def is_complex(x: TorchTensor) -> bool:
    return x.is_complex


@aten("is_contiguous", "sym_is_contiguous")
def is_contiguous(x: TorchTensor, memory_format: int = layouts.CONTIGUOUS_FORMAT) -> bool:
    if memory_format >= layouts.CHANNELS_LAST and x.rank != memory_format + 2:
        return False
    return all(map(t.holds, strides.agreement(x.shape, views.observed_strides(x), layouts.of_format(x, memory_format))))


@aten("is_same_size")
def is_same_size(x: TorchTensor, other: TorchTensor) -> bool:
    return x.rank == other.rank and t.decide(dims.product(map(dims.equal, x.shape, other.shape)))


@aten("result_type")
def result_type(tensor: Numeric, other: Numeric) -> int:
    return dtypes.to_scalar_type(dtypes.result_type(tensor, other))


@aten("promote_types")
def promote_types(type1: DType, type2: DType) -> int:
    return dtypes.to_scalar_type(dtypes.promote_types(type1, type2))


def _number(x: Tensor, dtype: DType) -> Any:
    """The only element of `x`: a Python number if it is known, and otherwise a dimension or a `Number`."""
    t.require(dims.equal(x.size, 1), "a tensor of shape {} cannot be converted to a number", x.shape)
    x = t.cast(t.reshape(x, ()), dtype)
    if x.array is not None:
        return x.array.item()
    return t.to_dims(x)[0] if dtype == INT64 else Number(x.value)


@aten("item", "_local_scalar_dense", "ScalarImplicit")
def item(x: Tensor) -> Any:
    return _number(x, (BOOL, INT64, FLOAT64)[dtypes.category(x.dtype)])


@aten("Int", "IntImplicit")
def to_int(x: Tensor) -> Any:
    return _number(x, INT64)


@aten("Float", "FloatImplicit")
def to_float(x: Tensor) -> Any:
    return _number(x, FLOAT64)


@aten("Bool", "is_nonzero")
def to_bool(x: Tensor) -> Any:
    return _number(x, BOOL)


@aten("equal")
def equal(x: Compared, other: Compared) -> Any:
    if x.rank != other.rank or not t.decide(dims.product(map(dims.equal, x.shape, other.shape))):
        return False
    return to_bool(t.reduce(t.equal(x, other), "min"))


@aten("allclose")
def allclose(x: Compared, other: Compared, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    wide = dtypes.widened(dtypes.floating(x.dtype))
    return to_bool(t.reduce(isclose(t.cast(x, wide), t.cast(other, wide), rtol, atol, equal_nan), "min"))


@aten("_assert_async", ordered=True)
def assert_async(x: Tensor, assert_msg: str = "an assertion of the model failed") -> None:
    t.require_all(x, assert_msg)


@aten("_assert_tensor_metadata")
def assert_tensor_metadata(x: TorchTensor, *expected: Ignored, **named: Ignored) -> None:
    """It restates what held when the graph was captured, which the inputs' guards already ensure."""
