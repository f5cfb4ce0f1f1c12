"""Reads the types, and the dimensions in them, of IR text."""

from __future__ import annotations

import dataclasses
import difflib
import re
from typing import Any

from fuseline.ir import dims
from fuseline.ir.printer import print_type
from fuseline.ir.scanner import Scanner
from fuseline.ir.spelling import TENSOR_DTYPES, TORCH_SYMBOL
from fuseline.ir.types import NONE, DictType, DType, ListType, NamedType, OptionalType, TensorType, TupleType, Type

IDENTIFIER = re.compile(r"[^\W\d]\w*")
QUALIFIED = re.compile(r"[^\W\d][\w.]*")
INTEGER = re.compile(r"\d+")

_SIMPLE = re.compile(r"\w+(?:\([^()\n]*\))?(?= *[,=)])")
_LIST_MARK = re.compile(r"\[\s*\]")
_FIELD = re.compile(r"(\w+)\s*=(?!=)")
_FLAG = re.compile(r"[01]\b")
_DEVICE = re.compile(r"\w+(?::\d+)?")
_FUNCTION = re.compile(r"(min|max)\s*\(")
_COMPARISON = re.compile(r"<|==")
_SUM = re.compile(r"\+|-(?!>)")
_PRODUCT = re.compile(r"\*|//|%")
_RANGE = re.compile(r"where\s+(-?\d+|-inf)\s*<=\s*(\S.*?)\s*<=\s*(-?\d+|inf)")

_NAMES = """
    int float bool complex str NoneType Scalar SymInt SymFloat SymBool Device Stream Generator Storage Layout ScalarType
    MemoryFormat QScheme Quantizer Any AnyListType AnyTupleType AnyClassType AnyEnumType AnyList AnyTuple Function
    Capsule PyObject number
"""
_GENERIC = ("Future", "Await", "RRef", "Union")
_BRACKETS = {"(": ")", "[": "]"}
_TENSORS: dict[str, DType | None] = {"Tensor": None, **TENSOR_DTYPES}
_TENSORS |= {name + "Tensor": dtype for name, dtype in TENSOR_DTYPES.items()}


class TypeParser(Scanner):
    def __init__(self, text: str, source: str = "") -> None:
        super().__init__(text, source)
        self._types: dict[str, Type] = {}
        self._symbols: dict[str, dims.Symbol] = {}
        # Ranges follow the graph, but an expression's canonical form depends on them, so they are read first.
        for low, name, high in re.findall(r"(?m)^[^\S\n]*" + _RANGE.pattern, self.text):
            name = Scanner(name).string() if name[0] == name[-1] == "'" else name
            limits = (float(limit) if "inf" in limit else int(limit) for limit in (low, high))
            self._symbols[name] = dims.Symbol(name, next(limits), next(limits))

    def skip_ranges(self) -> None:
        while self.take(_RANGE):
            pass

    def at_tensor_type(self) -> bool:
        name = self.peek(QUALIFIED)
        return name is not None and name[0] in _TENSORS

    def type(self) -> Type:
        simple = self.peek(_SIMPLE)
        if simple and simple[0] in self._types:
            self.advance(simple.end())
            return self._types[simple[0]]
        type = self._plain_type()
        while self.at(("?", "[")):
            if self.accept("?"):
                type = OptionalType(type)
            elif self.take(_LIST_MARK):
                type = ListType(type)
            else:
                raise self.expected("'[]'")
        if simple and simple.end() == self.end:
            self._types[simple[0]] = type
        return type

    def _plain_type(self) -> Type:
        if self.accept("("):
            return TupleType(tuple(self.items(self.type, ")")))
        start = self.position
        name = self.require(QUALIFIED, "a type")
        if name in _TENSORS:
            return self._tensor_type(name)
        if name == "NamedTuple":
            self.expect("(")
            members = self.items(self._member, ")")
            return TupleType(tuple(type for _, type in members), tuple(field for field, _ in members))
        if name in ("Enum", "InterfaceType"):
            self.expect("<")
            name = f"{name}<{self.require(QUALIFIED, 'a class')}>"
            self.expect(">")
        elif name in _GENERIC or name == "Dict":
            opening = "[" if self.at("[") else "("
            self.expect(opening)
            arguments = self.items(self.type, _BRACKETS[opening])
            if name != "Dict":
                return NamedType(f"{name}{opening}{', '.join(map(print_type, arguments))}{_BRACKETS[opening]}")
            if len(arguments) != 2:
                raise self.error("Dict takes the types of a key and a value", start)
            return DictType(*arguments)
        elif name == "None":
            return NONE
        elif "." not in name and name not in _NAMES.split():
            similar = difflib.get_close_matches(name, [*_TENSORS, *_NAMES.split()], 1)
            advice = f"did you mean '{similar[0]}'?" if similar else "a class has a dotted name, as __torch__.Net does"
            raise self.error(f"unknown type '{name}'; {advice}", start)
        return NamedType(name)

    def _member(self) -> tuple[str, Type]:
        field = self.require(IDENTIFIER, "a field's name")
        self.expect(":")
        type = self.type()
        if self.accept("="):
            self.attribute()  # A default, which the graph has already filled in wherever it applies.
        return field, type

    def attribute(self, type: Type | None = None) -> Any:
        raise NotImplementedError

    def _tensor_type(self, name: str) -> TensorType:
        start = self.position
        type = TensorType(_TENSORS[name])
        if self.accept("("):
            fields: dict[str, Any] = {}
            sizes: list[dims.Dim | None] = []
            self.items(lambda: self._tensor_field(sizes, fields), ")")
            ranked = sizes or not fields or not name.endswith("Tensor")
            type = TensorType(type.dtype, tuple(sizes) if ranked else None, **fields)
            if type.strides is not None and len(type.strides) != len(sizes):
                raise self.error(f"this type has {len(sizes)} sizes but {len(type.strides)} strides", start)
        return dataclasses.replace(type, undefined=True) if self.accept("[Undefined]") else type

    def _tensor_field(self, sizes: list[dims.Dim | None], fields: dict[str, Any]) -> None:
        start = self.position
        field = self.take(_FIELD)
        if field is None:
            sizes.append(self._size())
            if isinstance(sizes[-1], int) and sizes[-1] < 0:
                raise self.error("a size cannot be negative; write * for one that is not known", start)
            if self.accept(":"):  # PyTorch 1.6 and 1.7 print each stride after its size.
                fields["strides"] = (*fields.get("strides", ()), self._size())
            self.accept("!")  # Earlier versions mark an axis that is not contiguous.
        elif field[1] == "strides":
            self.expect("[")
            fields["strides"] = tuple(self.items(self._size, "]"))
        elif field[1] == "requires_grad":
            fields["requires_grad"] = self.require(_FLAG, "0 or 1") == "1"
        elif field[1] == "device":
            fields["device"] = self.require(_DEVICE, "a device")
        else:
            raise self.error(f"a tensor type has strides, requires_grad and device, but no '{field[1]}'", start)

    def _size(self) -> dims.Dim | None:
        return None if self.accept("*") else self.dim()

    def dim(self, first: dims.Dim | None = None) -> dims.Dim:
        """An expression over sizes. `first` is its first factor, where that has been read already."""
        left = self._sum(first)
        comparison = self.take(_COMPARISON)
        return dims.FUNCTIONS[comparison[0]](left, self._sum()) if comparison else left

    def _sum(self, first: dims.Dim | None = None) -> dims.Dim:
        total = self._product(first)
        while sign := self.take(_SUM):
            total = total + self._product() if sign[0] == "+" else total - self._product()
        return total

    def _product(self, first: dims.Dim | None = None) -> dims.Dim:
        result = self._factor() if first is None else first
        while "\n" not in self.text[self.end : self.position] and (operation := self.take(_PRODUCT)):
            right = self._factor()
            if operation[0] == "*":
                result = result * right
            else:
                quotient = dims.floor_divide(result, right)
                result = quotient if operation[0] == "//" else result - quotient * right
        return result

    def _factor(self) -> dims.Dim:
        if number := self.take(INTEGER):
            return int(number[0])
        if self.accept("-"):
            return -self._factor()
        if function := self.take(_FUNCTION):
            left = self.dim()
            self.expect(",")
            result = dims.FUNCTIONS[function[1]](left, self.dim())
        elif self.accept("("):
            result = self.dim()
        else:
            bare = TORCH_SYMBOL if self.at("SS(") else IDENTIFIER
            name = self.string() if self.at("'") else self.require(bare, "a size")
            return self._symbols.setdefault(name, dims.Symbol(name))
        self.expect(")")
        return result
