"""The sorting kernel: a stable merge sort of each row's positions."""

from __future__ import annotations

from fuseline.cpu import memory
from fuseline.cpu.builder import Module
from fuseline.cpu.frame import Frame, Kernel
from fuseline.cpu.registers import Register
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOATS, INT64

_CYCLES_PER_ELEMENT = 100


def _precedes(a: Register, b: Register) -> Register:
    return (a < b) | (b.ne(b) & a.eq(a)) if a.dtype in FLOATS else a < b


def sort_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    (x,), frame = node.inputs, Frame(module, graph)
    code, rows, length = frame.code, dims.product(x.shape[:-1]), frame.sizes(x.shape[-1])
    spare = frame.scratch(x.shape[-1], INT64)
    with frame.units([rows]) as (row,):
        keys = frame.sizes.address(frame.pointer(x), row * x.shape[-1], x.dtype)
        order = frame.sizes.address(frame.argument("output"), row * x.shape[-1], INT64)
        with code.loop(0, length) as position:
            memory.write_word(order, position, position)
        run = code.variable(1)
        with code.forever():
            width = run.get()
            code.leave_if(width >= length)
            with code.loop(0, length) as position:
                memory.write_word(spare, position, memory.read_word(order, position))
            with code.loop(0, length, width * 2) as start:
                middle, end = (code.intrinsic("smin", start + width * runs, length) for runs in (1, 2))
                left, right = code.variable(start), code.variable(middle)
                with code.loop(start, end) as position:
                    i, j = left.get(), right.get()
                    first, second = (memory.read_word(spare, code.intrinsic("smin", at, end - 1)) for at in (i, j))
                    a, b = (memory.load(memory.offset(keys, at, x.dtype), x.dtype) for at in (first, second))
                    overtakes = _precedes(a, b) if node.attrs["descending"] else _precedes(b, a)
                    from_right = (i >= middle) | ((j < end) & overtakes)
                    memory.write_word(order, position, code.select(from_right, second, first))
                    left.set(code.select(from_right, i, i + 1))
                    right.set(code.select(from_right, j + 1, j))
            run.set(width * 2)
    return frame.finish(name, rows, dims.product(x.shape) * _CYCLES_PER_ELEMENT)
