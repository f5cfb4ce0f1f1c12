"""Reading and writing at positions that tensors give."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, UINT8
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Indices, Scalar, axis_of, with_an_axis
from fuseline.ops.aten.arithmetic import scaled
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import convert, require_float
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.selection import not_negative
from fuseline.prims.define import replace_axes
from fuseline.prims.reductions import identity_of
from fuseline.trace import Tensor, strides, views

_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _coordinates(mask: Tensor) -> list[Tensor]:
    """The position of each nonzero element, along each axis."""
    flat, coordinates = t.true_positions(mask), []
    for size in reversed(mask.shape[1:]):
        coordinates.append(t.fmod(flat, size))
        flat = flat / size
    return [flat, *reversed(coordinates)]


@aten("nonzero", "argwhere", layout=layouts.column_major)
def nonzero(x: Tensor) -> Tensor:
    return t.stack(_coordinates(x), 1)[:, : x.rank]


@aten("nonzero_numpy", "where", layout=layouts.unspecified)
def nonzero_numpy(condition: Tensor) -> list[Tensor]:
    return _coordinates(condition)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def _arrange(x: Tensor, indices: Indices) -> tuple[list[int], list[Tensor], int]:
    """An order of the axes in which the indexed ones are neighbours, their indices, and where they start."""
    found: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        width = index.rank if index is not None and _is_mask(index) else 1
        if axis + width > x.rank:
            raise OperandError(f"too many indices for a tensor of rank {x.rank}")
        if index is not None and _is_mask(index):
            found.update(enumerate(_coordinates(t.assume_shape(index, x.shape[axis : axis + width])), axis))
        elif index is not None:
            found[axis] = index
        axis += width
    if not found:
        raise OperandError("indexing needs at least one tensor")
    if max(found) - min(found) < len(found):
        return list(range(x.rank)), list(found.values()), min(found)
    return [*found, *(axis for axis in range(x.rank) if axis not in found)], list(found.values()), 0


@aten("index", "_unsafe_index", layout=layouts.own, linear=True)
def index(x: Tensor, indices: Indices) -> Tensor:
    """Its strides are those of an elementwise result of the indices and of `x`, broadcast along the indexed axes."""
    order, found, axis = _arrange(x, indices)
    y = t.gather(t.transpose(x, order), found, axis)
    steps, end = [views.as_torch(x).strides[place] for place in order], y.rank - x.rank + axis + len(found)
    operands = [(y.shape, (*steps[:axis], *[0] * (end - axis), *steps[axis + len(found) :]))]
    picked = y.shape[axis:end]
    padded = (*[1] * axis, *picked, *[1] * (y.rank - end))
    for positions in map(views.as_torch, found):
        spread = strides.broadcast(positions.shape, positions.strides, picked)
        operands.append((padded, strides.reshaped(picked, spread, padded) or strides.contiguous(padded)))
    return views.wrap(y, strides.elementwise(y.shape, operands))


def _scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, axis: int, combine: str) -> Tensor:
    combine = {"add": "max", "mul": "min"}.get(combine, combine) if x.dtype == BOOL else combine
    return t.scatter(x, indices, updates, axis, combine)


@aten("index_put", "index_put_", "_unsafe_index_put", "_index_put_impl_", layout=layouts.like_first, linear=True)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    values = t.cast(values, x.dtype)
    (first, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None] or [(0, x)]
    if _is_mask(mask) and not others and values.size == 1 and not accumulate:  # No size depends on the data, then.
        mask = t.assume_shape(mask, x.shape[first : first + mask.rank])
        spread = t.reshape(mask, [*mask.shape, *[1] * (x.rank - first - mask.rank)])
        return t.where(t.cast(spread, BOOL), t.reshape(values, ()), x)
    order, found, axis = _arrange(x, indices)
    rank = x.rank - len(found) + max(index.rank for index in found)
    values = t.squeeze(values, *range(values.rank - rank))
    y = _scatter(t.transpose(x, order), found, values, axis, "add" if accumulate else "replace")
    return t.transpose(y, [order.index(axis) for axis in range(x.rank)])


def _vector(index: Tensor) -> Tensor:
    if index.rank > 1:
        raise OperandError(f"the index must be a vector, but has shape {index.shape}")
    return with_an_axis(index)


@aten("index_select", linear=True)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    y = t.gather(with_an_axis(x), [not_negative(_vector(index))], dim)
    return y if x.rank else t.reshape(y, ())


def _reduce_into(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, axis: int, reduce: str, include_self: bool
) -> Tensor:
    if reduce not in _COMBINERS:
        raise OperandError(f"'{reduce}' is not a reduction: use sum, prod, mean, amax or amin")
    combine = _COMBINERS[reduce]
    if not include_self:
        x = t.scatter(x, indices, t.constant(identity_of(combine, x.dtype), x.dtype), axis)
    y = _scatter(x, indices, updates, axis, combine)
    if reduce != "mean":
        return y
    counts = t.scatter(t.full(x.shape, int(include_self), INT64), indices, t.constant(1, INT64), axis, "add")
    divisor = t.cast(t.maximum(counts, 1), x.dtype)
    return y / divisor if x.dtype in FLOATS else arithmetic.floor_divide(y, divisor)


def _slices(source: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`source`, which must have a slice of `x` for each element of `index`. It does not broadcast."""
    return t.assume_shape(with_an_axis(source), replace_axes(with_an_axis(x).shape, {axis_of(x, dim): index.size}))


@aten("index_reduce", "index_reduce_")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    indices, source = [not_negative(_vector(index))], _slices(source, x, dim, index)
    return t.reshape(_reduce_into(with_an_axis(x), indices, source, dim, reduce, include_self), x.shape)


@aten("index_add", "index_add_")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    return index_reduce(x, dim, index, scaled(source, alpha), "sum")


@aten("index_copy", "index_copy_", linear=True)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    source = _slices(source, x, dim, index)
    return t.reshape(t.scatter(with_an_axis(x), [not_negative(_vector(index))], source, dim), x.shape)


def _fill(value: Scalar | Tensor, x: Tensor) -> Tensor:
    return t.assume_shape(convert(value, x.dtype), ())


@aten("index_fill", "index_fill_", layout=layouts.like_first)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Scalar | Tensor) -> Tensor:
    return t.reshape(t.scatter(with_an_axis(x), [_vector(index)], _fill(value, x), dim), x.shape)


def _is_empty(index: Tensor) -> bool:
    """An empty index fits a tensor of any shape."""
    return dims.hint(index.size) == 0 and t.decide(dims.equal(index.size, 0))


def _along(x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    if with_an_axis(index).rank != with_an_axis(x).rank:
        raise OperandError(f"an index of shape {index.shape} does not fit a tensor of shape {x.shape}")
    return t.indices_along(not_negative(with_an_axis(index)), axis_of(x, dim))


@aten("gather", linear=True)
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if _is_empty(index):
        return t.full(index.shape, 0, x.dtype)
    return t.reshape(t.gather(with_an_axis(x), _along(x, dim, index)), index.shape)


@aten("take_along_dim", linear=True)
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(x, t.reshape(indices, [indices.size]))
    axis = x.axis(dim)
    shape = t.broadcast_shapes(*(replace_axes(y.shape, {axis: 1}) for y in (x, indices)))
    x, indices = (t.broadcast_to(y, replace_axes(shape, {axis: y.shape[axis]})) for y in (x, indices))
    return t.gather(x, t.indices_along(indices, axis))


def _covering(src: Tensor, index: Tensor) -> Tensor:
    """The part of `src` that `index` has positions for."""
    src = with_an_axis(src)
    for axis, size in enumerate(with_an_axis(index).shape):
        src = t.narrow(src, axis, 0, size)
    return src


@aten("scatter", "scatter_")
def scatter(x: Tensor, dim: int, index: Tensor, src: Tensor | Scalar, reduce: str | None = None) -> Tensor:
    if _is_empty(index):
        return x
    updates = _covering(src, index) if isinstance(src, views.TorchTensor) else convert(src, x.dtype)
    combine = "replace" if reduce is None else _COMBINERS.get(reduce, reduce)
    return t.reshape(_scatter(with_an_axis(x), _along(x, dim, index), updates, 0, combine), x.shape)


@aten("scatter_add", "scatter_add_", linear=True)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, src, "sum")


@aten("scatter_reduce", "scatter_reduce_")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    if _is_empty(index):
        return x
    y = _reduce_into(with_an_axis(x), _along(x, dim, index), _covering(src, index), 0, reduce, include_self)
    return t.reshape(y, x.shape)


@aten("take", linear=True)
def take(x: Tensor, index: Tensor) -> Tensor:
    return t.gather(t.reshape(x, [x.size]), [index])


@aten("put", "put_", layout=layouts.like_first, linear=True)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat, updates = t.reshape(x, [x.size]), t.reshape(source, index.shape)
    return t.reshape(_scatter(flat, [index], updates, 0, "add" if accumulate else "replace"), x.shape)


@aten("masked_fill", "masked_fill_")
def masked_fill(x: Tensor, mask: Tensor, value: Scalar | Tensor) -> Tensor:
    return t.where(t.cast(mask, BOOL), _fill(value, x), x)


@aten("masked_select", linear=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = t.broadcast_shapes(x.shape, mask.shape)
    return take(t.broadcast_to(x, shape), t.true_positions(t.broadcast_to(mask, shape)))


@aten("masked_scatter", "masked_scatter_", linear=True)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = t.broadcast_shapes(x.shape, mask.shape)
    flags = t.broadcast_to(t.cast(mask, BOOL), shape)
    taken = t.reshape(t.scan(t.cast(t.reshape(flags, [flags.size]), INT64), "add", 0), shape)
    return t.where(flags, t.gather(t.pad(t.reshape(source, [source.size]), [1], [0]), [taken]), x)


@aten("one_hot")
def one_hot(x: Tensor, num_classes: Dim = -1) -> Tensor:
    if num_classes == -1:
        t.require(dims.less(0, x.size), "the number of classes cannot be found from an empty tensor")
        num_classes = t.bind_size(t.maximum(t.reduce(x, "max") + 1, 0), "classes")
    t.require_all((x >= 0) & (x < num_classes), "a class is negative, or not below the number of classes")
    return t.cast(t.equal(x[..., None], t.iota(num_classes, x.dtype)), INT64)


@aten("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Dim = 0) -> Tensor:
    bins = t.bind_size(t.maximum(t.reduce(t.cast(x, INT64), "max") + 1, minlength), "bins")
    if weights is None:
        weights = t.constant(1, INT64)
    else:
        weights = t.cast(t.assume_shape(weights, x.shape), FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)
    return t.scatter(t.full([bins], 0, weights.dtype), [not_negative(x)], weights, combine="add")


@aten("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal limits stand for the range of the data."""
    require_float(x)
    low, high = (
        t.reduce(x, end) if min == max else t.constant(limit, x.dtype) for end, limit in (("min", min), ("max", max))
    )
    margin = t.cast(t.equal(low, high), x.dtype)
    low, high = low - margin, high + margin
    place = t.minimum(t.cast((x - low) * bins / (high - low), INT64), bins - 1)
    slots = t.where((x >= low) & (x <= high), place, bins)
    return t.cast(t.scatter(t.full([bins + 1], 0, INT64), [slots], t.constant(1, INT64), combine="add")[:bins], x.dtype)
