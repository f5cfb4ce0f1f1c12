"""The element of a given rank in each row, as for a median, without a sort.

Its key is found by bisection, since counting takes a vector at a time and has no branch to mispredict.
"""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.sorting.keys import ascending_key, key_dtype
from fuseline.cpu.kernels.sorting.short import suits_lanes
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, INT64, UINT64
from fuseline.passes.backend import KernelSpec
from fuseline.prims import indices
from fuseline.prims.reductions import identity_of
from fuseline.target import Target

_THINNING = 8  # The candidates are moved together once only one in so many is left.
_CYCLES_PER_ELEMENT = 4
_SHORT_VECTORS = 5  # Rows of up to so many are sooner sorted, one to each lane.


class _Search:
    """The first `held` of `keys` include every key from `low` to `high`, and the wanted one has `rank` among those."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.code, self.x = frame, frame.code, node.inputs[0]
        self.dtype = key_dtype(self.x.dtype)
        self.lanes, self.length = frame.target.vector_bytes // self.dtype.itemsize, self.x.shape[-1]
        self.keys = frame.scratch(self.length, self.dtype)
        self.low, self.high, self.held, self.rank = map(self.code.variable, (0, 0, 0, 0))

    def find(self, row: Dim, rank: Register) -> Register:
        frame, code = self.frame, self.code

        def key(position: Dim, site: VectorSite) -> Register:
            element = frame.read(frame.pointer(self.x), row * self.length + position, self.x.dtype, site)
            return code.spread(code.convert(ascending_key(element), self.dtype), self.dtype, self.lanes)

        frame.vectors(
            self.length, self.lanes, lambda at, site: frame.write(self.keys, at, key(at, site), self.dtype, site)
        )
        self.held.set(frame.sizes(self.length))
        self.rank.set(rank)
        with code.forever():
            self._find_limits()
            code.leave_if(self.low.get().eq(self.high.get()))
            self._bisect()
            self._keep_candidates()
        found, wanted = code.variable(0), code.convert(self.low.get(), self.dtype)

        def count_down(position: Dim, site: VectorSite) -> None:
            assert site.block is not None
            with code.each_lane(_live(key(position, site).eq(wanted), site)) as lane:
                found.set(code.select(self.rank.get().eq(0), frame.sizes(site.block * self.lanes) + lane, found.get()))
                self.rank.set(self.rank.get() - 1)

        frame.vectors(self.length, self.lanes, count_down)
        return found.get()

    def _sweep(self, visit: Callable[[Register, VectorSite], None]) -> None:
        frame = self.frame

        def read(position: Dim, site: VectorSite) -> None:
            visit(frame.read(self.keys, position, self.dtype, site, constant=False), site)

        frame.vectors(frame.symbol(self.held.get()), self.lanes, read)

    def _find_limits(self) -> None:
        code = self.code
        extremes = {
            name: code.variable(identity_of(name, self.dtype), self.dtype, self.lanes) for name in ("min", "max")
        }

        def visit(keys: Register, site: VectorSite) -> None:
            for name, extreme in extremes.items():
                wider = arithmetic.apply(name, [extreme.get(), keys])
                extreme.set(wider if site.mask is None else code.select(site.mask, wider, extreme.get()))

        self._sweep(visit)
        for limit, (name, extreme) in zip((self.low, self.high), extremes.items(), strict=True):
            limit.set(code.convert(arithmetic.fold_lanes(name, extreme.get()), INT64))

    def _bisect(self) -> None:
        code = self.code
        below, up_to = code.variable(0), code.variable(self.held.get())  # The keys under `low`, and up to `high`.
        with code.forever():
            low, high = self.low.get(), self.high.get()
            middle = low + code.bitcast(code.bitcast(high - low, UINT64) >> 1, INT64)
            totals = code.variable(0, self.dtype, self.lanes)

            def count(keys: Register, site: VectorSite) -> None:
                is_counted = _live(keys <= code.convert(middle, self.dtype), site)
                totals.set(totals.get() + code.convert(is_counted, self.dtype))

            self._sweep(count)
            reached = arithmetic.fold_lanes("add", code.convert(totals.get(), INT64))
            is_lower = reached > self.rank.get()
            self.low.set(code.select(is_lower, low, middle + 1))
            self.high.set(code.select(is_lower, middle, high))
            below.set(code.select(is_lower, below.get(), reached))
            up_to.set(code.select(is_lower, reached, up_to.get()))
            is_thin = (up_to.get() - below.get() - 1) * _THINNING < self.held.get()
            code.leave_if(is_thin | self.low.get().eq(self.high.get()))
        self.rank.set(self.rank.get() - below.get())

    def _keep_candidates(self) -> None:
        code, kept = self.code, self.code.variable(0)
        low, high = (code.convert(limit.get(), self.dtype) for limit in (self.low, self.high))

        def visit(keys: Register, site: VectorSite) -> None:
            assert site.block is not None
            first = self.frame.sizes.address(self.keys, site.block * self.lanes, self.dtype)
            with code.each_lane(_live((keys >= low) & (keys <= high), site)) as lane:
                key = memory.load(memory.offset(first, lane, self.dtype), self.dtype)
                memory.store(memory.offset(self.keys, kept.get(), self.dtype), key)
                kept.set(kept.get() + 1)

        self._sweep(visit)
        self.held.set(kept.get())


def _live(condition: Register, site: VectorSite) -> Register:
    condition = condition.code.spread(condition, BOOL, site.lanes)
    return condition if site.mask is None else condition & site.mask


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    code, (x, ranks), search = frame.code, node.inputs, _Search(frame, node)
    *rows, length = x.shape
    with frame.units([dims.product(rows)]) as (row,), frame.when(dims.less(0, length)):
        rank = Elements(frame)(ranks, (*indices.delinearize(row, rows), 0), VectorSite())
        rank = code.intrinsic("smin", code.intrinsic("smax", rank, 0), frame.sizes(length - 1))
        memory.write_word(frame.argument("output"), frame.sizes(row), search.find(row, rank))
    return dims.product(rows), dims.product(x.shape) * _CYCLES_PER_ELEMENT


def _accepts(node: Node, target: Target) -> bool:
    x, ranks = node.inputs
    is_short = dims.interval(x.shape[-1])[1] <= _SHORT_VECTORS * target.lanes
    are_many = dims.likely(dims.product(x.shape[:-1])) >= target.lanes
    return ranks.shape == (*x.shape[:-1], 1) and not (is_short and are_many and suits_lanes(x, x.shape[-1], target))


KERNELS = [KernelSpec(["fsl::position_of_rank"], _emit, _accepts)]
