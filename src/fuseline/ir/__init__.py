"""The graph toolkit: one IR for source operators and primitives."""

from fuseline.ir.graph import Block, Graph, Node, Value

__all__ = ["Block", "Graph", "Node", "Value"]
