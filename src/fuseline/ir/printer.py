"""Graphs as text, in TorchScript's format."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fuseline.ir import dims
from fuseline.ir.constants import CONSTANT, PRIMITIVE_CONSTANT, Opaque
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.spelling import (
    BARE_KEY,
    BARE_KIND,
    BARE_NAME,
    LOCATION,
    PYTHON_OP,
    TENSOR_DTYPE_NAMES,
    is_bare_symbol,
    quote,
    type_of_braced,
)
from fuseline.ir.types import (
    BOOLEAN,
    DictType,
    DType,
    ListType,
    NamedType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
)

_LARGEST_PRINTED = 64  # Elements. A larger tensor is elided as `<Tensor>`.


def print_graph(graph: Block) -> str:
    printer = _Printer()
    printer.graph(graph)
    for name, symbol in sorted(printer.symbols.items()):
        low, high = symbol.interval
        if (low, high) != (0, dims.LARGEST_SIZE):
            printer.lines.append(f"where {low} <= {_symbol_name(name)} <= {high}")
    return "\n".join(printer.lines) + "\n"


def print_type(type: Type) -> str:
    return _Printer().type(type)


def describe(node: Node) -> str:
    """A node as an error message names it: its results, its kind and where it came from."""
    results = ", ".join(f"%{value.name}" for value in node.outputs if value.name)
    origin = str(node.origin).removeprefix(node.kind).strip() if node.origin.operator == node.kind else str(node.origin)
    return f"{results and results + ' = '}{node.kind}{origin and f' ({origin})'}"


def value_names(graph: Block) -> dict[Value, str]:
    """A distinct name for every value. The first value to bear a name keeps it."""
    values = list(_defined_values(graph))
    taken = {value.name for value in values}
    names: dict[Value, str] = {}
    suffixes: dict[str, Iterator[int]] = {"": itertools.count()}
    for value in values:
        if value.name in suffixes:
            stem = value.name and value.name + "."
            names[value] = next(name for number in suffixes[value.name] if (name := f"{stem}{number}") not in taken)
            taken.add(names[value])
        else:
            names[value] = value.name
            suffixes[value.name] = itertools.count(1)
    return names


def _defined_values(block: Block) -> Iterator[Value]:
    yield from block.inputs
    for node in block.nodes:
        yield from node.outputs
        for inner in node.blocks:
            yield from _defined_values(inner)


def _symbol_name(name: str) -> str:
    return name if is_bare_symbol(name) else quote(name, "'")


def _dtype_name(dtype: DType) -> str:
    return TENSOR_DTYPE_NAMES.get(dtype, "Object")


def _number(value: Any) -> str:
    if isinstance(value, (bool, np.bool_)):
        return str(bool(value))
    if isinstance(value, (complex, np.complexfloating)):
        imaginary = _number(value.imag)
        return f"{_number(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    # NumPy's own floats print the shortest digits that read back in their precision; those of ml_dtypes do not.
    text = str(value if isinstance(value, (int, float, np.integer, np.floating)) else value.item())
    return text[:-1] if text.endswith(".0") else text


def _one_line(text: str) -> str:
    return " ".join(text.split())


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.symbols: dict[str, dims.Symbol] = {}
        self.names: dict[Value, str] = {}
        self.groups: list[tuple[str, Block]] = []
        self.types: dict[Type, str] = {}

    def graph(self, graph: Block, heading: str = "") -> None:
        self.names = value_names(graph)
        self.groups = []
        inputs = ",\n      ".join(map(self.definition, graph.inputs))
        self.lines.append(f"{heading}graph({inputs}):")
        for node in graph.nodes:
            self.node(node, "  ")
        self.lines.append(f"  return ({self.uses(graph.outputs)})")
        for label, subgraph in self.groups:
            self.graph(subgraph, f"with {label} = ")

    def node(self, node: Node, indent: str) -> None:
        results = ", ".join(map(self.definition, node.outputs))
        line = f"{indent}{results} = {self.operator(node)}({self.uses(node.inputs)})"
        if scope := _one_line(node.origin.scope):
            line += f", scope: {quote(scope) if '#' in scope or scope[0] == chr(34) else scope}"
        if LOCATION.fullmatch(location := _one_line(node.origin.location)):
            line += f" # {location}"
        self.lines.append(line)
        for number, block in enumerate(node.blocks):
            self.lines.append(f"{indent}  block{number}({', '.join(map(self.definition, block.inputs))}):")
            for inner in block.nodes:
                self.node(inner, indent + "    ")
            self.lines.append(f"{indent}    -> ({self.uses(block.outputs)})")

    def operator(self, node: Node) -> str:
        if node.kind == PYTHON_OP and isinstance(node.attrs.get("callee"), Opaque):
            return str(node.attrs["callee"].text)
        label = f"{node.kind}_{len(self.groups)}" if node.subgraph else node.kind
        label = label if BARE_KIND.fullmatch(label) else quote(label)
        if node.subgraph:
            self.groups.append((label, node.subgraph))
        attributes = []
        for key, value in node.attrs.items():
            typed = key == "value" and node.kind in (CONSTANT, PRIMITIVE_CONSTANT) and len(node.outputs) == 1
            text = self.constant(value, node.output.type) if typed else self.attribute(value)
            attributes.append(f"{key if BARE_KEY.fullmatch(key) else quote(key)}={text}")
        return f"{label}[{', '.join(attributes)}]" if attributes else label

    def use(self, value: Value) -> str:
        name = self.names.get(value, value.name or "<undefined>")
        return f"%{name if BARE_NAME.fullmatch(name) else quote(name)}"

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.use, values))

    def definition(self, value: Value) -> str:
        if value.type not in self.types:
            self.types[value.type] = self.type(value.type)
        return f"{self.use(value)} : {self.types[value.type]}"

    def type(self, type: Type) -> str:
        match type:
            case TensorType():
                return self.tensor_type(type)
            case NamedType(name):
                return name
            case ListType(element):
                return self.type(element) + "[]"
            case OptionalType(element):
                return self.type(element) + "?"
            case TupleType(elements, ()):
                return f"({', '.join(map(self.type, elements))})"
            case TupleType(elements, fields):
                members = (f"{field} : {self.type(element)}" for field, element in zip(fields, elements, strict=True))
                return f"NamedTuple({', '.join(members)})"
            case DictType(key, value):
                return f"Dict({self.type(key)}, {self.type(value)})"
        return "Any"

    def tensor_type(self, type: TensorType) -> str:
        name = "" if type.dtype is None else _dtype_name(type.dtype)
        if not name or type.shape is None:
            name += "Tensor"
        fields = [self.dim(size) for size in type.shape or ()]
        if type.strides and type.shape:
            fields.append(f"strides=[{', '.join(map(self.dim, type.strides))}]")
        if type.requires_grad is not None:
            fields.append(f"requires_grad={int(type.requires_grad)}")
        if type.device is not None:
            fields.append(f"device={type.device}")
        text = f"{name}({', '.join(fields)})" if fields or type.shape is not None else name
        return text + "[Undefined]" if type.undefined else text

    def dim(self, dim: dims.Dim | None) -> str:
        if not isinstance(dim, dims.Expr):
            return "*" if dim is None else str(dim)
        quoted = {}
        for symbol in dim.symbols:
            self.symbols.setdefault(symbol.name, symbol)
            if not is_bare_symbol(symbol.name):
                quoted[symbol] = dims.Symbol(_symbol_name(symbol.name), *symbol.interval)
        return str(dims.substitute(dim, quoted) if quoted else dim)

    def constant(self, value: Any, type: Type) -> str:
        """A constant's value, in TorchScript's short forms (`1` for True, `{0.5}`) where the type says the rest."""
        if isinstance(value, bool) and type == BOOLEAN:
            return str(int(value))
        if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
            element = int(value.flat[0]) if value.dtype.kind == "b" else value.flat[0]
            if type_of_braced(value.item() + 0, type) == TensorType(value.dtype, value.shape):
                return f"{{{_number(element)}}}"
        return self.attribute(value)

    def attribute(self, value: Any) -> str:
        match value:
            case None:
                return "None"
            case str():
                return quote(value)
            case bytes():
                return "b" + quote(value)
            case int() | float() | complex() | np.generic():
                return _number(value)
            case dims.Expr():
                return self.dim(value)
            case np.dtype():
                return value.name
            case np.ndarray():
                if value.size > _LARGEST_PRINTED:
                    return "<Tensor>"
                type = self.tensor_type(TensorType(value.dtype, value.shape))
                return f"{type}{{{', '.join(map(self.attribute, value.flat))}}}"
            case list():
                return f"[{', '.join(map(self.attribute, value))}]"
            case tuple():
                return f"({', '.join(map(self.attribute, value))}{',' if len(value) == 1 else ''})"
            case dict():
                entries = (f"{self.attribute(key)}: {self.attribute(item)}" for key, item in value.items())
                return f"{{{', '.join(entries)}}}"
            case Type():
                return self.type(value)
            case Opaque(text):
                return text
        return f"<{value.__class__.__name__}>"
