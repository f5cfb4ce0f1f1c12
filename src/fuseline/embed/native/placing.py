"""Laying out a stored weight as one level's kernels read it, which is why a library stores it once for all levels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.ir.types import INT8, INT16, INT32, INT64, UINT32
from fuseline.target import LINE
from fuseline.weights.winograd import WEIGHT_MATRIX


class Placement(NamedTuple):
    """Matrices (batch, depth, groups, columns) become panels (batch, groups, panel, depth / together, width, together).

    Each panel takes `panel_bytes`, and its elements start `skip` bytes in. With `is_transformed`, a matrix is the nine
    taps of a filter in int8, and a panel its sixteen points of Winograd's in int16. Last, each of the patches, a place
    and a value, sets one 32-bit word. `source`, `patches` and `target` are offsets in bytes.
    """

    item_bytes: int
    batch: int
    depth: int
    groups: int
    columns: int
    width: int
    together: int
    panel_bytes: int
    skip: int = 0
    is_transformed: int = 0
    source: int = 0
    target: int = 0
    patches: int = 0
    patch_count: int = 0


def define_place(module: Module) -> None:
    """`place(placement, stored, placed)`. What is at `placed` starts as zeros."""
    code = Code(module, [POINTER] * 3)
    record, stored, placed = code.parameters
    at = {name: memory.read_word(record, field) for field, name in enumerate(Placement._fields)}
    source, target = memory.offset(stored, at["source"]), memory.offset(placed, at["target"])
    item, columns, width, together = at["item_bytes"], at["columns"], at["width"], at["together"]
    panels, placed_item = (columns + width - 1) / width, item << at["is_transformed"]
    with code.loop(0, at["batch"]) as batch, code.loop(0, at["depth"]) as k, code.loop(0, at["groups"]) as group:
        row = ((batch * at["depth"] + k) * at["groups"] + group) * columns
        within = ((k - k % together) * width + k % together) * placed_item + at["skip"]
        with code.loop(0, panels) as panel:
            first = memory.offset(source, (row + panel * width) * item)
            to = memory.offset(target, ((batch * at["groups"] + group) * panels + panel) * at["panel_bytes"] + within)
            _place_row(at, to, first, code.intrinsic("smin", width, columns - panel * width))
    patches = memory.offset(stored, at["patches"])
    with code.loop(0, 2 * at["patch_count"], 2) as patch:
        place, value = (memory.load(memory.offset(patches, patch + n, UINT32), UINT32) for n in range(2))
        memory.store(memory.offset(target, code.convert(place, INT64), UINT32), value)
    code.define("place")


def _place_row(at: dict[str, Register], to: Register, first: Register, count: Register) -> None:
    code, item, together = to.code, at["item_bytes"], at["together"]
    is_run, is_transformed = together.eq(1) & (count * item >= LINE), at["is_transformed"].ne(0)
    with code.when(is_run):
        code.call("copy", None, to, first, count * item)
    for dtype in INT8, INT16, INT32, INT64:
        with code.when(~is_run & ~is_transformed & item.eq(dtype.itemsize)), code.loop(0, count) as column:
            element = memory.load(memory.offset(first, column, dtype), dtype)
            memory.store(memory.offset(to, column * together, dtype), element)
    with code.when(is_transformed), code.loop(0, count) as column:
        taps = [memory.load(memory.offset(first, at["depth"] * at["columns"] * n + column), INT8) for n in range(9)]
        for point, factors in enumerate((4 * np.kron(WEIGHT_MATRIX, WEIGHT_MATRIX)).astype(int).tolist()):
            terms = [code.convert(tap, INT16) * factor for tap, factor in zip(taps, factors, strict=True) if factor]
            place = at["depth"] * at["width"] * point + column * together
            memory.store(memory.offset(to, place, INT16), sum(terms[1:], terms[0]))
