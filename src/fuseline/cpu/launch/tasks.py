"""Loops that run side by side, each as a function on a thread of its own, so that no step waits for another thread.

They are the units of one kernel, whose arguments are each task's workspace, `TABLE`, `FAILED`, and what they are given.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.codegen.sizes import SizeRegisters
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.descriptors import INTERRUPTED
from fuseline.cpu.launch.writer import BlockWriter
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, INT64, DType
from fuseline.passes.buffers import Buffer

TASKS = 2
TABLE, FAILED, _FIRST_GIVEN = range(TASKS, TASKS + 3)
STATUS = workspace.NEXT  # A task's workspace is in no list.


class Task(BlockWriter):
    """It has two slots from `first_slot` on. `given` gets each size and arena slot that it reads, with its word."""

    def __init__(self, parent: BlockWriter, loop: Node, first_slot: int, given: dict[Expr | Buffer, int]) -> None:
        code = Code(parent.code.module, [POINTER, POINTER, POINTER, BOOL], INT64)
        super().__init__(code, parent.kernels.for_one_thread(), first_slot, first_slot + 1)
        self.plan, self.links, self.timed = parent.plan, parent.links, parent.timed
        self.messages, self.launches = parent.messages, parent.launches
        self.sizes = SizeRegisters(code, fetch=lambda size: self._fetch(size, INT64))
        self._parent, self._given, (self._words, self._is_caller) = parent, given, code.parameters[2:]
        self._arguments = memory.offset(self.workspace, self.field("arguments"), INT64)
        self.written_slots: dict[int, None] = {}
        self._loop(loop)
        code.finish(0)
        self.name = code.define(optimize=False)
        self.argument_bytes = self._argument_words * memory.WORD
        groups = (node for node in loop.blocks[0].nodes if node.subgraph is not None and 0 not in node.output.shape)
        self.step_cycles: Dim = sum((self.kernels.of(group).work for group in groups), 1)

    def field(self, key: Hashable) -> int:
        return self._parent.field(key)

    def _fetch(self, item: Expr | Buffer, dtype: DType) -> Register:
        place = self._given.setdefault(item, _FIRST_GIVEN + len(self._given))
        with self.code.outside(0):
            return memory.read_word(self._words, place, dtype, constant=True)

    def _arena_slot(self, number: int) -> Register:
        return self._fetch(Buffer("arena", number), POINTER)

    def _try_to_reserve(self, slot: int, count: Register, kept: Register | int = 0) -> Register:
        self.written_slots[slot] = None
        return super()._try_to_reserve(slot, count, kept)

    def _swap(self, first: Buffer, second: Buffer) -> None:
        self.written_slots |= dict.fromkeys(workspace.FIRST_HEAP_SLOT + x.number for x in (first, second))
        super()._swap(first, second)

    def _stop_if(self, question: str) -> None:
        """Only the thread that Python called can ask. The other learns of it through `FAILED`."""
        with self.code.when(self._is_caller):
            super()._stop_if(question)
        with self.code.when(memory.atomic_load(memory.offset(self._words, FAILED, INT64)).ne(0)):
            self.code.finish(0)


def define_tasks(module: Module, tasks: Sequence[Task]) -> str:
    """The kernel. The calling thread is the one whose scratch is null."""
    code = Code(module, [POINTER, INT64, INT64, POINTER])
    words, begin, end, scratch = code.parameters
    for place, task in enumerate(tasks):
        with code.when((begin <= place) & (end > place)):
            own, table = (memory.read_word(words, field, POINTER) for field in (place, TABLE))
            memory.write_word(own, STATUS, status := code.call(task.name, INT64, own, table, words, scratch.eq(0)))
            with code.when(status.eq(INTERRUPTED) if place else status.ne(0)):  # The first task's error comes first.
                memory.atomic_store(memory.offset(words, FAILED, INT64), 1)
    return code.define(optimize=False)
