"""What a source graph does to memory, as far as profiling needs to know."""

from __future__ import annotations

from fuseline.ir.alias import AliasAnalysis, is_mutable
from fuseline.ir.constants import CONSTANT
from fuseline.ir.effects import RESIZING, all_within, assumed_effects, may_write, with_contents
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.objects import Item, ScriptObject
from fuseline.ir.registry import KEYWORDS, operator_of
from fuseline.lower.evaluator import CALLS

_ONLY_RAISE = ("prim::RaiseException", "aten::_assert", "aten::_assert_scalar", "aten::_assert_async")


class MemoryUse:
    """It answers for the graph's values as they were when it was made."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(all_within(graph.nodes))
        self.constants = [node for node in nodes if node.kind == CONSTANT and is_mutable(node.output.type)]
        self.resizes = any(node.kind in RESIZING for node in nodes)
        self._aliases = AliasAnalysis(graph) if any(map(may_write, graph.nodes)) else None
        self._objects = [node.output for node in self.constants if isinstance(node.attrs.get("value"), ScriptObject)]
        lasting = [*graph.inputs, *(node.output for node in self.constants)]
        self._lasting = self._aliases.reading(lasting).reads if self._aliases else set()

    def is_written(self, value: Value) -> bool:
        return self._aliases is not None and self._aliases.has_writers(value)

    def written_constants(self) -> list[Item]:
        """The arrays and containers among the constants that the graph may write to."""
        written = (node.attrs.get("value") for node in self.constants if self.is_written(node.output))
        return [item for item in written if not isinstance(item, ScriptObject)]

    def is_frozen(self, value: Value) -> bool:
        """Whether nothing can write to it: neither this graph, nor another method that finds it in an attribute."""
        if self._aliases is None:
            return True
        return not self.is_written(value) and not any(self._aliases.may_alias(value, x) for x in self._objects)

    def writes(self, node: Node) -> bool:
        return any(not inner.bodies and not _only_computes(inner) and may_write(inner) for inner in with_contents(node))

    def has_effect(self, node: Node) -> bool:
        """Whether running it twice could be told from running it once."""
        for inner in with_contents(node):
            if inner.bodies or inner.kind in _ONLY_RAISE or _only_computes(inner):
                continue
            if inner.kind in CALLS or assumed_effects(inner).ordered:
                return True
            if self._aliases is not None and self._aliases.footprint(inner).writes & self._lasting:
                return True
        return False


def _only_computes(node: Node) -> bool:
    """Of an operator that falls back to PyTorch, whose names tell which write to an argument."""
    is_unknown = node.kind.startswith("aten::") and operator_of(node) is None
    return (
        is_unknown and not node.kind.endswith("_") and "out" not in node.attrs.get(KEYWORDS, ()) and bool(node.outputs)
    )
