"""Operators whose results share memory with their argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Ignored, Ints, Sizes, axis_of
from fuseline.ops.aten.define import Definition, aten
from fuseline.trace import Tensor, strides, views
from fuseline.trace.views import TorchTensor, ViewStep, map_tensors


def view(*names: str, copies: str = "") -> Callable[[Definition], Definition]:
    """Declare a view. `copies` names the forms that give the same elements in new memory."""

    def declare(function: Definition) -> Definition:
        def copying(*args: Any, **kwargs: Any) -> Any:
            return map_tensors(function(*args, **kwargs), views.copy)

        copying.__wrapped__ = function  # type: ignore[attr-defined]
        aten(*copies.split())(copying)
        return aten(*names, view=True)(function)

    return declare


@view("alias", "lift_fresh", "resolve_conj", "resolve_neg", "positive", copies="alias_copy lift_fresh_copy")
def alias(x: TorchTensor) -> TorchTensor:
    return views.with_strides(x, x.strides)


aten("detach", "detach_", view=True, differentiable=False)(alias)


@view("view", copies="view_copy")
def view_dtype(x: TorchTensor, dtype: DType) -> TorchTensor:
    if x.dtype == dtype:
        return alias(x)
    if x.is_complex or dtype.itemsize != x.dtype.itemsize or "b" in (x.dtype.kind, dtype.kind) or dtype.kind == "c":
        raise UnsupportedError(f"viewing {x.dtype} as {dtype} is not supported")
    return x.view(
        ViewStep(lambda parent: t.bitcast(parent, dtype), lambda old, new: t.bitcast(new, old.dtype)), x.strides
    )


@view("view", "_unsafe_view", copies="view_copy")
def view_shape(x: TorchTensor, size: Sizes) -> TorchTensor:
    return views.reshape(x, size)


@view("reshape")
def reshape(x: TorchTensor, shape: Sizes) -> TorchTensor:
    return views.reshape(x, shape, may_copy=True)


@view("_reshape_alias")
def reshape_alias(x: TorchTensor, size: Sizes, stride: Sizes) -> TorchTensor:
    return views.reshape_with_strides(x, size, stride)


@view("view_as")
def view_as(x: TorchTensor, other: TorchTensor) -> TorchTensor:
    return views.reshape(x, other.shape)


@view("reshape_as")
def reshape_as(x: TorchTensor, other: TorchTensor) -> TorchTensor:
    return reshape(x, list(other.shape))


@view("flatten")
def flatten(x: TorchTensor, start_dim: int = 0, end_dim: int = -1) -> TorchTensor:
    first, last = axis_of(x, start_dim), axis_of(x, end_dim)
    if first > last:
        raise OperandError(f"cannot flatten from axis {start_dim} back to axis {end_dim}")
    return reshape(x, [*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :]])


@view("ravel")
def ravel(x: TorchTensor) -> TorchTensor:
    return views.reshape(contiguous(x), [x.size])


@view("unflatten")
def unflatten(x: TorchTensor, dim: int, sizes: Sizes) -> TorchTensor:
    axis = x.axis(dim)
    sizes = [x.shape[axis] // -dims.product(sizes) if size == -1 else size for size in sizes]
    return views.reshape(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


@view("contiguous")
def contiguous(x: TorchTensor, memory_format: int = layouts.CONTIGUOUS_FORMAT) -> TorchTensor:
    wanted = layouts.of_format(x, memory_format)
    result = x if strides.agree(x.shape, x.strides, wanted) else views.copy(x, wanted)
    views.assume_layout(x, result, strides.agreement(x.shape, x.strides, wanted))
    return result


@view("unsqueeze", "unsqueeze_", copies="unsqueeze_copy")
def unsqueeze(x: TorchTensor, dim: int) -> TorchTensor:
    axis = t.normalize_axis(dim, x.rank + 1)
    stride = x.shape[axis] * x.strides[axis] if axis < x.rank else 1
    layout = [*x.strides[:axis], stride, *x.strides[axis:]]
    return views.reshape_with_strides(x, [*x.shape[:axis], 1, *x.shape[axis:]], layout)


def _drop_axes(x: TorchTensor, axes: Sequence[int]) -> TorchTensor:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return views.reshape_with_strides(x, [x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept])


@view("squeeze", "squeeze_", copies="squeeze_copy")
def squeeze(x: TorchTensor, dim: Ints | None = None) -> TorchTensor:
    axes = range(x.rank) if dim is None else [axis_of(x, axis) for axis in dim]
    return _drop_axes(x, [axis for axis in axes if x.rank and t.decide(dims.equal(x.shape[axis], 1))])


@view("permute", copies="permute_copy")
def permute(x: TorchTensor, dims: Ints) -> TorchTensor:
    return views.transpose(x, dims)


@view("transpose", "transpose_", "swapaxes", "swapaxes_", "swapdims", "swapdims_", copies="transpose_copy")
def transpose(x: TorchTensor, dim0: int, dim1: int) -> TorchTensor:
    swapped = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return views.transpose(x, [swapped.get(axis, axis) for axis in range(x.rank)])


@view("t", "t_", "numpy_T", copies="t_copy")
def reverse_axes(x: TorchTensor) -> TorchTensor:
    return views.transpose(x, range(x.rank)[::-1])


@view("mT")
def transpose_matrices(x: TorchTensor) -> TorchTensor:
    return transpose(x, -2, -1) if x.rank else alias(x)


@view("movedim", "moveaxis")
def movedim(x: TorchTensor, source: Ints, destination: Ints) -> TorchTensor:
    moved = {axis_of(x, to): axis_of(x, axis) for axis, to in zip(source, destination, strict=False)}
    if not len(source) == len(destination) == len(moved) == len(set(moved.values())):
        raise OperandError(f"cannot move axes {source} to {destination}")
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return views.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


@view("expand", "broadcast_to", copies="expand_copy")
def expand(x: TorchTensor, size: Sizes, implicit: Ignored = False) -> TorchTensor:
    added = len(size) - x.rank
    shape = tuple(x.shape[axis - added] if n == -1 and 0 <= added <= axis else n for axis, n in enumerate(size))
    content = t.broadcast_to(x.content, shape + x.pair)
    layout = list(strides.broadcast(x.shape, x.strides, shape))
    for axis in reversed(range(added if x.rank else 0)):
        layout[axis] = shape[axis + 1] * layout[axis + 1] if shape[axis] == 1 else 0
    kept = [dims.equal(x.shape[axis], shape[added + axis]) for axis in range(x.rank) if layout[added + axis] != 0]
    return x.view(ViewStep(lambda parent: t.broadcast_to(parent, content.shape), conditions=kept), layout)


@view("expand_as")
def expand_as(x: TorchTensor, other: TorchTensor) -> TorchTensor:
    return expand(x, list(other.shape))


@view("broadcast_tensors")
def broadcast_tensors(tensors: list[TorchTensor]) -> list[TorchTensor]:
    shape = t.broadcast_shapes((), *(x.shape for x in tensors))
    return [expand(x, list(shape)) for x in tensors]


@view("slice", copies="slice_copy")
def slice_(
    x: TorchTensor, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> TorchTensor:
    if step <= 0:
        raise OperandError(f"a slice's step must be positive, not {step}")
    axis = x.axis(dim)
    return views.strided_slice(x, {axis: t.slice_region(x.shape[axis], start, end, step)})


@view("select", copies="select_copy")
def select(x: TorchTensor, dim: int, index: Dim) -> TorchTensor:
    axis = x.axis(dim)
    return _drop_axes(views.strided_slice(x, {axis: (t.wrap_position(index, x.shape[axis]), 1, 1)}), [axis])


@view("narrow", copies="narrow_copy")
def narrow(x: TorchTensor, dim: int, start: Dim | Tensor, length: Dim) -> TorchTensor:
    size = x.shape[x.axis(dim)]
    start = t.to_dims(start)[0] if isinstance(start, Tensor) else start
    start = start + size * dims.less(start, 0)
    for condition in dims.at_most(0, start), dims.at_most(0, length), dims.at_most(start + length, size):
        t.require(condition, "cannot take {} elements from position {} of an axis of size {}", length, start, size)
    return views.strided_slice(x, {x.axis(dim): (start, 1, length)})


@view("unbind", copies="unbind_copy")
def unbind(x: TorchTensor, dim: int = 0) -> list[TorchTensor]:
    return [select(x, dim, index) for index in range(t.specialize(x.shape[x.axis(dim)]))]


@view("split", "unsafe_split", copies="split_copy")
def split(x: TorchTensor, split_size: Dim, dim: int = 0) -> list[TorchTensor]:
    size = x.shape[x.axis(dim)]
    t.require(dims.at_most(dims.minimum(size, 1), split_size), "cannot split {} into parts of {}", size, split_size)
    count = max(t.specialize(dims.ceil_divide(size, split_size)), 1)
    return split_with_sizes(x, [*[split_size] * (count - 1), size - split_size * (count - 1)], dim)


@view("split", "split_with_sizes", "unsafe_split_with_sizes", copies="split_with_sizes_copy")
def split_with_sizes(x: TorchTensor, split_sizes: Sizes, dim: int = 0) -> list[TorchTensor]:
    size = x.shape[x.axis(dim)]
    t.require(dims.equal(sum(split_sizes), size), "cannot split {} into parts of {}", size, tuple(split_sizes))
    return [narrow(x, dim, sum(split_sizes[:place]), length) for place, length in enumerate(split_sizes)]


@view("chunk", "unsafe_chunk")
def chunk(x: TorchTensor, chunks: int, dim: int = 0) -> list[TorchTensor]:
    if chunks < 1:
        raise OperandError(f"cannot split a tensor into {chunks} chunks")
    size = x.shape[x.axis(dim)]
    if t.holds(dims.equal(size, 0)):
        return split_with_sizes(x, [0] * chunks, dim)
    return split(x, dims.ceil_divide(size, chunks), dim)


@view("prim::ConstantChunk")
def constant_chunk(x: TorchTensor, chunks: int, dim: int) -> tuple[TorchTensor, ...]:
    return tuple(chunk(x, chunks, dim))


@view("tensor_split")
def tensor_split(x: TorchTensor, sections: int | Sizes | Tensor, dim: int = 0) -> list[TorchTensor]:
    if isinstance(sections, Tensor):
        sections = list(t.to_dims(sections)) if sections.rank else t.to_ints(sections)[0]
    if isinstance(sections, int):
        if sections < 1:
            raise OperandError(f"cannot split a tensor into {sections} sections")
        size = x.shape[x.axis(dim)]
        sections = [n * (size // sections) + dims.minimum(n, size % sections) for n in range(1, sections)]
    return [slice_(x, dim, start, end) for start, end in zip([0, *sections], [*sections, None], strict=True)]


def _split_along(name: str, axis: int) -> None:
    @view(name)
    def operator(x: TorchTensor, sections: int | Sizes) -> list[TorchTensor]:
        return tensor_split(x, sections, 0 if name == "hsplit" and x.rank == 1 else axis)


_split_along("vsplit", 0)
_split_along("hsplit", 1)
_split_along("dsplit", 2)


def at_least(x: TorchTensor, rank: int) -> TorchTensor:
    while x.rank < rank:
        x = unsqueeze(x, -1 if x.rank == 2 else 0)
    return x


def _declare_at_least(rank: int) -> None:
    @view(f"atleast_{rank}d")
    def operator(x: TorchTensor | list[TorchTensor]) -> Any:
        return map_tensors(x, lambda tensor: at_least(tensor, rank))


for _rank in (1, 2, 3):
    _declare_at_least(_rank)


@view("meshgrid")
def meshgrid(tensors: list[TorchTensor], indexing: str = "ij") -> list[TorchTensor]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [tensors[axis].size for axis in axes]
    columns = (views.reshape(x, [x.size if n == axis else 1 for n in axes]) for axis, x in enumerate(tensors))
    return [expand(column, shape) for column in columns]


@view("diagonal", copies="diagonal_copy")
def diagonal(x: TorchTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> TorchTensor:
    first, second = x.axis(dim1), x.axis(dim2)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns, row, column = x.shape[first], x.shape[second], max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - row, columns - column), 0)
    matrices = views.transpose(x, [*others, first, second])
    flat = views.reshape_with_strides(matrices, [*matrices.shape[:-2], rows * columns], matrices.strides[:-1])
    result = views.strided_slice(
        flat, {len(others): ((row * columns + column) * dims.less(0, count), columns + 1, count)}
    )
    result.strides = (*(x.strides[axis] for axis in others), x.strides[first] + x.strides[second])
    result.offset = x.offset + row * x.strides[first] + column * x.strides[second]
    return result


@view("linalg_diagonal")
def linalg_diagonal(x: TorchTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> TorchTensor:
    return diagonal(x, offset, dim1, dim2)


@view("unfold", copies="unfold_copy")
def unfold(x: TorchTensor, dimension: int, size: Dim, step: int) -> TorchTensor:
    if not x.rank:
        return narrow(unsqueeze(x, 0), 0, 0, size)
    axis = x.axis(dimension)
    layout = [*x.strides[:axis], x.strides[axis] * step, *x.strides[axis + 1 :], x.strides[axis]]
    return views.rearrange(x, lambda parent: t.windows(parent, [axis], [size], [step], [1]), layout)


@view("as_strided", "as_strided_", copies="as_strided_copy")
def as_strided(x: TorchTensor, size: Sizes, stride: Sizes, storage_offset: Dim | None = None) -> TorchTensor:
    offset = x.offset if storage_offset is None else storage_offset
    if len(size) != len(stride):
        raise OperandError(f"sizes {size} and strides {stride} differ in length")
    is_alike = tuple(size) == x.shape and offset == x.offset and views.has_true_strides(x)
    if is_alike and all(map(t.holds, strides.agreement(x.shape, x.strides, tuple(stride)))):
        return views.with_strides(x, stride)
    memory = views.memory_of(x)
    reach = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if t.holds(dims.at_most(memory.size, reach) * dims.less(0, dims.product(size))):
        raise UnsupportedError("as_strided reaches beyond the elements of the tensor that it was given")

    def read(flat: Tensor) -> Tensor:
        places = t.from_dims(offset)
        for axis, step in enumerate(stride):
            places = places + t.positions(size, axis) * step
        return t.gather(flat, [places])

    return views.rearrange(memory, read, stride, offset)
