"""A program loaded into this process: its links filled in, and its entry made a Python builtin."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fuseline import system
from fuseline.codegen.linker import Library
from fuseline.cpu.launch.links import EXPORTS, Descriptor, GuardedReserve, Link, Program, Service, Weight
from fuseline.cpu.launch.pool import shared_pool
from fuseline.errors import RunError

if TYPE_CHECKING:
    from fuseline.cpu.launch.guard_pages import GuardedSlots
    from fuseline.prims.define import Array

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # Its place in NumPy's table of C functions, which is part of NumPy's ABI.


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _new_array_address() -> int:
    open_capsule = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = ctypes.cast(open_capsule(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(ctypes.c_void_p))
    return int(table[_NEW_FROM_DESCR])


def canonical_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The one object for `dtype` that an entry accepts. Equal dtypes can be other objects: long and long long."""
    return np.dtype(dtype.name)


# The collector finalizes the members of a cycle in any order, so a library is kept out of reach until it is released.
_LIBRARIES: dict[int, Library] = {}


class _Loaded(int):
    """The address of the table of links. The builtin holds it, and through it everything that the code touches."""

    def hold(self, library: Library, table: Array, *others: object) -> None:
        _LIBRARIES[id(self)] = library
        self._libraries, self._table, self._others = _LIBRARIES, table, others
        self._release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["release"])

    def __del__(self) -> None:
        self._release(int(self._table[0]))
        del self._libraries[id(self)]


class Executable:
    """`entry(*arrays)` gives the results, or bytes: empty if the call does not fit, else something for `fail`."""

    def __init__(
        self, program: Program, weights: Mapping[Weight, Array], threads: int, timings: Array | None = None
    ) -> None:
        self._messages, self._links = program.messages, program.links
        library = Library(program.image, EXPORTS)
        callbacks: list[GuardedSlots] = []

        def resolve(link: Link) -> int:
            if isinstance(link, Weight):
                return weights[link].ctypes.data
            if isinstance(link, GuardedReserve):
                from fuseline.cpu.launch import guard_pages

                callbacks.append(guard_pages.GuardedSlots(link.side))
                return callbacks[-1].address
            if isinstance(link, Descriptor):
                return id(canonical_dtype(link.dtype))
            services: dict[Service, Callable[[], int]] = {
                Service.FREE_WORKSPACES: lambda: 0,
                Service.ARRAY_TYPE: lambda: id(np.ndarray),
                Service.NEW_ARRAY: _new_array_address,
                Service.POOL: lambda: shared_pool(threads).address,
                Service.DISPATCH: lambda: shared_pool(threads).dispatch,
                Service.THREADS: lambda: threads,
                Service.MADVISE: system.madvise_address,
                Service.ENTROPY: _seed,
                Service.TIMINGS: lambda: 0 if timings is None else timings.ctypes.data,
            }
            return services[link]()

        self._table = np.array([resolve(link) for link in program.links], np.uint64)
        definition = _MethodDef(b"entry", library["entry"], _METH_FASTCALL, None)
        loaded = _Loaded(self._table.ctypes.data)
        loaded.hold(library, self._table, definition, dict(weights), timings, callbacks)
        new_builtin = _python_function(
            "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        self.entry: Callable[..., Any] = new_builtin(ctypes.addressof(definition), loaded, None)
        if Service.ENTROPY in program.links:
            _RANDOM.add(self)

    def __call__(self, *arrays: Array) -> Any:
        """For arrays that are row-major and pass the program's guards."""
        result = self.entry(*arrays)
        if result.__class__ is not bytes:
            return result
        if not result:
            raise RunError("the call does not fit the program: an input fails a guard, or is not row-major")
        self.fail(result)

    def fail(self, report: bytes) -> NoReturn:
        status, *details = struct.unpack(f"{len(report) // 8}q", report)
        message = self._messages[status]
        raise RunError(message.format(*details, *["..."] * message.count("{}")))

    def reseed(self) -> None:
        self._table[self._links.index(Service.ENTROPY)] = _seed()


def _seed() -> int:
    return int.from_bytes(os.urandom(8))


def _reseed_all() -> None:
    """A forked child must not draw its parent's numbers."""
    for executable in _RANDOM:
        executable.reseed()


_RANDOM: weakref.WeakSet[Executable] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_all)
