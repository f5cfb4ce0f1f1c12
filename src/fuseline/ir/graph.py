"""Graphs in SSA form: values with use lists, nodes in a linked list, and nested blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuseline.errors import GraphError
from fuseline.ir.dims import Shape
from fuseline.ir.types import TENSOR, DType, Type

RETURN = "prim::Return"
PRIMITIVE = "fsl::"  # The prefix of every primitive's kind.
_SPACING = 1 << 32
_new_tuple = tuple.__new__  # A named tuple's own constructor is written in Python.


@dataclass(frozen=True)
class Origin:
    """Where a node came from: the source operator, its scope or name in the model, and its `file:line:column`."""

    operator: str = ""
    scope: str = ""
    location: str = ""
    layer: str = ""  # The path of the PyTorch module that it belongs to, if that is known. Only reports show it.

    def __str__(self) -> str:
        parts = (self.operator, self.scope and f"'{self.scope}'", self.location and f"at {self.location}")
        return " ".join(part for part in parts if part)


NOWHERE = Origin()


class Use(NamedTuple):
    node: Node
    position: int


class Value:
    """A node's result, or a block's input. The printer numbers a value whose name is empty."""

    __slots__ = ("_block", "_uses", "name", "node", "type")

    def __init__(self, type: Type, name: str = "", node: Node | None = None, block: Block | None = None) -> None:
        self.type = type
        self.name = name
        self.node = node
        self._block = block
        self._uses: dict[tuple[Node, int], None] = {}

    def __repr__(self) -> str:
        return f"%{self.name or '<unnamed>'}"

    @property
    def block(self) -> Block:
        """The block that defines this value."""
        block = self.node.block if self.node else self._block
        if block is None:
            raise GraphError(f"{self} is not in a graph")
        return block

    @property
    def uses(self) -> list[Use]:
        """Every use. A block that returns this value uses it through its `end` node."""
        return [_new_tuple(Use, use) for use in self._uses]

    @property
    def use_count(self) -> int:
        return len(self._uses)

    @property
    def shape(self) -> Shape:
        """The shape of a value whose type is a complete tensor type, as every primitive's is."""
        return self.type.shape  # type: ignore[attr-defined, no-any-return]

    @property
    def dtype(self) -> DType:
        """The dtype of a value whose type is a complete tensor type."""
        return self.type.dtype  # type: ignore[attr-defined, no-any-return]

    def replace_uses(self, replacement: Value) -> None:
        for node, position in list(self._uses):
            node.set_input(position, replacement)


class Node:
    """One operation. `blocks` may use values from around the node; a `subgraph` sees only its own inputs."""

    __slots__ = (
        "_order",
        "attrs",
        "block",
        "blocks",
        "inputs",
        "kind",
        "next",
        "origin",
        "outputs",
        "previous",
        "subgraph",
    )

    def __init__(
        self,
        kind: str,
        inputs: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: Mapping[str, Any] | None = None,
        origin: Origin = NOWHERE,
    ) -> None:
        self.kind = kind
        self.inputs: tuple[Value, ...] = ()
        self.outputs = tuple([Value(type, "", self) for type in types])
        self.attrs: dict[str, Any] = dict(attrs or {})
        self.origin = origin
        self.blocks: tuple[Block, ...] = ()
        self.subgraph: Graph | None = None
        self.block: Block | None = None
        self.previous = self.next = self
        self._order = 0
        self.set_inputs(inputs)

    def __repr__(self) -> str:
        return f"<{self.kind} node>"

    @property
    def output(self) -> Value:
        """The result of a node that has exactly one."""
        (output,) = self.outputs
        return output

    @property
    def bodies(self) -> tuple[Block, ...]:
        """The node's blocks and its subgraph."""
        return (*self.blocks, self.subgraph) if self.subgraph else self.blocks

    def set_inputs(self, inputs: Iterable[Value]) -> None:
        inputs = tuple(inputs)
        for position, value in enumerate(self.inputs):
            del value._uses[self, position]
        self.inputs = inputs
        for position, value in enumerate(inputs):
            value._uses[self, position] = None

    def set_input(self, position: int, value: Value) -> None:
        del self.inputs[position]._uses[self, position]
        self.inputs = (*self.inputs[:position], value, *self.inputs[position + 1 :])
        value._uses[self, position] = None

    def add_output(self, type: Type = TENSOR, name: str = "") -> Value:
        self.outputs += (Value(type, name, node=self),)
        return self.outputs[-1]

    def remove_output(self, position: int) -> None:
        _require_unused(self.outputs[position])
        self.outputs = self.outputs[:position] + self.outputs[position + 1 :]

    def add_block(self, block: Block | None = None) -> Block:
        block = block or Block()
        block.owner = self
        self.blocks += (block,)
        return block

    def insert_before(self, anchor: Node) -> Node:
        """Put this node just before `anchor`, taking it from where it stood."""
        if anchor is self:
            return self
        self._unlink()
        self.block, self.previous, self.next = anchor.block, anchor.previous, anchor
        self.previous.next = anchor.previous = self
        self._assign_order()
        if not self.kind.startswith(PRIMITIVE) or (self.bodies and not all(x.only_primitives for x in self.bodies)):
            block = self.block
            while block and block.only_primitives:
                block.only_primitives = False
                block = block.owner.block if block.owner else None
        return self

    def insert_after(self, anchor: Node) -> Node:
        return self if anchor is self else self.insert_before(anchor.next)

    def erase(self) -> None:
        """Remove this node, whose results must be unused, and release what it and its blocks use."""
        for output in self.outputs:
            _require_unused(output)
        for block in self.blocks:
            block.clear()
        self.set_inputs(())
        self._unlink()

    def is_before(self, other: Node) -> bool:
        """Whether this node precedes `other`, which is in the same block. Takes constant time."""
        return self.kind != RETURN and (other.kind == RETURN or self._order < other._order)

    def ancestor_in(self, block: Block) -> Node | None:
        """The node of `block` that is this node or contains it."""
        node: Node | None = self
        while node is not None and node.block is not block:
            node = node.block.owner if node.block else None
        return node

    def captures(self) -> list[Value]:
        """The outer values that this node's blocks use, those that a block only returns among them."""
        defined: set[Value] = set()
        captured: dict[Value, None] = {}
        for block in self.blocks:
            defined.update(block.inputs)
            for node in (*block.nodes, block.end):
                captured.update((value, None) for value in node.dependencies() if value not in defined)
                defined.update(node.outputs)
        return list(captured)

    def dependencies(self) -> tuple[Value, ...]:
        """The node's inputs, and then its `captures`."""
        return (*self.inputs, *self.captures()) if self.blocks else self.inputs

    def walk(self) -> Iterator[Node]:
        """This node, and then every node in its blocks. A subgraph is not entered."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def copy(self, values: MutableMapping[Value, Value]) -> Node:
        """A copy that is in no block yet. Inputs are looked up in `values`, which gains the copied results."""
        node = Node(self.kind, (values.get(value, value) for value in self.inputs), (), self.attrs, self.origin)
        for block in self.blocks:
            block.copy_into(node.add_block(), values)
        node.subgraph = self.subgraph.copy() if self.subgraph else None
        for output in self.outputs:
            values[output] = node.add_output(output.type, output.name)
        return node

    def _unlink(self) -> None:
        self.previous.next, self.next.previous = self.next, self.previous
        self.block, self.previous, self.next = None, self, self

    def _assign_order(self) -> None:
        # Respaces only as many following nodes as it takes to find room, after Dietz and Sleator's order maintenance.
        start = self.previous._order
        crowded, limit = [self], self.next
        while limit.kind != RETURN and limit._order - start <= (len(crowded) + 1) ** 2:
            crowded.append(limit)
            limit = limit.next
        step = _SPACING if limit.kind == RETURN else (limit._order - start) // (len(crowded) + 1)
        for count, node in enumerate(crowded, 1):
            node._order = start + count * step


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    """The nodes after `first` and before `last`, which follows it in the same block."""
    node = first.next
    while node is not last:
        yield node
        node = node.next


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Nodes of one block, sorted as they stand in it."""
    return sorted(nodes, key=lambda node: node._order)


def _require_unused(value: Value) -> None:
    if value.use_count:
        raise GraphError(f"cannot remove {value}: {value.uses[0].node.kind} still uses it")


class NodeList(Sequence[Node]):
    """A block's nodes as they stood when asked for. Iteration skips any that has since left the block."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._nodes = []
        node = block.end.next
        while node is not block.end:
            self._nodes.append(node)
            node = node.next

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self._nodes if node.block is self._block)

    def __reversed__(self) -> Iterator[Node]:
        return (node for node in reversed(self._nodes) if node.block is self._block)

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: Any) -> Any:
        return self._nodes[index]

    def __repr__(self) -> str:
        return repr(self._nodes)


class Block:
    """Inputs, nodes and results. `end` closes the ring of nodes, and its inputs are the block's results."""

    def __init__(self) -> None:
        self.inputs: tuple[Value, ...] = ()
        self.owner: Node | None = None
        self.only_primitives = True  # False once any other node has been inserted. Primitives never write.
        self.end = Node(RETURN)
        self.end.block = self

    @property
    def nodes(self) -> NodeList:
        return NodeList(self)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.end.inputs

    @outputs.setter
    def outputs(self, values: Iterable[Value]) -> None:
        self.end.set_inputs(values)

    def add_input(self, type: Type = TENSOR, name: str = "") -> Value:
        self.inputs += (Value(type, name, block=self),)
        return self.inputs[-1]

    def remove_input(self, position: int) -> None:
        _require_unused(self.inputs[position])
        self.inputs = self.inputs[:position] + self.inputs[position + 1 :]

    def append(self, node: Node) -> Node:
        return node.insert_before(self.end)

    @property
    def graph(self) -> Block:
        """The outermost block around this one: the graph, or a group's subgraph."""
        block = self
        while block.owner and block.owner.block:
            block = block.owner.block
        return block

    def clear(self) -> None:
        """Remove every node and result."""
        self.outputs = ()
        for node in reversed(self.nodes):
            node.erase()

    def walk(self) -> Iterator[Node]:
        """Every node in order, each followed by the nodes of its blocks. Subgraphs are not entered."""
        for node in self.nodes._nodes:
            if node.block is self:
                yield node
                for block in node.blocks:
                    yield from block.walk()

    def copy_into(self, target: Block, values: MutableMapping[Value, Value]) -> None:
        for value in self.inputs:
            values[value] = target.add_input(value.type, value.name)
        for node in self.nodes:
            target.append(node.copy(values))
        target.outputs = [values.get(value, value) for value in self.outputs]


class Graph(Block):
    """A block that uses nothing from outside."""

    def copy(self) -> Graph:
        graph = Graph()
        self.copy_into(graph, {})
        return graph

    def verify(self) -> None:
        """Raise `GraphError` unless the graph is well formed and its types follow the operators' rules."""
        from fuseline.ir.verifier import verify

        verify(self)

    def __str__(self) -> str:
        from fuseline.ir.printer import print_graph

        return print_graph(self)
