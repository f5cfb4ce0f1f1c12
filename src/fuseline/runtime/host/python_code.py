"""A block whose plan has settled, as one Python function, so that the host pays nothing to walk its nodes.

The text is made of this file's templates and numbered names alone. Whatever comes from a model, even an attribute's
name, is a value in the function's globals. The function stays right when its plan changes, since it asks the host to
run each partition, and the host only ever divides one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from fuseline import cancellation
from fuseline.errors import FuselineError
from fuseline.ir import registry
from fuseline.ir.effects import GUARD, IF, LOOP
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject, named_tuple
from fuseline.lower import calling
from fuseline.lower.evaluator import CALLS, is_constant
from fuseline.runtime.host import reshapes
from fuseline.runtime.host.partition import boundary
from fuseline.runtime.host.shortcuts import SHORTCUTS, STATEMENTS

if TYPE_CHECKING:
    from fuseline.runtime.host.interpreter import Host
    from fuseline.runtime.host.plans import Plan

_DEEPEST = 12  # Python allows 20 nested loops.


def write_code(host: Host, block: Block) -> None:
    """Give the block's plan its `code`. One with guards or custom operators gets none: those read other values."""
    if not any(node.kind == GUARD or node.subgraph or host.operators.runs(node) for node in block.walk()):
        plan = host.plan(block)
        plan.parameters = [*block.inputs, *_captures(block)]
        plan.code = _Writer(host).function(block, plan.parameters)


def _is_literal(value: Value) -> bool:
    """A constant list may be changed, so each call has its own, which is a variable like any other."""
    return value.node is not None and is_constant(value.node) and type(value.node.attrs.get("value")) is not list


def _captures(block: Block) -> list[Value]:
    used = (*(x for node in block.nodes for x in (*node.inputs, *node.captures())), *block.outputs)
    return [value for value in dict.fromkeys(used) if value.block is not block and not _is_literal(value)]


class _Table(dict[Any, Any]):
    """Fills itself on a miss, so that a hit runs no Python."""

    def __init__(self, find: Callable[[Any], Any]) -> None:
        self._find = find

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._find(key))


class _Writer:
    def __init__(self, host: Host) -> None:
        self._host, self._depth = host, 0
        self._lines: list[str] = []
        self._nodes: list[Node | None] = []  # The node that each line is for.
        self._node: Node | None = None
        self._names: dict[Value, str] = {}
        self._live: list[Value] = []
        self._globals: dict[str, Any] = {
            "ScriptObject": ScriptObject,
            "state": host.state,
            "run_span": host.run_span,
            "changes": reshapes.CHANGES.get,
            "replace": reshapes.apply,
            "cancelled": cancellation.PENDING,
            "check": cancellation.check,
        }

    def function(self, block: Block, parameters: Sequence[Value]) -> Callable[..., list[Item]]:
        with self._nested(f"def run({self._list(parameters)}):"):
            self._line("seen = changes()")
            with self._nested("try:"):
                self._live += parameters[len(block.inputs) :]
                self._block(block)
                self._line(f"return [{self._list(block.outputs)}]")
            with self._nested("except Exception as error:"):
                self._line(f"{self._global(functools.partial(_raise_located, self._nodes))}(error)")
        exec(compile("\n".join(self._lines), "<host code>", "exec"), self._globals)
        run: Callable[..., list[Item]] = self._globals.pop("run")
        return run

    def _line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)
        self._nodes.append(self._node)

    @contextmanager
    def _nested(self, header: str) -> Iterator[None]:
        self._line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _global(self, item: Item) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = item
        return name

    def _name(self, value: Value) -> str:
        if value not in self._names:
            literal = _is_literal(value) and self._global(self._host.value(value, {}))
            self._names[value] = literal or f"v{len(self._names)}"
        return self._names[value]

    def _list(self, values: Iterable[Value]) -> str:
        return "".join(f"{self._name(value)}, " for value in values)

    def _assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        self._line(f"{self._list(targets)}= {self._list(sources)}" if targets else "pass")

    def _block(self, block: Block) -> None:
        plan, outer, position = self._host.plan(block), list(self._live), 0
        lists = [node.output for node in block.nodes if is_constant(node) and not _is_literal(node.output)]
        for value in lists:
            self._line(f"{self._name(value)} = {self._global(self._host.value)}({self._global(value)}, {{}})")
        self._live += [*block.inputs, *lists]
        while position < len(plan.nodes):
            self._node, is_alone = plan.nodes[position], position in plan.alone
            stop = position + 1 if is_alone else plan.next_cut(position, len(plan.nodes))
            if not (is_alone and self._alone(self._node)):
                self._span(plan, position, stop)
            position = stop
        self._live = outer

    def _span(self, plan: Plan, start: int, stop: int) -> None:
        nodes, self._node = plan.nodes[start:stop], None
        inputs, outputs = boundary(nodes)
        used = (value for node in nodes for value in (*node.inputs, *node.captures()))
        inputs += [value for value in dict.fromkeys(used) if is_constant(value.node) and not _is_literal(value)]
        self._line(f"env = {{{', '.join(f'{self._global(value)}: {self._name(value)}' for value in inputs)}}}")
        self._line(f"run_span({self._global(plan)}, env, {start}, {stop})")
        self._follow_reshapes(nodes[-1])
        for value in outputs:
            self._line(f"{self._name(value)} = env[{self._global(value)}]")
        self._live += outputs

    def _follow_reshapes(self, last: Node) -> None:
        """Replace each array whose shape has changed in place, in the variables that may be read after `last`."""

        def is_read_later(value: Value) -> bool:
            users = (use.node.ancestor_in(value.block) for use in value.uses)
            return value.block is not last.block or any(user and last.is_before(user) for user in users)

        self._live = list(filter(is_read_later, self._live))
        with self._nested("if changes() is not seen:"):
            live = self._list(self._live)
            self._line(f"[{live}] = replace(changes()[len(seen):], [{live}]); seen = changes()")

    def _alone(self, node: Node) -> bool:
        """Write a node that the host runs, unless it is rare enough to leave to the interpreter."""
        args = list(map(self._name, node.inputs))
        if node.blocks:
            if node.kind not in (IF, LOOP) or self._depth > _DEEPEST:
                return False
            self._branch(node) if node.kind == IF else self._loop(node)
        elif node.kind in CALLS:
            self._call(node, args)
        elif node.kind == "prim::GetAttr":
            read = f"{args[0]}.attributes[{self._global(node.attrs['name'])}]"
            self._line(
                f"{self._name(node.output)} = {read} if type({args[0]}) is ScriptObject else {self._slow(node)}[0]"
            )
        elif node.kind == "prim::SetAttr":
            self._line(f"if id({args[0]}) in state.fixed: {self._slow(node)}")
            self._line(f"else: {args[0]}.attributes[{self._global(node.attrs['name'])}] = {args[1]}")
        elif node.kind == "prim::ListConstruct":
            self._line(f"{self._name(node.output)} = [{self._list(node.inputs)}]")
        elif node.kind == "prim::TupleConstruct":
            fields = getattr(node.output.type, "fields", ())
            kind = self._global(named_tuple(node.attrs.get("name", ""), fields)) if fields else ""
            self._line(f"{self._name(node.output)} = {kind}({self._list(node.inputs)})")
        elif node.kind == "prim::TupleUnpack":
            self._line(f"[{self._list(node.outputs)}] = {args[0]}")
        elif calling.is_torch(node) and (operator := registry.operator_of(node)) and operator.host:
            self._operator(node, operator, args)
        else:
            return False
        self._live += node.outputs
        return True

    def _slow(self, node: Node) -> str:
        return f"{self._global(functools.partial(_interpret, self._host, node))}({self._list(node.inputs)})"

    def _branch(self, node: Node) -> None:
        for header, block in zip((f"if {self._name(node.inputs[0])}:", "else:"), node.blocks, strict=True):
            with self._nested(header):
                self._block(block)
                self._assign(node.outputs, block.outputs)

    def _loop(self, node: Node) -> None:
        (limit, proceed, *initial), (counter, *carried) = node.inputs, node.blocks[0].inputs
        again, *updated = node.blocks[0].outputs
        self._assign(carried, initial)
        with self._nested(f"for {self._name(counter)} in range({self._name(limit)}) if {self._name(proceed)} else ():"):
            self._line("if cancelled: check()")
            self._block(node.blocks[0])
            self._line(f"again = {self._name(again)}")
            self._assign(carried, updated)
            self._line("if not again: break")
        self._assign(node.outputs, carried)

    def _call(self, node: Node, args: list[str]) -> None:
        is_method = node.kind == "prim::CallMethod"

        def plan_of(target: Item) -> Plan | None:
            function = target.methods.get(node.attrs["name"]) if is_method else target
            is_complete = isinstance(function, ScriptFunction) and len(function.parameters) == len(args) - (
                not is_method
            )
            return self._host.plan(function.graph) if is_complete else None

        self._line(f"callee = {self._global(_Table(plan_of))}[{args[0]}{'.script_class' * is_method}]")
        self._line("code = callee and callee.code")
        direct = f"code({self._list(node.inputs[not is_method :])})"
        self._line(f"[{self._list(node.outputs)}] = {direct} if code else {self._slow(node)}")
        self._follow_reshapes(node)

    def _operator(self, node: Node, operator: registry.Operator, args: list[str]) -> None:
        if any(overload.mutates for overload in operator.host):
            is_constant_container = f"id({args[0]}) in state.fixed and type({args[0]}) in (list, dict)"
            self._line(f"if {is_constant_container}: state.will_write({args[0]})")
        functions = _Table(lambda key: functools.partial(_first_call, self._host, node, functions, key))
        types = ", ".join(f"type({name})" for name in args) or "()"
        targets = f"{self._name(node.output)} = " if len(node.outputs) == 1 else f"[{self._list(node.outputs)}] = "
        self._line(f"{targets * bool(node.outputs)}{self._global(functions)}[{types}]({self._list(node.inputs)})")


def _interpret(host: Host, node: Node, *args: Item) -> list[Item]:
    env = dict(zip(node.inputs, args, strict=True))
    host.run_node(node, env)
    return [env[value] for value in node.outputs]


def _as_one_item(function: Callable[..., Sequence[Item]], *args: Item) -> Item:
    results = function(*args)
    return results[0] if len(results) == 1 else results


def _first_call(host: Host, node: Node, functions: _Table, key: Any, *args: Item) -> Item:
    """Find the operator's function for these types of argument, keep it, and call it."""
    operator = calling.operator_for(node, args)
    overload = operator.host_overload(args) if operator else None
    function: Callable[..., Item]
    if overload is None or overload.computes:
        function = functools.partial(_as_one_item, functools.partial(_interpret, host, node))
    elif node.attrs.get(registry.KEYWORDS):
        function = functools.partial(
            _as_one_item, lambda *x: calling.script_overload(overload, node, [*x], host.method)
        )
    else:
        first = [node] * overload.takes_node + [host.method] * overload.takes_methods
        function = functools.partial(overload.function, *first) if first else overload.function
        function = SHORTCUTS.get((node.kind, *(tuple if isinstance(x, tuple) else type(x) for x in args)), function)
        if not any(value.use_count for value in node.outputs):
            function = STATEMENTS.get((node.kind, *map(type, args[:-1])), function)
    functions[key] = function
    return function(*args)


def _raise_located(nodes: Sequence[Node | None], error: Exception) -> NoReturn:
    """Raise the error as the interpreter would, naming the node of the line that it came through."""
    node = nodes[error.__traceback__.tb_lineno - 1] if error.__traceback__ else None
    if node is not None and isinstance(error, calling.MALFORMED):
        raise calling.script_error(error, node) from error
    if node is not None and node.kind not in CALLS and isinstance(error, FuselineError):
        calling.locate(error, node)
    raise error
