"""A program loaded into this process: its links filled in, and its entry made a Python builtin."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fuseline import cancellation, system
from fuseline.codegen.linker import Library
from fuseline.cpu.launch.descriptors import OUT_OF_MEMORY, type_word
from fuseline.cpu.launch.links import (
    EXPORTS,
    Callout,
    Counters,
    Dtypes,
    GuardedReserve,
    KeyStream,
    Link,
    Program,
    Service,
    Weight,
)
from fuseline.cpu.launch.pool import shared_pool
from fuseline.errors import OutOfMemoryError, RunError

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.random_streams import RandomStreams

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


def load_program(
    program: Program, weights: Mapping[Weight, Array], threads: int, streams: RandomStreams, timings: Array | None
) -> Callable[..., Any]:
    """The program's builtin, which `builtin.py` describes."""
    library = Library(program.objects, EXPORTS)
    held: list[object] = [dict(weights), timings]

    def hold(item: Any) -> int:
        held.append(item)
        return item.ctypes.data if isinstance(item, np.ndarray) else id(item)

    services: dict[Service, Callable[[], int]] = {
        Service.WORKSPACES: lambda: 0,
        Service.NONE: lambda: id(None),
        Service.RAISE: lambda: hold(functools.partial(_raise, program.messages)),
        Service.ARRAY_TYPE: lambda: id(np.ndarray),
        Service.NEW_ARRAY: _new_array_address,
        Service.POOL: lambda: shared_pool(threads).address,
        Service.DISPATCH: lambda: shared_pool(threads).dispatch,
        Service.THREADS: lambda: threads,
        Service.MADVISE: system.madvise_address,
        Service.TIMINGS: lambda: 0 if timings is None else timings.ctypes.data,
        Service.CANCELLATIONS: lambda: ctypes.addressof(cancellation.PENDING),
        Service.CHECK_CANCELLATION: lambda: hold(cancellation.check),
    }

    def resolve(link: Link) -> int:
        match link:
            case Weight():
                return weights[link].ctypes.data
            case Dtypes(dtypes):
                return hold(np.array([(id(canonical_dtype(x)), type_word(x)) for x in dtypes], np.uint64))
            case KeyStream(name):
                return hold(streams.get(name))
            case GuardedReserve(side):
                from fuseline.cpu.launch.guard_pages import GuardedSlots

                held.append(slots := GuardedSlots(side))
                return slots.address
            case Callout(site):
                from fuseline.cpu.launch.callouts import c_address, python_callback

                held.append(site)
                return c_address(site) if site.operator.is_native else hold(python_callback(site))
            case Counters(site):
                from fuseline.cpu.probes import tick_seconds

                site.operator.tally.tick_seconds = tick_seconds
                return hold(site.operator.tally.native)
        return services[link]()

    table = np.array([resolve(link) for link in program.links], np.uint64)
    definition = _MethodDef(b"call", library["builtin"], _METH_FASTCALL, None)
    loaded = _Loaded(table.ctypes.data)
    loaded.hold(library, table, definition, held)
    new_builtin = _python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    builtin: Callable[..., Any] = new_builtin(ctypes.addressof(definition), loaded, None)
    return builtin


def _raise(messages: Sequence[str], report: bytes) -> NoReturn:
    status, *details = struct.unpack(f"{len(report) // 8}q", report)
    error = OutOfMemoryError if status == OUT_OF_MEMORY else RunError
    raise error(messages[status].format(*details, *["..."] * messages[status].count("{}")))
