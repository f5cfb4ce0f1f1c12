"""Traces a function for one call, having chosen which of its inputs' sizes are symbols and what bounds those have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from fuseline import trace as t
from fuseline.errors import InputError, OperandError
from fuseline.formats.source import Port
from fuseline.ir.dims import Shape
from fuseline.ir.graph import Graph
from fuseline.ir.sealed import Sealed
from fuseline.prims.define import Array
from fuseline.runtime.code_cache import Symbols
from fuseline.runtime.session import BOUNDED_AXES

# Gives its results, and whatever else must be kept with the version, such as how to rebuild their structure.
Traced: TypeAlias = Callable[[list[t.Tensor]], tuple[Sequence[t.Tensor], Any]]
Lower: TypeAlias = Callable[[list[t.Tensor]], list[t.Tensor]]


class Tracer:
    """A size is a symbol if its port declares it dynamic or, where the port has no shape, once it has changed."""

    def __init__(self, function: Traced, ports: Sequence[Port], bounds: Mapping[str, int]) -> None:
        self._function, self.ports, self._bounds = function, tuple(ports), bounds
        self._first_sizes: dict[tuple[int, int, int], int] = {}  # By input, rank and axis.
        self._varied: set[tuple[int, int, int]] = set()
        self._misleading_names: set[str] = set()

    def symbols(self, arrays: Sequence[Array]) -> Symbols:
        return tuple(example.symbols for example in self.examples(arrays))

    def trace(
        self, arrays: Sequence[Array], symbols: Symbols | None = None, sealed: Mapping[int, Sealed] | None = None
    ) -> tuple[Graph, Any]:
        """The primitive graph for this call, and the note that the function left."""
        notes, examples = [], self.examples(arrays)
        if symbols is not None:
            examples = [replace(example, symbols=names) for example, names in zip(examples, symbols, strict=True)]

        def function(inputs: list[t.Tensor]) -> Sequence[t.Tensor]:
            t.current().sealed = sealed or {}
            results, note = self._function(inputs)
            notes.append(note)
            return results

        try:
            return t.trace_function(function, examples), notes[0]
        except OperandError as error:
            shapes = ", ".join(f"'{name}' {shape}" for name, shape in self._callers_shapes(arrays)[:8])
            error.args = (f"{error}. The inputs' shapes are {shapes}" if shapes else str(error),)
            raise

    def _callers_shapes(self, arrays: Sequence[Array]) -> list[tuple[str, tuple[int, ...]]]:
        """The inputs' names and shapes, for a message."""
        return [(port.name, array.shape) for port, array in zip(self.ports, arrays, strict=True)]

    def examples(self, arrays: Sequence[Array]) -> list[t.Example]:
        sizes_by_name: dict[str, int] = {}
        for port, array in zip(self.ports, arrays, strict=True):
            for name, size in zip(port.shape or (), array.shape, strict=False):
                if isinstance(name, str) and sizes_by_name.setdefault(name, size) != size:
                    self._misleading_names.add(name)
        examples = []
        for place, (port, array) in enumerate(zip(self.ports, arrays, strict=True)):
            names = tuple(self._symbol_name(place, array, axis) for axis in range(array.ndim))
            limits = tuple(self._limit(port, array, axis) for axis in range(array.ndim))
            examples.append(t.Example(port.name, array, names, limits))
        return examples

    def _symbol_name(self, place: int, array: Array, axis: int) -> str | None:
        port, key = self.ports[place], (place, array.ndim, axis)
        if self._first_sizes.setdefault(key, array.shape[axis]) != array.shape[axis]:
            self._varied.add(key)
        declared = None if port.shape is None else port.shape[axis]
        if isinstance(declared, int) or (port.shape is None and key not in self._varied):
            return None
        return declared if declared and declared not in self._misleading_names else f"{port.name}_{axis}"

    def bound_name(self, port: Port, axis: int) -> str | None:
        """A dynamic axis is bounded by its own name, or else as the batch if it is first and the sequence if second."""
        if port.shape is None or isinstance(declared := port.shape[axis], int):
            return None
        bounds = self._bounds
        name = declared if declared in (*bounds, *BOUNDED_AXES) else dict(enumerate(BOUNDED_AXES)).get(axis)
        return name if name in bounds else None

    def _limit(self, port: Port, array: Array, axis: int) -> int | None:
        """The bound of an axis, unless the array is past it, which `check_bounds` allows only of a fixed size."""
        name = self.bound_name(port, axis)
        return self._bounds[name] if name and array.shape[axis] <= self._bounds[name] else None

    def check_bounds(self, arrays: Sequence[Array], is_fixed: Callable[[int, int], bool] | None = None) -> None:
        """`is_fixed` takes an input's place and an axis, and spares tracing to find that out."""
        is_fixed = is_fixed or partial(self._is_fixed, arrays)
        for place, (port, array) in enumerate(zip(self.ports, arrays, strict=True)):
            for axis, size in enumerate(array.shape):
                name = self.bound_name(port, axis)
                if not name or size <= self._bounds[name]:
                    continue
                declared = (port.shape or ())[axis]
                if declared or not is_fixed(place, axis):
                    raise InputError(
                        f"input '{port.name}' has size {size} on axis {axis} ({declared or name}), "
                        f"but the model was loaded with a bound of {name}={self._bounds[name]}"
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
