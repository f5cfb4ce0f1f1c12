"""The walk over a source graph that the host interpreter and lowering share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

from fuseline.errors import FormatError, GraphError, RunError
from fuseline.ir import registry
from fuseline.ir.constants import CONSTANT, Opaque
from fuseline.ir.custom import Operators
from fuseline.ir.effects import GRAD_OF, GUARD, IF, LOOP
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.objects import CPU, EnumMember, Item, ScriptFunction, ScriptObject
from fuseline.ir.types import BOOLEAN, FLOAT, NamedType
from fuseline.lower import calling
from fuseline.lower.guards import run_guard
from fuseline.lower.primitives import is_plain_primitive
from fuseline.lower.state import Slot

Env: TypeAlias = dict[Value, Item]
Branch: TypeAlias = Callable[[], Sequence[Item]]
# From the iteration's number and the carried values: whether to go on, the carried values, and a row for each stack.
Body: TypeAlias = Callable[[Item, Sequence[Item]], tuple[Item, Sequence[Item], Sequence[Item]]]
Stacks: TypeAlias = dict[int, list[Item]]  # The rows so far, by their place among a body's.

CALLS = ("prim::CallMethod", "prim::CallFunction")
STRUCTURAL = frozenset((*CALLS, CONSTANT, IF, LOOP, GRAD_OF, GUARD, "prim::GetAttr", "prim::SetAttr"))
_DEVICE = NamedType("Device")


def has_body(node: Node) -> bool:
    return node.kind in CALLS or bool(node.bodies)


def is_constant(node: Node | None) -> bool:
    """Whether whoever uses the node's value can make it. It then belongs to no partition, and folds in each."""
    if node is None or node.inputs:
        return False
    if node.kind == "onnx::Constant":
        return "value" in node.attrs and node.attrs["value"].dtype.kind not in "OUc"
    return node.kind in (CONSTANT, "onnx::Optional")


def unknown_operators(nodes: Iterable[Node], custom: Operators | None = None) -> list[str]:
    """Every operator among `nodes` and in their groups that has no definition, each named once."""
    names: dict[str, None] = {}
    for node in nodes:
        if custom is not None and custom.runs(node):
            continue
        if _is_structural(node) or is_plain_primitive(node):
            names |= dict.fromkeys(unknown_operators(node.subgraph.walk(), custom) if node.subgraph else ())
            continue
        operator = registry.operator_of(node)
        if operator is None and registry.find(node.kind):
            names[f"{node.kind} (opset {node.attrs[registry.VERSION]})"] = None
        elif operator is None or not (operator.lower or operator.host):
            names[node.kind] = None
    return list(names)


def _is_structural(node: Node) -> bool:
    return node.kind in STRUCTURAL or (node.subgraph is not None and not node.kind.startswith("fsl::"))


class Evaluator(abc.ABC):
    """An ONNX graph `is_functional`: its tensors and lists are values, which are never written or aliased."""

    is_functional: bool
    operators: Operators

    @abc.abstractmethod
    def run_block(self, block: Block, env: Env) -> list[Item]:
        """The results of a block whose inputs are already in `env`."""

    @abc.abstractmethod
    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        """An attribute of `owner`, or with no owner the value of a constant node."""

    @abc.abstractmethod
    def assign(self, slot: Slot, owner: ScriptObject, value: Item) -> None: ...

    @abc.abstractmethod
    def branch(self, node: Node, env: Env, condition: Item, if_true: Branch, if_false: Branch) -> Sequence[Item]: ...

    @abc.abstractmethod
    def loop(
        self, node: Node, env: Env, limit: Item, proceed: Item, carried: Sequence[Item], body: Body
    ) -> tuple[Sequence[Item], Stacks]: ...

    @abc.abstractmethod
    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]: ...

    @abc.abstractmethod
    def call_custom(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]: ...

    @abc.abstractmethod
    def onnx_constant(self, node: Node) -> Item: ...

    def has_attribute(self, owner: ScriptObject, name: str) -> bool:
        return name in owner.attributes

    def apply(self, function: Callable[..., Item], node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        """Run the definition of an operator that takes its attributes by name, as ONNX's do."""
        extras: dict[str, Item] = {"node": node, "outputs": len(node.outputs)}
        if node.blocks:
            extras["blocks"] = [lambda *given, block=block: self.enter(block, given, env) for block in node.blocks]
            extras["branch"], extras["loop"] = partial(self.branch, node, env), partial(self.loop, node, env)
        return calling.with_attributes(function, node, args, extras)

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
        if self.operators.runs(node):
            results = self.call_custom(node, args, env)
        else:
            results = self._run_structural(node, args, env) if _is_structural(node) else self.operate(node, args, env)
        if len(results) != len(node.outputs):
            raise GraphError(f"{node.kind} has {len(node.outputs)} outputs, but gives {len(results)} results")
        env.update(zip(node.outputs, results, strict=True))

    def _constant(self, node: Node) -> Item:
        if node.kind != CONSTANT:
            return self.onnx_constant(node)
        value, type = node.attrs.get("value"), node.output.type
        if isinstance(value, Opaque):
            raise FormatError(f"the text leaves out the value of {node.output} ({value.text}), so it cannot be run")
        if type == _DEVICE:
            return CPU
        if isinstance(value, (int, float)):
            return bool(value) if type == BOOLEAN else float(value) if type == FLOAT else value
        if value is None or isinstance(value, (str, ScriptFunction)):
            return value
        return self.read(Slot(node.attrs, "value"), None)

    def _run_structural(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        match node.kind, args:
            case _ if node.subgraph:
                return self.enter(node.subgraph, args, {})
            case "prim::Guard", [x]:
                return [run_guard(node, x, env, sees_strides=not self.is_functional)]
            case "prim::GetAttr", [ScriptObject() as owner] if self.has_attribute(owner, node.attrs["name"]):
                return [self.read(Slot(owner.attributes, node.attrs["name"]), owner)]
            case "prim::GetAttr", [EnumMember() as member] if node.attrs["name"] in ("name", "value"):
                return [getattr(member, node.attrs["name"])]
            case "prim::GetAttr", [tuple() as record] if node.attrs["name"] in getattr(record, "_fields", ()):
                return [getattr(record, node.attrs["name"])]
            case "prim::SetAttr", [ScriptObject() as owner, value]:
                self.assign(Slot(owner.attributes, node.attrs["name"]), owner, value)
                return []
            case "prim::CallMethod", [ScriptObject(script_class), *_] if node.attrs["name"] in script_class.methods:
                return self.invoke(script_class.methods[node.attrs["name"]], args)
            case "prim::CallFunction", [ScriptFunction() as function, *rest]:
                return self.invoke(function, rest)
            case "prim::If", [condition]:
                return self.branch(
                    node, env, condition, *(partial(self.run_block, block, env) for block in node.blocks)
                )
            case "prim::Loop", [limit, proceed, *carried]:
                return self.loop(node, env, limit, proceed, carried, partial(self._iterate, node.blocks[0], env))[0]
            case "prim::GradOf", _:
                defined = any(x is not None for x in args)
                return self.run_block(node.blocks[0], env) if defined else [None] * len(node.outputs)
        what = f" '{node.attrs['name']}' on {args[0]!r}" if "name" in node.attrs and args else ""
        raise RunError(f"cannot run {node.origin or node.kind}{what}")

    def _iterate(
        self, block: Block, env: Env, iteration: Item, carried: Sequence[Item]
    ) -> tuple[Item, list[Item], list[Item]]:
        proceed, *updated = self.enter(block, [iteration, *carried], env)
        return proceed, updated, []

    def invoke(self, function: ScriptFunction, args: list[Item]) -> list[Item]:
        left_out = function.parameters[len(args) :]
        defaults = [self.read(Slot(function.defaults, name), None) for name in left_out if name in function.defaults]
        return self.enter(function.graph, [*args, *defaults], {})
