"""The sorting kernel: a stable merge sort of (key, position) entries.

Where only a row's first few are wanted, it keeps a short list of candidates, and passes over every vector that holds
nothing better than the worst of them.
"""

from __future__ import annotations

import math

from fuseline.cpu import memory
from fuseline.cpu.builder import Code, Module
from fuseline.cpu.frame import Frame, Kernel, Site, likely
from fuseline.cpu.registers import POINTER, Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, FLOATS, INT32, INT64, UINT64

_KEY, _POSITION = range(2)
_ENTRY_WORDS = 2
_CYCLES_PER_MERGED_ENTRY = 8


def _entry(entries: Register, number: Register) -> Register:
    return memory.offset(entries, number * _ENTRY_WORDS, INT64)


def _ascending_key(x: Register) -> Register:
    """Signed integers in the order of `x`, with every NaN equal and largest, and the two zeros equal."""
    code = x.code
    if x.dtype == UINT64:
        return code.bitcast(x, INT64) ^ -(2**63)
    if x.dtype not in FLOATS:
        return code.convert(x, INT64)
    dtype = INT32 if x.dtype == FLOAT32 else INT64
    bits, largest = code.bitcast(x, dtype), 2 ** (8 * dtype.itemsize - 1) - 1
    return code.select(x.ne(x), largest, code.select(bits < 0, -(bits & largest), bits))


def _define_sort(module: Module) -> None:
    """`sort(entries, spare, count)` gives whichever of the two holds the entries in order."""
    code = Code(module, [POINTER, POINTER, INT64], POINTER)
    entries, spare, count = code.parameters
    current, other, run = code.variable(entries), code.variable(spare), code.variable(1)
    with code.forever():
        source, target, width = current.get(), other.get(), run.get()
        code.leave_if(width >= count)
        with code.loop(0, count, width * 2) as start:
            middle, end = (code.intrinsic("smin", start + width * runs, count) for runs in (1, 2))
            left, right = code.variable(start), code.variable(middle)
            with code.loop(start, end) as place:
                i, j = left.get(), right.get()
                # Arithmetic, since a branch here is mispredicted every other time. A spent run reads one entry on.
                first, second = (memory.read_word(_entry(source, at), _KEY) for at in (i, j))
                from_right = code.convert((i >= middle) | ((j < end) & (second < first)), INT64)
                taken = memory.load(_entry(source, i + ((j - i) & -from_right)), INT64, _ENTRY_WORDS)
                memory.store(_entry(target, place), taken)
                left.set(i + 1 - from_right)
                right.set(j + from_right)
        current.set(target)
        other.set(source)
        run.set(width * 2)
    code.finish(current.get())
    code.define("sort")


def sort_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    if "sort" not in module.functions:
        _define_sort(module)
    (x,), frame = node.inputs, Frame(module, graph)
    code, sizes, lanes = frame.code, frame.sizes, module.target.lanes
    rows, length, wanted = dims.product(x.shape[:-1]), x.shape[-1], node.output.shape[-1]
    room = dims.minimum(length, 2 * wanted)
    entries, spare = (frame.scratch((room + lanes + 1) * _ENTRY_WORDS, INT64) for _ in range(2))
    with frame.units([rows]) as (row,):

        def key(position: Dim, site: Site) -> Register:
            ascending = _ascending_key(frame.read(frame.pointer(x), row * length + position, x.dtype, site))
            return ~ascending if node.attrs["descending"] else ascending

        held, cutoff, is_open = code.variable(0), code.variable(0), code.variable(1)

        def keep_the_best() -> None:
            ordered = code.call("sort", POINTER, entries, spare, held.get())
            with code.loop(0, sizes(wanted)) as place:
                memory.store(_entry(entries, place), memory.load(_entry(ordered, place), INT64, _ENTRY_WORDS))
            held.set(sizes(wanted))

        def sift(position: Dim, site: Site) -> None:
            assert site.block is not None
            keys, first = key(position, site), site.block * lanes
            with code.when(code.any(keys < code.convert(cutoff.get(), keys.dtype)) | is_open.get().ne(0)):
                with frame.loop(frame.named(dims.minimum(length - first, lanes))) as lane:
                    one = code.convert(key(first + lane, Site()), INT64)
                    memory.write_word(_entry(entries, held.get()), _KEY, one)
                    memory.write_word(_entry(entries, held.get()), _POSITION, sizes(first + lane))
                    held.set(held.get() + (code.convert(one < cutoff.get(), INT64) | is_open.get()))
                with code.when(held.get() > sizes(room)):
                    keep_the_best()
                    cutoff.set(memory.read_word(_entry(entries, sizes(wanted - 1)), _KEY))
                    is_open.set(0)

        with frame.when(dims.less(0, wanted)):
            frame.vectors(length, lanes, sift)
            ordered = code.call("sort", POINTER, entries, spare, held.get())
            order = sizes.address(frame.argument("output"), row * wanted, INT64)
            with code.loop(0, sizes(wanted)) as place:
                memory.write_word(order, place, memory.read_word(_entry(ordered, place), _POSITION))
    merging = room * _CYCLES_PER_MERGED_ENTRY * math.ceil(math.log2(likely(length) + 1))
    return frame.finish(name, rows, rows * (length + merging))
