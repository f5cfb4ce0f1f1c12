"""Builds a source graph from fx's calls, whether they come from a file or from a live graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fuseline.errors import UnsupportedError
from fuseline.ir.constants import CONSTANT, type_of_constant
from fuseline.ir.graph import Block, Graph, Node, Origin, Value, nodes_between
from fuseline.ir.objects import Device, Item, ScriptClass, ScriptFunction, ScriptObject
from fuseline.ir.types import BOOLEAN, INT, TENSOR, DictType, ListType, NamedType, TupleType, Type
from fuseline.ops.aten.arguments import keyword_attrs
from fuseline.ops.script import autocast
from fuseline.structs import frozen

ANY = NamedType("Any")

# Python's functions that fx calls on sizes and results, by the last part of their names.
_PYTHON = {
    **{name: f"aten::{name}" for name in ("add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: f"aten::{name}" for name in ("floor", "ceil", "trunc", "sqrt", "log2", "sym_max", "sym_min", "sym_not")},
    **{name: f"aten::{name}" for name in ("sym_float", "sym_int", "sym_ite")},
    "getitem": "aten::__getitem__",
    "truediv": "aten::div",
    "mod": "aten::remainder",
    "pow": "aten::sym_pow",
    "and_": "aten::__and__",
    "or_": "aten::__or__",
    "lshift": "aten::__lshift__",
    "rshift": "aten::__rshift__",
    "abs": "prim::abs",
    "sym_sum": "aten::sum",
    "_sym_sqrt": "aten::sqrt",
    "sym_sqrt": "aten::sqrt",
}


@frozen
class Subgraph:
    """An operand of a higher-order operator. `inline` adds its nodes to the builder, and gives its results."""

    inline: Callable[[Sequence[Item]], Sequence[Item]]


class FxBuilder:
    """An operand is a `Value`, a constant, or a list, tuple or dictionary of operands."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.graph.add_input(NamedType("__torch__.GraphModule"), "self")
        self.block: Block = self.graph
        self.scope = self.location = self.layer = ""

    def node(self, kind: str, operands: Sequence[Item], types: Sequence[Type], /, **attrs: Any) -> Node:
        inputs = [self.value(operand) for operand in operands]
        return self.block.append(Node(kind, inputs, types, attrs, Origin(kind, self.scope, self.location, self.layer)))

    def value(self, operand: Item) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, list):
            members = list(map(self.value, operand))
            element = INT if members and members[0].type == INT else TENSOR
            return self.node("prim::ListConstruct", members, [ListType(element)]).output
        if isinstance(operand, tuple):
            type = TupleType((ANY,) * len(operand), getattr(operand, "_fields", ()))
            return self.node("prim::TupleConstruct", operand, [type], name=operand.__class__.__name__).output
        if isinstance(operand, dict):
            pairs = [item for pair in operand.items() for item in pair]
            return self.node("prim::DictConstruct", pairs, [DictType(ANY, ANY)]).output
        declared = NamedType("Device") if isinstance(operand, Device) else type_of_constant(operand)
        if declared is None:
            raise UnsupportedError(f"the graph holds a {operand.__class__.__name__}, which is not supported")
        return self.node(CONSTANT, (), [declared], **({} if operand is None else {"value": operand})).output

    def call(self, target: str, args: Sequence[Item], kwargs: Mapping[str, Item], type: Type = TENSOR) -> Item:
        """`target` is named as torch.export names it: `torch.ops.aten.add.Tensor`, or `_operator.mul`."""
        attrs: dict[str, Any] = {}
        match target.split("."):
            case ["torch", "ops", "higher_order", name]:
                return self._higher_order(name, args)
            case ["torch", "ops", domain, name, overload]:
                kind, attrs["overload"] = f"{domain}::{name}", overload
            case [_, "getitem"] if isinstance(args[0], (list, tuple)):
                return args[0][args[1]]
            case ["_operator" | "math" | "torch" | "builtins", *_, name] if name in _PYTHON:
                kind = _PYTHON[name]
            case _:
                raise UnsupportedError(f"the graph calls {target}, which is not an operator")
        attrs |= keyword_attrs(kind, len(args) + len(kwargs), list(kwargs))
        return self.node(kind, [*args, *kwargs.values()], [type], **attrs).output

    def _higher_order(self, name: str, args: Sequence[Item]) -> Sequence[Item]:
        match name, args:
            case "wrap_with_set_grad_enabled", [_, Subgraph() as body, *operands]:
                return body.inline(operands)
            case "wrap_with_autocast", [device, dtype, enabled, _, Subgraph() as body, *operands]:
                before, results = self.block.end.previous, body.inline(operands)
                if region := autocast.region_of(device, dtype, enabled):
                    autocast.apply_region(nodes_between(before, self.block.end), region)
                return results
            case "cond", [condition, Subgraph() as if_true, Subgraph() as if_false, operands]:
                node = self.node("prim::If", [self._truth(condition)], ())
                for body in (if_true, if_false):
                    self._fill(node.add_block(), body.inline, operands)
                return [node.add_output() for _ in node.blocks[0].outputs]
            case "while_loop", [Subgraph() as test, Subgraph() as step, carried, extra]:

                def iterate(state: Sequence[Item]) -> Sequence[Item]:
                    updated = step.inline([*state, *extra])
                    return [self._truth(test.inline([*updated, *extra])[0]), *updated]

                first = self._truth(test.inline([*carried, *extra])[0])
                node = self.node("prim::Loop", [2**63 - 1, first, *carried], [TENSOR] * len(carried))
                block = node.add_block()
                block.add_input(INT)
                self._fill(block, iterate, [block.add_input() for _ in carried])
                return list(node.outputs)
        raise UnsupportedError(f"the higher-order operator {name} is not supported")

    def _truth(self, condition: Item) -> Value:
        return self.node("aten::Bool", [condition], [BOOLEAN]).output

    def _fill(self, block: Block, body: Callable[[Sequence[Item]], Sequence[Item]], operands: Sequence[Item]) -> None:
        outer, self.block = self.block, block
        block.outputs = [self.value(result) for result in body(operands)]
        self.block = outer

    def finish(self, results: Sequence[Item]) -> ScriptFunction:
        """The graph as a method, whose parameters are named as its inputs are."""
        graph = self.graph
        graph.outputs = [self.value(result) for result in results]
        return ScriptFunction("forward", tuple(value.name for value in graph.inputs), lambda: graph)


def module_of(forward: ScriptFunction) -> ScriptObject:
    return ScriptObject(ScriptClass("GraphModule", methods={"forward": forward}))
