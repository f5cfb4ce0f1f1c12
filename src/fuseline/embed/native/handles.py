"""`NAME_open` and `NAME_close`. The first handle picks a level and places the weights, and the last one frees them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.cpu.launch import descriptors
from fuseline.cpu.launch.pool_layout import MOST_THREADS
from fuseline.embed.coverage import Coverage
from fuseline.embed.linking import Joined, Word
from fuseline.embed.native import cpu
from fuseline.embed.native import layout as at
from fuseline.embed.native.placing import Placement
from fuseline.embed.programs import Base, Level
from fuseline.embed.weights import StoredWeights
from fuseline.ir.types import BOOL, INT32, INT64, UINT8
from fuseline.prims.define import Array
from fuseline.system import HUGE_PAGE

# Linux's numbers, which may not be those of the machine that compiles.
_ENOMEM, _EINVAL, _ENOTSUP = 12, 22, 95
_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, _MADV_HUGEPAGE = 3, 0x22, 14


def lock(record: Register) -> None:
    record.code.call("pthread_mutex_lock", INT32, memory.offset(record, at.LOCK, INT64))


def unlock(record: Register) -> None:
    record.code.call("pthread_mutex_unlock", INT32, memory.offset(record, at.LOCK, INT64))


def tables_of(handle: Register, coverage: Coverage) -> Register:
    return memory.offset(handle, at.STATE + coverage.most_state * descriptors.WORDS, INT64)


def program_of(number: Register) -> Register:
    """In the level that was picked."""
    level = memory.read_word(number.code.address_of(at.LIBRARY), at.LEVEL, POINTER)
    return memory.offset(memory.read_word(level, at.PROGRAMS, POINTER), number * at.PROGRAM_WORDS, INT64)


class Handles:
    def __init__(
        self, module: Module, joined: Joined, coverage: Coverage, levels: Sequence[Level], stored: StoredWeights
    ) -> None:
        self._module, self._joined, self._coverage = module, joined, coverage
        self._levels, self._stored = levels, stored

    def define(self, name: str) -> None:
        self._joined.zeros(at.LIBRARY, at.LIBRARY_WORDS)
        self._define_fork_handlers()
        self._define_start()
        self._define_close()
        self._define_open().define(f"{name}_open")
        code = Code(self._module, [POINTER])
        with code.when(code.parameters[0].ne(0)):
            code.call("close_handle", None, *code.parameters)
        code.define(f"{name}_close")

    def _record(self, level: Level) -> str:
        table, placements = self._joined.table, level.weights.placements
        pairs = zip(level.programs, self._coverage.versions, strict=True)
        programs: list[Word] = [word for row, version in pairs for word in (*row, version.before, version.after)]
        placed = table(word for placement in placements for word in placement), len(placements), level.weights.size
        links = table(word for base, value in level.links for word in (int(base), value)), len(level.links)
        return table([*placed, *links, table(programs)])

    def _define_fork_handlers(self) -> None:
        """A child has none of its parent's workers. It starts its own when it first runs the model."""
        for name, action in ("before_fork", lock), ("after_fork", unlock), ("in_child", unlock):
            code = Code(self._module, [])
            if name == "in_child":
                code.call("forget_workers", None)
            action(code.address_of(at.LIBRARY))
            code.define(name)

    def _define_start(self) -> None:
        """`start_library()` gives 0, or a value for `errno`."""
        code = Code(self._module, [], INT64)
        library, picked = code.address_of(at.LIBRARY), code.variable(0, POINTER)
        for number, each in reversed(list(enumerate(self._levels))):
            cpu.define_can_run(self._module, self._joined, f"can_run_{number}", each.target)
            with code.when(code.call(f"can_run_{number}", INT64).ne(0)):
                picked.set(code.address_of(self._record(each)))
        with code.when((level := picked.get()).eq(0)):
            code.finish(_ENOTSUP)
        size = memory.read_word(level, at.PLACED_BYTES)
        options = (code.constant(option, INT32) for option in (_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, -1))
        mapping = code.call("mmap", POINTER, code.constant(0, POINTER), size + 2 * HUGE_PAGE, *options, 0)
        with code.when(memory.address(mapping).eq(-1)):
            code.finish(_ENOMEM)
        placed = memory.offset(mapping, -memory.address(mapping) & (HUGE_PAGE - 1))
        code.call("madvise", INT32, placed, (size + HUGE_PAGE // 2) & -HUGE_PAGE, code.constant(_MADV_HUGEPAGE, INT32))
        placements, words = memory.read_word(level, at.PLACEMENTS, POINTER), len(Placement._fields)
        with code.loop(0, memory.read_word(level, at.PLACEMENT_COUNT)) as each_one:
            code.call("place", None, memory.offset(placements, each_one * words, INT64), self._weights(code), placed)
        for field, word in (at.LEVEL, level), (at.MAPPING, mapping), (at.PLACED, placed):
            memory.write_word(library, field, word)
        code.finish(0)
        code.define("start_library")

    def _weights(self, code: Code) -> Register:
        """Through a table, since a large section may be further from the code than an instruction reaches."""
        return memory.read_word(code.address_of(self._joined.table([at.WEIGHTS])), 0, POINTER)

    def _define_open(self) -> Code:
        code = Code(self._module, [INT32], POINTER)
        library, asked = code.address_of(at.LIBRARY), code.convert(code.parameters[0], INT64)

        def fail(error: Operand) -> None:
            memory.store(code.call("__errno_location", POINTER), code.convert(code.spread(error, INT64, 1), INT32))
            code.finish(0)

        with code.when(asked < 0):
            fail(_EINVAL)
        words = at.STATE + self._coverage.most_state * descriptors.WORDS + max(len(x.links) for x in self._levels)
        handle, threads = code.call("calloc", POINTER, words, WORD), code.variable(asked)
        with code.when(handle.eq(0)):
            fail(_ENOMEM)
        with code.when(asked.eq(0)):
            threads.set(code.call("usable_cores", INT64))
        uses_pool = any(base == Base.THREADS for level in self._levels for base, _ in level.links)
        memory.write_word(handle, at.THREADS, code.intrinsic("smin", threads.get(), MOST_THREADS if uses_pool else 1))
        # Outside the lock, since a fork holds the C library's own lock on handlers while it waits for that one.
        with code.when(memory.atomic_update("xchg", memory.offset(library, at.WATCHES_FORKS, INT64), 1).eq(0)):
            code.call("pthread_atfork", INT32, *map(code.address_of, ("before_fork", "after_fork", "in_child")))
        lock(library)
        with code.when((count := memory.read_word(library, at.HANDLES)).eq(0)):
            error = code.call("start_library", INT64)
            with code.when(error.ne(0)):
                unlock(library)
                code.call("free", None, handle)
                fail(error)
        memory.write_word(library, at.HANDLES, count + 1)
        code.call("grow_pool", None, memory.read_word(handle, at.THREADS))
        unlock(library)
        self._fill_links(handle)
        for number, array in enumerate(self._coverage.first_state):
            tensor = memory.offset(handle, at.STATE + number * descriptors.WORDS, INT64)
            with code.when(~self._start_state(tensor, array)):
                code.call("close_handle", None, handle)
                fail(_ENOMEM)
        code.finish(handle)
        return code

    def _fill_links(self, handle: Register) -> None:
        code, tables = handle.code, tables_of(handle, self._coverage)
        library, bases = code.address_of(at.LIBRARY), code.stack_slot(f"[{len(Base)} x i64]")
        values: dict[Base, Operand] = dict.fromkeys(Base, 0)
        values[Base.STORED], values[Base.PLACED] = self._weights(code), memory.read_word(library, at.PLACED)
        values[Base.THREADS], values[Base.TABLES] = memory.read_word(handle, at.THREADS), tables
        for base, value in values.items():
            memory.write_word(bases, int(base), value)
        if any(base == Base.RANDOM for level in self._levels for base, _ in level.links):
            code.call("getentropy", INT32, memory.offset(bases, int(Base.RANDOM), INT64), WORD)
        level = memory.read_word(library, at.LEVEL, POINTER)
        links = memory.read_word(level, at.LINKS, POINTER)
        with code.loop(0, memory.read_word(level, at.LINK_COUNT)) as link:
            start = memory.read_word(bases, memory.read_word(links, 2 * link))
            memory.write_word(tables, link, start + memory.read_word(links, 2 * link + 1))

    def _start_state(self, tensor: Register, array: Array) -> Register:
        """Tells whether there was memory for it."""
        code = tensor.code
        memory.write_word(tensor, descriptors.TYPE, descriptors.type_word(array.dtype, array.ndim))
        memory.write_word(tensor, descriptors.SHAPE, code.address_of(self._joined.table(array.shape)))
        is_made = code.call("new_output", BOOL, code.constant(0, POINTER), 0, tensor)
        with code.when(is_made):
            data, size = memory.read_word(tensor, descriptors.DATA, POINTER), array.nbytes
            if np.ascontiguousarray(array).reshape(-1).view(UINT8).any():
                code.call("copy", None, data, memory.offset(self._weights(code), self._stored.add(array)), size)
            else:
                code.call("memset", POINTER, data, code.constant(0, INT32), size)
        return is_made

    def _define_close(self) -> None:
        code = Code(self._module, [POINTER])
        (handle,), library = code.parameters, code.address_of(at.LIBRARY)
        with code.loop(0, len(self._coverage.versions)) as number:
            program = program_of(number)
            workspaces = memory.read_word(
                tables_of(handle, self._coverage), memory.read_word(program, at.TABLE), POINTER
            )
            code.call(memory.read_word(program, at.RELEASE, POINTER), None, workspaces)
        code.call("free_tensors", None, memory.offset(handle, at.STATE, INT64), self._coverage.most_state)
        code.call("free", None, handle)
        lock(library)
        memory.write_word(library, at.HANDLES, left := memory.read_word(library, at.HANDLES) - 1)
        with code.when(left.eq(0)):
            code.call("end_pool", None)
            size = memory.read_word(memory.read_word(library, at.LEVEL, POINTER), at.PLACED_BYTES)
            code.call("munmap", INT32, memory.read_word(library, at.MAPPING, POINTER), size + 2 * HUGE_PAGE)
        unlock(library)
        code.define("close_handle")
