"""What a group of loops computes: for each kind of result, the spaces to loop over and the work at each index."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fuseline.codegen import arithmetic, memory, transposing
from fuseline.codegen.elements import LEAST_TURNS, Elements
from fuseline.codegen.frame import VectorSite
from fuseline.codegen.halves import register_dtype
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import precise_sum
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, Symbol, likely
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.passes.groups import row_reduction_start
from fuseline.prims import indices
from fuseline.prims.define import Axes, replace_axes
from fuseline.prims.indices import Index
from fuseline.prims.reductions import identity_of
from fuseline.structs import frozen

LONG_SHARE = 4096  # Elements in a unit of plain elementwise work.
_SHORT_SHARE = 64  # In one of reductions.
_ROWS_AHEAD = 16
_LONG_SCAN = 8

Body = Callable[[Elements, Index, VectorSite], None]


@frozen
class Nest:
    """`body` runs once for every index of `shape`."""

    shape: Shape
    body: Body
    whole_from: int | None = None  # A unit takes all of the axes from this one on, as it reduces over them first.
    scalar_axes: Axes = ()  # Not vectorised: lanes could write the same element, or would loop differently.
    share: int = LONG_SHARE  # Elements of a long row that make one unit of work.
    chains: int = 2  # How many vectors to work on at once, to hide latency.
    least_turns: int = LEAST_TURNS  # For `vector_width`. A body that is a loop itself gains sooner from wide vectors.
    may_transpose: bool = False  # The body only stores the group's result, which transposes or repeats elements.
    is_serial: bool = False  # Updates to one element must apply in order, so it is a single unit.
    is_copy: bool = False  # The body copies an operand from memory, so its shape alone decides the best loop order.


def _store(elements: Elements, source: Value, index: Index, site: VectorSite, place: Index | None = None) -> None:
    frame = elements.frame
    offset = indices.linearize(index if place is None else place, frame.graph.outputs[0].shape)
    frame.write(frame.argument("output"), offset, elements(source, index, site), source.dtype, site)


def _plain(root: Node) -> Iterator[Nest]:
    assert root.block is not None
    shape = root.output.shape
    rows = [start for node in root.block.nodes if (start := row_reduction_start(node, shape)) is not None]
    accumulates = not rows and any(node.kind == "fsl::reduce" for node in root.block.nodes)

    def body(elements: Elements, index: Index, site: VectorSite) -> None:
        _store(elements, root.output, index, site)

    if accumulates:
        yield Nest(shape, body, chains=4, share=_SHORT_SHARE, least_turns=4)
        return
    interleaves = any(node.kind in ("fsl::transpose", "fsl::broadcast") for node in root.block.nodes)
    yield Nest(shape, body, min(rows, default=None), may_transpose=interleaves and not rows)


def _is_reduced(value: Value) -> bool:
    node = next(reversed(indices.views_above(value)), None)
    producer = (value if node is None else node.inputs[0]).node
    return producer is not None and producer.kind == "fsl::reduce"


def _placed(source: Value, starts: Shape, steps: Shape) -> Nest:
    def body(elements: Elements, index: Index, site: VectorSite) -> None:
        _store(elements, source, index, site, indices.strided_index(index, starts, steps))

    if _is_reduced(source):
        return Nest(source.shape, body, share=_SHORT_SHARE)
    return Nest(source.shape, body, is_copy=source.node is None)


def _paired(root: Node) -> Nest:
    """Two operands that alternate in the result, as the parts of complex numbers do."""

    def body(elements: Elements, index: Index, site: VectorSite) -> None:
        frame, dtype = elements.frame, root.output.dtype
        parts = [frame.code.spread(elements(part, index, site), dtype, site.lanes) for part in root.inputs]
        offset = indices.linearize(index, root.output.shape)
        if site.lane is not None and dims.coefficient(site.expand(offset), site.lane) == 2:
            first = site.expand(offset) - 2 * site.lane
            if not frame.sizes.is_vector(first):
                transposing.store_interleaved(
                    frame.sizes.address(frame.argument("output"), first, dtype), parts, site.mask
                )
                return
        for place, part in enumerate(parts):
            frame.write(frame.argument("output"), offset + place, part, dtype, site)

    return Nest(root.inputs[0].shape, body)


def _concat(root: Node) -> Iterator[Nest]:
    axis, rank = root.attrs["axis"], len(root.output.shape)
    if root.output.dtype in (FLOAT32, FLOAT64) and [part.shape[axis:] for part in root.inputs] == [(1,), (1,)]:
        yield _paired(root)
        return
    start: Dim = 0
    for part in root.inputs:
        yield _placed(part, replace_axes((0,) * rank, {axis: start}), (1,) * rank)
        start += part.shape[axis]


def _update(root: Node) -> Iterator[Nest]:
    """The output already holds the first operand, here and for a scatter."""
    yield _placed(root.inputs[1], root.attrs["starts"], root.attrs["steps"])


def _scatter(root: Node) -> Iterator[Nest]:
    (x, updates, *keys), axis, combine = root.inputs, root.attrs["axis"], root.attrs["combine"]

    def body(elements: Elements, index: Index, site: VectorSite) -> None:
        frame = elements.frame
        place, inside = elements.picked(x.shape, keys, axis, index, site)
        output, offset = frame.argument("output"), indices.linearize(place, x.shape)
        new = elements(updates, index, site)
        with frame.when(dims.product(inside.guards)), frame.before_any_fault():
            if combine != "replace":
                new = arithmetic.apply(combine, [frame.read(output, offset, x.dtype, site, constant=False), new])
            frame.write(output, offset, new, x.dtype, site)

    picked_rank = len(updates.shape) - len(x.shape) + len(keys)
    apart = axis + _counts_rows(keys[0], updates.shape[axis : axis + picked_rank])
    whole_from = apart if dims.product(updates.shape[:apart]) != 1 else None
    yield Nest(updates.shape, body, whole_from, tuple(range(axis, axis + picked_rank)), is_serial=whole_from is None)


def _counts_rows(key: Value, picked: Shape) -> bool:
    """Whether an index is just the position along the first axis, so that no two rows of updates can meet."""
    index = tuple(Symbol(f"axis.{place}", below=size) for place, size in enumerate(picked))
    source, position = indices.locate(key, indices.broadcast_index(index, key.shape))
    return bool(index) and source.node is not None and source.node.kind == "fsl::iota" and position == index[0]


def _scan(root: Node) -> Iterator[Nest]:
    (x,), axis, combine = root.inputs, root.attrs["axis"], root.attrs["combine"]
    held = register_dtype(x.dtype)
    dtype = FLOAT64 if held == FLOAT32 else held
    # Across lanes the terms are combined in another order, whose rounding could make a float64 total step backwards.
    may_reorder = combine in ("max", "min") or (combine == "add" and held != FLOAT64)
    is_row = may_reorder and dims.product(x.shape[axis + 1 :]) == 1 and likely(x.shape[axis]) >= _LONG_SCAN

    def down_columns(elements: Elements, index: Index, site: VectorSite) -> None:
        frame, code = elements.frame, elements.code
        total = code.variable(identity_of(combine, dtype), dtype, site.lanes)
        with frame.loop(x.shape[axis]) as position:
            at = replace_axes(index, {axis: position})
            total.set(arithmetic.apply(combine, [total.get(), code.convert(elements(x, at, site), dtype)]))
            offset = indices.linearize(at, x.shape)
            frame.write(frame.argument("output"), offset, code.convert(total.get(), held), x.dtype, site)

    def along_row(elements: Elements, index: Index, site: VectorSite) -> None:
        frame, code, wide = elements.frame, elements.code, dtype if combine == "add" else held
        lanes = frame.target.vector_bytes // max(wide.itemsize, FLOAT32.itemsize)
        carry = code.variable(identity_of(combine, wide), wide, lanes)

        def visit(position: Dim, part: VectorSite) -> None:
            at = replace_axes(index, {axis: position})
            own = arithmetic.scan_lanes(combine, code.spread(code.convert(elements(x, at, part), wide), wide, lanes))
            totals = code.convert(arithmetic.apply(combine, [carry.get(), own]), held)
            frame.write(frame.argument("output"), indices.linearize(at, x.shape), totals, x.dtype, part)
            carry.set(arithmetic.apply(combine, [carry.get(), code.shuffle(own, own, [lanes - 1] * lanes)]))

        frame.vectors(x.shape[axis], lanes, visit)

    # Lanes across earlier axes would each load and store alone, often in the same set of the cache.
    shape, body = replace_axes(x.shape, {axis: 1}), along_row if is_row else down_columns
    yield Nest(shape, body, scalar_axes=tuple(range(axis)), share=128, chains=4)


def _prefetch_gathered(elements: Elements, rows: Value, row: Dim, site: VectorSite) -> None:
    """If `rows` are picked from a table in memory, ask for the part of a later one that `site` covers."""
    frame, gather = elements.frame, rows.node
    if gather is None or gather.kind != "fsl::gather" or gather.attrs["axis"] or len(gather.inputs) != 2:
        return
    table, keys = gather.inputs
    if table.node is None and len(table.shape) == 2 and len(keys.shape) == 1 and site.block is not None:
        place = elements(keys, (row,), VectorSite()) * frame.sizes(table.shape[1]) + frame.sizes(
            site.block * site.lanes
        )
        start = memory.offset(frame.pointer(table), place, table.dtype)
        frame.prefetch(start, site.lanes * table.dtype.itemsize, level=1)


def _segment_sum(root: Node) -> Iterator[Nest]:
    (rows, starts), shape = root.inputs, root.output.shape

    def body(elements: Elements, index: Index, site: VectorSite) -> None:
        frame, code, count = elements.frame, elements.code, elements.frame.sizes(rows.shape[0])
        following = frame.named(dims.minimum(index[0] + 1, shape[0] - 1), shape[0])
        first, last = (elements(starts, (segment,), VectorSite()) for segment in (index[0], following))
        last = code.select(frame.sizes(index[0] + 1) < frame.sizes(shape[0]), last, count)
        begin, end = code.intrinsic("smax", first, 0), code.intrinsic("smin", last, count)
        trips = likely(rows.shape[0]) / max(likely(shape[0]), 1)

        def add_up(dtype: DType) -> Register:
            total = code.variable(0, dtype, site.lanes)
            with code.when(first < last), code.loop(begin, end, trips=trips) as row:
                later = frame.symbol(code.intrinsic("smin", row + _ROWS_AHEAD, count - 1), rows.shape[0])
                _prefetch_gathered(elements, rows, later, site)
                term = elements(rows, (frame.symbol(row, rows.shape[0]), *index[1:]), site)
                total.set(total.get() + code.convert(term, dtype))
            return total.get()

        terms = frame.symbol(code.intrinsic("smax", end - begin, 0), rows.shape[0] + 1)
        total = precise_sum(frame, terms, register_dtype(rows.dtype), site.lanes, add_up)
        frame.write(frame.argument("output"), indices.linearize(index, shape), total, rows.dtype, site)

    yield Nest(shape, body, scalar_axes=(0,), chains=8, least_turns=1)


_NESTS = {
    "fsl::concat": _concat,
    "fsl::update": _update,
    "fsl::scatter": _scatter,
    "fsl::scan": _scan,
    "fsl::segment_sum": _segment_sum,
}


def nests_of(root: Node) -> Iterator[Nest]:
    return _NESTS.get(root.kind, _plain)(root)
