"""The conditions on sizes that an exported program is valid under, as assertions at the top of its graph."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping

from fuseline.errors import UnsupportedError
from fuseline.formats.fx.builder import ANY, FxBuilder
from fuseline.ir.objects import Item

_SIGNS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "remainder",
    ast.Pow: "sym_pow",
    ast.USub: "neg",
    ast.Not: "__not__",
    ast.And: "__and__",
    ast.Or: "__or__",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_FOLDS = {"Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "max": "sym_max", "min": "sym_min"}
_FUNCTIONS = ("floor", "ceil", "trunc", "sym_float", "sym_int")
_QUERIES = ("size", "stride", "storage_offset")


class Conditions:
    """Reads Python's syntax, in which guards are saved, and SymPy's, in which sizes are. Neither is ever evaluated."""

    def __init__(self, builder: FxBuilder, arguments: Mapping[str, Item]) -> None:
        self._builder, self._arguments = builder, arguments
        self.symbols: dict[str, Item] = {}

    def apply(self, name: str, *operands: Item) -> Item:
        return self._builder.node(f"aten::{name}", operands, [ANY]).output

    def require(self, condition: Item, description: str) -> None:
        message = f"the program was exported for calls in which {description}"
        self._builder.node("aten::_assert_scalar", [condition, message], ())

    def read(self, text: str) -> Item:
        return self._value(ast.parse(text, mode="eval").body)

    def solve(self, symbol: str, linear: str, size: Item) -> None:
        """Give `symbol` the value, never negative, at which the expression `linear` comes nearest to `size`."""
        self.symbols[symbol] = 0
        offset = self.read(linear)
        self.symbols[symbol] = 1
        slope = self.apply("sub", self.read(linear), offset)
        self.symbols[symbol] = self.apply("sym_max", self.apply("floordiv", self.apply("sub", size, offset), slope), 0)

    def _fold(self, name: str, operands: list[ast.expr]) -> Item:
        return functools.reduce(functools.partial(self.apply, name), map(self._value, operands))

    def _value(self, expression: ast.expr) -> Item:
        match expression:
            case ast.Constant(value):
                return value
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))) if name in self._arguments:
                return self._arguments[name]
            case ast.Subscript(container, key):
                return self.apply("__getitem__", self._value(container), self._value(key))
            case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
                return self._fold(_SIGNS[type(sign)], [left, right])
            case ast.BoolOp(connective, operands):
                return self._fold(_SIGNS[type(connective)], operands)
            case ast.UnaryOp(prefix, operand) if type(prefix) in _SIGNS:
                return self.apply(_SIGNS[type(prefix)], self._value(operand))
            case ast.Compare(left, relations, rest) if all(type(relation) in _SIGNS for relation in relations):
                links = zip(relations, [left, *rest], rest, strict=False)
                tests = [self._fold(_SIGNS[type(relation)], [a, b]) for relation, a, b in links]
                return functools.reduce(functools.partial(self.apply, "__and__"), tests)
            case ast.Call(ast.Attribute(tensor, name), []) if name in _QUERIES:
                return self.apply(name, self._value(tensor))
            case ast.Call(ast.Attribute(_, name), [operand]) if name in _FUNCTIONS:
                return self.apply(name, self._value(operand))
            case ast.Call(ast.Name("Integer"), [operand]):
                return self._value(operand)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if name in self.symbols:
                return self.symbols[name]
            case ast.Call(ast.Name(name), operands) if name in _FOLDS:
                return self._fold(_FOLDS[name], operands)
        raise UnsupportedError(f"a condition on the inputs' sizes uses '{ast.unparse(expression)}'")
