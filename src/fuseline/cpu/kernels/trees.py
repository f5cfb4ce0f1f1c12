"""A tree ensemble, from its tables. The code has no gather, and no branch on which way a row goes.

A *walk* takes one row down one tree, in scalar code. Each step waits for two loads, so several walks go side by side:
rows through one tree or, for the rows that are left over, trees for one row. A *sweep* takes vectors of rows through
every branch of a tree in turn, which costs less where trees are small. Each gives a row its weights in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.codegen import memory
from fuseline.codegen.registers import Operand, Register
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import INT32, INT64, UINT32, UINT64, DType
from fuseline.passes.backend import KernelSpec
from fuseline.prims.trees import NO_WEIGHT, TREES
from fuseline.target import LINE

BLOCK_ROWS = 256  # The most rows that go through one tree, while it is in the cache, before any goes through the next.
ROWS_ABREAST = 8  # Walks of one tree. Each holds a register.
TREES_ABREAST = 8  # Walks of one row.
PREFETCHED_LINES = 8  # Of the next tree, for each `ROWS_ABREAST` rows.
SWEPT_ROWS, MOST_SWEPT_VECTORS = 64, 8
STEP_CYCLES = 1.8  # For one step of one walk.
BRANCH_CYCLES = 2.2  # For one vector of rows at one branch of a sweep.
_SIGN = -(2**31)  # Flipping it lets vectors compare keys as signed, which is all that AVX2 can do.


class _Ensemble:
    """Emits the work on a block of rows, whose totals are in scratch until the end."""

    def __init__(self, frame: KernelFrame, node: Node) -> None:
        self.frame, self.code, self.node = frame, frame.code, node
        self.keys, self.nodes, self.roots, self.weights, self.firsts, self.branches, self.ends = node.inputs
        self.dtype, self.targets, self.combine = node.output.dtype, node.attrs["targets"], node.attrs["combine"]
        self.columns, self.trees, self.width, branches = map(
            dims.nominal, (self.keys.shape[1], self.roots.shape[0], self.weights.shape[1], self.branches.shape[0])
        )
        lanes, walking = frame.target.lanes, STEP_CYCLES * (node.attrs["levels"] + self.trees)
        can_sweep = branches > 0 and self.keys.dtype == UINT32
        self.sweeps = can_sweep and BRANCH_CYCLES * branches / lanes + self.columns < walking
        self.granule = min(SWEPT_ROWS, MOST_SWEPT_VECTORS * lanes) if self.sweeps else ROWS_ABREAST
        self.cycles = int(walking) + self.trees * self.width // lanes
        self.totals = frame.scratch((BLOCK_ROWS + self.granule) * self.targets, self.dtype)

    def read(self, pointer: Register, place: Operand, dtype: DType = INT32) -> Register:
        return memory.load(memory.offset(pointer, place, dtype), dtype)

    def index(self, pointer: Register, place: Operand) -> Register:
        return self.code.convert(self.read(pointer, place), INT64)

    def field(self, slot: Register, place: int) -> Register:
        """A slot's threshold, or its link."""
        record = memory.offset(self.frame.pointer(self.nodes), slot * (2 * self.keys.dtype.itemsize))
        return self.read(record, place, self.keys.dtype)

    def column_and_distance(self, link: Register) -> tuple[Register, Register]:
        half = 4 * link.dtype.itemsize
        return self.code.convert(link & (2**half - 1), INT64), self.code.convert(link >> half, INT64)

    def row_keys(self, keys: Register, row: Operand) -> Register:
        return memory.offset(keys, row * self.columns, self.keys.dtype)

    def combined(self, total: Register, weight: Register) -> Register:
        if self.combine == "add":
            return total + weight
        is_better = weight < total if self.combine == "min" else weight > total
        return self.code.select(is_better | total.ne(total), weight, total)

    def own_weight(self, slot: Register) -> Register:
        bits = self.code.convert(self.field(slot, 0), UINT32 if self.dtype.itemsize == 4 else UINT64)
        return self.code.bitcast(bits, self.dtype)

    def weigh(self, row: Register, slot: Register) -> None:
        """Give a row the weights of the leaf that it has reached."""
        code, totals = self.code, memory.offset(self.totals, row * self.targets, self.dtype)
        if self.targets == 1:
            memory.store(totals, self.combined(memory.load(totals, self.dtype), self.own_weight(slot)))
            return
        leaf = code.convert(self.field(slot, 0), INT64)
        weights = memory.offset(self.frame.pointer(self.weights), leaf * self.width, self.dtype)
        if self.width < self.targets:
            totals = memory.offset(totals, self.index(self.frame.pointer(self.firsts), leaf), self.dtype)

        def piece(start: Operand, lanes: int) -> None:
            total, weight = (memory.offset(pointer, start, self.dtype) for pointer in (totals, weights))
            memory.store(total, self.combined(*(memory.load(x, self.dtype, lanes) for x in (total, weight))))

        # The rest goes in ever smaller pieces, since a load must wait long for a masked store.
        lanes = code.target.vector_bytes // self.dtype.itemsize
        if done := self.width // lanes * lanes:
            with code.loop(0, done, lanes) as start:
                piece(start, lanes)
        while lanes := lanes // 2:
            if self.width & lanes:
                piece(done, lanes)
                done += lanes

    def weigh_each(self, slots: Sequence[Register], row: Register, row_step: int) -> None:
        """The slots are those of neighbouring rows or, with a `row_step` of 0, all of one row."""
        code = self.code
        if self.targets == 1 and row_step == 0:
            total = memory.load(address := memory.offset(self.totals, row, self.dtype), self.dtype)
            for slot in slots:
                total = self.combined(total, self.own_weight(slot))
            memory.store(address, total)
        elif self.targets == 1 and slots[0].lanes == 1:
            for place, slot in enumerate(slots):
                self.weigh(row + place, slot)
        else:
            lanes, dtype = slots[0].lanes, slots[0].dtype
            reached = code.stack_array(len(slots) * lanes * dtype.itemsize)
            for place, slot in enumerate(slots):
                memory.store(memory.offset(reached, place * lanes, dtype), slot)
            with code.loop(0, len(slots) * lanes, step := min(lanes, 4)) as first:
                for place in range(step):
                    slot = code.convert(self.read(reached, first + place, dtype), INT64)
                    self.weigh(row + first + place if row_step else row, slot)

    def walk(self, roots: Sequence[Register], rows: Sequence[Register]) -> list[Register]:
        """The leaf that each row's keys reach from its root. A walk that has arrived stays there."""
        code, slots = self.code, [self.code.variable(root) for root in roots]
        with code.forever():
            links = code.constant(0, self.keys.dtype)
            for slot, keys in zip(slots, rows, strict=True):
                here = slot.get()
                column, distance = self.column_and_distance(link := self.field(here, 1))
                is_above = self.read(keys, column, self.keys.dtype) > self.field(here, 0)
                slot.set(here + code.convert(is_above, INT64) + distance)
                links |= link
            code.leave_if(links.eq(0))
        return [slot.get() for slot in slots]

    def walk_rows(self, keys: Register, begin: Register, end: Register) -> None:
        code, roots = self.code, self.frame.pointer(self.roots)
        with code.when(begin < end), code.loop(0, self.trees) as tree:
            root, following = (
                self.index(roots, tree),
                self.index(roots, code.intrinsic("smin", tree + 1, self.trees - 1)),
            )
            ahead = memory.offset(self.frame.pointer(self.nodes), following * 2, self.keys.dtype)
            with code.loop(begin, end, ROWS_ABREAST) as row:
                share = memory.offset(ahead, (row - begin) * (PREFETCHED_LINES * LINE // ROWS_ABREAST))
                for line in range(PREFETCHED_LINES):
                    memory.prefetch(memory.offset(share, line * LINE), 2)
                rows = [self.row_keys(self.row_keys(keys, row), place) for place in range(ROWS_ABREAST)]
                self.weigh_each(self.walk([root] * ROWS_ABREAST, rows), row, 1)

    def walk_trees(self, keys: Register, begin: Register, end: Register) -> None:
        code, roots, abreast = self.code, self.frame.pointer(self.roots), min(TREES_ABREAST, self.trees)
        with code.loop(begin, end) as row, code.loop(0, self.trees, abreast) as first:
            starts = []
            for place in range(abreast):
                if 0 < self.trees % abreast <= place:  # In the last round, this walk has no tree.
                    exists = first + place < self.trees
                    starts.append(code.select(exists, self.index(roots, code.select(exists, first + place, 0)), 0))
                else:
                    starts.append(self.index(roots, first + place))
            self.weigh_each(self.walk(starts, [self.row_keys(keys, row)] * abreast), row, 0)

    def sweep(self, keys: Register, end: Register) -> None:
        """Branches come before their children, so one pass in order takes every row to its leaf."""
        frame, code, lanes = self.frame, self.code, self.code.target.lanes
        transposed = frame.scratch(self.columns * self.granule, INT32)
        with code.loop(0, end, self.granule) as first:
            with code.loop(0, self.granule) as row, code.loop(0, self.columns) as column:
                key = self.read(self.row_keys(keys, first + row), column)
                memory.store(memory.offset(transposed, column * self.granule + row, INT32), key ^ _SIGN)
            done = code.variable(0)
            with code.loop(0, self.trees) as tree:
                root = code.spread(self.read(frame.pointer(self.roots), tree), INT32, lanes)
                slots = [code.variable(root) for _ in range(self.granule // lanes)]
                with code.loop(done.get(), last := self.index(frame.pointer(self.ends), tree)) as place:
                    branch = self.read(frame.pointer(self.branches), place)
                    threshold, link = (self.field(code.convert(branch, INT64), field) for field in (0, 1))
                    column, distance = self.column_and_distance(link)
                    threshold, child = code.bitcast(threshold, INT32) ^ _SIGN, branch + code.convert(distance, INT32)
                    values = memory.offset(transposed, column * self.granule, INT32)
                    for vector, slot in enumerate(slots):
                        is_above = memory.load(memory.offset(values, vector * lanes, INT32), INT32, lanes) > threshold
                        here = slot.get()
                        slot.set(code.select(here.eq(branch), child + code.convert(is_above, INT32), here))
                done.set(last)
                self.weigh_each([slot.get() for slot in slots], first, 1)

    def block(self, first: Register, count: Register) -> None:
        code, keys = self.code, self.row_keys(self.frame.pointer(self.keys), first)
        with code.loop(0, count * self.targets) as place:
            nothing = code.constant(NO_WEIGHT[self.combine], self.dtype)
            memory.store(memory.offset(self.totals, place, self.dtype), nothing)
        swept = count - count % self.granule if self.sweeps else code.constant(0, INT64)
        walked = count - (count - swept) % ROWS_ABREAST
        if self.sweeps:
            self.sweep(keys, swept)
        self.walk_rows(keys, swept, walked)
        self.walk_trees(keys, walked, count)
        output = memory.offset(self.frame.argument("output"), first * self.targets, self.dtype)
        with code.loop(0, count * self.targets) as place:
            memory.store(memory.offset(output, place, self.dtype), self.read(self.totals, place, self.dtype))


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    ensemble, rows = _Ensemble(frame, node), node.output.shape[0]

    def share(granule: int) -> Dim:
        granules = dims.minimum(dims.ceil_divide(rows, granule * frame.threads), BLOCK_ROWS // granule)
        return dims.maximum(granules, 1) * granule

    block = dims.choose(dims.less(rows, ensemble.granule), share(ROWS_ABREAST), share(ensemble.granule))
    block = dims.maximum(block, 1)
    units = dims.ceil_divide(rows, block)
    with frame.code.loop(frame.begin, frame.end) as unit:
        first = unit * frame.sizes(block)
        ensemble.block(first, frame.code.intrinsic("smin", frame.sizes(rows) - first, frame.sizes(block)))
    return units, rows * ensemble.cycles


KERNELS = [KernelSpec([TREES], _emit)]
