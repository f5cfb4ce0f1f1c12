"""Finds where a trace builds a cache's next value from its last, and has it write to the cache's own memory instead."""

from __future__ import annotations

from typing import NamedTuple

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Shape, Symbol
from fuseline.ir.graph import Node
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64
from fuseline.ops.composites.attention import write_cache
from fuseline.prims import indices
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor


class _Growth(NamedTuple):
    """A node that gives a cache with more positions. `part` is that cache's index, if several are stacked in one."""

    node: Node
    part: tuple[int, ...]

    @property
    def axis(self) -> int:
        return len(self.part) + int(self.node.attrs.get("axis", 2))


def corner(buffer: Tensor, shape: Shape) -> Tensor:
    return t.strided_slice(buffer, {axis: (0, 1, size) for axis, size in enumerate(shape)})


def is_unchanged(present: Tensor, past: Tensor) -> bool:
    return _as_stored(present, past).value is past.value


def grow_in_place(present: Tensor, past: Tensor, buffer: Tensor) -> bool:
    """Tells whether `present` is `past` with more positions, and so now lies beside it in a corner of `buffer`."""
    root, trace = _as_stored(present, past).value.node, t.current()
    growths = [_Growth(root, ())] if root else []
    if root and not _extends(growths[0], past) and root.kind == "fsl::concat" and root.attrs["axis"] == 0:
        parts = (_unstacked(Tensor(part), past) for part in root.inputs)
        growths = [_Growth(node or root, (number,)) for number, node in enumerate(parts)]
    if len({each.axis for each in growths}) != 1 or not all(_extends(each, past) for each in growths):
        return False
    last = next(node for node in reversed(trace.graph.nodes) if any(node is each.node for each in growths))
    users = (use.node.ancestor_in(trace.graph) for each in growths for use in each.node.output.uses)
    if len({each.node for each in growths}) < len(growths) or not all(user and last.is_before(user) for user in users):
        return False
    axis, pairs = growths[0].axis, enumerate(zip(buffer.shape, present.shape, strict=True))
    if dims.hint(present.shape[axis]) is None or not all(t.holds(dims.equal(*p)) for n, p in pairs if n != axis):
        return False
    with trace.at(last.next, last.origin):
        updated = corner(buffer, replace_axes(present.shape, {axis: buffer.shape[axis]}))
        for growth in growths:
            updated = _written(updated, growth, past.shape[axis])
        for node, part in growths:
            grown = t.cast(corner(updated, present.shape)[part], node.output.dtype)
            node.output.replace_uses(t.assume_shape(grown, node.output.shape).value)
    t.write_back(buffer, updated, present.shape)
    return True


def patch_in_place(present: Tensor, past: Tensor, buffer: Tensor, least_bytes: int) -> Tensor | None:
    """If `present` is a large `past` with a scatter into it, has `buffer` hold it, and gives the positions written.

    Those are a row of indices for each leading axis. The write-back asks for no room, which tells it from a growth.
    """
    node = _as_stored(present, past).value.node
    if node is None or node.kind != "fsl::scatter" or node.attrs["axis"] != 0:
        return None
    base, updates, *picks = map(Tensor, node.inputs)
    if base.dtype != past.dtype and node.attrs["combine"] != "replace":  # It would be rounded twice.
        return None
    if not is_unchanged(base, past) or not t.holds(dims.at_most(least_bytes, past.size * past.dtype.itemsize)):
        return None
    if not all(map(t.holds, map(dims.equal, buffer.shape, past.shape))):
        return None
    with t.current().at(node.next, node.origin):  # Again, in the dtype that is stored.
        updated = t.scatter(past, picks, t.cast(updates, past.dtype), combine=node.attrs["combine"])
        node.output.replace_uses(t.assume_shape(t.cast(updated, base.dtype), base.shape).value)
    t.write_back(buffer, updated, (0,) * buffer.rank)
    shape = t.broadcast_shapes(*(pick.shape for pick in picks))
    return t.stack([t.reshape(t.broadcast_to(t.cast(pick, INT64), shape), [dims.product(shape)]) for pick in picks])


def _written(cache: Tensor, growth: _Growth, length: dims.Dim) -> Tensor:
    _, *added = map(Tensor, growth.node.inputs)
    if growth.node.kind == "fsl::extend_cache":
        return write_cache(cache, t.cast(added[0], cache.dtype), added[1])
    for new in added:
        patch = t.cast(t.reshape(new, (1,) * len(growth.part) + new.shape), cache.dtype)
        starts = replace_axes((*growth.part, *[0] * new.rank), {growth.axis: length})
        cache, length = t.update_slice(cache, patch, starts, [1] * patch.rank), length + patch.shape[growth.axis]
    return cache


def _as_stored(x: Tensor, past: Tensor) -> Tensor:
    """What `x` merely restates: with its sizes written otherwise, or in float32 for a `past` of half precision."""
    while x.value is not past.value and (node := x.value.node) is not None and len(node.inputs) == 1:
        source = Tensor(node.inputs[0])
        is_cast = node.kind == "fsl::cast" and {x.dtype, source.dtype} == {past.dtype, FLOAT32}
        if not (is_cast and past.dtype in (FLOAT16, BFLOAT16)) and not _is_whole_slice(node):
            break
        x = source
    return x


def _is_whole_slice(node: Node) -> bool:
    if node.kind != "fsl::slice" or set(node.attrs["starts"]) != {0} or set(node.attrs["steps"]) != {1}:
        return False
    conditions = map(dims.equal, node.inputs[0].shape, node.output.shape)
    return all(condition == 1 or condition in t.current().guards for condition in conditions)


def _unstacked(part: Tensor, past: Tensor) -> Node | None:
    node = _as_stored(part, past).value.node
    is_unsqueeze = node is not None and node.kind == "fsl::reshape" and node.output.shape == (1, *node.inputs[0].shape)
    return _as_stored(Tensor(node.inputs[0]), past).value.node if node and is_unsqueeze else None


def _extends(growth: _Growth, past: Tensor) -> bool:
    """Whether the node's first operand is, element for element, `past` or its part of `past`."""
    node, part = growth
    if node.kind not in ("fsl::concat", *["fsl::extend_cache"] * (not part)) or node.block is not t.current().graph:
        return False
    first = _as_stored(Tensor(node.inputs[0]), past)
    if first.rank + len(part) != past.rank or first.shape != past.shape[len(part) :]:
        return False
    index = tuple(Symbol(f"axis.{axis}", below=size) for axis, size in enumerate(first.shape))
    return indices.locate(first.value, index) == indices.locate(past.value, (*part, *index))
