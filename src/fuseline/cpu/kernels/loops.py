"""The loop generator: one nest of loops over a group's result, for elementwise work, views, gathers and reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from fuseline.codegen import transposing
from fuseline.codegen.builder import Module
from fuseline.codegen.elements import Elements, least_turns_for, vector_width
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.nests import LONG_SHARE, Nest, nests_of
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, Symbol, likely
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import FLOAT64
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.define import Axes
from fuseline.prims.elementwise import ELEMENTWISE
from fuseline.prims.movement import VIEWS
from fuseline.structs import frozen
from fuseline.target import Target

_TINY = 64  # Over this few elements, no loop order saves the compile time that trying it costs.
_AMPLE_VECTORS = 12  # An axis this long gains too little from having the next one flattened into it.
_INSTRUCTIONS_PER_CYCLE = 2
_FRACTIONS = 1024  # The units of a kernel that has several parts.


@frozen
class LoopOrder:
    inner: Axes  # Flattened into the innermost loop.
    lanes: int
    transposed: bool = False  # The axes after `inner` are computed by blocks, which are stored transposed.


def _emit_loops(frame: Frame, root: Node) -> tuple[Dim, Dim]:
    code, module, graph = frame.code, frame.code.module, frame.graph
    nests = [nest for nest in nests_of(root) if 0 not in nest.shape]
    copies: dict[Shape, LoopOrder] = {}
    counts = []
    for place, nest in enumerate(nests):
        order = (copies.get(nest.shape) if nest.is_copy else None) or _choose(module, graph, nest)
        if nest.is_copy:
            copies[nest.shape] = order
        counts.append(count := _unit_count(nest, order))
        begin, end = (0, frame.sizes(count)) if nest.is_serial else _share(frame, count, place, len(nests))
        with code.loop(begin, end, trips=likely(count)) as unit:
            _emit(frame, nest, order, frame.symbol(unit, count))
    units = 1 if any(nest.is_serial for nest in nests) else _FRACTIONS if len(nests) > 1 else sum(counts)
    volume = max((dims.product(value.shape) for value in _iterated(graph, root)), key=likely)
    cycles_per_16 = max(round(16 * code.cost / _INSTRUCTIONS_PER_CYCLE / max(likely(volume), 1)), 1)
    return units, volume * cycles_per_16 // 16


def _share(frame: Frame, count: Dim, place: int, parts: int) -> tuple[Register, Register]:
    """The range of one part's `count` units that this call does.

    It is the same fraction of every part, so that parts which share lines of cache share a thread too. Each rounds
    at a point of its own, or parts of one unit would all go to the last thread.
    """
    if parts == 1:
        return frame.begin, frame.end
    rounding, shift = (parts - 1 - place) * _FRACTIONS // parts, _FRACTIONS.bit_length() - 1
    begin, end = ((edge * frame.sizes(count) + rounding) >> shift for edge in (frame.begin, frame.end))
    return begin, end


def _iterated(graph: Graph, root: Node) -> list[Value]:
    written = root.inputs[1] if root.kind in ("fsl::update", "fsl::scatter") else root.output
    return [written, *(node.inputs[0] for node in graph.nodes if node.kind in ("fsl::reduce", "fsl::segment_sum"))]


def _orders(nest: Nest, lanes: int) -> Iterator[LoopOrder]:
    """The likeliest first: the last axis, then more axes flattened into it, then others, then no vectors."""
    long = [axis for axis, size in enumerate(nest.shape) if size != 1 and axis >= (nest.whole_from or 0)]
    is_ample = [dims.for_one_sample(size) >= _AMPLE_VECTORS * lanes for size in nest.shape]

    def runs(end: int, most: int) -> Iterator[Axes]:
        for start in reversed(range(max(end - most, 0), end)):
            yield tuple(long[start:end])
            if is_ample[long[start]]:
                return

    # A batch that is outermost here is so in the operands too, and may well be 1.
    first = int(len(long) > 2 and _is_batch(nest.shape[long[0]]) and any(is_ample[long[1] :]))
    for inner in *runs(len(long), len(long)), *((axis,) for axis in reversed(long[first:-1])):
        if not set(inner) & set(nest.scalar_axes):
            yield LoopOrder(inner, lanes)
    for end in range(1 + first, len(long) * nest.may_transpose):
        yield from (LoopOrder(inner, lanes, transposed=True) for inner in reversed([*runs(end, min(2, end - first))]))
    yield LoopOrder(tuple(long[-1:]) if nest.share == LONG_SHARE else (), 1)  # A reduction is work enough for a unit.


def _is_batch(size: Dim) -> bool:
    return isinstance(size, Symbol) and size.is_batch


class _OutbidError(Exception):
    pass


class _Trial(Frame):
    """A frame whose code is only counted. It gives up once it is sure to lose, since the worst code is the longest."""

    def __init__(self, target: Target, graph: Graph, order: LoopOrder, most_cost: float) -> None:
        super().__init__(Module(target), graph)
        self._order, self._most_cost = order, most_cost

    @property
    def is_regular(self) -> bool:
        return self._order.lanes > 1 and not self._order.transposed and not self.irregular_accesses

    def mask(self, site: VectorSite, lanes: int) -> Register | None:
        """Every read asks for this."""
        if self.code.cost > self._most_cost and not self.is_regular:
            raise _OutbidError
        return super().mask(site, lanes)


def _try(module: Module, graph: Graph, nest: Nest, order: LoopOrder, most_cost: float = math.inf) -> _Trial:
    trial = _Trial(module.target, graph, order, most_cost)
    with suppress(_OutbidError), trial.units([_unit_count(nest, order)]) as (unit,):
        _emit(trial, nest, order, unit)
    trial.code.forget()
    return trial


def _choose(module: Module, graph: Graph, nest: Nest) -> LoopOrder:
    """Try orders by generating their code, and keep the one that would execute the fewest instructions."""
    is_plain = all(node.kind in ELEMENTWISE or node.kind == "fsl::constant" for node in graph.nodes)
    if is_plain and dims.interval(dims.product(nest.shape))[1] <= _TINY:
        return next(_orders(nest, module.target.lanes))
    costs: dict[LoopOrder, float] = {}
    for order in _orders(nest, module.target.lanes):
        extent = _extent(nest, order.inner)
        if is_plain and not costs and likely(extent) >= 4 * order.lanes > 4:  # Its accesses cannot but be regular.
            return LoopOrder(order.inner, vector_width(extent, order.lanes, nest.chains))
        # `likely` of a product need not be the product of its factors' `likely`, so costs are compared per element.
        elements = likely(_unit_count(nest, order)) * _unit_size(nest, order)
        trial = _try(module, graph, nest, order, min(costs.values(), default=math.inf) * elements)
        costs[order] = trial.code.cost / elements
        if trial.is_regular and likely(extent) >= 4 * order.lanes:
            turns = least_turns_for(trial, nest.least_turns)
            wide = LoopOrder(order.inner, vector_width(extent, order.lanes, nest.chains, turns))
            straddles = len(wide.inner) > 1 and nest.shape[wide.inner[-1]] % wide.lanes != 0 and wide != order
            return order if straddles and _try(module, graph, nest, wide).irregular_accesses else wide
    return min(costs, key=costs.__getitem__)


def _extent(nest: Nest, axes: Axes) -> Dim:
    return dims.product(nest.shape[axis] for axis in axes)


def _outer(nest: Nest, order: LoopOrder) -> Axes:
    return tuple(axis for axis in range(len(nest.shape))[: nest.whole_from] if axis not in order.inner)


def _middle(nest: Nest, order: LoopOrder) -> Axes:
    return tuple(axis for axis in range(len(nest.shape)) if axis not in order.inner + _outer(nest, order))


def _is_split(nest: Nest, order: LoopOrder) -> bool:
    """Whether the innermost loop is cut into several units."""
    if nest.whole_from is not None:
        return False
    rows, extent = _extent(nest, _outer(nest, order)), _extent(nest, order.inner)
    if not isinstance(rows, int) and dims.interval(extent)[0] > LONG_SHARE:  # As in a decoder's step, of one row.
        return True
    return dims.for_one_sample(rows) < 32 and dims.interval(extent)[1] > nest.share


def _unit_size(nest: Nest, order: LoopOrder) -> int:
    if order.transposed:
        return transposing.Matrices(nest.shape, order.inner).unit_size
    extent = likely(_extent(nest, order.inner))
    inner = min(extent, nest.share) if _is_split(nest, order) else extent
    return inner * likely(_extent(nest, _middle(nest, order)))


def _unit_count(nest: Nest, order: LoopOrder) -> Dim:
    if order.transposed:
        return transposing.Matrices(nest.shape, order.inner).units
    rows, extent = _extent(nest, _outer(nest, order)), _extent(nest, order.inner)
    if _is_split(nest, order):
        return rows * dims.ceil_divide(extent, nest.share)
    return rows * dims.minimum(extent * _extent(nest, _middle(nest, order)), 1)


def _emit(frame: Frame, nest: Nest, order: LoopOrder, unit: Dim) -> None:
    if order.transposed:
        transposing.Matrices(nest.shape, order.inner).emit(frame, unit)
        return
    extent, share, row = _extent(nest, order.inner), None, unit
    if _is_split(nest, order):
        # Units go in the result's order, so that neighbours in memory stay with one thread.
        later = _extent(nest, tuple(axis for axis in _outer(nest, order) if axis > max(order.inner)))
        earlier = _extent(nest, tuple(axis for axis in _outer(nest, order) if axis < max(order.inner)))
        before, part, after = indices.delinearize(unit, (earlier, dims.ceil_divide(extent, nest.share), later))
        row = before * later + after
        share = part * (nest.share // order.lanes), nest.share // order.lanes
    positions: dict[int, Dim] = {}

    def place(axes: Axes, flat: Dim) -> None:
        positions.update(zip(axes, indices.delinearize(flat, [nest.shape[axis] for axis in axes]), strict=True))

    def visit(elements: Elements, position: Dim, site: VectorSite) -> None:
        place(order.inner, position)
        nest.body(elements, tuple(positions[axis] for axis in range(len(nest.shape))), site)

    place(_outer(nest, order), row)
    with frame.loop(_extent(nest, _middle(nest, order))) as middle:
        place(_middle(nest, order), middle)
        frame.vectors(extent, order.lanes, partial(visit, Elements(frame)), share)


def _is_exact_gelu(node: Node, target: Target) -> bool:
    return not node.attrs["approximate"] and node.output.dtype != FLOAT64


_loops = partial(KernelSpec, emit=_emit_loops, absorbs=Absorbs.PRODUCERS)
KERNELS = [
    _loops(ELEMENTWISE | VIEWS | {"fsl::iota", "fsl::dims", "fsl::gather", "fsl::pad", "fsl::reduce"}, is_inlined=True),
    _loops(["fsl::quantize", "fsl::special"], is_inlined=True),
    _loops(["fsl::gelu"], accepts=_is_exact_gelu, is_inlined=True),
    _loops(["fsl::concat", "fsl::scan", "fsl::segment_sum"]),
    _loops(["fsl::update", "fsl::scatter"], in_memory=[0], is_in_place=True),
]
