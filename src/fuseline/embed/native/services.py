"""What the entry, the workspaces and the pool ask of their surroundings, from the C library in place of CPython."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Register
from fuseline.codegen.sizes import TOO_MANY_BYTES
from fuseline.cpu.launch import descriptors, workspace
from fuseline.ir.types import BOOL, FLOAT64, INT32, INT64
from fuseline.target import LINE, Target

# All that a library may call, besides the user's operators. The last two come from the linker.
IMPORTS = frozenset(
    """
    malloc calloc free mmap munmap madvise memmove memset strcasecmp snprintf fopen fscanf fclose
    getenv getauxval getentropy __errno_location usleep sched_getaffinity sched_yield sem_init sem_post sem_wait
    pthread_atfork pthread_create pthread_join pthread_mutex_lock pthread_mutex_unlock
    __tls_get_addr _GLOBAL_OFFSET_TABLE_
    """.split()  # noqa: SIM905
)

_KEY_STEP = 0x2545F4914F6CDD1D  # Odd, and unrelated to the step by which a call's operators advance its key.


def services_module(target: Target) -> Module:
    """`entry.py` describes most of these. A lock is a semaphore."""
    module = Module(target)
    for define in workspace.define_copy, _define_memory, _define_locks, _define_new_output, _define_calls:
        define(module)
    return module


def rank_of(tensor: Register) -> Register:
    return tensor.code.convert(memory.read_word(tensor, descriptors.TYPE, INT32), INT64)


def item_bytes(tensor: Register) -> Register:
    return (memory.read_word(tensor, descriptors.TYPE) >> 43) & 31


def clear(tensor: Register) -> None:
    for field in range(descriptors.WORDS):
        memory.write_word(tensor, field, 0)


def _define_memory(module: Module) -> None:
    for name, own, parameters in ("PyMem_RawMalloc", "malloc", [INT64]), ("PyMem_RawCalloc", "calloc", [INT64] * 2):
        code = Code(module, parameters, POINTER)
        code.finish(code.call(own, POINTER, *code.parameters))
        code.define(name)
    code = Code(module, [POINTER])
    code.call("free", None, *code.parameters)
    code.define("PyMem_RawFree")


def _define_locks(module: Module) -> None:
    code = Code(module, [POINTER, INT32], INT32)
    with code.forever():  # A signal ends the wait early.
        code.leave_if(code.call("sem_wait", INT32, code.parameters[0]).eq(0))
    code.finish(1)
    code.define("PyThread_acquire_lock")

    code = Code(module, [POINTER, INT64, INT32], INT32)  # The pool only naps by this, on a lock that is never released.
    code.call("usleep", INT32, code.convert(code.parameters[1], INT32))
    code.finish(0)
    code.define("PyThread_acquire_lock_timed")

    code = Code(module, [POINTER])
    code.call("sem_post", INT32, *code.parameters)
    code.define("PyThread_release_lock")


def _define_new_output(module: Module) -> None:
    """A tensor of the library's own is one allocation, which starts with its shape. `free_tensors` empties some."""
    code = Code(module, [POINTER, INT64, POINTER], BOOL)
    tensor = code.parameters[2]
    rank, shape = rank_of(tensor), memory.read_word(tensor, descriptors.SHAPE, POINTER)
    size, rough = code.variable(item_bytes(tensor)), code.variable(code.convert(item_bytes(tensor), FLOAT64))
    with code.loop(0, rank) as axis:
        size.set(size.get() * (length := memory.read_word(shape, axis)))
        rough.set(rough.get() * code.convert(length, FLOAT64))
    block = code.variable(0, POINTER)
    with code.when(rough.get() < float(TOO_MANY_BYTES)):
        block.set(code.call("malloc", POINTER, rank * WORD + LINE + size.get()))
    memory.write_word(tensor, descriptors.SHAPE, start := block.get())
    with code.when(start.eq(0)):
        code.finish(0)
    code.call("copy", None, start, shape, rank * WORD)
    memory.write_word(tensor, descriptors.DATA, (memory.address(start) + rank * WORD + LINE) & -LINE)
    for field, word in (descriptors.DEVICE, descriptors.CPU), (descriptors.STRIDES, 0), (descriptors.BYTE_OFFSET, 0):
        memory.write_word(tensor, field, word)
    code.finish(1)
    code.define("new_output")

    code = Code(module, [POINTER, INT64])
    with code.loop(0, code.parameters[1]) as number:
        tensor = memory.offset(code.parameters[0], number * descriptors.WORDS, INT64)
        code.call("free", None, memory.read_word(tensor, descriptors.SHAPE, POINTER))
        clear(tensor)
    code.define("free_tensors")


def _define_calls(module: Module) -> None:
    for name in "begin_run", "end_run":
        Code(module, [POINTER]).define(name)

    for name in "is_interrupted", "is_cancelled":
        code = Code(module, [POINTER], BOOL)
        code.finish(0)
        code.define(name)

    code = Code(module, [POINTER, POINTER, POINTER], BOOL)  # A stream is a word in the handle, set when that is opened.
    _, stream, key = code.parameters
    memory.write_word(key, 0, memory.atomic_update("add", stream, _KEY_STEP))
    code.finish(1)
    code.define("draw_key")
