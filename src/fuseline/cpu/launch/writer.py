"""Code that runs blocks of a fused graph: it calls each kernel in turn, and branches and loops natively."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Variable
from fuseline.codegen.frame import Argument, Input, Kernel
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.codegen.sizes import TOO_MANY_BYTES, SizeRegisters
from fuseline.cpu.kernel_cache import KernelCache
from fuseline.cpu.launch import descriptors, workspace
from fuseline.cpu.launch.descriptors import INTERRUPTED, MOST_DETAILS, OUT_OF_MEMORY
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import Callout, Counters, GuardedReserve, KeyStream, Service, Weight
from fuseline.cpu.threads import PARALLEL_FROM_CYCLES, threads_paid_for
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Symbol
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.types import BOOL, INT32, INT64, UINT64
from fuseline.passes.buffers import Buffer, MemoryPlan
from fuseline.passes.groups import FUSED, overwritten_input
from fuseline.prims.control import BIND, CALL, IF, LOOP, WRITE_BACK
from fuseline.trace.context import is_prologue

_POLL_AFTER_CYCLES = 150_000_000  # About 50 ms.
_CANCEL_AFTER_CYCLES = 10_000_000  # At nominal sizes. A smaller model has no test for cancellation at all.
_LOOP_CYCLES = 200
_COPIED_PER_CYCLE = 32  # Bytes.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64


def stream_of(entropy: Node) -> KeyStream:
    return KeyStream(entropy.attrs.get("stream", ""))


class BlockWriter(abc.ABC):
    """Writes one function, whose first parameters are a workspace and the links, and whose result is a status."""

    plan: MemoryPlan
    links: Links
    timed: bool
    messages: list[str]
    launches: list[Node]
    sizes: SizeRegisters
    _arguments: Register

    def __init__(self, code: Code, kernels: KernelCache, scratch_slot: int, shared_slot: int) -> None:
        self.code, self.kernels, self.threads = code, kernels, kernels.threads
        self.workspace, self.table = code.parameters[:2]
        self._scratch_slot, self._shared_slot = scratch_slot, shared_slot
        self._argument_words = 0
        self._iterations: list[Register] = []  # Of the loops that are open.
        self._uncancellable_cycles = 0

    @abc.abstractmethod
    def field(self, key: Hashable) -> int:
        """The word of the workspace in which the entry passes a symbol or a buffer, or gets an output's size."""

    # Memory

    @abc.abstractmethod
    def _arena_slot(self, number: int) -> Register: ...

    def _try_to_reserve(self, slot: int, count: Register, kept: Register | int = 0) -> Register:
        record, madvise = workspace.slot_record(self.workspace, slot), self.links.read(self.table, Service.MADVISE)
        side = self.code.target.guard_pages
        reserve = self.links.read(self.table, GuardedReserve(side)) if side else "reserve"
        return self.code.call(reserve, BOOL, record, count, kept, madvise)

    def _reserve_slot(self, slot: int, count: Register, kept: Register | int = 0) -> Register:
        self._fail_if(~self._try_to_reserve(slot, count, kept), OUT_OF_MEMORY, count)
        return memory.read_word(workspace.slot_record(self.workspace, slot), workspace.START, POINTER)

    def _heap_record(self, buffer: Buffer) -> Register:
        return workspace.slot_record(self.workspace, workspace.FIRST_HEAP_SLOT + buffer.number)

    def _pointer(self, buffer: Buffer) -> Register:
        if buffer.place == "arena":
            return self._arena_slot(buffer.number)
        if buffer.place == "heap":
            return memory.read_word(self._heap_record(buffer), workspace.START, POINTER)
        if buffer.place == "constant":
            return self.links.read(self.table, Weight(buffer.number))
        return memory.read_word(self.workspace, self.field(buffer), POINTER)

    def _read(self, value: Value) -> Register:
        return self._pointer(self.plan.buffers[value])

    def _writable(self, buffer: Buffer, value: Value) -> Register:
        if buffer.place != "heap":
            return self._pointer(buffer)
        count = self.sizes.byte_count(value.shape, value.dtype)
        return self._reserve_slot(workspace.FIRST_HEAP_SLOT + buffer.number, count)

    def _deliver(self, value: Value, buffer: Buffer | None, source: Buffer | None = None) -> None:
        source = source or self.plan.buffers[value]
        if buffer is None or buffer == source:
            return
        code, count = self.code, self.sizes.byte_count(value.shape, value.dtype)
        words = self._writable(buffer, value), self._pointer(source), count
        cycles = dims.product(value.shape) * value.dtype.itemsize // _COPIED_PER_CYCLE
        if self.threads == 1 or dims.less(PARALLEL_FROM_CYCLES, cycles) == 0:
            code.call("copy", None, *words)
            return
        for field, word in enumerate(words):
            memory.write_word(self._arguments, field, word)
        self._argument_words = max(self._argument_words, len(words))
        pages = (count + (workspace.PAGE - 1)) / workspace.PAGE
        self._dispatch(
            workspace.define_copy_pages(code.module), pages, self._threads_for(cycles), words[0], self.sizes(0)
        )

    def _threads_for(self, cycles: Dim) -> Register:
        is_worthwhile = self.sizes.condition(dims.less(PARALLEL_FROM_CYCLES, cycles))
        return self.code.select(is_worthwhile, self.sizes(threads_paid_for(cycles)), 1)

    def _dispatch(self, kernel: str, units: Register, threads: Register, scratch: Register, room: Register) -> None:
        dispatch, pool = (self.links.read(self.table, service) for service in (Service.DISPATCH, Service.POOL))
        self.code.call(
            dispatch, None, pool, self.code.address_of(kernel), self._arguments, units, threads, scratch, room
        )

    # Errors

    def _status(self, node: Node, message: str) -> int:
        place = str(node.origin).replace("{", "{{").replace("}", "}}")
        self.messages.append(f"{place}: {message}" if place else message)
        return len(self.messages) - 1

    def _fail_if(self, condition: Register, status: int, *details: Operand) -> None:
        with self.code.when(condition):
            for field, detail in enumerate(details[:MOST_DETAILS], workspace.DETAILS):
                memory.write_word(self.workspace, field, detail)
            self.code.finish(status)

    # Nodes

    def _block(self, block: Block) -> None:
        emitters: dict[str, Callable[[Node], None]] = {
            FUSED: self._launch,
            IF: self._if,
            LOOP: self._loop,
            BIND: self._bind,
            CALL: self._call,
            "fsl::check": self._check,
            "fsl::entropy": self._entropy,
        }
        for node in block.nodes:
            if node.kind not in ("fsl::constant", "fsl::reshape", WRITE_BACK) and not is_prologue(node):
                emitters[node.kind](node)
        for value, buffer in zip(block.outputs, self.plan.destinations[block], strict=True):
            self._deliver(value, buffer)

    def _check(self, node: Node) -> None:
        failed, details = ~self.sizes.condition(node.attrs["condition"]), map(self.sizes, node.attrs["values"])
        self._fail_if(failed, self._status(node, node.attrs["message"]), *details)

    def _bind(self, node: Node) -> None:
        for place, symbol in enumerate(node.attrs["symbols"]):
            self.sizes.bind(symbol, memory.read_word(self._read(node.inputs[0]), place))

    def _entropy(self, node: Node) -> None:
        # SplitMix64: a counter that starts from the call's key, scrambled.
        field = self.field(stream_of(node))
        memory.write_word(self.workspace, field, counter := memory.read_word(self.workspace, field) + _GOLDEN_GAMMA)
        bits = self.code.bitcast(counter, UINT64)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ (bits >> shift)) * factor
        memory.store(self._writable(self.plan.buffers[node.output], node.output), bits)

    def _shared_memory(self, kernel: Kernel) -> Register:
        shared = self._reserve_slot(self._shared_slot, self.sizes.byte_count((kernel.shared,), BOOL))
        with self.code.loop(0, self.sizes(kernel.counters)) as counter:
            memory.write_word(shared, counter, 0)
        return shared

    def _argument(self, node: Node, argument: Argument, output: Register) -> Register:
        if isinstance(argument, (Expr, int)):
            return self.sizes(argument)
        if argument == "iteration":
            return self._iterations[-1] if self._iterations else self.sizes(0)
        if not isinstance(argument, Input):
            return output if argument == "output" else memory.offset(self.workspace, workspace.FAULT, INT64)
        buffer = self.plan.buffers[node.inputs[argument.position]]
        if argument.packing is None:
            return self._pointer(buffer)
        return self.links.read(self.table, Weight(buffer.number, argument.packing))

    def _launch(self, node: Node) -> None:
        code, sizes, buffer = self.code, self.sizes, self.plan.buffers[node.output]
        if (base := overwritten_input(node)) is not None:
            self._deliver(base, buffer)
        output = self._writable(buffer, node.output)
        if 0 in node.output.shape:
            return
        kernel = self.kernels.of(node)
        if self._uncancellable_cycles > _CANCEL_AFTER_CYCLES:
            self._stop_if("is_cancelled")
            self._uncancellable_cycles = 0
        self._uncancellable_cycles += dims.likely(kernel.work)
        for field, argument in enumerate(kernel.arguments):
            word = self._shared_memory(kernel) if argument == "shared" else self._argument(node, argument, output)
            memory.write_word(self._arguments, field, word)
        self._argument_words = max(self._argument_words, len(kernel.arguments))
        worthwhile = dims.less(PARALLEL_FROM_CYCLES, kernel.work) if self.threads > 1 and kernel.units != 1 else 0
        threads = sizes(1) if worthwhile == 0 else self._threads_for(kernel.work)
        scratch, room = output, sizes.byte_count((kernel.scratch,), BOOL)
        if kernel.scratch != 0:
            total = code.select(room < TOO_MANY_BYTES >> 16, room * threads, TOO_MANY_BYTES)
            scratch = self._reserve_slot(self._scratch_slot, total)
        if kernel.has_thread_word:
            with code.loop(0, threads) as thread:
                memory.write_word(memory.offset(scratch, thread * room), 0, 0)
        started = code.call("llvm.readcyclecounter", INT64) if self.timed else None
        if worthwhile == 0:
            code.call(kernel.name, None, self._arguments, 0, sizes(kernel.units), scratch)
        else:
            self._dispatch(kernel.name, sizes(kernel.units), threads, scratch, room)
        self._note_launch(node, started)
        if self._iterations:
            self._count_work(sizes(kernel.work))
        if "fault" in kernel.arguments:
            assert node.subgraph is not None
            indexing = next(inner for inner in node.subgraph.nodes if inner.kind in ("fsl::gather", "fsl::scatter"))
            status = self._status(indexing, "index {} is out of range for an axis of size {}")
            self._fail_if(memory.read_word(self.workspace, workspace.FAULT).ne(0), status)

    def _note_launch(self, node: Node, started: Register | None) -> None:
        if started is not None:
            timings = self.links.read(self.table, Service.TIMINGS)
            ticks = self.code.call("llvm.readcyclecounter", INT64) - started
            for field, amount in enumerate((ticks, self.sizes(1)), 2 * len(self.launches)):
                memory.write_word(timings, field, memory.read_word(timings, field) + amount)
        self.launches.append(node)

    def _call(self, node: Node) -> None:
        code, site = self.code, node.attrs["site"]
        data = [*map(self._read, node.inputs), *(self._writable(self.plan.buffers[x], x) for x in node.outputs)]
        words = self._describe((*node.inputs, *node.outputs), data)
        function, started = self.links.read(self.table, Callout(site)), code.call("llvm.readcyclecounter", INT64)
        if site.operator.is_native:
            outputs = memory.offset(self._arguments, len(node.inputs) * descriptors.WORDS, INT64)
            status = code.convert(code.call(function, INT32, self._arguments, outputs), INT64)
            ticks, counters = code.call("llvm.readcyclecounter", INT64) - started, Counters(site)
            for field, amount in enumerate((self.sizes(1), ticks)):
                memory.atomic_update("add", memory.offset(self.links.read(self.table, counters), field, INT64), amount)
            self.messages.append(site.label.replace("{", "{{").replace("}", "}}") + " failed with status {}")
            self._fail_if(status.ne(0), len(self.messages) - 1, status)
        else:
            caller = memory.read_word(self.workspace, workspace.CALLER, POINTER)
            is_done = code.call("call_python", BOOL, caller, function, self._arguments, words * memory.WORD)
            self._fail_if(~is_done, INTERRUPTED)
        self._note_launch(node, started if self.timed else None)
        if self._iterations:  # A tick is near enough a cycle, and Ctrl-C must be seen however long the operator takes.
            self._count_work(code.call("llvm.readcyclecounter", INT64) - started)

    def _describe(self, values: Sequence[Value], data: Sequence[Register]) -> int:
        """Write a descriptor for each value, and then each one's sizes and strides. Gives the number of words."""
        fields: list[Operand] = []
        sizes: list[Operand] = []
        for value, pointer in zip(values, data, strict=True):
            rank, shape = len(value.shape), len(values) * descriptors.WORDS + len(sizes)
            fields += [pointer, descriptors.CPU, descriptors.type_word(value.dtype, rank)]
            fields += [*(memory.offset(self._arguments, place, INT64) for place in (shape, shape + rank)), 0]
            sizes += map(self.sizes, (*value.shape, *(dims.product(value.shape[n + 1 :]) for n in range(rank))))
        for field, word in enumerate(fields + sizes):
            memory.write_word(self._arguments, field, word)
        self._argument_words = max(self._argument_words, len(fields + sizes))
        return len(fields + sizes)

    # Control flow

    def _record_sizes(
        self, variables: dict[Symbol, Variable], declared: Sequence[Value], actual: Sequence[Value]
    ) -> None:
        for value, source in zip(declared, actual, strict=False):
            for size, source_size in zip(value.shape, source.shape, strict=True):
                if isinstance(size, Symbol) and size in variables:
                    variables[size].set(self.sizes(source_size))

    def _bind_sizes(self, variables: dict[Symbol, Variable]) -> None:
        for symbol, variable in variables.items():
            self.sizes.bind(symbol, variable.get())

    def _if(self, node: Node) -> None:
        variables = {symbol: self.code.variable(0) for symbol in node.attrs["symbols"]}
        taken = memory.load(self._read(node.inputs[0]), BOOL)
        for block, condition in zip(node.blocks, (taken, ~taken), strict=True):
            with self.code.when(condition):
                self._block(block)
                self._record_sizes(variables, node.outputs, block.outputs)
        self._bind_sizes(variables)

    def _loop(self, node: Node) -> None:
        code, buffers, body = self.code, self.plan.buffers, node.blocks[0]
        (limit, first, *initial), (iteration, *carried) = node.inputs, body.inputs
        stacks = list(zip(node.outputs[len(carried) :], body.outputs[1 + len(carried) :], strict=True))
        variables = {symbol: code.variable(0) for symbol in node.attrs["symbols"]}
        self._record_sizes(variables, carried, initial)
        for value, start in zip(carried, initial, strict=True):
            self._deliver(start, buffers[value])
        trips, proceed = code.variable(0), code.variable(memory.load(self._read(first), BOOL))
        end = memory.load(self._read(limit), INT64)
        with code.forever():
            trip = trips.get()
            self._iterations.append(trip)
            code.leave_if((trip >= end) | ~proceed.get())
            self._bind_sizes(variables)
            memory.store(self._writable(buffers[iteration], iteration), trip)
            self._block(body)
            proceed.set(memory.load(self._read(body.outputs[0]), BOOL))
            for stack, row in stacks:
                self._append(node, stack, row, trip, variables)
            self._record_sizes(variables, carried, body.outputs[1:])
            for value, spare in zip(carried, self.plan.destinations[body][1:], strict=False):
                if spare is not None and spare != buffers[value]:
                    self._swap(buffers[value], spare)
            trips.set(trip + 1)
            self._poll_signals()
        self._iterations.pop()
        for stack, _ in stacks:
            if isinstance(stack.shape[0], Symbol) and stack.shape[0] in variables:
                variables[stack.shape[0]].set(trips.get())
        self._bind_sizes(variables)

    def _append(self, node: Node, stack: Value, row: Value, trip: Register, variables: dict[Symbol, Variable]) -> None:
        for size, actual in zip(stack.shape[1:], row.shape, strict=True):
            if isinstance(size, Symbol) and size in variables:
                changed = (trip > 0) & variables[size].get().ne(self.sizes(actual))
                self._fail_if(changed, self._status(node, "a loop's stacked result changes shape between iterations"))
                variables[size].set(self.sizes(actual))
        count = self.sizes.byte_count(row.shape, row.dtype)
        slot, filled = workspace.FIRST_HEAP_SLOT + self.plan.buffers[stack].number, count * trip
        start = self._reserve_slot(slot, filled + count, filled)
        self.code.call("copy", None, memory.offset(start, filled), self._read(row), count)

    def _swap(self, first: Buffer, second: Buffer) -> None:
        records = self._heap_record(first), self._heap_record(second)
        for field in range(workspace.SLOT_WORDS):
            for record, word in zip(
                records, [memory.read_word(other, field) for other in reversed(records)], strict=True
            ):
                memory.write_word(record, field, word)

    def _count_work(self, cycles: Operand) -> Register:
        total = memory.read_word(self.workspace, workspace.WORK_SINCE_POLL) + cycles
        memory.write_word(self.workspace, workspace.WORK_SINCE_POLL, total)
        return total

    def _poll_signals(self) -> None:
        """CPython's portable API has no clock, so time is judged by the work done."""
        code = self.code
        with code.when(self._count_work(_LOOP_CYCLES) > _POLL_AFTER_CYCLES):
            memory.write_word(self.workspace, workspace.WORK_SINCE_POLL, 0)
            self._stop_if("is_interrupted")
            self._stop_if("is_cancelled")

    def _stop_if(self, question: str) -> None:
        caller = memory.read_word(self.workspace, workspace.CALLER, POINTER)
        self._fail_if(self.code.call(question, BOOL, caller), INTERRUPTED)
