"""What torch.export assumed of a capture's sizes, as checks in the graph to export.

Its graph does not hold these guards, so without the checks a Python branch on a size would be silently fixed.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence

from fuseline import trace as t
from fuseline.formats.fx.builder import FxBuilder
from fuseline.formats.fx.conditions import Conditions
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item
from fuseline.ops.script.define import find as find_overload
from fuseline.trace.views import Number

_SIZE = re.compile(r"L\['t(\d+)'\]\.size\(\)\[(\d+)\]")
# Comparisons that stay symbolic. TorchScript's own would be decided for the example's sizes.
_SYMBOLIC: dict[str, Callable[..., Dim]] = {
    "eq": dims.equal,
    "ne": lambda a, b: 1 - dims.equal(a, b),
    "lt": dims.less,
    "le": dims.at_most,
    "gt": lambda a, b: dims.less(b, a),
    "ge": lambda a, b: dims.at_most(b, a),
    "__and__": dims.minimum,
    "__or__": dims.maximum,
    "__not__": lambda a: 1 - a,
}


class _OnDimensions(Conditions):
    """Gives a condition as a dimension, which is 0 or 1."""

    def apply(self, name: str, *operands: Item) -> Item:
        if name in _SYMBOLIC and all(isinstance(x, (int, Expr)) for x in operands):
            return _SYMBOLIC[name](*operands)
        overload = find_overload(f"aten::{name}", operands)
        assert overload is not None, name
        result = overload.function(*operands)
        return self.apply("Int", result) if name in _SYMBOLIC and isinstance(result, (bool, Number)) else result


def add_checks(graph: Graph, guard: str, alternatives: Sequence[str]) -> None:
    """Make `graph` fail where `guard` does, unless one of `alternatives` holds. All are in PyTorch's syntax."""
    sizes = {f"{place}_{axis}": size for place, x in enumerate(graph.inputs) for axis, size in enumerate(x.shape)}
    conditions = _OnDimensions(FxBuilder(), sizes)

    def holds(clause: str) -> Item:
        return conditions.read(_SIZE.sub(r"L['\1_\2']", clause))

    with t.Trace(graph) as trace, trace.at(graph.end.next):
        any_alternative: Dim = 0
        for other in alternatives:
            any_alternative = dims.maximum(
                any_alternative, functools.reduce(dims.minimum, [1, *map(holds, _clauses(other))])
            )
        for clause in _clauses(guard):
            if (condition := dims.maximum(holds(clause), any_alternative)) != 1:
                in_words = _SIZE.sub(lambda size: str(sizes[f"{size[1]}_{size[2]}"]), clause)
                trace.check(condition, f"the function was captured for {in_words}")


def _clauses(guard: str) -> list[str]:
    """The clauses of a guard that test sizes. An ONNX tensor has no strides."""
    whole = ast.parse(guard, mode="eval").body
    parts = whole.values if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And) else [whole]
    return [text for text in map(ast.unparse, parts) if not re.search(r"\.(stride|storage_offset)\(", text)]
