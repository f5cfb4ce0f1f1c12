"""The length of a range of integers."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim
from fuseline.ir.types import INT64, UINT64

_MODERATE = 2**61  # A sum of three numbers below it fits in 64 bits.


def range_length(start: Dim, stop: Dim, step: Dim) -> Dim:
    """`len(range(start, stop, step))`, even where `stop - start` does not fit in 64 bits."""
    t.require(1 - dims.equal(step, 0), "a range's step cannot be zero")
    span = stop - start
    if step == 1 and start == 0:
        return dims.maximum(stop, 0)
    is_known = isinstance(span, int) and isinstance(step, int)
    limits = (step,) if max(map(abs, dims.interval(span))) < _MODERATE else (start, stop, step)
    if is_known or all(t.holds(dims.less(-_MODERATE, n) * dims.less(n, _MODERATE)) for n in limits):
        count = dims.maximum(-(-span // step) if step != 1 else span, 0)
        t.require(int(not isinstance(count, int) or count <= LARGEST_SIZE), "the range is too large")
        return count
    first, last, stride = map(t.from_dims, (start, stop, step))
    low, high = t.where(stride > 0, first, last), t.where(stride > 0, last, first)
    distance, pace = (t.cast(x, UINT64) for x in (high - low, abs(stride)))
    steps = t.where(low < high, (distance - 1) / pace + 1, 0)
    t.require_all(steps <= LARGEST_SIZE, "the range is too large")
    return t.bind_size(t.cast(steps, INT64), "count")
