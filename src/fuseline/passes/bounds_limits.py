"""The largest value of a dimension in a lowered graph, whose symbols may come from its inputs or from data."""

from __future__ import annotations

from collections.abc import Mapping

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.largest import largest_in
from fuseline.ir.types import BOOL, INTEGERS
from fuseline.prims.control import BIND, IF


class SizeLimits:
    """`kinds` has the inputs' symbols. A symbol that is bound at run time takes its limit from what computes it."""

    def __init__(self, graph: Graph, kinds: Mapping[Symbol, str]) -> None:
        self._ranges = {symbol: (int(symbol.interval[0]), int(symbol.interval[1])) for symbol in kinds}
        self._kinds = {symbol: frozenset([kind]) for symbol, kind in kinds.items()}
        self._found: dict[Dim, int | None] = {}
        self._visit(list(graph.nodes))

    def largest(self, dim: Dim) -> int | None:
        if dim not in self._found:
            box = {s: self._ranges.get(s) or _own_range(s) for s in sorted(dims.symbols_of(dim), key=str)}
            limit = largest_in(dim, box)
            self._found[dim] = max(limit, 0) if limit < LARGEST_SIZE // 2**16 or self._is_bounded(dim) else None
        return self._found[dim]

    def kinds_of(self, dim: Dim) -> frozenset[str]:
        return frozenset(kind for symbol in dims.symbols_of(dim) for kind in self._kinds.get(symbol, ()))

    def _is_bounded(self, dim: Dim) -> bool:
        return dims.symbols_of(dim) <= self._ranges.keys()

    def _visit(self, nodes: list[Node]) -> None:
        for node in nodes:
            for block in node.blocks:
                self._visit(list(block.nodes))
            symbols = node.attrs.get("symbols", ())
            if node.kind == BIND and symbols:
                ceilings = t.known_dims(t.Tensor(node.inputs[0])) or [_ceiling(node.inputs[0])] * len(symbols)
                for symbol, ceiling in zip(symbols, ceilings, strict=True):
                    self._limit(symbol, [ceiling])
            elif node.kind == IF:
                for value, *branches in zip(node.outputs, *(block.outputs for block in node.blocks), strict=True):
                    for size, *options in zip(value.shape, *(x.shape for x in branches), strict=True):
                        if isinstance(size, Symbol) and size in symbols:
                            self._limit(size, list(options))

    def _limit(self, symbol: Symbol, ceilings: list[Dim | None]) -> None:
        """Note that `symbol` never exceeds the largest of `ceilings`."""
        known = [ceiling for ceiling in ceilings if ceiling is not None]
        limits = [limit for limit in map(self.largest, known) if limit is not None]
        if len(limits) == len(ceilings) and symbol.interval[0] >= 0:
            self._ranges[symbol] = 0, max(limits)
            self._kinds[symbol] = frozenset().union(*map(self.kinds_of, known))


def _own_range(symbol: Symbol) -> tuple[int, int]:
    return int(symbol.interval[0]), int(symbol.interval[1])


def _ceiling(value: Value) -> Dim | None:
    """A limit on the elements of a tensor that counts flags, as the size of NonZero's result does."""
    node = value.node
    if value.dtype == BOOL:
        return 1
    if node is None or value.dtype not in INTEGERS:
        return None
    if node.kind in ("fsl::cast", "fsl::reshape"):
        return _ceiling(node.inputs[0])
    if node.kind == "fsl::reduce" and node.attrs["combine"] == "add" and (each := _ceiling(node.inputs[0])) is not None:
        return each * dims.product(node.inputs[0].shape[axis] for axis in node.attrs["axes"])
    return None
