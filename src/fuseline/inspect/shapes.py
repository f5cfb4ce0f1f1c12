"""The largest shape of every value of a model, and the arena that it needs, before any call."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fuseline import trace as t
from fuseline.cpu.backend import CpuBackend
from fuseline.errors import FuselineError
from fuseline.formats.source import Port, Source
from fuseline.ir.custom import Operators
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.largest import STOP_LIST
from fuseline.ir.printer import value_names
from fuseline.ir.types import BOOLEAN, FLOAT, INT, NATIVE_DTYPES, DType, TensorType
from fuseline.passes import bounds_deduction as deduction
from fuseline.passes.bounds import Bound, Inference, Problem, stopped
from fuseline.runtime.loading import prepare_tabular
from fuseline.runtime.session import BOUNDED_AXES
from fuseline.target import host_target

_NUMBERS = (INT, FLOAT, BOOLEAN)


@dataclass(frozen=True)
class Report:
    """`arena_bytes` is None where the largest call cannot be compiled, and `obstacle` then says why."""

    values: dict[str, Bound]
    arena_bytes: int | None
    obstacle: str = ""


def infer_bounds(source: Source, bounds: Mapping[str, int], stop_at: Collection[str] = STOP_LIST) -> Report:
    """`bounds` is as for `load`, and `source.inputs` say which sizes are dynamic."""
    prepare_tabular(source, Operators())
    graph, stops = source.graph, stopped(source.graph, stop_at)
    ports = {
        value: _as_lookup_operand(value, port, stops) for value, port in zip(graph.inputs, source.inputs, strict=True)
    }
    inference, deduced = Inference(_make_problem(graph, ports, bounds, stop_at)), {}
    for value, port in ports.items():
        if port.shape is None and (found := deduction.as_layer_input(value, _weight_types(inference), stops)):
            deduced[value] = replace(port, dtype=port.dtype or found[0], shape=found[1])
    if deduced:
        inference = Inference(_make_problem(graph, ports | deduced, bounds, stop_at))
    elif inference.faults:  # With deduced shapes, a fault may be the deduction's, and only makes values unknown.
        raise inference.faults[0]
    names = value_names(graph)
    values = {names[value]: bound for value, bound in inference.bounds(names).items()}
    largest = Inference(inference.problem, at_bounds=True)
    if len(largest.faults) > len(inference.faults):
        return Report(values, None, str(largest.faults[0]))
    try:
        return Report(values, largest.arena_bytes(CpuBackend(host_target(), threads=1)))
    except FuselineError as error:
        return Report(values, None, str(error))


def _weight_types(inference: Inference) -> deduction.TypeOf:
    def type_of(value: Value) -> tuple[DType, tuple[int, ...]] | None:
        dtype, shape = inference.items.types.get(value, [(None, ())])[0]
        sizes = tuple(size for size in shape if isinstance(size, int))
        return None if dtype is None or len(sizes) < len(shape) else (dtype, sizes)

    return type_of


def _as_lookup_operand(value: Value, port: Port, stops: Collection[Node]) -> Port:
    """An embedding bag's indices are bounded by seq, not by batch, though their only axis is axis 0."""
    is_open = port.shape is None or port.shape == (None,)
    found = deduction.as_lookup_operand(value, stops) if is_open else None
    return replace(port, dtype=port.dtype or found[0], shape=found[1]) if found else port


def _make_problem(
    graph: Graph, ports: Mapping[Value, Port], bounds: Mapping[str, int], stop_at: Collection[str]
) -> Problem:
    sizes, inputs, causes = _InputSymbols(ports, bounds), {}, {}
    for value, port in ports.items():
        if value.type in _NUMBERS:
            continue
        shape = [sizes.at(value, axis) for axis in range(len(port.shape or ()))]
        dtype = port.dtype or deduction.likely_dtype(value)
        if not isinstance(value.type, TensorType) or dtype not in NATIVE_DTYPES:
            causes[value] = f"input '{port.name}' is not a tensor of real numbers"
        elif port.shape is None:
            causes[value] = f"input '{port.name}' states no shape"
        elif None in shape:
            name = port.shape[(axis := shape.index(None))] or "".join(BOUNDED_AXES[axis : axis + 1])
            causes[value] = f"input '{port.name}' has no bound on axis {axis}{f' ({name})' if name else ''}"
        else:
            inputs[value] = TensorType(dtype, tuple(shape))
    return Problem(graph, inputs, sizes.kinds, causes, stop_at)


class _InputSymbols:
    """A symbol for each dynamic size of the inputs. Sizes that the file gives one name are taken to be equal."""

    def __init__(self, ports: Mapping[Value, Port], bounds: Mapping[str, int]) -> None:
        self._ports, self._symbols = ports, dict[object, Symbol]()
        self.kinds: dict[Symbol, str] = {}
        axes: dict[object, tuple[str | None, set[int]]] = {}
        for value, port in ports.items():
            for axis, size in enumerate(port.shape or ()):
                if not isinstance(size, int):
                    name = "batch" if size == deduction.BATCH_AND_ONE else size
                    axes.setdefault(self._key(value, axis), (name, set()))[1].add(axis)
        namer = t.Trace(Graph())
        for key, (name, places) in axes.items():
            kind = name if name in BOUNDED_AXES else BOUNDED_AXES[min(*places, 1)]
            limit = bounds.get(name or "", bounds.get(kind) if name in BOUNDED_AXES or min(places) < 2 else None)
            if limit is not None:
                self._symbols[key] = symbol = namer.symbol(name or kind, min(1, limit - 1), limit)
                self.kinds[symbol] = kind

    def _key(self, value: Value, axis: int) -> object:
        """Inputs share their batch, but each has a sequence of its own unless the file names it."""
        name = (self._ports[value].shape or ())[axis]
        if name == deduction.BATCH_AND_ONE or (name is None and axis == 0):
            return "batch"
        return (value, axis) if name is None or (name == "seq" and deduction.as_lookup_operand(value)) else name

    def at(self, value: Value, axis: int) -> Dim | None:
        size = (self._ports[value].shape or ())[axis]
        if isinstance(size, int):
            return size
        symbol = self._symbols.get(self._key(value, axis))
        return symbol + 1 if symbol is not None and size == deduction.BATCH_AND_ONE else symbol
