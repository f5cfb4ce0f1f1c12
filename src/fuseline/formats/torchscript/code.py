"""The classes and functions in an archive's `code/` folder, found by qualified name. They are parsed, never run."""

from __future__ import annotations

import ast
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from fuseline.errors import FormatError
from fuseline.formats.archive import Archive
from fuseline.ir.graph import Graph
from fuseline.ir.objects import CPU, EnumMember, Item, ScriptClass, ScriptFunction, named_tuple
from fuseline.ir.types import NONE, TENSOR, DictType, ListType, NamedType, OptionalType, TupleType, Type
from fuseline.structs import frozen

ANY = NamedType("Any")
ROOT = "__torch__"


@frozen
class Enum:
    members: dict[str, EnumMember]


Definition: TypeAlias = ScriptClass | ScriptFunction | Enum | TupleType


class NotLiteral(ValueError):
    """An expression is computed, or names a variable."""


def dotted(expression: ast.expr) -> str:
    """`a.b.c` as text, or nothing for any other expression."""
    match expression:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if prefix := dotted(owner):
            return f"{prefix}.{name}"
    return ""


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise FormatError(f"'{file}' is not valid TorchScript ({error})") from None


class CodeTable:
    """`version` is the archive's, and `constants` are what the code calls `CONSTANTS.c0` and so on."""

    def __init__(self, archive: Archive, version: int) -> None:
        self.version = version
        self.constants: Sequence[Item] = ()
        self._texts = {name: archive.read(name) for name in archive.records if name.endswith(".py")}
        self._files: dict[str, dict[str, ast.stmt]] = {}
        self._definitions: dict[str, Definition] = {}

    def find(self, name: str) -> Definition:
        if name not in self._definitions:
            file, statement = self._locate(name)
            with _reading(file):
                if isinstance(statement, ast.FunctionDef):
                    self._definitions[name] = self._function(statement, name, file)
                elif isinstance(statement, ast.ClassDef):
                    self._definitions[name] = self._class(statement, name, file)
                else:
                    raise FormatError(f"the archive has no code for '{name}'")
        return self._definitions[name]

    def resolve(self, name: str) -> Definition | EnumMember:
        """As `find`, for a name that may also be of a class's method or an enum's member."""
        owner, _, last = name.rpartition(".")
        if self._locate(name)[1] is None and self._locate(owner)[1] is not None:
            match self.find(owner):
                case Enum(members) if last in members:
                    return members[last]
                case ScriptClass(methods=methods) if last in methods:
                    return methods[last]
        return self.find(name)

    def _locate(self, name: str) -> tuple[str, ast.stmt | None]:
        module, _, last = name.rpartition(".")
        file = f"code/{module.replace('.', '/')}.py"
        if file not in self._files and file in self._texts:
            with _reading(file), warnings.catch_warnings(action="ignore"):
                body = ast.parse(self._texts.pop(file), file).body
            self._files[file] = {item.name: item for item in body if isinstance(item, (ast.FunctionDef, ast.ClassDef))}
        return file, self._files.get(file, {}).get(last)

    def _function(self, definition: ast.FunctionDef, name: str, file: str) -> ScriptFunction:
        parameters = tuple(argument.arg for argument in (*definition.args.args, *definition.args.kwonlyargs))
        given = [*definition.args.defaults, *definition.args.kw_defaults]
        pairs = zip(reversed(parameters), reversed(given), strict=False)
        defaults = {parameter: self.literal(value) for parameter, value in pairs if value is not None}
        build = functools.partial(self._build, definition, file)
        return ScriptFunction(name, parameters, build, defaults, self.type(definition.returns))

    def _build(self, definition: ast.FunctionDef, file: str) -> Graph:
        from fuseline.formats.torchscript.builder import build_graph

        with _reading(file):
            return build_graph(definition, file, self)

    def _class(self, definition: ast.ClassDef, name: str, file: str) -> Definition:
        bases = [dotted(base) for base in definition.bases]
        result = ScriptClass(name, is_module="Module" in bases)
        for statement in definition.body:
            match statement:
                case ast.FunctionDef(method):
                    result.methods[method] = self._function(statement, f"{name}.{method}", file)
                case ast.AnnAssign(ast.Name(attribute), annotation, None):
                    result.attribute_types[attribute] = self.type(annotation)
                case ast.Assign([ast.Subscript(ast.Name("__annotations__"), ast.Constant(str(attribute)))], annotation):
                    result.attribute_types[attribute] = self.type(annotation)
                case ast.AnnAssign(ast.Name(attribute), _, ast.expr() as value):
                    result.constants[attribute] = self.literal(value)
                case ast.Assign([ast.Name(attribute)], value):
                    result.constants[attribute] = self.literal(value)
        if "NamedTuple" in bases:
            return TupleType(tuple(result.attribute_types.values()), tuple(result.attribute_types))
        if "Enum" in bases:
            return Enum({key: EnumMember(definition.name, key, value) for key, value in result.constants.items()})
        return result

    def type(self, annotation: ast.expr | None) -> Type:
        match annotation:
            case None:
                return ANY
            case ast.Constant(None):
                return NONE
            case ast.Subscript(ast.Name(generic), index):
                members = index.elts if isinstance(index, ast.Tuple) else [index]
                return _generic_type(generic, [self.type(member) for member in members])
        name = dotted(annotation) or "Any"
        if name.startswith(ROOT):
            statement = self._locate(name)[1]
            if isinstance(statement, ast.ClassDef) and "NamedTuple" in map(dotted, statement.bases):
                found = self.find(name)
                assert isinstance(found, TupleType)
                return found
        return TENSOR if name == "Tensor" else NamedType("Scalar" if name == "number" else name)

    def literal(self, expression: ast.expr) -> Item:
        """The value of an expression that computes nothing."""
        match expression:
            case ast.Constant(str(text)) if max(text, default="") <= "\xff":  # Each byte of UTF-8 has its own escape.
                return text.encode("latin-1").decode("utf-8", "surrogateescape")
            case ast.Constant(value):
                return value
            case ast.Name("inf" | "nan" | "infj" | "nanj" as name):
                size = math.inf if name.startswith("inf") else math.nan
                return complex(0, size) if name.endswith("j") else size
            case ast.UnaryOp(ast.USub(), operand):
                return -self.literal(operand)
            case ast.BinOp(real, ast.Add() | ast.Sub() as sign, imaginary):
                part = self.literal(imaginary).imag
                return complex(self.literal(real), part if isinstance(sign, ast.Add) else -part)
            case ast.List(members):
                return list(map(self.literal, members))
            case ast.Tuple(members):
                return tuple(map(self.literal, members))
            case ast.Dict(keys, values):
                return {self.literal(key): self.literal(value) for key, value in zip(keys, values, strict=True) if key}
            case ast.Attribute(ast.Name("CONSTANTS"), name):
                return self.constants[int(name[1:])]
            case ast.Attribute() if dotted(expression).startswith(ROOT):
                return self.resolve(dotted(expression))
            case ast.Call(ast.Name("annotate"), [_, value]):
                return self.literal(value)
            case ast.Call(ast.Name("float"), [ast.Constant(str(text))]):
                return float(text)
            case ast.Call(callee) if dotted(callee) == "torch.device":
                return CPU
            case ast.Call(ast.Attribute(_, name) as callee, members):
                if isinstance(declared := self.type(callee), TupleType):
                    return named_tuple(name, declared.fields)(*map(self.literal, members))
        raise NotLiteral(f"line {expression.lineno} should give a constant")


def _generic_type(generic: str, members: list[Type]) -> Type:
    match generic, members:
        case "List", [element]:
            return ListType(element)
        case "Optional", [element]:
            return OptionalType(element)
        case "Dict", [key, value]:
            return DictType(key, value)
        case "Tuple", _:
            return TupleType(tuple(members))
        case "Final" | "Future" | "Await", [element]:  # A fork runs at once, so a future is its value.
            return element
    return ANY
