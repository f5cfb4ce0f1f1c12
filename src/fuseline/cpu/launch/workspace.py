"""A workspace: the record of words, and the memory hanging from it, that one running call has to itself."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu.launch.descriptors import MOST_DETAILS
from fuseline.ir.types import BOOL, INT32, INT64, UINT8
from fuseline.system import HUGE_PAGE
from fuseline.target import LINE

NEXT, BUSY, CALLER, CALLS, WORK_SINCE_POLL, FAULT, DETAILS = range(7)
SLOTS = DETAILS + MOST_DETAILS
ALLOCATION, START, CAPACITY, MOST_NEEDED = range(4)  # A slot's words. The last is since it was reviewed.
SLOT_WORDS = 4
ARENA_SLOT, SCRATCH_SLOT, SHARED_SLOT, FIRST_HEAP_SLOT = range(4)

_MADV_HUGEPAGE = 14
PAGE = 4096
_CALLS_BETWEEN_REVIEWS = 256
_SPARE_BYTES = 4 << 20


def slot_record(workspace: Register, slot: Register | int) -> Register:
    return memory.offset(workspace, slot * SLOT_WORDS + SLOTS, INT64)


def take(head: Register, words: int) -> Register:
    """A workspace of the list at `head` that no other call is using, or a new one. It is null without memory for that.

    The list only grows, and a workspace is claimed by its own flag. So there is no lock, and no need of the GIL.
    """
    code = head.code
    taken = code.variable(memory.atomic_load(head, POINTER))
    with code.forever():
        code.leave_if(taken.get().eq(0))
        code.leave_if(memory.compare_and_swap(memory.offset(taken.get(), BUSY, INT64), 0, 1))
        taken.set(memory.read_word(taken.get(), NEXT, POINTER))
    with code.when(taken.get().eq(0)):
        taken.set(fresh := code.call("PyMem_RawCalloc", POINTER, words, memory.WORD))
        with code.when(fresh.ne(0)), code.forever():
            memory.write_word(fresh, BUSY, 1)
            memory.write_word(fresh, NEXT, first := memory.atomic_load(head))
            code.leave_if(memory.compare_and_swap(head, first, memory.address(fresh)))
    return taken.get()


def review(workspace: Register, slots: int) -> None:
    """Every so many calls, free each slot that was far too large for all of them, as it is after one huge call."""
    code = workspace.code
    memory.write_word(workspace, CALLS, calls := memory.read_word(workspace, CALLS) + 1)
    with code.when((calls & (_CALLS_BETWEEN_REVIEWS - 1)).eq(0)), code.loop(0, slots) as number:
        slot = slot_record(workspace, number)
        allocation, capacity = memory.read_word(slot, ALLOCATION, POINTER), memory.read_word(slot, CAPACITY)
        with code.when(allocation.ne(0) & ((capacity - _SPARE_BYTES >> 2) > memory.read_word(slot, MOST_NEEDED))):
            code.call("PyMem_RawFree", None, allocation)
            for field in ALLOCATION, START, CAPACITY:
                memory.write_word(slot, field, 0)
        memory.write_word(slot, MOST_NEEDED, 0)


def give_back(workspace: Register) -> None:
    memory.atomic_store(memory.offset(workspace, BUSY, INT64), 0)


def define_copy(module: Module) -> None:
    """`copy(to, from, bytes)`."""
    code = Code(module, [POINTER, POINTER, INT64])
    target, source, count = code.parameters
    whole = count & -LINE
    for begin, end, width in (0, whole, LINE), (whole, count, 1):
        with code.loop(begin, end, width) as at:
            memory.store(memory.offset(target, at), memory.load(memory.offset(source, at), UINT8, width))
    code.define("copy")


def define_copy_pages(module: Module) -> str:
    """A kernel whose arguments are those of `copy`, and whose unit is a page."""
    if "copy_pages" in module.functions:
        return "copy_pages"
    code = Code(module, [POINTER, INT64, INT64, POINTER])
    arguments, begin, end, _ = code.parameters
    target, source = (memory.offset(memory.read_word(arguments, field, POINTER), begin * PAGE) for field in (0, 1))
    code.call(
        "copy", None, target, source, code.intrinsic("smin", end * PAGE, memory.read_word(arguments, 2)) - begin * PAGE
    )
    return code.define("copy_pages")


def define_reserve(module: Module) -> None:
    """`reserve(slot, bytes, kept, madvise)`: whether the slot now has room. Its first `kept` bytes survive."""
    code = Code(module, [POINTER, INT64, INT64, POINTER], BOOL)
    slot, needed, kept, madvise = code.parameters
    old = memory.read_word(slot, ALLOCATION, POINTER)
    memory.write_word(slot, MOST_NEEDED, code.intrinsic("smax", memory.read_word(slot, MOST_NEEDED), needed))
    with code.when((needed <= memory.read_word(slot, CAPACITY)) & old.ne(0)):
        code.finish(1)
    capacity = needed + kept  # A slot that is appended to doubles.
    alignment = code.select(capacity < HUGE_PAGE // 2, LINE, HUGE_PAGE)
    capacity = (capacity + alignment - 1) & -alignment
    allocation = code.call("PyMem_RawMalloc", POINTER, capacity + alignment)
    with code.when(allocation.eq(0)):
        code.finish(0)
    start = memory.offset(allocation, -memory.address(allocation) & (alignment - 1))
    with code.when(madvise.ne(0) & alignment.eq(HUGE_PAGE)):
        code.call(madvise, INT32, start, capacity, code.constant(_MADV_HUGEPAGE, INT32))
    code.call("copy", None, start, memory.read_word(slot, START, POINTER), kept)
    code.call("PyMem_RawFree", None, old)
    for field, value in (ALLOCATION, allocation), (START, start), (CAPACITY, capacity):
        memory.write_word(slot, field, value)
    code.finish(1)
    code.define("reserve")


def define_release(module: Module, slots: int) -> None:
    """`release(workspace)` frees a list of workspaces."""
    code = Code(module, [POINTER])
    remaining = code.variable(code.parameters[0])
    with code.forever():
        workspace = remaining.get()
        code.leave_if(workspace.eq(0))
        with code.loop(0, slots) as slot:
            code.call("PyMem_RawFree", None, memory.read_word(slot_record(workspace, slot), ALLOCATION, POINTER))
        remaining.set(memory.read_word(workspace, NEXT, POINTER))
        code.call("PyMem_RawFree", None, workspace)
    code.define("release", optimize=False)
