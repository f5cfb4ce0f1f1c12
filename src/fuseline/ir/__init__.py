"""The graph toolkit: one IR for source operators and primitives."""

from fuseline.ir.alias import AliasAnalysis
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.parser import parse
from fuseline.ir.partitioner import partition
from fuseline.ir.patterns import Match, op
from fuseline.ir.rewriter import rewrite
from fuseline.ir.rules import Rule
from fuseline.ir.surgery import can_merge, group_name, merge, unmerge, wrap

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
