"""Sums over consecutive runs of rows, as pooled lookups take them.

A segment is the rows from its start up to the next segment's, and the last takes the rest. The starts do not decrease,
the first is 0, and none is past the number of rows: callers check that.
"""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64
from fuseline.trace import Tensor, composite


def segment_of_each(starts: Tensor, count: Dim) -> Tensor:
    """The number of the segment that each of `count` rows is in."""
    openings = t.scatter(t.full([count + 1], 0, INT64), [starts], t.constant(1, INT64), combine="add")
    return t.scan(t.narrow(openings, 0, 0, count), "add", 0) - 1


@composite
def segment_sum(rows: Tensor, starts: Tensor) -> Tensor:
    """`starts` is an int64 vector."""
    empty = t.full([starts.shape[0], *rows.shape[1:]], 0, rows.dtype)
    return t.scatter(empty, [segment_of_each(starts, rows.shape[0])], rows, combine="add")
