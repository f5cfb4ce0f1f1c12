"""Reads the values of attributes in IR text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.ir import dims
from fuseline.ir.constants import Opaque
from fuseline.ir.spelling import DTYPES, KEYWORDS, TENSOR_DTYPES, type_of_braced
from fuseline.ir.type_parser import QUALIFIED, TypeParser
from fuseline.ir.types import BOOLEAN, FLOAT, DType, ListType, OptionalType, TensorType, TupleType, Type

_MAGNITUDE = r"(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf|nan)"
_NUMBER = re.compile(rf"[-+]?{_MAGNITUDE}(?:[-+]{_MAGNITUDE}j|j)?(?![\w.])")
# A tensor of up to ten elements, as PyTorch lays it out for reading: `1e-06 *  2.5  1.5 [ CPUFloatType{2} ]`.
_TABLE_HEADING = r"\([\d,]+,\.,\.\)\s*=|Columns\s+\d+\s+to\s+\d+"
_TABLE = re.compile(rf"((?>{_TABLE_HEADING}|[-+]?{_MAGNITUDE}|[ *])*+)\[\s+(\w+)Type\{{([\d,]*)\}}[^\]\n]*\]")
_ELIDED = re.compile(r"\[<Tensors>\]|<[^<>\n]*>|(?:object|torch\.Generator)\([^()\n]*\)|[^\W\d]\w*(?:\.\w+)+(?![\w(])")
_ANNOTATION = re.compile(r"annotate\(\s*[\w.]+")
_COMPLEX_SCALAR = re.compile(rf"\{{\(([-+]?{_MAGNITUDE}),([-+]?{_MAGNITUDE})\)\}}")
_BRACKET = re.compile(r"[^\[\]\n]*([\[\]])")


class AttributeParser(TypeParser):
    def attribute(self, type: Type | None = None) -> Any:
        """An attribute's value. `type` is a constant's stated type, which says whether `1` means True, say."""
        type = type.element if isinstance(type, OptionalType) else type
        if table := self.take(_TABLE):
            return self._table(table)
        if elided := self.take(_ELIDED):
            return Opaque(" ".join(elided[0].split()))
        if self.at('"') or (self.at("'") and type is not None):
            return self.string()
        if self.at('b"'):
            self.accept("b")
            return self.quoted_bytes()
        if number := self.take(_NUMBER):
            return self._number(number[0], type)
        if self.accept("["):
            element = type.element if isinstance(type, ListType) else None
            return self.items(lambda: self.attribute(element), "]")
        if self.accept("("):
            return self._parenthesised(type.elements if isinstance(type, TupleType) else ())
        if self.at("{"):
            return self._braced(type)
        return self._named(type)

    def _number(self, text: str, type: Type | None) -> Any:
        if text.endswith("j"):
            return complex(text)
        if not text.lstrip("+-").isdigit() or type == FLOAT:
            return float(text)
        return bool(int(text)) if type == BOOLEAN else self.dim(int(text))

    def _named(self, type: Type | None) -> Any:
        if self.at_tensor_type():
            start, stated = self.position, self.type()
            return self._array(self.items(self.attribute, "}"), stated, start) if self.accept("{") else stated
        if self.take(_ANNOTATION):
            depth = 0
            while (depth or self.at("[")) and (bracket := self.take(_BRACKET)):
                depth += 1 if bracket[1] == "[" else -1
            self.expect(",")
            value = self.attribute(type)
        elif self.accept("torch.device("):
            value = self.string()
        else:
            name = self.peek(QUALIFIED)
            if name and (name[0] in KEYWORDS or name[0] in DTYPES):
                self.advance(name.end())
                return KEYWORDS[name[0]] if name[0] in KEYWORDS else DTYPES[name[0]]
            if type is not None or not (name or self.at(("-", "'"))):
                raise self.expected("an attribute's value")
            return self.dim()
        self.expect(")")
        return value

    def _parenthesised(self, types: Sequence[Type]) -> Any:
        remaining = iter(types)

        def element() -> Any:
            return self.attribute(next(remaining, None))

        if self.accept(")"):
            return ()
        first = element()
        if self.accept(","):
            return (first, *self.items(element, ")"))
        self.expect(")")
        return self.dim(first) if isinstance(first, (int, dims.Expr)) and not types else (first,)

    def _braced(self, type: Type | None) -> Any:
        """A dictionary, or a tensor of one element."""
        start = self.position
        if parts := self.take(_COMPLEX_SCALAR):
            first: Any = complex(float(parts[1]), float(parts[2]))
        else:
            self.expect("{")
            if self.accept("}"):
                return {}
            first = self.attribute()
            if self.accept(":"):
                entries = [(first, self.attribute())]
                self.accept(",")
                entries += self.items(self._entry, "}")
                try:
                    return dict(entries)
                except TypeError:
                    return Opaque(" ".join(self.text[start : self.end].split()))  # Its keys are tensors.
            self.expect("}")
        return self._array([first], type_of_braced(first, type), start)

    def _entry(self) -> tuple[Any, Any]:
        key = self.attribute()
        self.expect(":")
        return key, self.attribute()

    def _array(self, elements: list[Any], type: Type, start: int) -> Any:
        if not isinstance(type, TensorType) or type.dtype is None or type.shape is None:
            raise self.error("a tensor's elements need its dtype and sizes before them, as in Float(2){1., 2.}", start)
        try:
            return np.array(elements, type.dtype).reshape(type.shape)
        except (ValueError, TypeError, OverflowError) as error:
            raise self.error(f"these elements do not fit the tensor's type: {error}", start) from None

    def _table(self, table: re.Match[str]) -> Any:
        text = " ".join(table[0].split())
        dtype: DType | None = TENSOR_DTYPES.get(re.sub(r"^(CPU|CUDA|MPS|XPU)", "", table[2]))
        shape = tuple(int(size) for size in table[3].split(",") if size)
        elements: list[float] = []
        for section in re.split(_TABLE_HEADING, table[1]):
            scale, _, cells = section.rpartition("*")
            try:
                elements += [float(cell) * float(scale or 1) for cell in cells.split()]
            except ValueError:
                return Opaque(text)
        # The table drops imaginary parts, rounds large integers, and goes by columns when it is too wide.
        if dtype is None or dtype.kind == "c" or dtype.names or len(elements) != math.prod(shape):
            return Opaque(text)
        if (dtype.kind in "iu" and "e" in table[1]) or ("Columns" in text and math.prod(shape[:-1]) > 1):
            return Opaque(text)
        return self._array(elements, TensorType(dtype, shape), table.start())
