"""What groups must have in common to share a kernel."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from fuseline.ir.dims import Application, Expr, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.sealed import is_array, opened
from fuseline.prims.define import replace_axes

_MANY_STEPS = 8


def with_any_steps(body: Graph) -> tuple[Graph, dict[Symbol, int]]:
    """`body` with a symbol for each step that it reads or writes, as in `out[t] = f(x[t])`, and those symbols' values.

    The iterations of an unrolled loop then share their kernels.
    """
    if not any(map(_step_axes, body.nodes)):
        return body, {}
    body, steps = body.copy(), dict[Symbol, int]()
    for node in body.nodes:
        for axis in _step_axes(node):
            symbol = Symbol(f"step.{len(steps)}", below=node.inputs[0].shape[axis])
            steps[symbol] = node.attrs["starts"][axis]
            node.attrs["starts"] = replace_axes(node.attrs["starts"], {axis: symbol})
    return body, steps


def _step_axes(node: Node) -> list[int]:
    if node.kind not in ("fsl::slice", "fsl::update") or node.inputs[0].node is not None:
        return []
    part = node.output if node.kind == "fsl::slice" else node.inputs[1]
    axes = enumerate(zip(node.attrs["starts"], part.shape, node.inputs[0].shape[:-1], strict=False))
    return [
        axis
        for axis, (start, taken, size) in axes
        if isinstance(start, int) and isinstance(size, int) and taken == 1 and size >= _MANY_STEPS
    ]


class Structure:
    """All of a graph that its kernel can depend on, as text. Symbols are numbered, so their names do not count."""

    def __init__(self, graph: Graph, *options: Hashable) -> None:
        self.symbols: dict[Symbol, int] = {}
        self._spelled: dict[int, str] = {}  # By identity: symbols of one name may know different limits.
        numbers = {value: number for number, value in enumerate(graph.inputs)}
        lines = [self._type(value) for value in graph.inputs]
        for node in graph.nodes:
            attrs = [f"{name}={self._spell(value)}" for name, value in node.attrs.items()]
            lines.append(f"{node.kind} {[numbers[x] for x in node.inputs]} {' '.join(attrs)} {self._type(node.output)}")
            numbers[node.output] = len(numbers)
        self.text = "\n".join([*lines, str([numbers[value] for value in graph.outputs]), self._spell(options)])

    def _type(self, value: Value) -> str:
        return _name_of(value.dtype) + self._spell(value.shape)

    def _spell(self, value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"({','.join([str(item) if type(item) is int else self._spell(item) for item in value])})"
        if is_array(value):
            return f"{_name_of(value.dtype)}{value.shape}{opened(value).tobytes().hex()}"
        if not isinstance(value, Expr):
            return repr(value)
        if id(value) not in self._spelled:
            self._spelled[id(value)] = self._spell_expression(value)
        return self._spelled[id(value)]

    def _spell_expression(self, dim: Expr) -> str:
        if isinstance(dim, Symbol):
            number = self.symbols.setdefault(dim, len(self.symbols))
            return f"${number}{dim.interval, dim.nominal, dim.is_batch}{self._spell(dim.below)}"
        if isinstance(dim, Application):
            return dim.function + self._spell((dim.left, dim.right, dim.interval))
        return "sum" + self._spell([(scale, *monomial) for monomial, scale in dim.terms.items()])


_name_of = functools.cache(str)  # NumPy spells a dtype in Python.
