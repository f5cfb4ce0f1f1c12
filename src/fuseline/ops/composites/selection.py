"""Sorting, and what is built on it."""

from __future__ import annotations

from typing import NamedTuple

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOATS, INT64
from fuseline.prims.indexing import OUT_OF_REACH
from fuseline.trace import Tensor, composite


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return t.gather(x, t.indices_along(index, axis))


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in stable order, and where each came from. NaN is the largest value."""
    order = t.argsort(x, axis, descending)
    return take_along(x, order, axis), order


def topk(x: Tensor, count: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `count` largest or smallest values in order, and their positions. Of equal values the earlier comes first."""
    size = x.shape[x.axis(axis)]
    for condition in dims.at_most(0, count), dims.at_most(count, size):
        t.require(condition, "cannot pick the top {} of {} elements", count, size)
    if count == 1 and largest:
        order = t.arg_extreme(x, "max", axis, keepdims=True)
    else:
        order = t.argsort(x, axis, largest, count)
    return take_along(x, order, axis), order


@composite
def position_of_rank(x: Tensor, rank: Tensor) -> Tensor:
    """Where the element is that a stable sort of the last axis would put at `rank`, which has one for each row."""
    return take_along(t.argsort(x), t.minimum(t.maximum(rank, 0), x.shape[-1] - 1), -1)


class Unique(NamedTuple):
    values: Tensor
    first: Tensor  # Where each value first occurs.
    inverse: Tensor  # Which value each element is.
    counts: Tensor


def unique(x: Tensor, axis: int | None = None, sort: bool = True, consecutive: bool = False) -> Unique:
    """The distinct elements of the flattened tensor, or its distinct slices along `axis`.

    Without `sort` they come in the order of their first occurrence. `consecutive` merges only neighbours.
    """
    if axis is None:
        x, axis = t.reshape(x, [x.size]), 0
    moved = t.move_axis(x, axis, 0)
    size = moved.shape[0]
    rows = t.reshape(moved, [size, dims.product(moved.shape[1:])])
    order = t.iota(size) if consecutive else _lexical_order(rows)
    ordered = rows if consecutive else t.gather(rows, [order])
    previous = t.pad(ordered, [1, 0], [-1, 0])
    opens = t.reduce(~t.equal(ordered, previous), "max", [1]) | t.equal(t.iota(size), 0)
    starts = t.true_positions(opens)
    groups = t.scan(t.cast(opens, INT64), "add", 0) - 1
    first = starts if consecutive else t.gather(order, [starts])
    counts = t.scatter(t.full(starts.shape, 0, INT64), [groups], t.constant(1, INT64), combine="add")
    if not sort and not consecutive:
        arrival = t.argsort(first)
        first, counts = t.gather(first, [arrival]), t.gather(counts, [arrival])
        groups = t.gather(t.argsort(arrival), [groups])
    inverse = t.scatter(t.full([size], 0, INT64), [order], groups)
    return Unique(t.gather(x, [first], axis), first, inverse, counts)


def _lexical_order(rows: Tensor) -> Tensor:
    count, width = rows.shape
    if width == 1:
        return t.argsort(rows[:, 0])

    def sort_by_column(step: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        keys = t.gather(rows, [carried[0], width - 1 - step])
        return None, [t.gather(carried[0], [t.argsort(keys)])], []

    return t.loop(width, None, [t.iota(count)], sort_by_column)[0][0]


def search_sorted(table: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """Where each value would go in the sorted last axis of `table`, whose other axes, if any, `values` shares."""
    size = table.shape[-1]
    position = t.full(values.shape, 0, INT64)
    if t.holds(dims.equal(size, 0)):
        return position
    # Equal bit lengths share one compilation.
    halvings = 48 if (length := dims.hint(size)) is None else length.bit_length()
    t.holds(dims.less(size, 2**halvings))
    for bit in reversed(range(halvings)):
        probe = position + 2**bit
        place = t.minimum(probe, size) - 1
        found = t.gather(table, [place]) if table.rank == 1 else take_along(table, place, -1)
        beyond = ~(found > values if right else found >= values)
        position = t.where(beyond & (probe <= size), probe, position)
    return position


def not_negative(index: Tensor) -> Tensor:
    """For operators in which a negative index does not count from the end: it stays out of range.

    The cost is one select inside the gather, where a separate check would be another pass.
    """
    if index.dtype in FLOATS or index.dtype == BOOL:
        raise OperandError(f"indices must be integers, not {index.dtype}")
    index = t.cast(index, INT64)
    return t.where(index < 0, index + OUT_OF_REACH, index)
