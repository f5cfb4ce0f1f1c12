"""A program's entry: a plain C function that tests the guards, makes the outputs and runs the graph.

    int64_t entry(void **links, const DLTensor *inputs, DLTensor *outputs, int64_t *details, void *caller);

It returns a status. `details` gets the numbers in a failure's message. Inputs are row-major, with null strides.

The entry knows nothing of Python. It gets what it needs of its surroundings from these functions, to which it hands
`caller` unread. `builtin.py` defines them over CPython, and `embed/native/services.py` over the C library.

    bool new_output(void *caller, int64_t number, DLTensor *output);  sets `data`; the shape lasts only for this call
    bool draw_key(void *caller, void *stream, uint64_t *key);
    void begin_run(void *caller), end_run(void *caller);              in between, it calls only the next three
    bool is_interrupted(void *caller), is_cancelled(void *caller);    the second is cheap
    bool call_python(void *caller, void *function, void *descriptors, int64_t bytes);
"""

from __future__ import annotations

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.codegen.sizes import SizeRegisters
from fuseline.cpu.launch import descriptors, workspace
from fuseline.cpu.launch.descriptors import INTERRUPTED, MISFIT, MOST_DETAILS, OUT_OF_MEMORY, SUCCESS
from fuseline.cpu.launch.links import KeyStream, Service
from fuseline.cpu.launch.schedule import Schedule
from fuseline.ir import dims
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import BOOL, INT64, UINT8
from fuseline.passes.buffers import Buffer
from fuseline.prims.control import BIND, WRITE_BACK
from fuseline.trace.context import is_prologue


def entry_symbols(graph: Graph) -> list[Symbol]:
    """The symbols that are known as soon as a call's inputs are."""
    symbols = [size for value in graph.inputs for size in value.shape if isinstance(size, Symbol)]
    symbols += [symbol for node in graph.nodes if is_prologue(node) for symbol in node.attrs.get("symbols", ())]
    return list(dict.fromkeys(symbols))


class Entry:
    def __init__(self, module: Module, graph: Graph, schedule: Schedule) -> None:
        self.graph, self.schedule = graph, schedule
        self.code = Code(module, [POINTER] * 5, INT64)
        self.table, self.inputs, self.outputs, self.details, self.caller = self.code.parameters
        self.sizes = SizeRegisters(self.code)

    def define(self) -> None:
        code = self.code
        with code.forever():  # It runs once, and is left as soon as a test fails.
            inputs = self._test_inputs()
            self._test_guards(inputs)
            self._test_room()
            self._run(inputs)
        code.finish(MISFIT)
        code.define("entry", optimize=False)
        workspace.define_release(code.module, self.schedule.slots)

    def _test_size(self, number: int, axis: int, actual: Register, is_wrong: Register) -> None:
        """This and `_test_guard` leave the enclosing loop. An entry that must say why overrides them."""
        self.code.leave_if(is_wrong)

    def _test_guard(self, guard: Node, has_failed: Register) -> None:
        self.code.leave_if(has_failed)

    def _test_inputs(self) -> dict[Value, Register]:
        """Leaves the enclosing loop unless every input has its type. Gives their data."""
        code, sizes = self.code, self.sizes
        data, derived = {}, []
        for number, value in enumerate(self.graph.inputs):
            tensor = memory.offset(self.inputs, number * descriptors.WORDS, INT64)
            wanted = descriptors.type_word(value.dtype, len(value.shape))
            code.leave_if(memory.read_word(tensor, descriptors.TYPE).ne(wanted))
            code.leave_if(memory.read_word(tensor, descriptors.STRIDES).ne(0))
            shape = memory.read_word(tensor, descriptors.SHAPE, POINTER)
            for axis, size in enumerate(value.shape):
                actual = memory.read_word(shape, axis)
                if isinstance(size, Symbol) and not sizes.is_bound(size):
                    sizes.bind(size, actual)
                    self._test_size(number, axis, actual, actual > size.interval[1])
                else:
                    derived.append((number, axis, size, actual))
            start = memory.read_word(tensor, descriptors.DATA, POINTER)
            data[value] = memory.offset(start, memory.read_word(tensor, descriptors.BYTE_OFFSET))
        for number, axis, size, actual in derived:
            self._test_size(number, axis, actual, actual.ne(sizes(size)))
        return data

    def _test_guards(self, inputs: dict[Value, Register]) -> None:
        code = self.code
        for node in filter(is_prologue, self.graph.nodes):
            if node.kind == "fsl::guard":
                self._test_guard(node, ~self.sizes.condition(node.attrs["condition"]))
                continue
            (value,) = node.inputs
            if node.kind == BIND:
                for place, symbol in enumerate(node.attrs["symbols"]):
                    element = memory.load(memory.offset(inputs[value], place, value.dtype), value.dtype)
                    self.sizes.bind(symbol, code.convert(element, INT64))
            elif expected := np.frombuffer(node.attrs["value"].tobytes(), UINT8).tolist():
                actual = memory.load(inputs[value], UINT8, len(expected))
                self._test_guard(node, code.any(actual.ne(code.vector(expected, UINT8))))

    def _test_room(self) -> None:
        write_backs = (node for node in self.graph.nodes if node.kind == WRITE_BACK)
        fits = (fit for node in write_backs for fit in map(dims.at_most, node.attrs["extent"], node.inputs[0].shape))
        for condition in dict.fromkeys(fits):
            self.code.leave_if(~self.sizes.condition(condition))

    def _run(self, inputs: dict[Value, Register]) -> None:
        code, graph, schedule = self.code, self.graph, self.schedule
        record = workspace.take(schedule.links.field(self.table, Service.WORKSPACES), schedule.words)
        with code.when(record.eq(0)):
            memory.write_word(self.details, 0, schedule.words * WORD)
            code.finish(OUT_OF_MEMORY)
        memory.write_word(record, workspace.CALLER, self.caller)
        for symbol in entry_symbols(graph):
            memory.write_word(record, schedule.field(symbol), self.sizes(symbol))
        for number, value in enumerate(graph.inputs):
            memory.write_word(record, schedule.field(Buffer("input", number)), inputs[value])
        self._status = code.variable(OUT_OF_MEMORY)
        outputs = list(enumerate(zip(graph.outputs, schedule.plan.destinations[graph], strict=True)))
        with code.forever():  # It is left on a failure.
            for stream in schedule.streams:
                self._draw_key(record, stream)
            for number, (value, buffer) in outputs:
                if buffer == Buffer("output", number):
                    memory.write_word(record, schedule.field(buffer), self._new_output(record, number, value))
            code.call("begin_run", None, self.caller)
            outcome = code.call("run", INT64, record, self.table)
            code.call("end_run", None, self.caller)
            self._fail_if(outcome.ne(SUCCESS), outcome)
            for number, (value, buffer) in outputs:
                if buffer is not None and buffer.place == "heap":
                    self._copy_out(record, number, value, buffer)
            if schedule.plan.heap_slots or entry_symbols(graph):
                workspace.review(record, schedule.slots)
            workspace.give_back(record)
            code.finish(SUCCESS)
        code.call("copy", None, self.details, memory.offset(record, workspace.DETAILS, INT64), MOST_DETAILS * WORD)
        memory.write_word(record, workspace.FAULT, 0)
        workspace.give_back(record)
        code.finish(self._status.get())

    def _fail_if(self, condition: Register, status: Operand) -> None:
        with self.code.when(condition):
            self._status.set(status)
        self.code.leave_if(condition)

    def _draw_key(self, record: Register, stream: KeyStream) -> None:
        """Only once the guards have passed, so that a call draws one key however many versions it tries."""
        key = memory.offset(record, self.schedule.field(stream), INT64)
        is_drawn = self.code.call("draw_key", BOOL, self.caller, self.schedule.links.read(self.table, stream), key)
        self._fail_if(~is_drawn, INTERRUPTED)

    def _new_output(self, record: Register, number: int, value: Value) -> Register:
        """Gives its data, or leaves the enclosing loop. Sizes that come from data were left in `record` by the run."""
        code, fields = self.code, [self.schedule.field((number, axis)) for axis in range(len(value.shape))]
        for field, size in zip(fields, value.shape, strict=True):
            if all(map(self.sizes.is_bound, dims.symbols_of(size))):
                # A size is negative only on the way to a check that fails.
                memory.write_word(record, field, code.intrinsic("smax", self.sizes(size), 0))
        tensor = memory.offset(self.outputs, number * descriptors.WORDS, INT64)
        memory.write_word(tensor, descriptors.TYPE, descriptors.type_word(value.dtype, len(fields)))
        memory.write_word(tensor, descriptors.SHAPE, memory.offset(record, fields[0] if fields else 0, INT64))
        is_made = code.call("new_output", BOOL, self.caller, number, tensor)
        with code.when(~is_made):
            memory.write_word(record, workspace.DETAILS, self._byte_count(record, number, value))
        code.leave_if(~is_made)
        return memory.read_word(tensor, descriptors.DATA, POINTER)

    def _byte_count(self, record: Register, number: int, value: Value) -> Register:
        sizes = SizeRegisters(self.code)
        shape = tuple(
            sizes.bind(Symbol(f"size.{axis}"), memory.read_word(record, self.schedule.field((number, axis))))
            for axis in range(len(value.shape))
        )
        return sizes.byte_count(shape, value.dtype)

    def _copy_out(self, record: Register, number: int, value: Value, buffer: Buffer) -> None:
        target = self._new_output(record, number, value)
        slot = workspace.slot_record(record, workspace.FIRST_HEAP_SLOT + buffer.number)
        source = memory.read_word(slot, workspace.START, POINTER)
        self.code.call("copy", None, target, source, self._byte_count(record, number, value))
