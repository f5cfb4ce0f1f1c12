"""A few rows times a matrix that is not a weight. The matrix is read where it lies: packing it would cost more."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen.elements import Elements, least_turns_for, vector_width
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import precise_sum
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.products import is_right_transposed, product_of
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, DType
from fuseline.prims import indices
from fuseline.prims.indices import Index

_UNIT_VECTORS = 8
_ROWS_AHEAD = 8  # The CPU's own prefetcher does not follow a strip down a matrix.
_DEEP = 4  # Vectors. Adding up a dot product's lanes would outweigh a shorter one.


def has_few_rows(frame: Frame, node: Node, rows: Dim) -> Dim:
    """The condition for this kernel. A transposed matrix costs more to pack, so it is read in place for more rows."""
    is_deep = dims.likely(node.inputs[0].shape[-1]) >= _DEEP * frame.target.lanes
    return dims.at_most(rows, 8 if is_right_transposed(node) and is_deep else 2)


def multiply_few_rows(frame: Frame, node: Node) -> Dim:
    """Gives the number of units of work. Each is a few vectors of the result's columns, for every row."""
    code, product, lanes, (left, right) = frame.code, product_of(node), frame.target.lanes, node.inputs
    is_transposed = is_right_transposed(node)
    width = lanes if is_transposed else vector_width(product.columns, lanes, _UNIT_VECTORS, least_turns_for(frame, 1))
    vectors = _UNIT_VECTORS * lanes // width
    grid = *product.batch, dims.ceil_divide(product.columns, vectors * width)

    def of_left(batch: Index, row: Index, k: Dim, site: VectorSite) -> Register:
        return Elements(frame)(left, (*product.left(batch, row, ())[0][:-1], k), site)

    def by_columns(batch: Index, row: Index, column: Dim, site: VectorSite) -> Register:
        assert site.block is not None
        columns = [frame.named(dims.minimum(site.block * lanes + n, product.columns - 1)) for n in range(lanes)]
        return dot_each(
            frame,
            product.run,
            lambda k, at: of_left(batch, row, k, at),
            lambda lane, k, at: Elements(frame)(right, product.right(batch, k, columns[lane]), at),
        )

    def prefetch(batch: Index, k: Dim, site: VectorSite) -> None:
        assert site.block is not None
        if right.node is None:
            place = indices.linearize(product.right(batch, k, site.block * width), right.shape)
            start = frame.sizes.address(frame.pointer(right), place, right.dtype)
            frame.prefetch(start, width * right.dtype.itemsize, level=2)

    def by_rows(batch: Index, row: Index, column: Dim, site: VectorSite) -> Register:
        def add_up(dtype: DType) -> Register:
            total = code.variable(0, dtype, site.lanes)
            with frame.loop(product.run) as k:
                prefetch(batch, k + _ROWS_AHEAD, site)
                factors = (
                    of_left(batch, row, k, VectorSite()),
                    Elements(frame)(right, product.right(batch, k, column), site),
                )
                total.set(code.fma(code.convert(factors[0], dtype), code.convert(factors[1], dtype), total.get()))
            return total.get()

        return precise_sum(frame, product.run, FLOAT32, site.lanes, add_up)

    with frame.units(grid) as (*batch, part):

        def finish(column: Dim, site: VectorSite) -> None:
            with frame.nest(product.rows) as row:
                result = (by_columns if is_transposed else by_rows)(tuple(batch), row, column, site)
                epilogue.finish(frame, node, product.result(tuple(batch), row, column), site, result)

        frame.vectors(product.columns, width, finish, (part * vectors, vectors))
    return dims.product(grid)


def dot_each(
    frame: Frame,
    depth: Dim,
    left: Callable[[Dim, VectorSite], Register],
    right: Callable[[int, Dim, VectorSite], Register],
) -> Register:
    """A vector that has, in each lane, the sum over k of `left(k) * right(lane, k)`. Both are contiguous along k."""
    code, lanes = frame.code, frame.target.lanes

    def add_up(dtype: DType) -> Register:
        totals = [code.variable(0, dtype, lanes) for _ in range(lanes)]

        def accumulate(k: Dim, site: VectorSite) -> None:
            factor = code.convert(left(k, site), dtype)
            for lane, total in enumerate(totals):
                summed = code.fma(factor, code.convert(right(lane, k, site), dtype), total.get())
                total.set(summed if site.mask is None else code.select(site.mask, summed, total.get()))

        frame.vectors(depth, lanes, accumulate)
        return _sum_each([total.get() for total in totals])

    return precise_sum(frame, depth, FLOAT32, lanes, add_up)


def _sum_each(vectors: list[Register]) -> Register:
    """A vector with the sum of each one's lanes. Two rounds stay within 128 bits, where shuffles are cheap."""
    code, lanes = vectors[0].code, len(vectors)
    while len(vectors) > 1:
        if len(vectors) > lanes // 4:
            evens = [start + pick for start in range(0, lanes, 4) for pick in (0, 2, lanes, lanes + 2)]
            odds = [pick + 1 for pick in evens]
        else:
            evens = [start + pick for start in range(0, 2 * lanes, 8) for pick in range(4)]
            odds = [pick + 4 for pick in evens]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.shuffle(a, b, evens) + code.shuffle(a, b, odds) for a, b in pairs]
    return vectors[0]
