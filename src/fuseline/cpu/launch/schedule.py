"""The function that runs a fused graph.

`run(workspace, links)` gives 0, or a status that indexes `Schedule.messages`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.codegen.sizes import TOO_MANY_BYTES, SizeRegisters
from fuseline.cpu.kernel_cache import KernelCache
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.descriptors import INTERRUPTED
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import KeyStream, Service
from fuseline.cpu.launch.tasks import FAILED, STATUS, TABLE, TASKS, Task, define_tasks
from fuseline.cpu.launch.writer import BlockWriter, stream_of
from fuseline.cpu.threads import PARALLEL_FROM_CYCLES, THREADS
from fuseline.ir import dims
from fuseline.ir.dims import Expr, Symbol
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import INT64
from fuseline.passes.backend import KernelSet
from fuseline.passes.buffers import Buffer, MemoryPlan
from fuseline.passes.groups import BESIDE
from fuseline.target import LINE

_MOST_TASK_STEP = 3 * PARALLEL_FROM_CYCLES  # More threads than tasks do better by sharing each kernel of a longer step.


class Schedule(BlockWriter):
    def __init__(
        self, module: Module, kernels: KernelSet, plan: MemoryPlan, links: Links, threads: int, timed: bool
    ) -> None:
        code = Code(module, [POINTER, POINTER], INT64)
        super().__init__(code, KernelCache(module, kernels, threads), workspace.SCRATCH_SLOT, workspace.SHARED_SLOT)
        self.plan, self.links, self.timed, self.sizes = plan, links, timed, SizeRegisters(code)
        self.messages = ["", "cannot allocate {} bytes of memory: a tensor is too large", ""]
        self.launches = []
        self.streams: list[KeyStream] = []
        self._first_task_slot = workspace.FIRST_HEAP_SLOT + plan.heap_slots
        self.slots = self._first_task_slot + 2 * TASKS * plan.has_tasks
        self._fields: dict[Hashable, int] = {}
        self._arena: list[Register] = []

    def field(self, key: Hashable) -> int:
        return self._fields.setdefault(key, workspace.SLOTS + self.slots * workspace.SLOT_WORDS + len(self._fields))

    @property
    def words(self) -> int:
        return self.field("arguments") + self._argument_words

    def define(self, graph: Graph, symbols: Sequence[Symbol]) -> None:
        """`symbols` are those that the entry binds."""
        for symbol in symbols:
            self.sizes.bind(symbol, memory.read_word(self.workspace, self.field(symbol)))
        if self.threads > 1:
            self.sizes.bind(THREADS, self.links.read(self.table, Service.THREADS, INT64))
        for number, _ in enumerate(graph.inputs):
            self.field(Buffer("input", number))
        for number, value in enumerate(graph.outputs):
            for key in Buffer("output", number), *((number, axis) for axis, _ in enumerate(value.shape)):
                self.field(key)
        self.streams = list(dict.fromkeys(stream_of(node) for node in graph.walk() if node.kind == "fsl::entropy"))
        for stream in self.streams:
            self.field(stream)
        # The last field, as it has no set length.
        self._arguments = memory.offset(self.workspace, self.field("arguments"), INT64)
        self._lay_out_arena(any(symbol.interval[1] < dims.LARGEST_SIZE for symbol in symbols))
        for number, value in enumerate(graph.inputs):
            self._deliver(value, self.plan.buffers[value], source=Buffer("input", number))
        self._block(graph)
        for value, source, destination in self.plan.write_backs:
            self._deliver(value, destination, source)
        for number, value in enumerate(graph.outputs):
            for axis, size in enumerate(value.shape):
                if dims.hint(size) is None:
                    memory.write_word(self.workspace, self.field((number, axis)), self.sizes(size))
        self.code.finish(0)
        self.code.define("run", optimize=False)

    def _lay_out_arena(self, has_bounds: bool) -> None:
        code, starts = self.code, [self.sizes(0)]
        fixed = 0
        for tenants in self.plan.arena:
            counts = [self.sizes.byte_count(*type) for type in dict.fromkeys((x.shape, x.dtype) for x in tenants)]
            size = self.sizes(max(int(count.literal or 0) for count in counts))
            for count in counts:
                size = size if count.literal is not None else code.intrinsic("smax", size, count)
            if size.literal is not None and starts[-1].literal is not None:
                fixed = min(fixed + -(-int(size.literal) // LINE) * LINE, TOO_MANY_BYTES)
                starts.append(self.sizes(fixed))
            else:
                starts.append(code.intrinsic("smin", starts[-1] + ((size + (LINE - 1)) & -LINE), TOO_MANY_BYTES))
        if starts[-1].literal is None and has_bounds:
            # Room for the bounds at once, so that the arena never moves. If that is refused, this call may still fit.
            planned = min(self.plan.arena_bytes + LINE * len(self.plan.arena), TOO_MANY_BYTES)
            self._try_to_reserve(workspace.ARENA_SLOT, self.sizes(planned))
        base = self._reserve_slot(workspace.ARENA_SLOT, starts.pop())
        self._arena = [memory.offset(base, start) for start in starts]

    def _arena_slot(self, number: int) -> Register:
        return self._arena[number]

    def _loop(self, node: Node) -> None:
        if BESIDE in node.attrs:
            assert node.previous.kind == node.kind, "a pass has parted two loops that run side by side"
            self._side_by_side([node.previous, node])
        elif BESIDE not in node.next.attrs:
            super()._loop(node)

    def _side_by_side(self, loops: list[Node]) -> None:
        given: dict[Expr | Buffer, int] = {}
        tasks = [Task(self, loop, self._first_task_slot + 2 * place, given) for place, loop in enumerate(loops)]
        step = dims.maximum(*(task.step_cycles for task in tasks))
        is_apt = dims.maximum(dims.at_most(THREADS, TASKS), dims.at_most(step, _MOST_TASK_STEP))
        with self.code.when(self.sizes.condition(is_apt)):
            trips = memory.load(self._read(loops[0].inputs[0]), INT64)
            self._run_tasks(tasks, given, is_worthwhile=trips > PARALLEL_FROM_CYCLES / self.sizes(step))
        if is_apt != 1:
            with self.code.when(~self.sizes.condition(is_apt)):
                for loop in loops:
                    super()._loop(loop)

    def _run_tasks(self, tasks: list[Task], given: dict[Expr | Buffer, int], is_worthwhile: Register) -> None:
        """Each has a copy of the workspace, so that no two threads write one line of the cache."""
        code, kept = self.code, self.field("arguments") * memory.WORD
        room = kept + max(task.argument_bytes for task in tasks) + 2 * LINE
        room += -room % LINE
        scratch = self._reserve_slot(workspace.SCRATCH_SLOT, self.sizes(room * TASKS))
        copies = [memory.offset(scratch, place * room) for place in range(TASKS)]
        words: dict[int, Operand] = {**dict(enumerate(copies)), TABLE: self.table, FAILED: 0}
        words |= {place: self._pointer(x) if isinstance(x, Buffer) else self.sizes(x) for x, place in given.items()}
        for place, word in words.items():
            memory.write_word(self._arguments, place, word)
        self._argument_words = max(self._argument_words, len(words))
        self.messages.append("the call cannot go on in a child that a signal handler forked")
        for copy in copies:
            code.call("copy", None, copy, self.workspace, kept)
            memory.write_word(copy, STATUS, len(self.messages) - 1)  # It stays if the task's thread is gone.
        threads, no_scratch = code.select(is_worthwhile, self.sizes(THREADS), 1), code.constant(0, POINTER)
        self._dispatch(define_tasks(code.module, tasks), self.sizes(TASKS), threads, no_scratch, self.sizes(1))
        for task, copy in zip(tasks, copies, strict=True):
            for slot in task.written_slots:
                records = (workspace.slot_record(x, slot) for x in (self.workspace, copy))
                code.call("copy", None, *records, workspace.SLOT_WORDS * memory.WORD)
        memory.write_word(
            self.workspace, workspace.WORK_SINCE_POLL, memory.read_word(copies[0], workspace.WORK_SINCE_POLL)
        )
        statuses = [memory.read_word(copy, STATUS) for copy in copies]
        for status in statuses:  # First, since Python has then raised an exception.
            self._fail_if(status.eq(INTERRUPTED), INTERRUPTED)
        for status, copy in zip(statuses, copies, strict=True):
            with code.when(status.ne(0)):
                for field in range(workspace.FAULT, workspace.SLOTS):
                    memory.write_word(self.workspace, field, memory.read_word(copy, field))
                code.finish(status)
