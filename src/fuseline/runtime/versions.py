"""The guarded table of a function's compiled versions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fuseline import log
from fuseline import trace as t
from fuseline.errors import InputError, OperandError
from fuseline.formats.source import Port
from fuseline.ir.dims import Shape
from fuseline.ir.graph import Graph
from fuseline.prims.define import Array
from fuseline.runtime.compiler import COMPILING, Version
from fuseline.runtime.fingerprint import fingerprint
from fuseline.runtime.inputs import check_against, row_major
from fuseline.runtime.session import BOUNDED_AXES, Session
from fuseline.runtime.shelf import Symbols
from fuseline.trace.signature import TensorFunction

MOST_VERSIONS = 16  # Past this, the one that was used longest ago is dropped.


class VersionTable:
    """Calls run the first version whose guards they pass. Otherwise another is compiled, with more sizes symbolic.

    `latest` is the version used last, whose `entry` a caller that cannot afford a Python frame may try first.
    `is_whole_call` says that the function is the session's whole model, and leaves no note.
    """

    def __init__(
        self, function: TensorFunction, ports: Sequence[Port], session: Session, is_whole_call: bool = False
    ) -> None:
        self._is_whole_call = is_whole_call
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
            with COMPILING:
                version = self._find(arrays) or self._compile(arrays)
                self._promote(version)
        self._promote(version)
        return version

    def trace(self, arrays: Sequence[Array], symbols: Symbols | None = None) -> tuple[Graph, Any]:
        """The primitive graph for this call, and the note that the function left."""
        notes, examples = [], self._examples(arrays)
        if symbols is not None:
            examples = [replace(example, symbols=names) for example, names in zip(examples, symbols, strict=True)]

        def function(inputs: list[t.Tensor]) -> Sequence[t.Tensor]:
            results = self._function(inputs)
            notes.append(t.current().note)
            return results

        try:
            return t.trace_function(function, examples), notes[0]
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
        self._check_bounds(arrays)
        symbols = tuple(example.symbols for example in self._examples(arrays))
        if self._is_whole_call and (stored := self.session.shelf.whole_call(arrays)):
            return Version.load(stored, self.session)
        graph, note = self.trace(arrays)
        digest = None if self._is_whole_call else fingerprint(graph)
        if digest and (version := self._load_part(arrays, {symbols: (digest, note)})):
            graph.clear()
            return version
        if self._versions:
            self.session.stats.guard_failures += 1
            log.write("guards", f"compiling again, because {self._versions[0].premises.objection(arrays)}")
        version = Version(graph, self.session, note, self._is_whole_call, digest, symbols)
        self.session.on_version(self, arrays, version)
        return version

    def _load_part(self, arrays: Sequence[Array], traces: dict[Symbols, tuple[str, Any]]) -> Version | None:
        """Stored code may have more sizes symbolic than this table would choose, having seen other calls first."""
        shelf, names = self.session.shelf, [port.name for port in self._ports]
        for label in sorted(shelf.stored_for(arrays), key=lambda label: label.symbols not in traces):
            if label.trace is None or [name for name, _, _ in label.premises.inputs] != names:
                continue
            if label.symbols not in traces:
                graph, note = self.trace(arrays, label.symbols)
                traces[label.symbols] = fingerprint(graph), note
                graph.clear()
            digest, note = traces[label.symbols]
            if digest == label.trace and (stored := shelf.take(label)):
                return Version.load(stored, self.session, note)
        return None

    def _examples(self, arrays: Sequence[Array]) -> list[t.Example]:
        sizes_by_name: dict[str, int] = {}
        for port, array in zip(self._ports, arrays, strict=True):
            for name, size in zip(port.shape or (), array.shape, strict=False):
                if isinstance(name, str) and sizes_by_name.setdefault(name, size) != size:
                    self._misleading_names.add(name)
        examples = []
        for place, (port, array) in enumerate(zip(self._ports, arrays, strict=True)):
            names = tuple(self._symbol_name(place, array, axis) for axis in range(array.ndim))
            limits = tuple(self._limit(port, array, axis) for axis in range(array.ndim))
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

    def _bound_name(self, port: Port, axis: int) -> str | None:
        """A dynamic axis is bounded by its own name, or else as the batch if it is first and the sequence if second."""
        if port.shape is None or isinstance(declared := port.shape[axis], int):
            return None
        bounds = self.session.bounds
        name = declared if declared in (*bounds, *BOUNDED_AXES) else dict(enumerate(BOUNDED_AXES)).get(axis)
        return name if name in bounds else None

    def _limit(self, port: Port, array: Array, axis: int) -> int | None:
        """The bound of an axis, unless the array is past it, which `_check_bounds` allows only of a fixed size."""
        name = self._bound_name(port, axis)
        return self.session.bounds[name] if name and array.shape[axis] <= self.session.bounds[name] else None

    def _check_bounds(self, arrays: Sequence[Array]) -> None:
        for place, (port, array) in enumerate(zip(self._ports, arrays, strict=True)):
            for axis, size in enumerate(array.shape):
                name = self._bound_name(port, axis)
                if not name or size <= self.session.bounds[name]:
                    continue
                declared = (port.shape or ())[axis]
                if declared or not self._is_fixed(arrays, place, axis):
                    raise InputError(
                        f"input '{port.name}' has size {size} on axis {axis} ({declared or name}), "
                        f"but the model was loaded with a bound of {name}={self.session.bounds[name]}"
                    )

    def _is_fixed(self, arrays: Sequence[Array], place: int, axis: int) -> bool:
        """Whether the model takes only this size on an axis, which is then a layer's width and no sequence."""
        size = arrays[place].shape[axis]
        shapes = self._accepted_shapes(arrays)
        if shapes is None or shapes[place][axis] != size:
            return False
        # A loop that is unrolled over a sequence guards its length too, but would take another.
        shorter = [x.take(range(size - 1), axis) if x.shape[axis : axis + 1] == (size,) else x for x in arrays]
        return self._accepted_shapes(shorter) is None

    def _accepted_shapes(self, arrays: Sequence[Array]) -> list[Shape] | None:
        """The inputs' shapes in a version for this call, or None if the call is wrong."""
        from fuseline.passes.unify import unify_sizes

        try:
            graph, _ = self.trace(arrays)
        except OperandError:
            return None
        unify_sizes(graph)
        shapes = [value.shape for value in graph.inputs]
        graph.clear()
        return shapes
