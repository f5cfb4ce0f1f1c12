"""The guarded table of a function's compiled versions."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

from fuseline import log
from fuseline import trace as t
from fuseline.errors import InputError, OperandError
from fuseline.formats.source import Port
from fuseline.ir.graph import Graph
from fuseline.prims.define import Array
from fuseline.runtime.compiler import Version
from fuseline.runtime.inputs import check_against, row_major
from fuseline.runtime.session import Session
from fuseline.trace.signature import TensorFunction

MOST_VERSIONS = 16  # Past this, the one that was used longest ago is dropped.

# One compilation at a time in a process, and none under way at a fork, whose child would inherit LLVM half-way.
_COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )


class VersionTable:
    """Calls run the first version whose guards they pass. Otherwise another is compiled, with more sizes symbolic.

    `latest` is the version used last, whose `entry` a caller that cannot afford a Python frame may try first.
    """

    def __init__(self, function: TensorFunction, ports: Sequence[Port], session: Session) -> None:
        self._function, self._ports, self.session = function, tuple(ports), session
        self._versions: tuple[Version, ...] = ()
        self._first_sizes: dict[tuple[int, int, int], int] = {}  # By input, rank and axis.
        self._varied: set[tuple[int, int, int]] = set()
        self._misleading_names: set[str] = set()
        self.latest: Version | None = None

    def __call__(self, *arrays: Array) -> Any:
        for version in self._versions:
            result = version.entry(*arrays)
            if result.__class__ is not bytes:
                if version is not self.latest:
                    self._promote(version)
                return result
            if result:
                version.executable.fail(result)
        arrays = tuple(map(row_major, arrays))
        return self.resolve(arrays)(*arrays)

    def resolve(self, arrays: Sequence[Array]) -> Version:
        """The version for this call, compiled if need be."""
        for port, array in zip(self._ports, arrays, strict=True):
            check_against(port, array)
        version = self._find(arrays)
        if version is None:
            with _COMPILING:
                version = self._find(arrays) or self._compile(arrays)
                self._promote(version)
        self._promote(version)
        return version

    def trace(self, arrays: Sequence[Array]) -> tuple[Graph, Any]:
        """The primitive graph for this call, and the note that the function left."""
        notes = []

        def function(inputs: list[t.Tensor]) -> Sequence[t.Tensor]:
            results = self._function(inputs)
            notes.append(t.current().note)
            return results

        try:
            return t.trace_function(function, self._examples(arrays)), notes[0]
        except OperandError as error:
            shapes = ", ".join(f"'{port.name}' {x.shape}" for port, x in zip(self._ports[:8], arrays, strict=False))
            error.args = (f"{error}. The inputs' shapes are {shapes}" if shapes else str(error),)
            raise

    def _find(self, arrays: Sequence[Array]) -> Version | None:
        return next((version for version in self._versions if version.premises.objection(arrays) is None), None)

    def _promote(self, version: Version) -> None:
        self._versions = (version, *(other for other in self._versions if other is not version))[:MOST_VERSIONS]
        self.latest = version

    def _compile(self, arrays: Sequence[Array]) -> Version:
        graph, note = self.trace(arrays)
        if self._versions:
            self.session.stats.guard_failures += 1
            log.write("guards", f"compiling again, because {self._versions[0].premises.objection(arrays)}")
        return Version(graph, self.session, note)

    def _examples(self, arrays: Sequence[Array]) -> list[t.Example]:
        sizes_by_name: dict[str, int] = {}
        for port, array in zip(self._ports, arrays, strict=True):
            for name, size in zip(port.shape or (), array.shape, strict=False):
                if isinstance(name, str) and sizes_by_name.setdefault(name, size) != size:
                    self._misleading_names.add(name)
        examples = []
        for place, (port, array) in enumerate(zip(self._ports, arrays, strict=True)):
            names = tuple(self._symbol_name(place, array, axis) for axis in range(array.ndim))
            limits = tuple(self._bound(port, array, axis) for axis in range(array.ndim))
            examples.append(t.Example(port.name, array, names, limits))
        return examples

    def _symbol_name(self, place: int, array: Array, axis: int) -> str | None:
        port, key = self._ports[place], (place, array.ndim, axis)
        if self._first_sizes.setdefault(key, array.shape[axis]) != array.shape[axis]:
            self._varied.add(key)
        declared = None if port.shape is None else port.shape[axis]
        if isinstance(declared, int) or (port.shape is None and key not in self._varied):
            return None
        return declared if declared and declared not in self._misleading_names else f"{port.name}_{axis}"

    def _bound(self, port: Port, array: Array, axis: int) -> int | None:
        """A dynamic axis is bounded by its own name, or else as the batch if it is first and the sequence if second."""
        declared, bounds = None if port.shape is None else port.shape[axis], self.session.bounds
        name = declared if declared in bounds else dict(enumerate(("batch", "seq"))).get(axis)
        if port.shape is None or isinstance(declared, int) or not isinstance(name, str) or name not in bounds:
            return None
        if array.shape[axis] > bounds[name]:
            raise InputError(
                f"input '{port.name}' has size {array.shape[axis]} on axis {axis} ({declared or name}), "
                f"but the model was loaded with a bound of {name}={bounds[name]}"
            )
        return bounds[name]
