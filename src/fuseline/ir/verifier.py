"""Checks that a graph is well formed, and that its types follow the operators' rules."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.errors import FuselineError, GraphError
from fuseline.ir.effects import GUARD, IF, LOOP
from fuseline.ir.graph import PRIMITIVE, Block, Node, Use, Value
from fuseline.ir.inference import infer_types
from fuseline.ir.printer import describe, print_type
from fuseline.ir.types import Type, contradicts, without_requires_grad

_DEFERRED = ("prim::fork", "prim::awaitable")  # Their one result is a future of the subgraph's results.


def verify(graph: Block, types: bool = True) -> None:
    """Raise `GraphError` at the first fault. With `types=False`, only the structure is checked."""
    _verify_block(graph, set(), types)


def _verify_block(block: Block, visible: set[Value], types: bool) -> None:
    defined = list(block.inputs)
    for value in block.inputs:
        if value.node or value.block is not block:
            raise GraphError(f"the input {value} belongs to another block")
    visible.update(defined)
    for node in block.nodes:
        _verify_inputs(node, visible)
        if node.next.previous is not node or not node.is_before(node.next):
            raise _fault(node, "its place in the block's list of nodes is damaged")
        for inner in node.blocks:
            if inner.owner is not node:
                raise _fault(node, "one of its blocks belongs to another node")
            _verify_block(inner, visible, types)
        if node.subgraph:
            _verify_block(node.subgraph, set(), types)
        _verify_signature(node)
        if types:
            _verify_types(node)
        for value in node.outputs:
            if value.node is not node or value in visible:
                raise _fault(node, f"its result {value} is also defined elsewhere")
            visible.add(value)
        defined.extend(node.outputs)
    _verify_inputs(block.end, visible)
    visible.difference_update(defined)
    for value in defined:
        for user, position in value.uses:
            if user.block is None or user.inputs[position : position + 1] != (value,):
                raise GraphError(
                    f"{value} lists a use by {describe(user)}, which is not in the graph or does not use it"
                )


def _fault(node: Node, reason: str) -> GraphError:
    return GraphError(f"{describe(node)}: {reason}")


def _verify_inputs(node: Node, visible: set[Value]) -> None:
    for position, value in enumerate(node.inputs):
        if value not in visible:
            raise _fault(node, f"it uses {value}, which is not defined before it in this block or one around it")
        if Use(node, position) not in value._uses:
            raise _fault(node, f"{value} does not list it as a user; change inputs with set_input or set_inputs")


def _verify_signature(node: Node) -> None:
    def expect(what: str, actual: int, expected: int) -> None:
        if actual != expected:
            raise _fault(node, f"expected {expected} {what}, but found {actual}")

    if node.subgraph:
        expect("inputs of its subgraph", len(node.subgraph.inputs), len(node.inputs))
        if node.kind not in _DEFERRED:
            expect("results of its subgraph", len(node.subgraph.outputs), len(node.outputs))
    elif node.kind in (IF, "fsl::if"):
        expect("blocks", len(node.blocks), 2)
        for number, block in enumerate(node.blocks):
            expect(f"results of block{number}", len(block.outputs), len(node.outputs))
        if node.kind == IF:
            expect("input", len(node.inputs), 1)
            expect("inputs of its blocks", sum(len(block.inputs) for block in node.blocks), 0)
    elif node.kind == LOOP:
        carried = len(node.outputs)
        expect("block", len(node.blocks), 1)
        expect("inputs (a trip count, a condition and the carried values)", len(node.inputs), carried + 2)
        expect("inputs of its block (a counter and the carried values)", len(node.blocks[0].inputs), carried + 1)
        expect("results of its block (a condition and the carried values)", len(node.blocks[0].outputs), carried + 1)
    elif node.kind == GUARD:
        expect("input", len(node.inputs), 1)
        expect("result", len(node.outputs), 1)


def _verify_types(node: Node) -> None:
    if node.subgraph:
        _compare(node, node.subgraph.inputs, [value.type for value in node.inputs], "the group is given")
        if node.kind not in _DEFERRED:
            _compare(node, node.outputs, [value.type for value in node.subgraph.outputs], "the subgraph returns")
        return
    try:
        inferred = infer_types(node)
    except FuselineError as error:
        raise _fault(node, str(error)) from error
    if inferred is None:
        return
    # ONNX lets a node leave out its optional last results.
    if len(node.outputs) > len(inferred) or (len(node.outputs) < len(inferred) and node.kind.startswith(PRIMITIVE)):
        raise _fault(node, f"expected {len(inferred)} results, but found {len(node.outputs)}")
    # A graph does not say whether it was made under no_grad, and a trace records a convolution as if it were.
    _compare(node, node.outputs, [without_requires_grad(type) for type in inferred], "the operator gives")


def _compare(node: Node, values: Sequence[Value], types: Sequence[Type], source: str) -> None:
    for value, type in zip(values, types, strict=False):
        if contradicts(value.type, type):
            raise _fault(node, f"{value} has the type {print_type(value.type)}, but {source} {print_type(type)}")
