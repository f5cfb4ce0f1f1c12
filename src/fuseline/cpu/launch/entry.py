"""The function that Python calls: a `METH_FASTCALL` builtin that tests the guards, makes the outputs and runs.

It returns an array, or a tuple of them. It returns empty bytes if the call does not fit this version, and after a
failure the bytes of the status and its details.
"""

from __future__ import annotations

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Register
from fuseline.codegen.sizes import Sizes
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.links import Descriptor, Link, Service
from fuseline.cpu.launch.schedule import INTERRUPTED, OUT_OF_MEMORY, Schedule
from fuseline.ir import dims
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import INT32, INT64, UINT8
from fuseline.passes.buffers import Buffer
from fuseline.prims.control import BIND
from fuseline.trace.context import is_prologue

# The words of a PyArrayObject, from numpy/ndarraytypes.h.
_TYPE = object.__basicsize__ // WORD - 1
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DESCRIPTOR, _FLAGS = range(_TYPE + 1, _TYPE + 8)
_C_CONTIGUOUS = 1


def entry_symbols(graph: Graph) -> list[Symbol]:
    """The symbols that are known as soon as a call's inputs are."""
    symbols = [size for value in graph.inputs for size in value.shape if isinstance(size, Symbol)]
    symbols += [symbol for node in graph.nodes if is_prologue(node) for symbol in node.attrs.get("symbols", ())]
    return list(dict.fromkeys(symbols))


class Entry:
    def __init__(self, module: Module, graph: Graph, schedule: Schedule) -> None:
        self.graph, self.schedule = graph, schedule
        self.code = Code(module, [POINTER, POINTER, INT64], POINTER)
        self.sizes = Sizes(self.code)
        self.table = self.code.call("PyLong_AsVoidPtr", POINTER, self.code.parameters[0])

    def define(self) -> None:
        code = self.code
        with code.forever():  # It runs once, and is left as soon as a test fails.
            inputs = self._test_inputs()
            self._test_guards(inputs)
            self._run(inputs)
        code.finish(self._bytes(self.table, 0))
        code.define("entry", optimize=False)
        workspace.define_release(code.module, self.schedule.slots)

    def _link(self, link: Link) -> Register:
        return self.schedule.links.read(self.table, link)

    def _bytes(self, start: Register, words: int) -> Register:
        return self.code.call("PyBytes_FromStringAndSize", POINTER, start, words * WORD)

    def _test_inputs(self) -> dict[Value, Register]:
        """Leaves the enclosing loop unless every input is a row-major array that fits. Gives their data."""
        code, sizes, (_, arguments, count) = self.code, self.sizes, self.code.parameters
        code.leave_if(count.ne(len(self.graph.inputs)))
        data, derived = {}, []
        for number, value in enumerate(self.graph.inputs):
            array = memory.read_word(arguments, number, POINTER)
            code.leave_if(memory.read_word(array, _TYPE, POINTER).ne(self._link(Service.ARRAY_TYPE)))
            code.leave_if(memory.read_word(array, _DESCRIPTOR, POINTER).ne(self._link(Descriptor(value.dtype))))
            code.leave_if(memory.read_word(array, _RANK, INT32).ne(len(value.shape)))
            code.leave_if((memory.read_word(array, _FLAGS, INT32) & _C_CONTIGUOUS).eq(0))
            for axis, size in enumerate(value.shape):
                actual = memory.read_word(memory.read_word(array, _SHAPE, POINTER), axis)
                if isinstance(size, Symbol) and not sizes.is_bound(size):
                    sizes.bind(size, actual)
                    code.leave_if(actual > size.interval[1])
                else:
                    derived.append((size, actual))
            data[value] = memory.read_word(array, _DATA, POINTER)
        for size, actual in derived:
            code.leave_if(actual.ne(sizes(size)))
        return data

    def _test_guards(self, inputs: dict[Value, Register]) -> None:
        code = self.code
        for node in filter(is_prologue, self.graph.nodes):
            if node.kind == "fsl::guard":
                code.leave_if(~self.sizes.condition(node.attrs["condition"]))
                continue
            (value,) = node.inputs
            if node.kind == BIND:
                for place, symbol in enumerate(node.attrs["symbols"]):
                    element = memory.load(memory.offset(inputs[value], place, value.dtype), value.dtype)
                    self.sizes.bind(symbol, code.convert(element, INT64))
            elif expected := np.frombuffer(node.attrs["value"].tobytes(), UINT8).tolist():
                actual = memory.load(inputs[value], UINT8, len(expected))
                code.leave_if(code.any(actual.ne(code.vector(expected, UINT8))))

    def _run(self, inputs: dict[Value, Register]) -> None:
        code, graph, schedule = self.code, self.graph, self.schedule
        record = self._take_workspace()
        for symbol in entry_symbols(graph):
            memory.write_word(record, schedule.field(symbol), self.sizes(symbol))
        for number, value in enumerate(graph.inputs):
            memory.write_word(record, schedule.field(Buffer("input", number)), inputs[value])
        results = [code.variable(0, POINTER) for _ in graph.outputs]
        status = code.variable(OUT_OF_MEMORY)
        outputs = list(enumerate(zip(graph.outputs, schedule.plan.destinations[graph], strict=True)))
        with code.forever():
            for number, (value, buffer) in outputs:
                if buffer == Buffer("output", number):
                    results[number].set(self._new_array(record, number, value))
                    data = memory.read_word(results[number].get(), _DATA, POINTER)
                    memory.write_word(record, schedule.field(buffer), data)
            memory.write_word(record, workspace.THREAD_STATE, code.call("PyEval_SaveThread", POINTER))
            outcome = code.call("run", INT64, record, self.table)
            code.call("PyEval_RestoreThread", None, memory.read_word(record, workspace.THREAD_STATE, POINTER))
            status.set(code.select(outcome.eq(0), OUT_OF_MEMORY, outcome))
            code.leave_if(outcome.ne(0))
            for number, (value, buffer) in outputs:
                if buffer is not None and buffer.place == "heap":
                    results[number].set(self._copy_out(record, number, value, buffer))
            self._return_workspace(record)
            code.finish(results[0].get() if len(results) == 1 else self._tuple([result.get() for result in results]))
        for result in results:
            code.call("Py_DecRef", None, result.get())
        self._report(record, status.get())

    def _take_workspace(self) -> Register:
        code, head = self.code, self.schedule.links.field(self.table, Service.FREE_WORKSPACES)
        record = code.variable(memory.load(head, POINTER))
        with code.when(record.get().eq(0)):
            record.set(code.call("PyMem_RawCalloc", POINTER, self.schedule.words, WORD))
            with code.when(record.get().eq(0)):
                code.finish(code.call("PyErr_NoMemory", POINTER))
        taken = record.get()
        memory.store(head, memory.read_word(taken, workspace.NEXT_FREE, POINTER))
        return taken

    def _return_workspace(self, record: Register) -> None:
        head = self.schedule.links.field(self.table, Service.FREE_WORKSPACES)
        memory.write_word(record, workspace.NEXT_FREE, memory.load(head, POINTER))
        memory.store(head, record)

    def _new_array(self, record: Register, number: int, value: Value) -> Register:
        """Leaves the enclosing loop if there is no memory for it. Sizes that come from data were left by the run."""
        code, fields = self.code, [self.schedule.field((number, axis)) for axis in range(len(value.shape))]
        for field, size in zip(fields, value.shape, strict=True):
            if all(map(self.sizes.is_bound, dims.symbols_of(size))):
                # A size is negative only on the way to a check that fails.
                memory.write_word(record, field, code.intrinsic("smax", self.sizes(size), 0))
        descriptor, nothing, zero = (
            self._link(Descriptor(value.dtype)),
            code.constant(0, POINTER),
            code.constant(0, INT32),
        )
        code.call("Py_IncRef", None, descriptor)
        shape = code.constant(len(fields), INT32), memory.offset(record, fields[0] if fields else 0, INT64)
        arguments = self._link(Service.ARRAY_TYPE), descriptor, *shape, nothing, nothing, zero, nothing
        array = code.call(self._link(Service.NEW_ARRAY), POINTER, *arguments)
        with code.when(array.eq(0)):
            code.call("PyErr_Clear", None)
            memory.write_word(record, workspace.DETAILS, self._byte_count(record, number, value))
        code.leave_if(array.eq(0))
        return array

    def _byte_count(self, record: Register, number: int, value: Value) -> Register:
        sizes = Sizes(self.code)
        shape = tuple(
            sizes.bind(Symbol(f"size.{axis}"), memory.read_word(record, self.schedule.field((number, axis))))
            for axis in range(len(value.shape))
        )
        return sizes.byte_count(shape, value.dtype)

    def _copy_out(self, record: Register, number: int, value: Value, buffer: Buffer) -> Register:
        array = self._new_array(record, number, value)
        slot = workspace.slot_record(record, workspace.FIRST_HEAP_SLOT + buffer.number)
        target, source = memory.read_word(array, _DATA, POINTER), memory.read_word(slot, workspace.START, POINTER)
        self.code.call("copy", None, target, source, self._byte_count(record, number, value))
        return array

    def _tuple(self, arrays: list[Register]) -> Register:
        code = self.code
        results = code.call("PyTuple_New", POINTER, len(arrays))
        with code.when(results.ne(0)):
            for place, array in enumerate(arrays):
                code.call("PyTuple_SetItem", INT32, results, place, array)
        return results

    def _report(self, record: Register, status: Register) -> None:
        code, report = self.code, self.code.variable(0, POINTER)
        with code.when(status.ne(INTERRUPTED)):  # After a signal, the handler's exception is already set.
            memory.write_word(record, workspace.FAULT, status)
            report.set(self._bytes(memory.offset(record, workspace.FAULT, INT64), 1 + workspace.MOST_DETAILS))
        memory.write_word(record, workspace.FAULT, 0)
        self._return_workspace(record)
        code.finish(report.get())
