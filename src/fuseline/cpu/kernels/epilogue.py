"""Finishing a contraction's results while they are still at hand: bias, activation, residual, and the store."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.tile import Tile
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node, Value
from fuseline.prims import indices
from fuseline.prims.indices import Index


def finish(frame: Frame, anchor: Node, index: Index, site: VectorSite, result: Register) -> None:
    """Compute and store the group's element that follows from `result`, the element of `anchor` at `index`.

    No `result` makes it fail, and it never reads the output, so a kernel may store junk and then store over that.
    """
    value, root = anchor.output, frame.graph.outputs[0]
    while value is not root:  # Fusion has seen to it that every path to the root moves elements alike.
        user = value.uses[0].node
        if user.kind == "fsl::transpose":
            index = tuple(index[axis] for axis in user.attrs["axes"])
        else:
            index = indices.reindex(index, value.shape, user.output.shape)
        value = user.output
    elements = Elements(frame)
    elements.given[anchor.output] = result
    frame.write(
        frame.argument("output"), indices.linearize(index, root.shape), elements(root, index, site), root.dtype, site
    )


def prefetch(frame: Frame, anchor: Node, index: Index, count: int) -> None:
    """Ask for what `finish` will read and write for `count` neighbouring elements of `anchor`, from `index` on."""
    if (residuals := _residuals(frame.graph, anchor)) is None:
        return
    streams = [(frame.argument("output"), frame.graph.outputs[0]), *((frame.pointer(x), x) for x in residuals)]
    for pointer, value in streams:
        first = frame.sizes.address(pointer, indices.linearize(index, anchor.output.shape), value.dtype)
        frame.prefetch(first, count * value.dtype.itemsize, level=2)


def _residuals(graph: Graph, anchor: Node) -> list[Value] | None:
    """The epilogue's operands that have an element for each of `anchor`'s. None if it puts those in another order."""
    after, found, size = {anchor.output}, list[Value](), dims.product(anchor.output.shape)
    for node in graph.nodes:
        if not after.isdisjoint(node.inputs):
            if node.kind == "fsl::transpose":
                return None
            after.add(node.output)
            found += [x for x in node.inputs if x.node is None and dims.product(x.shape) == size]
    return found


def over_panel(
    frame: Frame, tile: Tile, panel: Dim, columns: Dim, height: Dim, body: Callable[[Dim, Dim, Dim, VectorSite], None]
) -> None:
    """Run `body(row, place in the panel, column, site)` over `height` rows of the columns that a panel has."""
    sizes = frame.sizes
    first, is_whole = panel * tile.vectors, 1 if columns % tile.width == 0 else dims.less(panel, columns // tile.width)
    if is_whole != 0:
        with frame.when(is_whole):
            sites = [frame.site(sizes(first + vector), tile.lanes, columns) for vector in range(tile.vectors)]
            with frame.loop(height) as row:
                for vector, (column, site) in enumerate(sites):
                    body(row, vector * tile.lanes, column, site)
    if is_whole != 1:
        left = dims.ceil_divide(columns % tile.width, tile.lanes)
        with frame.when(1 - is_whole, likelihood=0), frame.loop(left) as place:
            column, site = frame.site(sizes(first + place), tile.lanes, columns, partial=columns % tile.lanes != 0)
            with frame.loop(height) as row:
                body(row, place * tile.lanes, column, site)
