"""The graph toolkit: one IR for source operators and primitives."""

import importlib as _importlib
import typing as _typing

from fuseline.ir.graph import Block, Graph, Node, Value

if _typing.TYPE_CHECKING:
    from fuseline.ir.alias import AliasAnalysis
    from fuseline.ir.largest import largest_shape
    from fuseline.ir.parser import parse
    from fuseline.ir.partitioner import partition
    from fuseline.ir.patterns import Match, op
    from fuseline.ir.rewriter import rewrite
    from fuseline.ir.rules import Rule
    from fuseline.ir.surgery import can_merge, group_name, merge, unmerge, wrap
else:
    # Imported when first used, since a model that starts from stored code needs none of them.
    _MODULES = {"AliasAnalysis": "alias", "parse": "parser", "partition": "partitioner", "rewrite": "rewriter"}
    _MODULES |= {"Match": "patterns", "op": "patterns", "Rule": "rules", "largest_shape": "largest"}
    _MODULES |= dict.fromkeys(("can_merge", "group_name", "merge", "unmerge", "wrap"), "surgery")
    __all__ = ["Block", "Graph", "Node", "Value", *_MODULES]

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'fuseline.ir' has no attribute '{name}'")
        return getattr(_importlib.import_module(f"fuseline.ir.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_MODULES})
