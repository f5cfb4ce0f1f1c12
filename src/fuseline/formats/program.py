"""What the readers of PyTorch's formats give: a module with its attributes and methods."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from fuseline.errors import FormatError
from fuseline.formats.source import MOST_NODES, Source
from fuseline.ir.constants import CONSTANT, type_of_constant
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.objects import Item, ScriptClass, ScriptFunction, ScriptObject
from fuseline.ir.types import NamedType

_DEEPEST_CALL = 100


@dataclass(frozen=True)
class ModuleSource(Source):
    """`graph` is the root's `forward` with its calls inlined, and is empty where there is no `forward`.

    `unrestored` are the objects whose `__setstate__` must run before any other method, in order, with their states.
    """

    root: ScriptObject = field(default_factory=lambda: ScriptObject(ScriptClass("")))
    unrestored: Sequence[tuple[ScriptObject, Item]] = ()
    extra_files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, root: ScriptObject, **fields: Item) -> ModuleSource:
        forward = root.script_class.methods.get("forward")
        bare = Source.from_graph(inline(root, forward) if forward else Graph())
        return cls(bare.graph, bare.inputs, bare.outputs, root=root, **fields)


def inline(
    owner: ScriptObject, method: ScriptFunction, folds: Callable[[ScriptObject, str], bool] = lambda owner, name: True
) -> Graph:
    """A method as one graph, in which the module's attributes are constants that hold their present values.

    An attribute that the method assigns, or that `folds` refuses, is still read from its object.
    """
    graph, callee = Graph(), method.graph
    if _inlined_size(callee, [owner], 0, {}) > MOST_NODES:
        raise FormatError(f"it has more than the limit of {MOST_NODES:,} nodes, once its calls are inlined")
    inputs = [graph.add_input(value.type, value.name) for value in callee.inputs[1:]]
    receiver = graph.append(Node(CONSTANT, (), [NamedType(owner.script_class.name)], {"value": owner})).output
    graph.outputs = _copy(callee, graph, dict(zip(callee.inputs, [receiver, *inputs], strict=False)), 0)
    fold_attributes(graph, folds)
    return graph


def fold_attributes(graph: Graph, folds: Callable[[ScriptObject, str], bool]) -> None:
    assigned = {node.attrs["name"] for node in graph.walk() if node.kind == "prim::SetAttr"}
    for node in graph.walk():
        if node.kind == "prim::GetAttr" and node.attrs["name"] not in assigned:
            holder, name = _static_value(node.inputs[0], {}), node.attrs["name"]
            if isinstance(holder, ScriptObject) and name in holder.attributes and folds(holder, name):
                value = holder.attributes[name]
                node.kind, node.attrs = CONSTANT, {} if value is None else {"value": value}
                node.output.type = type_of_constant(value) or node.output.type
                node.set_inputs(())
    for node in reversed(list(graph.walk())):
        if node.kind in (CONSTANT, "prim::GetAttr") and not node.output.use_count:
            node.erase()


def _inlined_size(graph: Graph, arguments: Sequence[Item], depth: int, sizes: dict[Hashable, int]) -> int:
    """Counted without inlining, since nested calls can multiply the number of nodes exponentially."""
    key = graph, depth, *map(id, arguments)
    if key not in sizes:
        size, given = 0, dict(zip(graph.inputs, arguments, strict=False))
        for node in graph.walk():
            function, inputs = _callee(node, node.inputs, depth, given)
            known = [_static_value(value, given) for value in inputs] if function else []
            size += _inlined_size(function.graph, known, depth + 1, sizes) if function else 1
            if size > MOST_NODES:
                break
        sizes[key] = size + 1  # The call counts too, or functions that only call others would be free.
    return sizes[key]


def _static_value(value: Value, given: Mapping[Value, Item]) -> Item:
    node = value.node
    if node is not None and node.kind == "prim::GetAttr":
        holder = _static_value(node.inputs[0], given)
        return holder.attributes.get(node.attrs["name"]) if isinstance(holder, ScriptObject) else None
    return node.attrs.get("value") if node is not None and node.kind == CONSTANT else given.get(value)


def _callee(
    node: Node, inputs: Sequence[Value], depth: int, given: Mapping[Value, Item]
) -> tuple[ScriptFunction | None, Sequence[Value]]:
    """The function to inline in place of `node`, if there is one, and its arguments."""
    target = _static_value(inputs[0], given) if node.kind in ("prim::CallFunction", "prim::CallMethod") else None
    if isinstance(target, ScriptObject):
        target = target.script_class.methods.get(node.attrs.get("name", ""))
    else:
        inputs = inputs[1:]
    is_inlined = isinstance(target, ScriptFunction) and len(inputs) == len(target.parameters) and depth < _DEEPEST_CALL
    return target if is_inlined else None, inputs


def _copy(block: Block, target: Block, values: dict[Value, Value], depth: int) -> list[Value]:
    for node in block.nodes:
        inputs = [values[value] for value in node.inputs]
        function, arguments = _callee(node, inputs, depth, {})
        if function is not None:
            bound = dict(zip(function.graph.inputs, arguments, strict=True))
            values[node.output] = _copy(function.graph, target, bound, depth + 1)[0]
            continue
        copied = target.append(Node(node.kind, inputs, (), node.attrs, node.origin))
        for inner in node.blocks:
            body = copied.add_block()
            values.update((value, body.add_input(value.type, value.name)) for value in inner.inputs)
            body.outputs = _copy(inner, body, values, depth)
        values.update((value, copied.add_output(value.type, value.name)) for value in node.outputs)
    return [values[value] for value in block.outputs]
