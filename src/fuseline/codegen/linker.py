"""From LLVM IR text to machine code, and from machine code to addresses in this process."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from fuseline.codegen.object_files import undefined_symbols
from fuseline.errors import UnsupportedError
from fuseline.target import Target

if TYPE_CHECKING:
    from fuseline.codegen.builder import Module

# All that generated code may call: CPython's portable C API. Linking fails on any other undefined symbol.
IMPORTS = (
    "PyBytes_FromStringAndSize",
    "PyErr_CheckSignals",
    "PyErr_Clear",
    "PyErr_NoMemory",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsUnsignedLongLongMask",
    "PyLong_AsVoidPtr",
    "PyMem_RawCalloc",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyObject_CallNoArgs",
    "PyObject_CallOneArg",
    "PyThread_acquire_lock",
    "PyThread_acquire_lock_timed",
    "PyThread_release_lock",
    "PyTuple_New",
    "PyTuple_SetItem",
    "Py_DecRef",
    "Py_IncRef",
)

# A context frees its modules. If both were garbage in one cycle, as after Ctrl-C, the collector could close the context
# first, and the module would be freed twice.
_contexts_in_use: set[llvm.ContextRef] = set()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def can_assemble(target: Target) -> bool:
    """llvmlite reads assembly only for the architecture that it runs on."""
    return bool(target.triple.partition("-")[0] == llvm.get_process_triple().partition("-")[0])


def _machine(target: Target, optimize: bool) -> llvm.TargetMachine:
    _initialize()
    triple = target.triple + "-elf" if target.triple.endswith("windows-msvc") else target.triple
    # Level 2 only schedules again and copies some blocks, which takes up to a sixth longer and gains about 1%.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=int(optimize), reloc="pic", codemodel="small"
    )


class Machine:
    """LLVM's back end for a target. Only one thread at a time may use it."""

    def __init__(self, target: Target, optimize: bool = True) -> None:
        self._machine = _machine(target, optimize)
        self._triple, self._layout = self._machine.triple, str(self._machine.target_data)

    def parse(self, text: str) -> llvm.ModuleRef:
        """A module that is ready for `emit`. It has a context of its own, and so shares nothing with any other."""
        header = f'target triple = "{self._triple}"\ntarget datalayout = "{self._layout}"\n'
        _contexts_in_use.add(context := llvm.create_context())
        parsed = llvm.parse_assembly(header + text, context)
        weakref.finalize(parsed, _contexts_in_use.discard, context)
        parsed.verify()  # This raises, where the verifier as a pass would end the process.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        return parsed

    def emit(self, parsed: llvm.ModuleRef) -> Callable[[], bytes]:
        """Generate the machine code, and give a function to call once for the object file.

        llvmlite takes one lock around every call, but LLVM needs none for separate contexts and machines, so this goes
        round it. It is a single call since a thread waits milliseconds for the GIL after each.
        """
        emit, error = ffi.lib.LLVMPY_TargetMachineEmitToMemory, ffi.OutputString()
        buffer = getattr(emit, "_cfn", emit)(self._machine, parsed, True, error)

        def collect() -> bytes:
            with parsed, error:
                if not buffer:
                    raise RuntimeError(str(error))
                image = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
                ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
                return image

        return collect


def assemble(module: Module) -> bytes:
    """The object file of `module`. It holds no address of this process, so it can be stored."""
    machine = Machine(module.target)
    return machine.emit(machine.parse(str(module)))()


class Library:
    """An object file, or several that call each other, loaded into this process. The code is freed with it."""

    def __init__(self, images: bytes | Sequence[bytes], exports: Iterable[str]) -> None:
        images = [images] if isinstance(images, bytes) else images
        if strangers := undefined_symbols(*images) - set(IMPORTS):
            raise UnsupportedError(f"generated code would call a runtime library: {', '.join(sorted(strangers))}")
        try:
            llvm.check_jit_execution()  # The linker would end the process.
        except OSError:
            raise UnsupportedError(
                "cannot load generated code. The system must let this process make memory executable, which SELinux, "
                "systemd's MemoryDenyWriteExecute and macOS's hardened runtime can forbid"
            ) from None
        _initialize()
        builder = llvm.JITLibraryBuilder()
        for image in images:
            builder.add_object_img(image)
        for name in IMPORTS:
            builder.import_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for name in exports:
            builder.export_symbol(name)
        # JITLink maps code and constants together. The older linker can put them too far apart to reach each other.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._tracker = builder.link(self._engine, "fuseline")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
