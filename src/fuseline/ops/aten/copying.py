"""Copies, casts, and writes of whole tensors."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten import views as view_operators
from fuseline.ops.aten.arguments import Ignored, Numeric, Sizes
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import SCALAR_TYPES, convert
from fuseline.ops.aten.factories import filled
from fuseline.trace import Tensor, strides, views
from fuseline.trace.views import TorchTensor


@aten("clone", layout=layouts.like_first)
def clone(x: TorchTensor, memory_format: int | None = None) -> Tensor:
    return views.copy(x, layouts.of_format(x, memory_format))


@aten("prims::convert_element_type", layout=layouts.like_first)
def convert_element_type(x: TorchTensor, dtype: DType) -> Tensor:
    """Dynamo passes a float that has changed as a tensor, and casts it with this."""
    return to_dtype(x, dtype, copy=True)


@aten("_no_grad_fill_", "_no_grad_zero_", layout=layouts.like_first)
def initialise(x: TorchTensor, val: Numeric = 0) -> Tensor:
    return copy(x, val)


@aten("as_tensor", view=True)
def as_tensor(x: TorchTensor, dtype: DType | None = None, device: Ignored = None) -> Tensor:
    return to_dtype(x, dtype)


@aten("to", view=True)
def to_dtype(
    x: TorchTensor,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    layout, dtype = layouts.of_format(x, memory_format), dtype or x.dtype
    keeps_format = memory_format in (None, layouts.PRESERVE_FORMAT) or (
        strides.looks_channels_last(x.shape, x.strides) == (memory_format != layouts.CONTIGUOUS_FORMAT)
    )
    return x if dtype == x.dtype and keeps_format and not copy else views.copy(convert(x, dtype), layout)


@aten("to", view=True)
def to_device(
    x: TorchTensor,
    device: str | None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    return to_dtype(x, dtype, non_blocking, copy, memory_format)


@aten("to", view=True)
def to_options(
    x: TorchTensor,
    dtype: DType | None = None,
    layout: int | None = None,
    device: str | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    if layout:
        raise UnsupportedError("sparse layouts are not supported")
    return to_dtype(x, dtype, non_blocking, copy, memory_format)


@aten("to", "type_as", view=True)
def to_other(
    x: TorchTensor, other: TorchTensor, non_blocking: bool = False, copy: bool = False, memory_format: int | None = None
) -> Tensor:
    return to_dtype(x, other.dtype, non_blocking, copy, memory_format)


@aten("_to_copy", layout=layouts.like_first)
def to_copy(
    x: TorchTensor,
    dtype: DType | None = None,
    layout: int | None = None,
    device: str | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    return to_options(x, dtype, layout, device, pin_memory, non_blocking, True, memory_format)


@aten("cpu", "cuda", "pin_memory", "to_dense", view=True)
def on_the_cpu(x: TorchTensor, *_: Ignored, **__: Ignored) -> Tensor:
    return x


def _declare_cast(name: str, dtype: DType) -> None:
    @aten(f"_cast_{name}", view=True)
    def operator(x: TorchTensor, non_blocking: bool = False) -> Tensor:
        return to_dtype(x, dtype)


# Traces from before PyTorch 1.0 spell a cast so. The names are in ScalarType's order.
for _code, _name in enumerate(("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")):
    _declare_cast(_name, SCALAR_TYPES[_code])


@aten("copy", "copy_", layout=layouts.like_first)
def copy(x: TorchTensor, src: Numeric, non_blocking: bool = False) -> Tensor:
    return filled(x.shape, src, x.dtype, strides.preserved(x.shape, x.strides))


@aten("fill", "fill_", layout=layouts.like_first)
def fill(x: TorchTensor, value: Numeric) -> Tensor:
    return copy(x, value)


@aten("zero", "zero_", layout=layouts.like_first)
def zero(x: TorchTensor) -> Tensor:
    return copy(x, 0)


@aten("resize_", view=True)
def resize(x: TorchTensor, size: Sizes, memory_format: None = None) -> Tensor:
    """Only within the memory that `x` has, or from none: growing moves the memory that other views share."""
    if x.base.content.size == 0 and x.base.initial.value.node is not None:
        return filled(size, 0, x.dtype)
    return view_operators.as_strided(x, size, list(strides.contiguous(tuple(size))))


@aten("fill_diagonal_", writes=(0,))
def fill_diagonal(x: TorchTensor, fill_value: Numeric, wrap: bool = False) -> Tensor:
    if wrap or x.rank != 2:
        raise UnsupportedError("fill_diagonal_ is supported for matrices, without wrapping")
    view_operators.diagonal(x).write(convert(fill_value, x.dtype))
    return x


def _with_view_replaced(x: TorchTensor, pick: Callable[[TorchTensor], TorchTensor], src: Tensor) -> Tensor:
    result = views.copy(x, strides.preserved(x.shape, x.strides))
    view = pick(result)
    for fits in (int(src.rank == view.rank), *map(dims.equal, src.shape, view.shape)):
        t.require(fits, "cannot put shape {} in place of {}", src.shape, view.shape)
    view.write(convert(src, x.dtype))
    return views.copy(result, result.strides)


@aten("slice_scatter", layout=layouts.like_first)
def slice_scatter(
    x: TorchTensor, src: TorchTensor, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Tensor:
    return _with_view_replaced(x, lambda y: view_operators.slice_(y, dim, start, end, step), src)


@aten("select_scatter", layout=layouts.like_first)
def select_scatter(x: TorchTensor, src: TorchTensor, dim: int, index: Dim) -> Tensor:
    return _with_view_replaced(x, lambda y: view_operators.select(y, dim, index), src)


@aten("diagonal_scatter", layout=layouts.like_first)
def diagonal_scatter(x: TorchTensor, src: TorchTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _with_view_replaced(x, lambda y: view_operators.diagonal(y, offset, dim1, dim2), src)


@aten("as_strided_scatter", layout=layouts.like_first)
def as_strided_scatter(
    x: TorchTensor, src: TorchTensor, size: Sizes, stride: Sizes, storage_offset: Dim | None = None
) -> Tensor:
    if x.offset != 0 or not strides.is_dense(x.shape, x.strides):
        raise UnsupportedError("as_strided_scatter is not supported on part of a larger tensor")
    return _with_view_replaced(x, lambda y: view_operators.as_strided(y, size, stride, storage_offset), src)


@aten("diag_embed")
def diag_embed(x: TorchTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    shape, side = list(x.shape[:-1]), x.shape[x.axis(-1)] + abs(offset)
    for axis in sorted(t.normalize_axis(dim, x.rank + 1) for dim in (dim1, dim2)):
        shape.insert(axis, side)
    return diagonal_scatter(filled(shape, 0, x.dtype), x, offset, dim1, dim2)


@aten("diag")
def diag(x: TorchTensor, diagonal: int = 0) -> Tensor:
    return diag_embed(x, diagonal) if x.rank == 1 else view_operators.diagonal(x, diagonal)


@aten("diagflat")
def diagflat(x: TorchTensor, offset: int = 0) -> Tensor:
    return diag_embed(views.reshape(x, [x.size]), offset)
