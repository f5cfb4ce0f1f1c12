"""Reading and writing at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.errors import OperandError
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.types import BOOL, INT64, INTEGERS
from fuseline.trace.composite import composite
from fuseline.trace.context import current
from fuseline.trace.elementwise import where
from fuseline.trace.movement import align, broadcast_shapes, broadcast_to, full, positions, reshape, strided_slice
from fuseline.trace.reductions import reduce, scan
from fuseline.trace.sizes import bind_size, require_sizes
from fuseline.trace.tensor import Tensor, cast, emit, iota


def _aligned(indices: Sequence[Tensor]) -> tuple[list[Tensor], Shape]:
    for index in indices:
        if index.dtype not in INTEGERS:
            raise OperandError(f"indices must be integers, not {index.dtype}")
    shape = broadcast_shapes(*(index.shape for index in indices))
    return [align(cast(index, INT64), shape) for index in indices], shape


def gather(x: Tensor, indices: Sequence[Tensor], axis: int = 0) -> Tensor:
    """NumPy's `x[:, i, j]`: the indices broadcast together, and stand for consecutive axes from `axis` on."""
    return emit("gather", x, *_aligned(indices)[0], axis=x.axis(axis))


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, axis: int = 0, combine: str = "replace") -> Tensor:
    """`x` with `updates` put where `gather` reads, or combined there by "add", "mul", "max" or "min"."""
    axis, (indices, picked) = x.axis(axis), _aligned(indices)
    updates = broadcast_to(updates, x.shape[:axis] + picked + x.shape[axis + len(indices) :])
    return emit("scatter", x, updates, *indices, axis=axis, combine=combine)


def indices_along(index: Tensor, axis: int) -> list[Tensor]:
    """An index for every axis, such that `gather` and `scatter` act as NumPy's `take_along_axis` does."""
    return [index if other == index.axis(axis) else positions(index.shape, other) for other in range(index.rank)]


@composite
def compact(flags: Tensor, *, count: Dim) -> Tensor:
    """The positions of the `count` true elements of a vector."""
    if flags.rank != 1:
        raise OperandError(f"compact takes a vector, but got shape {flags.shape}")
    require_sizes((count,))
    slots = where(flags, scan(cast(flags, INT64), "add", 0) - 1, count)  # The others land in a spare slot at the end.
    return strided_slice(scatter(full([count + 1], 0, INT64), [slots], iota(flags.size)), {0: (0, 1, count)})


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the nonzero elements. How many there are is a new symbol."""
    trace = current()
    earlier = trace.true_positions.get(mask.value)
    if earlier and earlier.node and earlier.node.block is trace.cursor.block and earlier.node.is_before(trace.cursor):
        return Tensor(earlier)  # Reusing the symbol shows that tensors indexed by one mask have equal sizes.
    flags = cast(reshape(mask, [mask.size]), BOOL)
    count = bind_size(reduce(cast(flags, INT64), "add"), "count")
    found = compact(flags, count=count)
    trace.true_positions[mask.value] = found.value
    return found
