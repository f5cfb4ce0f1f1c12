"""The largest that a size or a shape can be, while each symbol keeps to its range."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping

from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.effects import with_contents
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import TensorType

STOP_LIST = ("caffe2::Tile",)  # Bounds end at these operators.
_MOST_SPLITS = 200

Box = Mapping[Symbol, tuple[int, int]]


def largest_shape(value: Value) -> tuple[int, ...] | None:
    """None unless the value is a tensor whose every size has a bound, and that follows no operator on the stop list."""
    if not isinstance(value.type, TensorType) or value.type.shape is None or _is_stopped(value):
        return None
    largest = []
    for size in value.type.shape:
        if size is None or any(symbol.interval[1] >= LARGEST_SIZE for symbol in dims.symbols_of(size)):
            return None
        symbols = sorted(dims.symbols_of(size), key=str)
        largest.append(max(largest_in(size, {x: (int(x.interval[0]), int(x.interval[1])) for x in symbols}), 0))
    return tuple(largest)


def _is_stopped(value: Value) -> bool:
    pending, seen = [value], set[Node]()
    while pending:
        value = pending.pop()
        if (node := value.node or value.block.owner) is not None and node not in seen:
            if any(inner.kind in STOP_LIST for inner in with_contents(node)):
                return True
            seen.add(node)
            pending += node.dependencies()
    return False


def largest_in(dim: Dim, box: Box) -> int:
    """A value that `dim` never exceeds while each symbol keeps to its range. As a rule it is the maximum.

    An interval overestimates where a symbol stands twice, as in `n - n // 2`. So this is a branch and bound: the
    part of the box with the highest upper bound is halved, until a point in it attains that bound.
    """
    order = itertools.count()
    pending = [(-_upper_bound(dim, box), next(order), box)]
    for _ in range(_MOST_SPLITS):
        negated_bound, _, box = pending[0]
        if dims.evaluate(dim, {symbol: high for symbol, (_, high) in box.items()}) >= -negated_bound:
            break
        heapq.heappop(pending)
        widest = max(box, key=lambda symbol: box[symbol][1] - box[symbol][0])
        low, high = box[widest]
        for half in ((low + high) // 2 + 1, high), (low, (low + high) // 2):
            part = {**box, widest: half}
            heapq.heappush(pending, (max(negated_bound, -_upper_bound(dim, part)), -next(order), part))
    return -pending[0][0]


def _upper_bound(dim: Dim, box: Box) -> int:
    # Counting down from each symbol's top makes its repeats cancel, and keeps the estimate exact at that corner.
    below_top = {
        symbol: high if low == high else high - Symbol(f"below_{symbol}", 0, high - low)
        for symbol, (low, high) in box.items()
    }
    narrowed = {
        symbol: high if low == high else Symbol(f"within_{symbol}", low, high) for symbol, (low, high) in box.items()
    }
    return int(min(dims.interval(dims.substitute(dim, values))[1] for values in (below_top, narrowed)))
