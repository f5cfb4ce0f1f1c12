"""The graph toolkit: one IR for source operators and primitives."""

import importlib as _importlib
import typing as _typing

from fuseline.ir.graph import Block, Graph, Node, Value

if _typing.TYPE_CHECKING:
    from fuseline.ir.alias import AliasAnalysis
    from fuseline.ir.parser import parse
    from fuseline.ir.partitioner import partition
    from fuseline.ir.patterns import Match, op
    from fuseline.ir.rewriter import rewrite
    from fuseline.ir.rules import Rule
    from fuseline.ir.surgery import can_merge, group_name, merge, unmerge, wrap
else:
    # Imported when first used, since a model that starts from stored code needs none of them.
    _HOMES = {"AliasAnalysis": "alias", "parse": "parser", "partition": "partitioner", "rewrite": "rewriter"}
    _HOMES |= {"Match": "patterns", "op": "patterns", "Rule": "rules"}

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'fuseline.ir' has no attribute '{name}'")
        return getattr(_importlib.import_module(f"fuseline.ir.{_HOMES.get(name, 'surgery')}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AliasAnalysis",
    "Block",
    "Graph",
    "Match",
    "Node",
    "Rule",
    "Value",
    "can_merge",
    "group_name",
    "merge",
    "op",
    "parse",
    "partition",
    "rewrite",
    "unmerge",
    "wrap",
]
