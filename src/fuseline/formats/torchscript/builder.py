"""A function's syntax tree as a source graph. It reads the regular subset of Python that `torch.jit.save` prints."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.torchscript.code import ANY, ROOT, CodeTable, NotLiteral, dotted
from fuseline.formats.torchscript.result_types import result_type
from fuseline.ir.constants import CONSTANT, type_of_constant
from fuseline.ir.graph import Block, Graph, Node, Origin, Value, nodes_between
from fuseline.ir.objects import Device, Item, ScriptClass, ScriptFunction
from fuseline.ir.registry import VERSION
from fuseline.ir.types import BOOLEAN, INT, TENSOR, DictType, ListType, NamedType, TensorType, TupleType, Type
from fuseline.lower.upgrades import is_outdated
from fuseline.ops.aten.arguments import keyword_attrs
from fuseline.ops.script import autocast

_FOREVER = 2**63 - 1
_BUILTINS = {
    "int": "aten::Int",
    "float": "aten::Float",
    "bool": "aten::Bool",
    "complex": "aten::Complex",
    "print": "prim::Print",
    "unchecked_unwrap_optional": "prim::unchecked_unwrap_optional",
    **{name: f"aten::{name}" for name in ("str", "len", "sorted", "list", "dict")},
}
_AUTOCAST = re.compile(
    r"__torch__\.torch\.(?:(cpu|cuda)\.)?(?:amp\.)?autocast_mode\.(?:___torch_mangle_\d+\.)?autocast"
)
_IMPLICIT = {"int": "aten::IntImplicit", "float": "aten::FloatImplicit", "number": "aten::ScalarImplicit"}
_OPERATORS = {ast.Add: "aten::add", ast.Sub: "aten::sub", ast.Mult: "aten::mul", ast.Div: "aten::div"}


def build_graph(definition: ast.FunctionDef, file: str, code: CodeTable) -> Graph:
    graph = Graph()
    builder = _Builder(graph, file, code)
    for argument in (*definition.args.args, *definition.args.kwonlyargs):
        builder.declare(argument.arg, argument.annotation)
        builder.variables[argument.arg] = graph.add_input(code.type(argument.annotation), argument.arg)
    graph.outputs = [builder.function_body(definition.body)]
    return graph


def _assigned(statements: Sequence[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)))


class _Builder:
    def __init__(self, block: Block, file: str, code: CodeTable) -> None:
        self.block, self.file, self.code = block, file, code
        self.variables: dict[str, Value] = {}
        self._closures: dict[str, ast.FunctionDef] = {}
        self._unions: dict[str, list[Type]] = {}
        self._line = 0

    def declare(self, name: str, annotation: ast.expr | None) -> None:
        """A Union is `Any` in the graph, but `isinstance` needs its members to judge an empty container."""
        match annotation:
            case ast.Subscript(ast.Name("Union"), ast.Tuple(members)):
                self._unions[name] = list(map(self.code.type, members))
            case _:
                self._unions.pop(name, None)

    def function_body(self, statements: Sequence[ast.stmt]) -> Value:
        *body, last = statements
        self._statements(body if isinstance(last, ast.Return) else statements)
        self._line = last.lineno
        return self._value(last.value) if isinstance(last, ast.Return) and last.value else self._constant(None)

    def _refuse(self, syntax: ast.AST) -> FormatError:
        text = ast.unparse(syntax).partition("\n")[0][:80]
        return FormatError(f"{self.file}:{self._line}: '{text}' is not something that torch.jit.save writes")

    def _node(self, kind: str, inputs: Sequence[Value], types: Sequence[Type], /, **attrs: Any) -> Node:
        return self.block.append(Node(kind, inputs, types, attrs, Origin(kind, location=f"{self.file}:{self._line}:0")))

    def _constant(self, value: Item) -> Value:
        if isinstance(value, (ScriptFunction, Device)):
            type: Type = NamedType("Function" if isinstance(value, ScriptFunction) else "Device")
        else:
            type = type_of_constant(value) or ANY
        return self._node(CONSTANT, (), [type], **({} if value is None else {"value": value})).output

    @contextmanager
    def _inside(self, block: Block) -> Iterator[dict[str, Value]]:
        outer = self.block, self.variables
        self.block, self.variables = block, dict(self.variables)
        yield self.variables
        self.block, self.variables = outer

    def _statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._line = statement.lineno
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Tuple(targets) as pattern], source):
                for target, value in zip(targets, self._unpack(pattern, source), strict=True):
                    self._assign(target, value)
            case ast.AnnAssign(ast.Name(name) as target, annotation, ast.expr() as source):
                self._assign(target, self._value(source))
                self.declare(name, annotation)
            case ast.Assign([target], source) | ast.AnnAssign(target, _, ast.expr() as source):
                self._assign(target, self._value(source))
            case ast.Expr(expression):
                self._value(expression)
            case ast.If(test, if_true, if_false):
                self._branch(self._value(test), if_true, if_false)
            case ast.For(ast.Name(counter), ast.Call(ast.Name("range"), [count]), body, []):
                self._loop(self._value(count), counter, ast.Constant(True), body)
            case ast.While(test, body, []):
                self._loop(self._constant(_FOREVER), "", test, body)
            case ast.With([ast.withitem(manager, target)], body):
                self._with(self._value(manager), target, body)
            case ast.FunctionDef(name):
                self._closures[name] = statement
            case ast.Pass():
                pass
            case _:
                raise self._refuse(statement)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
                value.name = value.name or name.lstrip("_0123456789")
            case ast.Attribute(owner, name):
                self._node("prim::SetAttr", [self._value(owner), value], (), name=name)
            case _:
                raise self._refuse(target)

    def _unpack(self, pattern: ast.Tuple, source: ast.expr) -> Sequence[Value]:
        count = len(pattern.elts)
        # A trailing comma is all that tells the unpacking of one result from an operator with several.
        unpacks = pattern.end_col_offset != pattern.elts[-1].end_col_offset
        if isinstance(source, ast.Tuple) and not unpacks:
            return [self._value(member) for member in source.elts]
        whole = self._value(source)
        if not unpacks and whole.node and whole.node.next is self.block.end and whole.node.kind.startswith("aten::"):
            return [whole, *(whole.node.add_output() for _ in range(count - 1))]
        if isinstance(whole.type, TupleType) and len(whole.type.elements) == count:
            return self._node("prim::TupleUnpack", [whole], whole.type.elements).outputs
        element = whole.type.element if isinstance(whole.type, ListType) else TENSOR
        return self._node("prim::ListUnpack", [whole], [element] * count).outputs

    def _branch(self, condition: Value, *bodies: Sequence[ast.stmt]) -> None:
        node = self._node("prim::If", [condition], ())
        scopes = []
        for body in bodies:
            with self._inside(node.add_block()) as variables:
                self._statements(body)
                scopes.append(variables)
        first, second = scopes
        names = [name for name, value in first.items() if second.get(name, value) is not value]
        for block, variables in zip(node.blocks, scopes, strict=True):
            block.outputs = [variables[name] for name in names]
        for name in names:
            self._assign(ast.Name(name), node.add_output(_common(first[name].type, second[name].type)))

    def _loop(self, count: Value, counter: str, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        names = [name for name in _assigned(body) if name in self.variables and name != counter]
        initial = [self.variables[name] for name in names]
        types = [TENSOR if isinstance(value.type, TensorType) else value.type for value in initial]
        node = self._node("prim::Loop", [count, self._value(test), *initial], types)
        with self._inside(node.add_block()) as variables:
            variables[counter] = self.block.add_input(INT, counter.lstrip("_0123456789"))
            variables.update((name, self.block.add_input(type)) for name, type in zip(names, types, strict=True))
            self._statements(body)
            self.block.outputs = [self._value(test), *(variables[name] for name in names)]
        self.variables.update(zip(names, node.outputs, strict=True))

    def _with(self, manager: Value, target: ast.expr | None, body: Sequence[ast.stmt]) -> None:
        entered = self._call_method(manager, "__enter__", [])
        if target is not None:
            self._assign(target, entered)
        before = self.block.end.previous
        self._statements(body)
        if region := _autocast_region(manager):
            autocast.apply_region(nodes_between(before, self.block.end), region)
        self._call_method(manager, "__exit__", [self._constant(None)] * 3)

    def _value(self, expression: ast.expr) -> Value:
        match expression:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.List(members):
                values = list(map(self._value, members))
                element = _common(values[0].type, values[-1].type) if values else TENSOR
                return self._node("prim::ListConstruct", values, [ListType(element)]).output
            case ast.Tuple(members):
                values = list(map(self._value, members))
                return self._node("prim::TupleConstruct", values, [TupleType(tuple(x.type for x in values))]).output
            case ast.Dict(keys, members):
                values = [self._value(item) for pair in zip(keys, members, strict=True) for item in pair if item]
                types = [value.type for value in values[:2]] or [NamedType("str"), TENSOR]
                return self._node("prim::DictConstruct", values, [DictType(*types)]).output
            case ast.Subscript(container, index):
                return self._subscript(self._value(container), index)
            case ast.Attribute(owner, name) if not dotted(owner).startswith((ROOT, "CONSTANTS")):
                return self._attribute(self._value(owner), name)
            case ast.Call():
                return self._call(expression)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return self._operator(_OPERATORS[type(sign)], [self._value(left), self._value(right)])
        try:
            return self._constant(self.code.literal(expression))
        except NotLiteral:
            raise self._refuse(expression) from None

    def _subscript(self, container: Value, index: ast.expr) -> Value:
        if isinstance(index, ast.Slice):
            limits = [self._value(part or ast.Constant(None)) for part in (index.lower, index.upper, index.step)]
            return self._operator("aten::slice", [container, *limits])
        if isinstance(container.type, TupleType):
            known = isinstance(index, ast.Constant) and isinstance(index.value, int)
            element = container.type.elements[self.code.literal(index) if known else 0]
            return self._node("prim::TupleIndex", [container, self._value(index)], [element]).output
        return self._operator("aten::__getitem__", [container, self._value(index)])

    def _class_of(self, value: Value) -> ScriptClass | None:
        named = isinstance(value.type, NamedType) and value.type.name.startswith(ROOT)
        found = self.code.find(vars(value.type)["name"]) if named and "torch.classes." not in str(value.type) else None
        return found if isinstance(found, ScriptClass) else None

    def _attribute(self, owner: Value, name: str) -> Value:
        script_class = self._class_of(owner)
        type = script_class.attribute_types.get(name, ANY) if script_class else ANY
        return self._node("prim::GetAttr", [owner], [type], name=name).output

    def _call_method(self, owner: Value, name: str, arguments: Sequence[Value]) -> Value:
        script_class = self._class_of(owner)
        method = script_class.methods.get(name) if script_class else None
        returns = method.returns if method else None
        return self._node("prim::CallMethod", [owner, *arguments], [returns or ANY], name=name).output

    def _operator(self, kind: str, inputs: Sequence[Value], keywords: Sequence[str] = ()) -> Value:
        attrs = keyword_attrs(kind, len(inputs), keywords)
        if is_outdated(kind, self.code.version):
            attrs[VERSION] = self.code.version
        return self._node(kind, inputs, [result_type(kind, [value.type for value in inputs])], **attrs).output

    def _special_form(self, call: ast.Call) -> Value | None:
        match dotted(call.func), call.args:
            case "annotate", [annotation, ast.Call(ast.Attribute(tensor, "tolist"), [])]:
                return self._node("prim::tolist", [self._value(tensor)], [self.code.type(annotation)]).output
            case "annotate", [ast.Name(name), source] if name in _IMPLICIT:  # A tensor passed where a number is wanted.
                return self._operator(_IMPLICIT[name], [self._value(source)])
            case "annotate", [annotation, source]:
                value = self._value(source)
                if not isinstance(source, ast.Name):
                    value.type = self.code.type(annotation)
                return value
            case "unchecked_cast", [annotation, source]:
                return self._node("prim::unchecked_cast", [self._value(source)], [self.code.type(annotation)]).output
            case "uninitialized", [annotation]:
                return self._node("prim::Uninitialized", (), [self.code.type(annotation)]).output
            case "isinstance", [source, wanted]:
                types = list(map(self.code.type, wanted.elts if isinstance(wanted, ast.Tuple) else [wanted]))
                among = self._unions.get(dotted(source))
                attrs = {"types": types} | ({"among": among} if among else {})
                return self._node("prim::isinstance", [self._value(source)], [BOOLEAN], **attrs).output
            case "getattr", [owner, ast.Constant(str(name))]:
                return self._attribute(self._value(owner), name)
            case "setattr", [owner, ast.Constant(str(name)), source]:
                self._assign(ast.Attribute(owner, name), self._value(source))
                return self._constant(None)
            case "fork" | "awaitable", [ast.Name(name)] if name in self._closures:
                return self.function_body(self._closures[name].body)  # Running it at once is one valid schedule.
            case "torch.device" | "float", [ast.Constant(str()), *_]:
                return self._constant(self.code.literal(call))
            case name, [_] if name.startswith(ROOT) and name.endswith(".__new__"):
                created = self.code.find(name.removesuffix(".__new__"))
                return self._node("prim::CreateObject", (), [self.code.type(call.args[0])], of=created).output
        return None

    def _call(self, call: ast.Call) -> Value:
        if (special := self._special_form(call)) is not None:
            return special
        path = dotted(call.func).split(".")
        is_variable = path[0] in self.variables or not path[0]
        owner = self._value(call.func.value) if is_variable and isinstance(call.func, ast.Attribute) else None
        arguments = [self._value(item) for item in (*call.args, *(keyword.value for keyword in call.keywords))]
        keywords = [keyword.arg or "" for keyword in call.keywords]
        match call.func, path:
            case ast.Attribute(_, name), _ if owner is not None:
                return self._call_method(owner, name, arguments)
            case _, ["torch", name] | ["torch", "autograd", name]:
                return self._operator(f"aten::{name}", arguments, keywords)
            case _, ["ops", domain, name]:
                return self._operator(f"{domain}::{name}", arguments, keywords)
            case _, [name] if name in _BUILTINS and not is_variable:
                return self._operator(_BUILTINS[name], arguments, keywords)
        if not is_variable and isinstance(declared := self.code.type(call.func), TupleType):
            return self._node("prim::TupleConstruct", arguments, [declared], name=path[-1]).output
        callee = self._value(call.func)
        function = callee.node.attrs.get("value") if callee.node else None
        if not isinstance(function, ScriptFunction):
            raise self._refuse(call)
        return self._node("prim::CallFunction", [callee, *arguments], [function.returns or ANY]).output


def _autocast_region(manager: Value) -> str | None:
    """Read from the call of its `__init__`, or in a frozen module from the assignments that the call became."""
    match = _AUTOCAST.fullmatch(getattr(manager.type, "name", ""))
    if match is None:
        return None
    if manager.node is None or manager.node.kind != "prim::CreateObject":
        raise UnsupportedError("torch.autocast must be constructed in the function whose `with` statement enters it")
    settings: dict[str, Item] = {"device": match[1], "fast_dtype": None, "_enabled": True}
    for user, _ in manager.uses:
        given = [x.node.attrs.get("value") if x.node and x.node.kind == CONSTANT else x for x in user.inputs[1:]]
        if user.kind == "prim::SetAttr":
            settings[user.attrs["name"]] = given[0]
        elif user.attrs.get("name") == "__init__":
            names = ("_enabled", "fast_dtype") if match[1] else ("device", "fast_dtype", "_enabled")
            settings.update(zip(names, given, strict=False))
    return autocast.region_of(settings["device"], settings["fast_dtype"], settings["_enabled"])


def _common(first: Type, second: Type) -> Type:
    if isinstance(first, TensorType) and isinstance(second, TensorType):
        return TENSOR
    return first if first == second else ANY
