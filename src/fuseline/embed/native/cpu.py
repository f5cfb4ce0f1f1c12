"""Asking the CPU which of a library's levels it can run, and the system how many cores the process may use."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.embed.linking import Joined
from fuseline.ir.types import INT32, INT64, UINT32, UINT64
from fuseline.target import LEVELS, Target

# `void cpuid(int64_t leaf, int64_t subleaf, uint32_t eax_ebx_ecx_edx[4])`. LLVM has no intrinsic for the instruction,
# and llvmlite assembles inline text only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x80000000
# What each level adds to the one below, by the x86-64 psABI, and each optional feature: leaf, subleaf, register, bits.
_NEEDS: dict[str, list[tuple[int, int, int, tuple[int, ...]]]] = {
    "baseline": [(1, 0, _ECX, (0, 9, 13, 19, 20, 23)), (_EXTENDED + 1, 0, _ECX, (0,))],
    "avx2": [(1, 0, _ECX, (12, 22, 26, 27, 28, 29)), (7, 0, _EBX, (3, 5, 8)), (_EXTENDED + 1, 0, _ECX, (5,))],
    "avx512": [(7, 0, _EBX, (16, 17, 28, 30, 31))],
    "+avx512vnni": [(7, 0, _ECX, (11,))],
    "+avxvnni": [(7, 1, _EAX, (4,))],
}
_SAVED_REGISTERS = {"avx2": 0x06, "avx512": 0xE6}  # The bits of XCR0 by which the system says that it saves them.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20

_AFFINITY_WORDS = 128
# A container's quota and period, under each version of control groups. The second has both in one file.
_QUOTAS = (
    ("/sys/fs/cgroup/cpu.max", "%ld", "/sys/fs/cgroup/cpu.max", "%*s %ld"),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "%ld", "/sys/fs/cgroup/cpu/cpu.cfs_period_us", "%ld"),
)


def define_can_run(module: Module, joined: Joined, name: str, target: Target) -> None:
    """`int64_t name(void)`: whether this CPU runs the code for `target`, and `FUSELINE_CPU` allows that."""
    code = Code(module, [], INT64)
    if target.is_x86:
        _test_cap(code, joined, target)
        _test_x86(code, joined, target)
    elif target.has("dotprod"):
        _fail_if((code.call("getauxval", INT64, _AT_HWCAP) & _HWCAP_ASIMDDP).eq(0))
    code.finish(1)
    code.define(name)


def _fail_if(condition: Register) -> None:
    with condition.code.when(condition):
        condition.code.finish(0)


def _test_cap(code: Code, joined: Joined, target: Target) -> None:
    cap = code.call("getenv", POINTER, code.address_of(joined.text("FUSELINE_CPU")))
    with code.when(cap.ne(0)):
        for lower in LEVELS[: LEVELS.index(target.level)]:
            _fail_if(code.call("strcasecmp", INT32, cap, code.address_of(joined.text(lower))).eq(0))


def _test_x86(code: Code, joined: Joined, target: Target) -> None:
    instructions = f"[{len(_CPUID)} x i8] [{', '.join(f'i8 {byte}' for byte in _CPUID)}]"
    head = f"define internal void @cpu.id(i64, i64, ptr) naked nounwind noinline prologue {instructions}"
    joined.module.functions["cpu.id"] = f"{head} {{\nunreachable\n}}"
    answers = code.stack_slot("[4 x i32]")

    def ask(leaf: int, subleaf: int, register: int) -> Register:
        code.call("cpu.id", None, leaf, subleaf, answers)
        return memory.load(memory.offset(answers, register, UINT32), UINT32)

    for need in (*LEVELS[: LEVELS.index(target.level) + 1], *filter(None, target.features.split(","))):
        for leaf, subleaf, register, bits in _NEEDS[need]:
            _fail_if(ask(leaf & _EXTENDED, 0, _EAX) < leaf)
            if subleaf:
                _fail_if(ask(leaf, 0, _EAX) < subleaf)
            _fail_if((~ask(leaf, subleaf, register) & sum(1 << bit for bit in bits)).ne(0))
    if saved := _SAVED_REGISTERS.get(target.level):  # Only now is the instruction known to exist.
        _fail_if((~code.call("llvm.x86.xgetbv", INT64, code.constant(0, INT32)) & saved).ne(0))


def define_usable_cores(module: Module, joined: Joined) -> None:
    """`int64_t usable_cores(void)`."""
    code = Code(module, [POINTER, POINTER], INT64)
    path, pattern = code.parameters
    memory.write_word(number := code.stack_slot("i64"), 0, 0)
    file = code.call("fopen", POINTER, path, code.address_of(joined.text("re")))
    with code.when(file.ne(0)):
        module.declarations["fscanf"] = "declare i32 @fscanf(ptr, ptr, ...)"
        code.effect(f"call i32 (ptr, ptr, ...) @fscanf({file}, {pattern}, {number})", INT32)
        code.call("fclose", INT32, file)
    code.finish(memory.read_word(number, 0))
    code.define("number_in_file")

    code = Code(module, [], INT64)
    cores, mask = code.variable(0), code.stack_slot(f"[{_AFFINITY_WORDS} x i64]")
    outcome = code.call("sched_getaffinity", INT32, code.constant(0, INT32), _AFFINITY_WORDS * memory.WORD, mask)
    with code.when(outcome.eq(0)), code.loop(0, _AFFINITY_WORDS) as word:
        cores.set(cores.get() + code.bitcast(code.intrinsic("ctpop", memory.read_word(mask, word, UINT64)), INT64))
    for files in _QUOTAS:
        texts = [code.address_of(joined.text(text)) for text in files]
        quota, period = (code.call("number_in_file", INT64, *pair) for pair in (texts[:2], texts[2:]))
        with code.when((quota > 0) & (period > 0)):
            cores.set(code.intrinsic("smin", cores.get(), (quota + period - 1) / period))
    code.finish(code.intrinsic("smax", cores.get(), 1))
    code.define("usable_cores")
