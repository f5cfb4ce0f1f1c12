"""The `METH_FASTCALL` builtin through which Python calls the entry, and the services that the entry gets from CPython.

The builtin takes row-major arrays, and returns an array or a tuple of them. It returns None for arguments that do not
fit the program, and raises if the run fails.
"""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.cpu.launch import descriptors
from fuseline.cpu.launch.descriptors import INTERRUPTED, MISFIT, MOST_DETAILS, SUCCESS
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import Dtypes, Service
from fuseline.ir.graph import Graph
from fuseline.ir.types import BOOL, INT32, INT64

# The words of a PyArrayObject, from numpy/ndarraytypes.h.
_TYPE = object.__basicsize__ // WORD - 1
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DESCRIPTOR, _FLAGS = range(_TYPE + 1, _TYPE + 8)
_C_CONTIGUOUS = 1

# The words of the entry's `caller`. The output arrays follow, and then the inputs' and the outputs' descriptors.
_TABLE, _THREAD_STATE, _STATUS, _DETAILS = range(4)
_ARRAYS = _DETAILS + MOST_DETAILS
_LARGEST_FRAME = 2048


class Builtin:
    def __init__(self, module: Module, graph: Graph, links: Links) -> None:
        self._module, self._links = module, links
        self._inputs, self._outputs = len(graph.inputs), len(graph.outputs)
        self._dtypes = Dtypes(tuple(value.dtype for value in (*graph.inputs, *graph.outputs)))

    def define(self) -> None:
        self._define_builtin()
        self._define_new_output()
        self._define_gil()
        seldom_called = {
            "draw_key": self._define_draw_key,
            "is_interrupted": self._define_is_interrupted,
            "is_cancelled": self._define_is_cancelled,
            "call_python": self._define_call_python,
        }
        for name, define in seldom_called.items():
            if name in self._module.declarations:
                define()

    def _dtype(self, table: Register, number: Operand) -> Register:
        """Two words for an input or, after those, an output: NumPy's object for its dtype, and DLPack's code."""
        return memory.offset(self._links.read(table, self._dtypes), number * 2, INT64)

    def _define_builtin(self) -> None:
        code = Code(self._module, [POINTER, POINTER, INT64], POINTER)
        holder, arguments, count = code.parameters
        table = code.call("PyLong_AsVoidPtr", POINTER, holder)
        size = (_ARRAYS + self._outputs + (self._inputs + self._outputs) * descriptors.WORDS) * WORD
        if size <= _LARGEST_FRAME:
            caller = code.stack_slot(f"[{size} x i8]", WORD)
        else:
            caller = code.call("PyMem_RawMalloc", POINTER, size)
            with code.when(caller.eq(0)):
                code.finish(code.call("PyErr_NoMemory", POINTER))
        inputs = memory.offset(caller, _ARRAYS + self._outputs, INT64)
        outputs = memory.offset(inputs, self._inputs * descriptors.WORDS, INT64)
        memory.write_word(caller, _TABLE, table)
        with code.loop(0, self._outputs) as number:
            memory.write_word(caller, _ARRAYS + number, 0)
        status = code.variable(MISFIT)
        with code.when(count.eq(self._inputs)), code.when(self._describe(table, arguments, inputs)):
            status.set(
                code.call("entry", INT64, table, inputs, outputs, memory.offset(caller, _DETAILS, INT64), caller)
            )
        result = self._result(table, caller, status.get())
        if size > _LARGEST_FRAME:
            code.call("PyMem_RawFree", None, caller)
        code.finish(result)
        code.define("builtin")  # Optimised, since a small model's whole call takes a microsecond.

    def _describe(self, table: Register, arguments: Register, tensors: Register) -> Register:
        """Fills in a descriptor for each argument. Tells whether all are row-major arrays of the right dtypes."""
        code = table.code
        described = code.variable(0)
        with code.loop(0, self._inputs) as number:
            array, dtype = memory.read_word(arguments, number, POINTER), self._dtype(table, number)
            code.leave_if(memory.read_word(array, _TYPE, POINTER).ne(self._links.read(table, Service.ARRAY_TYPE)))
            code.leave_if(memory.read_word(array, _DESCRIPTOR).ne(memory.read_word(dtype, 0)))
            code.leave_if((memory.read_word(array, _FLAGS, INT32) & _C_CONTIGUOUS).eq(0))
            rank = code.convert(memory.read_word(array, _RANK, INT32), INT64)
            data, shape = memory.read_word(array, _DATA), memory.read_word(array, _SHAPE)
            words: list[Operand] = [data, descriptors.CPU, memory.read_word(dtype, 1) | rank, shape, 0, 0]
            for field, value in enumerate(words):
                memory.write_word(memory.offset(tensors, number * descriptors.WORDS, INT64), field, value)
            described.set(number + 1)
        return described.get().eq(self._inputs)

    def _result(self, table: Register, caller: Register, status: Register) -> Register:
        """What the builtin returns, which is null with an exception set if the call failed."""
        code = table.code
        result = code.variable(0, POINTER)
        with code.when(status.eq(SUCCESS)):
            if self._outputs == 1:
                result.set(memory.read_word(caller, _ARRAYS, POINTER))
            else:
                result.set(code.call("PyTuple_New", POINTER, self._outputs))
                with code.when(result.get().ne(0)), code.loop(0, self._outputs) as number:
                    array = memory.read_word(caller, _ARRAYS + number, POINTER)
                    code.call("PyTuple_SetItem", INT32, result.get(), number, array)
        with code.when(result.get().eq(0)):
            with code.loop(0, self._outputs) as number:
                code.call("Py_DecRef", None, memory.read_word(caller, _ARRAYS + number, POINTER))
            with code.when(status.eq(MISFIT)):
                result.set(self._links.read(table, Service.NONE))
                code.call("Py_IncRef", None, result.get())
            with code.when((status > SUCCESS) & status.ne(INTERRUPTED)):  # An interruption has set its own exception.
                memory.write_word(caller, _STATUS, status)
                words = memory.offset(caller, _STATUS, INT64), (1 + MOST_DETAILS) * WORD
                report = code.call("PyBytes_FromStringAndSize", POINTER, *words)
                with code.when(report.ne(0)):
                    code.call("PyObject_CallOneArg", POINTER, self._links.read(table, Service.RAISE), report)
                    code.call("Py_DecRef", None, report)
        return result.get()

    def _define_new_output(self) -> None:
        code = Code(self._module, [POINTER, INT64, POINTER], BOOL)
        caller, number, tensor = code.parameters
        table = memory.read_word(caller, _TABLE, POINTER)
        dtype = memory.read_word(self._dtype(table, number + self._inputs), 0, POINTER)
        code.call("Py_IncRef", None, dtype)  # NumPy takes this reference over.
        shape = memory.read_word(tensor, descriptors.TYPE, INT32), memory.read_word(tensor, descriptors.SHAPE, POINTER)
        null, zero = code.constant(0, POINTER), code.constant(0, INT32)
        arguments = self._links.read(table, Service.ARRAY_TYPE), dtype, *shape, null, null, zero, null
        array = code.call(self._links.read(table, Service.NEW_ARRAY), POINTER, *arguments)
        with code.when(array.eq(0)):
            code.call("PyErr_Clear", None)
            code.finish(0)
        memory.write_word(caller, _ARRAYS + number, array)
        memory.write_word(tensor, descriptors.DATA, memory.read_word(array, _DATA))
        code.finish(1)
        code.define("new_output")

    def _define_gil(self) -> None:
        code = Code(self._module, [POINTER])
        memory.write_word(code.parameters[0], _THREAD_STATE, code.call("PyEval_SaveThread", POINTER))
        code.define("begin_run", optimize=False)

        code = Code(self._module, [POINTER])
        code.call("PyEval_RestoreThread", None, memory.read_word(code.parameters[0], _THREAD_STATE, POINTER))
        code.define("end_run", optimize=False)

    def _define_is_interrupted(self) -> None:
        code = Code(self._module, [POINTER], BOOL)
        code.call("end_run", None, *code.parameters)
        has_raised = code.call("PyErr_CheckSignals", INT32).ne(0)
        code.call("begin_run", None, *code.parameters)
        code.finish(has_raised)
        code.define("is_interrupted", optimize=False)

    def _define_is_cancelled(self) -> None:
        code = Code(self._module, [POINTER], BOOL)
        table = memory.read_word(code.parameters[0], _TABLE, POINTER)
        with code.when(memory.atomic_load(self._links.read(table, Service.CANCELLATIONS)).eq(0)):
            code.finish(0)
        code.call("end_run", None, *code.parameters)
        result = code.call("PyObject_CallNoArgs", POINTER, self._links.read(table, Service.CHECK_CANCELLATION))
        code.call("Py_DecRef", None, result)
        code.call("begin_run", None, *code.parameters)
        code.finish(result.eq(0))
        code.define("is_cancelled", optimize=False)

    def _define_call_python(self) -> None:
        code = Code(self._module, [POINTER, POINTER, POINTER, INT64], BOOL)
        caller, function, words, size = code.parameters
        result = code.variable(0, POINTER)
        code.call("end_run", None, caller)
        argument = code.call("PyBytes_FromStringAndSize", POINTER, words, size)
        with code.when(argument.ne(0)):
            result.set(code.call("PyObject_CallOneArg", POINTER, function, argument))
            for reference in argument, result.get():
                code.call("Py_DecRef", None, reference)
        code.call("begin_run", None, caller)
        code.finish(result.get().ne(0))
        code.define("call_python", optimize=False)

    def _define_draw_key(self) -> None:
        """A stream is a Python function that returns an int."""
        code = Code(self._module, [POINTER, POINTER, POINTER], BOOL)
        _, stream, key = code.parameters
        drawn = code.call("PyObject_CallNoArgs", POINTER, stream)
        with code.when(drawn.ne(0)):
            memory.write_word(key, 0, code.call("PyLong_AsUnsignedLongLongMask", INT64, drawn))
            code.call("Py_DecRef", None, drawn)
        code.finish(drawn.ne(0))
        code.define("draw_key", optimize=False)
