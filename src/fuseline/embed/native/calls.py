"""`NAME_run`, `NAME_release` and `NAME_error`."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module, Variable
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.cpu.launch import descriptors, pool_layout
from fuseline.cpu.launch.descriptors import MISFIT, MOST_DETAILS, SUCCESS
from fuseline.embed.coverage import Coverage
from fuseline.embed.linking import Joined
from fuseline.embed.messages import LOST_STATE, NO_HANDLE, NO_TENSORS, Messages, as_format, without_details
from fuseline.embed.native import arguments
from fuseline.embed.native import layout as at
from fuseline.embed.native.handles import lock, program_of, tables_of, unlock
from fuseline.embed.native.threads import POOL
from fuseline.embed.programs import PROGRESS
from fuseline.ir.types import INT32, INT64

# A thread's last failure: its status, its details, and room for its text.
_STATUS, _DETAILS, _TEXT = 0, 1, 1 + MOST_DETAILS
_TEXT_BYTES = 1024


def _tensor(tensors: Register, number: Operand) -> Register:
    return memory.offset(tensors, number * descriptors.WORDS, INT64)


def _move(to: Register, tensors: Register, count: int) -> None:
    to.code.call("memmove", POINTER, to, tensors, count * descriptors.WORDS * WORD)


def _clear(tensors: Register, count: int) -> None:
    tensors.code.call("memset", POINTER, tensors, tensors.code.constant(0, INT32), count * descriptors.WORDS * WORD)


class Calls:
    """An entry takes the caller's inputs and then the state, and gives the caller's outputs and then the next state."""

    def __init__(self, module: Module, joined: Joined, coverage: Coverage, messages: Messages) -> None:
        self._module, self._joined, self._coverage, self._messages = module, joined, coverage, messages
        self._inputs, self._outputs, self._state = len(coverage.inputs), len(coverage.outputs), coverage.most_state

    def define(self, name: str) -> None:
        self._joined.zeros(at.FAILURE, _TEXT + _TEXT_BYTES // WORD, is_per_thread=True)
        arguments.define_take_input(self._module)
        self._define_try_versions()
        self._define_run().define(f"{name}_run")
        self._define_error().define(f"{name}_error")
        code = Code(self._module, [POINTER])
        with code.when(code.parameters[0].ne(0)):
            code.call("free_tensors", None, *code.parameters, self._outputs)
        code.define(f"{name}_release")

    def _define_run(self) -> Code:
        code = Code(self._module, [POINTER] * 3, INT32)
        handle, inputs, outputs = code.parameters
        counts = self._inputs + self._state, self._inputs, self._outputs + self._state
        taken, copies, made = (code.stack_slot(f"[{count * descriptors.WORDS} x i64]") for count in counts)
        details, status = code.stack_slot(f"[{MOST_DETAILS} x i64]"), code.variable(NO_HANDLE)
        _clear(copies, self._inputs)
        _clear(made, self._outputs + self._state)
        with code.forever():  # It runs once, and is left on a failure.
            code.leave_if(handle.eq(0))
            status.set(NO_TENSORS)
            code.leave_if((inputs.eq(0) & bool(self._inputs)) | (outputs.eq(0) & bool(self._outputs)))
            self._take_inputs(inputs, taken, copies, details, status)
            code.leave_if(status.get().ne(SUCCESS))
            self._restart_pool(handle)
            if self._coverage.has_state:
                lock(handle)
            status.set(code.call("try_versions", INT64, handle, taken, made, details))
            if self._coverage.has_state:
                unlock(handle)
            code.leave_if(code.constant(1, INT64).ne(0))
        code.call("free_tensors", None, copies, self._inputs)
        with code.when(status.get().ne(SUCCESS)):
            code.call("free_tensors", None, made, self._outputs + self._state)
            memory.write_word(failure := code.address_of(at.FAILURE), _STATUS, status.get())
            code.call("memmove", POINTER, memory.offset(failure, _DETAILS, INT64), details, MOST_DETAILS * WORD)
        with code.when(outputs.ne(0)):
            _move(outputs, made, self._outputs)
        code.finish(code.convert(status.get(), INT32))
        return code

    def _take_inputs(
        self, inputs: Register, taken: Register, copies: Register, details: Register, status: Variable
    ) -> None:
        code = inputs.code
        records = code.address_of(arguments.input_records(self._joined, self._messages, self._coverage.inputs))
        status.set(SUCCESS)
        with code.loop(0, self._inputs) as number:
            record = memory.offset(records, number * arguments.RECORD_WORDS, INT64)
            tensors = (_tensor(tensors, number) for tensors in (inputs, taken, copies))
            status.set(code.call("take_input", INT64, record, *tensors, details))
            code.leave_if(status.get().ne(SUCCESS))

    def _restart_pool(self, handle: Register) -> None:
        """Only in a forked child does the pool allow for fewer threads than a handle has."""
        code, threads = handle.code, memory.read_word(handle, at.THREADS)
        with code.when(memory.atomic_load(memory.offset(code.address_of(POOL), pool_layout.CORES, INT64)) < threads):
            lock(code.address_of(at.LIBRARY))
            code.call("grow_pool", None, threads)
            unlock(code.address_of(at.LIBRARY))

    def _define_try_versions(self) -> None:
        """If every version refuses the call, the one that got furthest says why."""
        code = Code(self._module, [POINTER] * 4, INT64)
        handle, taken, made, details = code.parameters
        state, own = memory.offset(handle, at.STATE, INT64), code.stack_slot(f"[{PROGRESS + 1} x i64]")
        refusal, furthest = code.variable(LOST_STATE), code.variable(-1)
        _move(_tensor(taken, self._inputs), state, self._state)
        with code.loop(0, len(self._coverage.versions)) as number:
            program = program_of(number)
            with code.when(memory.read_word(program, at.FORM_BEFORE).eq(memory.read_word(handle, at.FORM))):
                table = memory.offset(tables_of(handle, self._coverage), memory.read_word(program, at.TABLE), INT64)
                status = code.call(memory.read_word(program, at.ENTRY, POINTER), INT64, table, taken, made, own, handle)
                with code.when(status.eq(SUCCESS)):
                    if self._coverage.has_state:
                        code.call("free_tensors", None, state, self._state)
                        _move(state, _tensor(made, self._outputs), self._state)
                        memory.write_word(handle, at.FORM, memory.read_word(program, at.FORM_AFTER))
                    code.finish(SUCCESS)
                with code.when(status > SUCCESS):
                    code.call("memmove", POINTER, details, own, MOST_DETAILS * WORD)
                    code.finish(status)
                with (
                    code.when(status < MISFIT),
                    code.when((progress := memory.read_word(own, PROGRESS)) > furthest.get()),
                ):
                    code.call("memmove", POINTER, details, own, MOST_DETAILS * WORD)
                    refusal.set(-status)
                    furthest.set(progress)
        code.finish(refusal.get())
        code.define("try_versions")

    def _define_error(self) -> Code:
        """The numbers in a message are known only for the calling thread's last failure."""
        code, text, texts = Code(self._module, [INT32], POINTER), self._joined.text, self._messages.texts
        status, failure = code.convert(code.parameters[0], INT64), code.address_of(at.FAILURE)
        with code.when((status < 0) | (status >= len(texts))):
            code.finish(code.address_of(text("not a status of this model")))
        forms = ((text(without_details(x)), text(as_format(x)) if "%lld" in as_format(x) else 0) for x in texts)
        table = code.address_of(self._joined.table(word for pair in forms for word in pair))
        plain, pattern = (memory.read_word(table, 2 * status + place, POINTER) for place in range(2))
        with code.when(pattern.eq(0) | status.ne(memory.read_word(failure, _STATUS))):
            code.finish(plain)
        room = memory.offset(failure, _TEXT, INT64)
        numbers = ", ".join(str(memory.read_word(failure, _DETAILS + place)) for place in range(MOST_DETAILS))
        self._module.declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
        code.effect(f"call i32 (ptr, i64, ptr, ...) @snprintf({room}, i64 {_TEXT_BYTES}, {pattern}, {numbers})", INT32)
        code.finish(room)
        return code
