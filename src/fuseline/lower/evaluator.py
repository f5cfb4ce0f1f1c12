"""The walk over a source graph that the host interpreter and lowering share."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TypeAlias

from fuseline.errors import FormatError, FuselineError, GraphError, OperandError, RunError, UnsupportedError
from fuseline.ir.constants import CONSTANT, Opaque
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.types import BOOLEAN, FLOAT, NamedType
from fuseline.lower.state import Slot
from fuseline.ops.aten.arguments import split_keywords
from fuseline.ops.script.define import Overload
from fuseline.ops.script.values import CPU, EnumMember, Function, Item, ScriptObject

Env: TypeAlias = dict[Value, Item]

CALLS = ("prim::CallMethod", "prim::CallFunction")
STRUCTURAL = frozenset((*CALLS, CONSTANT, "prim::If", "prim::Loop", "prim::GradOf", "prim::GetAttr", "prim::SetAttr"))
_DEVICE = NamedType("Device")


def has_body(node: Node) -> bool:
    return node.kind in CALLS or bool(node.bodies)


def as_results(node: Node, result: Item) -> Sequence[Item]:
    """What an operator returned, as one item for each of the node's outputs."""
    if len(node.outputs) < 2:
        return (result,) * len(node.outputs)
    if not isinstance(result, (list, tuple)) or len(result) != len(node.outputs):
        raise GraphError(f"{node.kind} does not have {len(node.outputs)} results")
    return result


def locate(error: FuselineError, node: Node) -> None:
    """Make an operator's error say, once, which node it came from."""
    if isinstance(error, (OperandError, UnsupportedError)) and not vars(error).get("located"):
        place = f" at {node.origin.location.removesuffix(':0')}" if node.origin.location else ""
        error.args = (f"{error} (in {node.kind}{place})",)
        vars(error)["located"] = True


def run_overload(overload: Overload, node: Node, args: list[Item]) -> Item:
    args, kwargs = split_keywords(node, args)
    try:
        return overload.function(node, *args, **kwargs) if overload.takes_node else overload.function(*args, **kwargs)
    except (LookupError, ArithmeticError, ValueError, TypeError, AttributeError) as error:
        raise RunError(f"{type(error).__name__}: {error} (in {node.origin or node.kind})") from error


class Evaluator(abc.ABC):
    @abc.abstractmethod
    def run_block(self, block: Block, env: Env) -> list[Item]:
        """The results of a block whose inputs are already in `env`."""

    @abc.abstractmethod
    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        """An attribute of `owner`, or with no owner the value of a constant node."""

    @abc.abstractmethod
    def assign(self, slot: Slot, owner: ScriptObject, value: Item) -> None: ...

    @abc.abstractmethod
    def branch(self, node: Node, condition: Item, env: Env) -> Sequence[Item]: ...

    @abc.abstractmethod
    def loop(self, node: Node, limit: Item, proceed: Item, carried: list[Item], env: Env) -> Sequence[Item]: ...

    @abc.abstractmethod
    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]: ...

    def enter(self, block: Block, args: Sequence[Item], env: Env) -> list[Item]:
        if len(args) != len(block.inputs):
            raise GraphError(f"a function or block that takes {len(block.inputs)} arguments was given {len(args)}")
        env.update(zip(block.inputs, args, strict=True))
        return self.run_block(block, env)

    def value(self, value: Value, env: Env) -> Item:
        """Constants are made when first used, so that one never has to cross between partitions."""
        if value not in env:
            assert value.node is not None
            env[value] = self._constant(value.node)
        return env[value]

    def run_node(self, node: Node, env: Env) -> None:
        if node.kind == CONSTANT:
            return
        args = [self.value(value, env) for value in node.inputs]
        if node.kind in STRUCTURAL or node.subgraph:
            results = self._run_structural(node, args, env)
        else:
            results = self.operate(node, args, env)
        if len(results) != len(node.outputs):
            raise GraphError(f"{node.kind} has {len(node.outputs)} outputs, but gives {len(results)} results")
        env.update(zip(node.outputs, results, strict=True))

    def _constant(self, node: Node) -> Item:
        value, type = node.attrs.get("value"), node.output.type
        if isinstance(value, Opaque):
            raise FormatError(f"the text leaves out the value of {node.output} ({value.text}), so it cannot be run")
        if type == _DEVICE:
            return CPU
        if isinstance(value, (int, float)):
            return bool(value) if type == BOOLEAN else float(value) if type == FLOAT else value
        if value is None or isinstance(value, (str, Function)):
            return value
        return self.read(Slot(node.attrs, "value"), None)

    def _run_structural(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        match node.kind, args:
            case _ if node.subgraph:
                return self.enter(node.subgraph, args, {})
            case "prim::GetAttr", [ScriptObject() as owner] if node.attrs["name"] in owner.attributes:
                return [self.read(Slot(owner.attributes, node.attrs["name"]), owner)]
            case "prim::GetAttr", [EnumMember() as member] if node.attrs["name"] in ("name", "value"):
                return [getattr(member, node.attrs["name"])]
            case "prim::GetAttr", [tuple() as record] if node.attrs["name"] in getattr(record, "_fields", ()):
                return [getattr(record, node.attrs["name"])]
            case "prim::SetAttr", [ScriptObject() as owner, value]:
                self.assign(Slot(owner.attributes, node.attrs["name"]), owner, value)
                return []
            case "prim::CallMethod", [ScriptObject(script_class), *_] if node.attrs["name"] in script_class.methods:
                return self._call(script_class.methods[node.attrs["name"]], args)
            case "prim::CallFunction", [Function() as function, *rest]:
                return self._call(function, rest)
            case "prim::If", [condition]:
                return self.branch(node, condition, env)
            case "prim::Loop", [limit, proceed, *carried]:
                return self.loop(node, limit, proceed, carried, env)
            case "prim::GradOf", _:
                defined = any(x is not None for x in args)
                return self.run_block(node.blocks[0], env) if defined else [None] * len(node.outputs)
        what = f" '{node.attrs['name']}' on {args[0]!r}" if "name" in node.attrs and args else ""
        raise RunError(f"cannot run {node.origin or node.kind}{what}")

    def _call(self, function: Function, args: list[Item]) -> list[Item]:
        left_out = function.parameters[len(args) :]
        defaults = [self.read(Slot(function.defaults, name), None) for name in left_out if name in function.defaults]
        return self.enter(function.graph, [*args, *defaults], {})
