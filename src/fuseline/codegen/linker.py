"""From LLVM IR text to machine code, and from machine code to addresses in this process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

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


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    triple = target.triple + "-elf" if target.triple.endswith("windows-msvc") else target.triple
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def assemble(module: Module) -> bytes:
    """The object file of `module`. It holds no address of this process, so it can be stored."""
    machine = _machine(module.target)
    context = llvm.create_context()
    with llvm.parse_assembly(str(module), context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()  # This raises, where the verifier as a pass would end the process.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        return bytes(machine.emit_object(parsed))


class Library:
    """An object file loaded into this process. Its code is freed with it."""

    def __init__(self, image: bytes, exports: Iterable[str]) -> None:
        if strangers := undefined_symbols(image) - set(IMPORTS):
            raise UnsupportedError(f"generated code would call a runtime library: {', '.join(sorted(strangers))}")
        try:
            llvm.check_jit_execution()  # The linker would end the process.
        except OSError:
            raise UnsupportedError(
                "cannot load generated code. The system must let this process make memory executable, which SELinux, "
                "systemd's MemoryDenyWriteExecute and macOS's hardened runtime can forbid"
            ) from None
        _initialize()
        builder = llvm.JITLibraryBuilder().add_object_img(image)
        for name in IMPORTS:
            builder.import_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for name in exports:
            builder.export_symbol(name)
        # JITLink maps code and constants together. The older linker can put them too far apart to reach each other.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._tracker = builder.link(self._engine, "fuseline")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
