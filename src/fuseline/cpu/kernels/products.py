"""A matrix product or a channels-last convolution, as rows that are each read in a few runs, times columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.tile import RowSplit, Tile
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, likely
from fuseline.ir.graph import Node, Value
from fuseline.passes.groups import CONVOLUTIONS
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.structs import frozen


@frozen
class Grid:
    """The sizes of a product's result."""

    batch: Shape
    rows: Shape
    columns: Dim


@frozen
class Product(Grid):
    """`result[batch, row, n]` sums `left[batch, row, tap][k] * right[batch, tap * run + k, n]` over tap and k."""

    taps: tuple[int, ...]
    run: Dim
    left: Callable[[Index, Index, Index], tuple[Index, list[Dim]]]  # A run's start, and when it is not padding.
    right: Callable[[Index, Dim, Dim], Index]
    result: Callable[[Index, Index, Dim], Index]
    matrix: Callable[[Index], Dim]  # Which of a packed right operand's matrices a batch uses.
    row_footprint: Dim  # Elements of the left operand that one more row touches.
    batch_rank: int = 0
    groups: int = 1


def split_rows(node: Node, product: Product, tile: Tile) -> RowSplit:
    is_conv = node.kind in CONVOLUTIONS
    return RowSplit.of_pixels(product.rows, tile) if is_conv else RowSplit(dims.product(product.rows), tile)


def product_of(node: Node) -> Product:
    return _conv_product(node) if node.kind in CONVOLUTIONS else _matmul_product(node)


def is_right_transposed(node: Node) -> bool:
    """Whether it is a matrix product whose right operand has the elements of each column side by side in memory."""
    return node.kind == "fsl::matmul" and indices.stride_of(node.inputs[1], -2) == 1


def _matmul_product(node: Node) -> Product:
    (a, b, *_), shape = node.inputs, node.output.shape
    # Trailing batch axes along which the right operand repeats are just more rows.
    right_batch = (1,) * (len(shape) - len(b.shape)) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(right_batch) if size != 1), default=0)

    def right_matrix(batch: Index) -> Index:
        return indices.broadcast_index((*batch, *[0] * (len(right_batch) - split)), b.shape[:-2])

    return Product(
        batch=shape[:split],
        rows=shape[split:-1],
        columns=shape[-1],
        taps=(),
        run=a.shape[-1],
        left=lambda batch, row, tap: (indices.broadcast_index((*batch, *row, 0), a.shape), []),
        right=lambda batch, k, column: (*right_matrix(batch), k, column),
        result=lambda batch, row, column: (*batch, *row, column),
        matrix=lambda batch: indices.linearize(right_matrix(batch), b.shape[:-2]),
        row_footprint=a.shape[-1],
        batch_rank=len(b.shape) - 2,
    )


def tap_source(node: Node, pixel: Index, tap: Index) -> tuple[Index, list[Dim]]:
    """The input position that a convolution's `tap` reads for an output `pixel`, and when that is not padding."""
    axes = [axis_source(node, axis, *at) for axis, at in enumerate(zip(pixel, tap, strict=True))]
    return tuple(position for position, _ in axes), [condition for _, inside in axes for condition in inside]


def axis_source(node: Node, axis: int, pixel: Dim, tap: Dim, shift: int = 0) -> tuple[Dim, list[Dim]]:
    """`tap_source` for one axis."""
    before, after, stride, dilation = (node.attrs[name][axis] for name in ("before", "after", "strides", "dilations"))
    position = pixel * stride + (tap * dilation + shift - before)
    inside = [dims.at_most(0, position)] if before != 0 else []
    inside += [dims.less(position, node.inputs[0].shape[1 + axis])] if after != 0 else []
    return position, [condition for condition in inside if condition != 1]


def row_or_zeros(
    frame: Frame, x: Value, index: Index, inside: Sequence[Dim], length: Dim, padding: Register | None = None
) -> Register:
    """The address of the element of `x` at `index` if the conditions `inside` hold, and else of `length` zeros.

    `padding` takes the place of the zeros.
    """
    source, offset = indices.locate(x, index)
    pointer = frame.sizes.address(frame.pointer(source), offset, x.dtype)
    mask = frame.mask(VectorSite().guarded(*dict.fromkeys(inside)), 1)
    if mask is None:
        return pointer
    return frame.code.select(
        mask, pointer, memory.zeros(frame.code, likely(length) * x.dtype.itemsize) if padding is None else padding
    )


def zero_point(frame: Frame, node: Node) -> Register:
    return Elements(frame)(node.inputs[2], (), VectorSite())


def run_of(frame: Frame, byte: Register, count: int) -> Register:
    """The address of at least `count` copies of `byte`."""
    if byte.literal == 0:
        return memory.zeros(frame.code, count)
    run, lanes = frame.scratch(count, byte.dtype), frame.target.vector_bytes
    with frame.code.loop(0, count, lanes) as at:
        memory.store(memory.offset(run, at), frame.code.spread(byte, byte.dtype, lanes))
    return run


def _conv_product(node: Node) -> Product:
    (x, weight, *_), attrs, groups = node.inputs, node.attrs, node.attrs["groups"]
    *kernel, depth, channels = map(dims.nominal, weight.shape)
    # Without padding between them, the taps of one kernel row are one contiguous run.
    unbroken = attrs["before"][-1] == attrs["after"][-1] == 0 and attrs["dilations"][-1] == groups == 1
    joined = kernel[-1] if unbroken and indices.stride_of(x, -2) == depth else 1

    def left(batch: Index, row: Index, tap: Index) -> tuple[Index, list[Dim]]:
        position, inside = tap_source(node, row[1:], tap)
        return (row[0], *position, batch[0] * depth), inside

    return Product(
        batch=(groups,),
        rows=node.output.shape[:-1],
        columns=channels // groups,
        taps=(*kernel[:-1], kernel[-1] // joined),
        run=depth * joined,
        left=left,
        right=lambda batch, k, n: (*indices.delinearize(k, (*kernel, depth)), batch[0] * (channels // groups) + n),
        result=lambda batch, row, column: (*row, batch[0] * (channels // groups) + column),
        matrix=lambda batch: batch[0],
        row_footprint=depth * math.prod(map(min, kernel, attrs["strides"])),
        groups=groups,
    )
