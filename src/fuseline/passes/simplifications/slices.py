"""Slices, the gathers that are slices, and concats."""

from __future__ import annotations

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.passes.rules import fsl, is_private, operands, producer, rebuild, rule
from fuseline.passes.simplifications.views import reshaped, with_rank
from fuseline.prims import indices
from fuseline.prims.elementwise import ELEMENTWISE
from fuseline.trace import Tensor

Region = tuple[Dim, Dim, Dim]  # Start, step and count.

_MOST_PIECES = 8  # Each piece gets its own copy of the nodes that it is pushed through.
_EPILOGUE_DEPTH = 6


def _regions(node: Node) -> list[Region]:
    return list(zip(node.attrs["starts"], node.attrs["steps"], node.attrs["shape"], strict=True))


def _slice_operand(x: Tensor, regions: list[Region]) -> Tensor:
    """What a slice of a broadcast result needs of its operand `x`."""
    own = regions[len(regions) - x.rank :]
    return t.strided_slice(x, {axis: region for axis, region in enumerate(own) if x.shape[axis] != 1})


@rule("fsl::slice")
def drop_whole_slice(node: Node) -> Tensor | None:
    (x,) = operands(node)
    whole = all(start == 0 and (step == 1 or count == 1) for start, step, count in _regions(node))
    return x if whole and x.shape == node.output.shape else None


@rule(lambda x, starts, steps: fsl.slice(fsl.slice(x, starts=starts, steps=steps)))
def merge_slices(x: Tensor, starts: dims.Shape, steps: dims.Shape, node: Node) -> Tensor:
    merged = {
        axis: (starts[axis] + steps[axis] * start, steps[axis] * step, count)
        for axis, (start, step, count) in enumerate(_regions(node))
    }
    return t.strided_slice(x, merged)


@rule(lambda x: fsl.slice(fsl.broadcast(x)))
def slice_before_broadcast(x: Tensor, node: Node) -> Tensor:
    return _slice_operand(x, _regions(node))


@rule(lambda whole: fsl.slice(whole), after=[kind.removeprefix("fsl::") for kind in ELEMENTWISE])
def slice_before_elementwise(whole: Tensor, node: Node) -> Tensor | None:
    """Compute only the pieces that are used. Each then fuses with its own users, and the whole is never stored."""
    source = whole.value.node
    if source is None or source.kind not in ELEMENTWISE or whole.value.use_count > _MOST_PIECES:
        return None
    users = [use.node for use in whole.value.uses]
    if any(user.kind != "fsl::slice" or user.block is not source.block for user in users):
        return None
    taken = sum(dims.product(user.output.shape) for user in users)
    if not dims.never_negative(whole.size - taken) or _is_epilogue(whole, _EPILOGUE_DEPTH):
        return None
    return rebuild(source, *(_slice_operand(x, _regions(node)) for x in operands(source)))


def _is_epilogue(x: Tensor, depth: int) -> bool:
    """Whether a contraction's kernel can compute `x` in its registers, where the whole of it costs next to nothing."""
    node = x.value.node
    if producer(x, "matmul", "conv", "byte_matmul", "byte_conv"):
        return True
    if node is None or depth == 0 or node.kind not in (*ELEMENTWISE, "fsl::reshape", "fsl::transpose"):
        return False
    return any(y.size == x.size and _is_epilogue(y, depth - 1) for y in operands(node))


@rule(lambda joined: fsl.slice(joined), after=["concat"])
def slice_of_one_part(joined: Tensor, node: Node) -> Tensor | None:
    concat = producer(joined, "concat")
    if concat is None:
        return None
    axis, regions = concat.attrs["axis"], dict(enumerate(_regions(node)))
    start, step, count = regions[axis]
    for part in operands(concat):
        if all(_is_position(end, part.shape[axis]) for end in (start, start + step * (count - 1))):
            return t.strided_slice(part, regions | {axis: (start, step, count)})
        start -= part.shape[axis]
    return None


def _is_position(position: Dim, size: Dim) -> bool:
    return dims.never_negative(position) and dims.never_negative(size - 1 - position)


@rule(lambda x, index, axis: fsl.gather(x, index, axis=axis))
def gather_of_even_steps(x: Tensor, index: Tensor, axis: int, node: Node) -> Tensor | None:
    if index.array is None or index.array.size == 0:
        return None
    positions, size = index.array.ravel(), x.shape[axis]
    if isinstance(size, int):
        positions = np.where((-size <= positions) & (positions < 0), positions + size, positions)
    first, last = int(positions[0]), int(positions[-1])
    step = int(positions[1]) - first if positions.size > 1 else 1
    origin = size if first < 0 else 0
    # An index that may be out of range stays a gather, which reports it.
    if not all(_is_position(origin + end, size) for end in (first, last)) or np.any(np.diff(positions) != step):
        return None
    return reshaped(t.strided_slice(x, {axis: (origin + first, step, positions.size)}), node.output.shape)


@rule("fsl::gather", "fsl::scatter")
def pick_whole_rows(node: Node) -> Tensor | None:
    """An index that is the same all along the last axis, beside one that only counts along it, picks whole rows."""
    first_key = 1 + (node.kind == "fsl::scatter")
    (x, *updates), (*keys, last) = operands(node)[:first_key], operands(node)[first_key:]
    length = x.shape[node.attrs["axis"] + len(keys)]
    if not keys or last.shape != (*[1] * (last.rank - 1), length) or not _counts(last):
        return None
    alike = (key for key in keys if key.rank == last.rank and key.shape[-1] in (1, length))
    rows = [row for key in alike if (row := _one_for_each_row(key)) is not None]
    return rebuild(node, x, *updates, *rows) if len(rows) == len(keys) else None


def _one_for_each_row(key: Tensor) -> Tensor | None:
    """`key` without its last axis, if it is the same all along that."""
    broadcast = producer(key, "broadcast")
    column = with_rank(operands(broadcast)[0], key.rank) if broadcast else key
    if column.shape[-1] != 1:
        if indices.stride_of(key.value, -1) != 0 or not _is_position(0, key.shape[-1]):
            return None
        column = t.strided_slice(key, {key.rank - 1: (0, 1, 1)})
    return t.emit("broadcast", reshaped(column, column.shape[:-1]), shape=key.shape[:-1])


def _counts(row: Tensor) -> bool:
    """Whether a tensor of one row holds 0, 1, 2 and so on."""
    if row.array is not None:
        return np.array_equal(row.array.ravel(), np.arange(row.array.size))
    reshape = producer(row, "reshape")
    return producer(operands(reshape)[0] if reshape else row, "iota") is not None


@rule("fsl::concat")
def flatten_concats(node: Node) -> Tensor | None:
    axis, parts = node.attrs["axis"], list[Tensor]()
    for part in operands(node):
        inner = producer(part, "concat")
        if inner and inner.attrs["axis"] == axis and inner.block is node.block and is_private(part):
            parts += operands(inner)
        elif part.shape[axis] != 0:
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    return rebuild(node, *parts) if parts and tuple(x.value for x in parts) != node.inputs else None


@rule("fsl::concat")
def join_neighbouring_slices(node: Node) -> Tensor | None:
    """A tensor that is cut up and put together again, as the parts of a complex one are."""
    axis, first = node.attrs["axis"], producer(operands(node)[0], "slice")
    if first is None or first.inputs[0].shape != node.output.shape:
        return None
    start: Dim = 0
    for part in operands(node):
        piece = producer(part, "slice")
        if piece is None or piece.inputs[0] is not first.inputs[0]:
            return None
        if any(region[:2] != (start if other == axis else 0, 1) for other, region in enumerate(_regions(piece))):
            return None
        start += part.shape[axis]
    return Tensor(first.inputs[0])


RULES = (
    drop_whole_slice,
    merge_slices,
    slice_before_broadcast,
    slice_before_elementwise,
    slice_of_one_part,
    gather_of_even_steps,
    pick_whole_rows,
    flatten_concats,
    join_neighbouring_slices,
)
