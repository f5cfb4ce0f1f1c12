"""Fusion: every computation ends up in a group, and each group becomes one kernel with one result.

A kernel that has an epilogue first claims the elementwise work that follows it. Then each group grows upwards from its
result, and takes in a producer if that would not make it compute the producer more than once per element.
"""

from __future__ import annotations

import heapq
import itertools
from typing import Any, NamedTuple

from fuseline import ir
from fuseline.ir import dims
from fuseline.ir.dims import likely
from fuseline.ir.graph import Block, Graph, Node, Use, Value
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32
from fuseline.passes.backend import Absorbs, Backend, KernelSet
from fuseline.passes.groups import FUSED, POINTWISE, row_reduction_start
from fuseline.prims import indices
from fuseline.prims.movement import VIEWS
from fuseline.prims.sources import contents_of

MOST_NODES = 64  # In a group. Code generation is more than linear in a group's size.
_MOST_REDUCTIONS = 3
_MOST_PATHS = 8
_LONG_ROW = 8
_FREE = VIEWS | {"fsl::iota", "fsl::dims"}  # Only index arithmetic, so every user gets its own copy.
_NO_KERNEL = (FUSED, "fsl::reshape")  # A reshape alone shares its operand's memory.
_CHEAP = {f"fsl::{name}" for name in ("add", "sub", "mul", "neg", "abs", "max", "min", "select", "cast", "gather")}
_CHEAP |= {f"fsl::{name}" for name in ("eq", "lt", "le", "not", "and", "or")}


class _Path(NamedTuple):
    """How a group's loops reach a value's elements."""

    moves: tuple[tuple[Node, int], ...] = ()  # Each user that changes the index, and the operand's place in it.
    sweep: Node | None = None  # The row reduction whose own loop reads it, if not the loop that writes the result.
    repeats: float = 1  # How often each element is asked for.
    per_row: bool = False  # It is one value for a whole row, computed before the loops over that row.


def fuse(graph: Graph, backend: Backend[Any]) -> None:
    _fuse_block(graph, backend.kernels)


def _fuse_block(block: Block, kernels: KernelSet) -> None:
    order = {node: place for place, node in enumerate(block.nodes)}
    epilogues: dict[Node, list[Node]] = {}
    claimed: set[Node] = set()
    for node in block.nodes:
        if kernels.absorbs(node, Absorbs.EPILOGUE):
            chain = _epilogue(node, order, claimed, kernels)
            epilogues[chain[-1]] = chain
            claimed.update(chain)
    for node in reversed(block.nodes):
        for inner in node.blocks:
            _fuse_block(inner, kernels)
        if node.kind in _FREE and not node.output.use_count:
            node.erase()
        elif node in epilogues:
            _Group(epilogues[node], order, claimed, kernels).build()
        elif node.kind not in _NO_KERNEL and kernels.find(node) is not None:
            _Group([node], order, claimed, kernels).build()


def _epilogue(anchor: Node, order: dict[Node, int], claimed: set[Node], kernels: KernelSet) -> list[Node]:
    """`anchor` and the longest run of its users that has one result and keeps one element for each of the anchor's."""
    moves: dict[Value, tuple[Node, ...]] = {anchor.output: ()}
    chain, length, narrow, open_uses = [anchor], 1, 0, 0
    pending: list[tuple[int, Node]] = []
    while len(chain) < MOST_NODES // 2:
        users = [use.node for use in chain[-1].output.uses]
        if not users or any(user not in order or user.block is not anchor.block for user in users):
            break
        open_uses += len(users)
        for user in users:
            if (order[user], user) not in pending:
                heapq.heappush(pending, (order[user], user))
        _, node = heapq.heappop(pending)
        inside = [value for value in node.inputs if value in moves]
        if node in claimed:  # The other kernel can dequantise this result itself, so it is stored as bytes.
            length = narrow or length
        if node in claimed or not kernels.is_inlined(node):
            break
        if len({moves[value] for value in inside}) > 1 or not _follows(node, inside):
            break
        moves[node.output] = moves[inside[0]] + (node,) * (node.kind in VIEWS)
        chain.append(node)
        open_uses -= len(inside)
        length = length if open_uses else len(chain)
        narrow = length if node.kind == "fsl::quantize" else narrow
    return chain[:length]


def _follows(node: Node, operands: list[Value]) -> bool:
    if node.kind == "fsl::transpose":
        return bool(node.attrs["axes"][-1] == len(node.attrs["axes"]) - 1)
    if node.kind in POINTWISE:
        return all(dims.product(value.shape) == dims.product(node.output.shape) for value in operands)
    return node.kind == "fsl::reshape"


class _Group:
    def __init__(self, core: list[Node], order: dict[Node, int], claimed: set[Node], kernels: KernelSet) -> None:
        self.root, self.order, self.claimed, self.kernels = core[-1], order, claimed, kernels
        self.anchor, spec = core[0], kernels.find(core[0])
        assert spec is not None
        self.spec, self.has_epilogue = spec, Absorbs.EPILOGUE in spec.absorbs
        self.members = dict.fromkeys(core)
        self.paths: dict[Value, set[_Path | None]] = {}  # None is a use that needs the value in memory.
        self.candidates: list[tuple[int, int, Value]] = []
        self.reductions = int(self.root.kind == "fsl::reduce")

    def build(self) -> None:
        for node in list(self.members):
            self._visit(node, {_Path()})
        while self.candidates and len(self.members) < MOST_NODES:
            _, _, value = heapq.heappop(self.candidates)
            producer, paths = value.node, {path for path in self.paths[value] if path is not None}
            if producer is not None and None not in self.paths[value] and self._takes(producer, paths):
                self.reductions += producer.kind == "fsl::reduce"
                self._visit(self._own(producer, [use for use in value.uses if use.node in self.members]), paths)
        members = sorted(self.members, key=self.order.__getitem__, reverse=True)
        overwritten = self.anchor.inputs[0] if self.spec.is_in_place else None
        group = ir.wrap(members[0], FUSED)
        for node in members[1:]:
            ir.merge(node, group)
        if overwritten is not None:
            group.attrs = {"overwrites": group.inputs.index(overwritten)}

    def _own(self, node: Node, uses: list[Use]) -> Node:
        """Make `node` a member; or a copy of it, if it has users besides these."""
        if len(uses) < node.output.use_count:
            original, node = node, node.copy({}).insert_after(node)
            self.order[node] = self.order[original]
            for user, position in uses:
                user.set_input(position, node.output)
        self.members[node] = None
        return node

    def _visit(self, node: Node, paths: set[_Path]) -> None:
        for position, value in enumerate(node.inputs):
            if node is self.anchor and self.spec.needs_memory(position):
                self._note(self._read_through_views(node, position), {None})
            elif value.node not in self.members:
                self._note(value, {self._extend(path, node, position) for path in paths})

    def _note(self, value: Value, paths: set[_Path | None]) -> None:
        if value.node is None or value.node.block is not self.root.block:
            return
        if value not in self.paths and value.node in self.order:
            heapq.heappush(self.candidates, (-self.order[value.node], len(self.paths), value))
        self.paths.setdefault(value, set()).update(paths)

    def _is_available(self, node: Node) -> bool:
        return node.block is self.root.block and node not in self.claimed

    def _readable_views(self, value: Value) -> list[Node]:
        """The views above an operand through which the kernel can still read its rows from memory."""
        if Absorbs.VIEWS not in self.spec.absorbs:
            return []
        views = list(itertools.takewhile(self._is_available, indices.views_above(value)))
        while views and value.shape[-1] != 1 and indices.stride_of(value, -1, views) != 1:
            views.pop()
        return views

    def _read_through_views(self, node: Node, position: int) -> Value:
        for view in self._readable_views(node.inputs[position]):
            node, position = self._own(view, [Use(node, position)]), 0
        value = node.inputs[position]
        if (array := contents_of(value)) is not None and array.size == 1:
            # Merging would make a one-element constant a literal, which has no address. A reshape prevents that.
            keeper = Node("fsl::reshape", [value], [value.type], {"shape": value.shape}).insert_before(node)
            node.set_input(position, keeper.output)
        return node.inputs[position]

    def _extend(self, path: _Path, node: Node, position: int) -> _Path:
        """The path to an operand of `node`."""
        value, shape = node.inputs[position], self.root.output.shape
        size, result_size = dims.product(value.shape), dims.product(node.output.shape)
        if node.kind in POINTWISE and size == result_size:
            return path
        if node.kind in POINTWISE and not path.moves and _is_row(value.shape, shape) and self.root.kind in POINTWISE:
            return _Path(per_row=True, repeats=likely(dims.product(shape)) / max(likely(size), 1))
        if path.per_row and row_reduction_start(node, shape) is not None:
            return _Path(sweep=node)
        repeats = path.repeats
        if (node is self.anchor and self.has_epilogue) or (node.kind == "fsl::gather" and position == 0):
            repeats *= 2  # The true count may be higher, but any repeat rules out computing the operand here.
        elif node.kind in POINTWISE | VIEWS | {"fsl::gather"} and size != result_size and node.kind != "fsl::slice":
            repeats *= max(likely(result_size) / max(likely(size), 1), 2)
        return _Path((*path.moves, (node, position)), path.sweep, repeats)

    def _takes(self, node: Node, paths: set[_Path]) -> bool:
        if node in self.claimed or len(paths) > _MOST_PATHS:
            return False
        if node.kind in _FREE:
            return not (_is_read_often(node.output, paths) and _is_scattered(node))
        if Absorbs.WIDENING in self.spec.absorbs and _is_widening(node):
            return True
        if not self.kernels.is_inlined(node) or any(use.node not in self.members for use in node.output.uses):
            return False
        if all(path.per_row for path in paths) and not self.has_epilogue:
            is_row_total = row_reduction_start(node, self.root.output.shape) is not None
            return node.kind in POINTWISE or (is_row_total and self.reductions < _MOST_REDUCTIONS)
        if node.kind != "fsl::reduce" and dims.product(node.output.shape) == 1:
            return True
        if node.kind == "fsl::pad" and all(_is_windowed(path) for path in paths):
            return True  # Testing for the border costs less than a padded copy.
        if any(path.repeats > 1 or path.per_row for path in paths) or len({path.moves for path in paths}) > 1:
            return False
        if node.kind == "fsl::reduce":
            return not self.has_epilogue and not self.reductions and len(paths) == 1
        return len(paths) == 1 or node.kind in _CHEAP


def _is_widening(node: Node) -> bool:
    return node.kind == "fsl::cast" and node.inputs[0].dtype in (FLOAT16, BFLOAT16) and node.output.dtype == FLOAT32


def _is_windowed(path: _Path) -> bool:
    return bool(path.moves) and path.moves[-1][0].kind == "fsl::window"


def _is_read_often(view: Value, paths: set[_Path]) -> bool:
    is_swept_again = len(paths) > 1 and any(path.sweep for path in paths)
    return is_swept_again or min(path.repeats for path in paths) >= 8 or _gives_many_rows(view, paths)


def _gives_many_rows(table: Value, paths: set[_Path]) -> bool:
    """Whether gathers pick so many whole rows that a copy, in which a row is contiguous, would pay for itself."""
    users = [path.moves[-1] for path in paths if path.moves]
    gathers = [user for user, position in users if user.kind == "fsl::gather" and position == 0]
    picks = [node.output for node in gathers if node.attrs["axis"] + len(node.inputs) - 1 < len(table.shape)]
    picked = sum(likely(dims.product(rows.shape)) for rows in picks)
    return bool(picks) and likely(table.shape[-1]) >= _LONG_ROW and 2 * picked >= likely(dims.product(table.shape))


def _is_row(part: dims.Shape, whole: dims.Shape) -> bool:
    """Whether `part` is `whole` with some last axes reduced to 1."""
    part = (1,) * (len(whole) - len(part)) + part
    kept = max((axis + 1 for axis, size in enumerate(part) if size != 1), default=0)
    return part[:kept] == whole[:kept]


def _is_scattered(view: Node) -> bool:
    """Whether neighbours along a view's last axis are apart in memory, so that a vector of them is slow to load."""
    long = [axis for axis, size in enumerate(view.output.shape) if size != 1]
    return view.kind in VIEWS and bool(long) and indices.stride_of(view.output, long[-1], [view]) not in (0, 1)
