"""Which values may share memory, which are written, and so which nodes may change places.

Each value points to a set of locations, and a container's location holds further locations. The sets do not depend on
the order of the nodes or on how they are grouped, so surgery keeps them right by copying one value's set to another.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fuseline.errors import GraphError
from fuseline.ir.constants import is_constant
from fuseline.ir.effects import GRAD_OF, IF, LOOP, PACKING, all_within, assumed_effects, with_contents
from fuseline.ir.graph import PRIMITIVE, Block, Node, Value, nodes_between
from fuseline.ir.registry import Effects
from fuseline.ir.types import DictType, ListType, NamedType, OptionalType, TensorType, TupleType, Type

_LARGEST_SET = 64  # A larger set is merged with the caller's memory, which keeps the analysis linear.
_SCALARS = ("int", "float", "bool", "complex", "Scalar", "SymInt", "SymFloat", "SymBool", "number")
_IMMUTABLE = (*_SCALARS, "str", "NoneType", "Device", "Layout", "ScalarType", "MemoryFormat", "Function")


class Location:
    """A tensor's storage, or a container."""

    __slots__ = ("contents", "is_container", "merged_into")

    def __init__(self, is_container: bool) -> None:
        self.is_container = is_container
        self.contents: set[Location] = set()
        self.merged_into: Location | None = None


@lru_cache(maxsize=1024)
def _may_be(type: Type) -> tuple[bool, bool]:
    """Whether a value of this type may be a tensor, and whether it may be a container."""
    match type:
        case TensorType():
            return True, False
        case OptionalType(element):
            return _may_be(element)
        case TupleType(elements):
            return False, any(map(is_mutable, elements))
        case NamedType(name):
            mutable = name not in _IMMUTABLE and not name.startswith("Enum<")
            return mutable and not name.startswith("__torch__"), mutable
    return False, True


def is_mutable(type: Type) -> bool:
    return any(_may_be(type))


def _holds_memory(type: Type) -> bool:
    match type:
        case OptionalType(element):
            return _holds_memory(element)
        case ListType(element):
            return is_mutable(element)
        case DictType(key, value):
            return is_mutable(key) or is_mutable(value)
    return _may_be(type)[1]


def _current(locations: Iterable[Location]) -> set[Location]:
    return {location.merged_into or location for location in locations}


def _is_fence(ordered: Node) -> bool:
    return ordered.kind.startswith(PRIMITIVE) or ordered.kind == "prim::RaiseException"


@dataclass
class Footprint:
    """What some nodes touch. It tells whether they may change places with others, data dependences aside."""

    reads: set[Location] = field(default_factory=set)
    writes: set[Location] = field(default_factory=set)
    ordered: bool = False
    fence: bool = False  # It raises or binds a symbol, so no later node may move before it.

    @staticmethod
    def of_order(node: Node) -> Footprint:
        """A node's footprint without its reads and writes. That is enough where no node writes."""
        ordered = [inner for inner in with_contents(node) if assumed_effects(inner).ordered]
        return Footprint(ordered=bool(ordered), fence=any(map(_is_fence, ordered)))

    def add(self, other: Footprint) -> None:
        self.reads |= other.reads
        self.writes |= other.writes
        self.ordered |= other.ordered
        self.fence |= other.fence

    def conflict(self, later: Footprint) -> str | None:
        """Why `later` cannot run before this, if it cannot."""
        if not (self.writes.isdisjoint(later.reads) and self.reads.isdisjoint(later.writes)):
            return "a read would move across a write"
        reordered = self.fence or (self.ordered and later.ordered) or (self.writes and later.fence)
        return "effects would change their order" if reordered else None


class AliasAnalysis:
    """Answers questions about one graph, its blocks and its groups. The graph's inputs may alias each other.

    `wrap`, `merge` and `unmerge` keep an analysis that they are given up to date. After other edits, make a new one.
    """

    def __init__(self, graph: Block) -> None:
        self._outer_tensor, self._outer_container = Location(False), Location(True)
        self._outer_container.contents = {self._outer_tensor, self._outer_container}
        self._points_to: dict[Value, frozenset[Location]] = {}
        self._allocations: dict[tuple[object, bool], Location] = {}
        self._written: set[Location] = set()
        self._assumed: dict[Node, Effects] = {}
        self._groups: dict[Node, Footprint] = {}  # Kept, so that a merge does not cost the size of the group.
        self._changed = False
        self._flows_back = False  # A loop or a store can affect earlier nodes, so `adopt` iterates to a fixed point.
        for value in graph.inputs:
            self._extend(value, self._outer_container.contents)
        self.adopt(graph.nodes)

    def may_alias(self, a: Value, b: Value) -> bool:
        """Whether two values may share memory, themselves or through what they contain."""
        return not self._reach([a]).isdisjoint(self._reach([b]))

    def has_writers(self, value: Value) -> bool:
        """Whether any node of the graph may write to the value, to an alias of it, or to something that it contains."""
        return not self._written.isdisjoint(self._reach([value]))

    def may_write(self, node: Node, value: Value) -> bool:
        """Whether `node`, or a node inside it, is one of the value's writers."""
        return not self.footprint(node).writes.isdisjoint(self._reach([value]))

    def can_move_before(self, node: Node, anchor: Node) -> bool:
        """Whether `node.insert_before(anchor)` would keep the graph valid and its results the same."""
        if node.block is None or node.block is not anchor.block or node is node.block.end:
            return False
        if node is anchor:
            return True
        if node.is_before(anchor):
            return self._can_swap([node], list(nodes_between(node, anchor)))
        return self._can_swap([anchor, *nodes_between(anchor, node)], [node])

    def can_move_after(self, node: Node, anchor: Node) -> bool:
        """Whether `node.insert_after(anchor)` would keep the graph valid and its results the same."""
        return self.can_move_before(node, anchor.next)

    def footprint(self, node: Node) -> Footprint:
        """What a node and all that it contains touch. The caller must not change the result."""
        if node in self._groups:
            return self._groups[node]
        effects = self._effects(node)
        footprint = Footprint(set(), self._writes(node, effects), effects.ordered, effects.ordered and _is_fence(node))
        if not node.subgraph:
            footprint.reads = self._locations(node.inputs) if node.kind in PACKING else self._reach(node.inputs)
        for inner in (inner for body in node.bodies for inner in body.nodes):
            footprint.add(self.footprint(inner))
        if node.subgraph:
            self._groups[node] = footprint
        return footprint

    def reading(self, values: Sequence[Value]) -> Footprint:
        return Footprint(reads=self._reach(values))

    def absorb(self, node: Node, group: Node) -> None:
        """Record that `node` is about to move into `group`."""
        self.footprint(group).add(self.footprint(node))

    def is_written(self, footprint: Footprint) -> bool:
        """Whether anything in the graph writes what `footprint` reads."""
        return not self._written.isdisjoint(footprint.reads)

    def share(self, new: Value, old: Value) -> None:
        """Record that `new` is another name for `old`."""
        self._locations([old])
        self._points_to[new] = self._points_to[old]

    def join(self, new: Value, old: Value) -> None:
        """Record that `new` replaces `old`, so that it aliases all that `old` did."""
        self._extend(new, self._locations([old]))

    def assume(self, node: Node, effects: Effects) -> None:
        """Take these to be a node's effects, whatever its operator."""
        self._assumed[node] = effects

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Analyse nodes that were added to the graph."""
        self._groups.clear()
        self._changed, self._flows_back = True, False
        while self._changed:
            self._changed = False
            for node in nodes:
                self._visit(node)
            self._changed &= self._flows_back
        for node in all_within(nodes):
            self._written |= self._writes(node, self._effects(node))

    def _can_swap(self, earlier: Sequence[Node], later: Sequence[Node]) -> bool:
        defined = {value for node in earlier for value in node.outputs}
        if any(value in defined for node in later for value in node.dependencies()):
            return False
        return not any(self.footprint(a).conflict(self.footprint(b)) for a in earlier for b in later)

    def _effects(self, node: Node) -> Effects:
        return self._assumed.get(node) or assumed_effects(node)

    def _locations(self, values: Iterable[Value]) -> set[Location]:
        try:
            return {location.merged_into or location for value in values for location in self._points_to[value]}
        except KeyError as error:
            advice = "pass it to every wrap, merge and unmerge, or make a new one after an edit"
            raise GraphError(f"this alias analysis has not seen {error.args[0]}: {advice}") from None

    def _reach(self, values: Sequence[Value]) -> set[Location]:
        """The values' own locations, and those of all that they contain."""
        pending = list(self._locations(value for value in values if _holds_memory(value.type)))
        reached = set(pending)
        while pending:
            found = _current(pending.pop().contents) - reached
            reached |= found
            pending.extend(found)
        return reached | self._locations(values)

    def _writes(self, node: Node, effects: Effects) -> set[Location]:
        if not effects.writes and not effects.stores:
            return set()
        return self._reach(_inputs_at(node, effects.writes)) | self._locations(_inputs_at(node, effects.stores))

    def _visit(self, node: Node) -> None:
        effects = self._effects(node)
        if node.bodies:
            self._visit_bodies(node)
        if effects.writes or effects.stores:
            for container in self._writes(node, effects):
                if container.is_container:
                    self._flows_back = True
                    self._store(container, self._reach(node.inputs) - {container})
        if node.bodies and not effects.aliases:
            return
        aliased = self._reach(_inputs_at(node, effects.aliases)) if effects.aliases else set()
        for value in node.outputs:
            # The clones of a constant share its attribute, and so its memory.
            site = id(node.attrs.get("value", node)) if is_constant(node) else node if effects.aliases else value
            self._define(value, site, aliased, node.inputs)

    def _define(self, value: Value, site: object, aliased: set[Location], inputs: Sequence[Value]) -> None:
        tensor, container = _may_be(value.type)
        locations = set(aliased)
        if (tensor or container) and all(location.is_container for location in aliased):
            locations.add(self._allocate(site, False))
        if container:
            fresh = self._allocate(site, True)
            if _holds_memory(value.type):
                # Even a pure operator, such as the sum of two lists, passes its containers' members on.
                members = self._reach([source for source in inputs if _holds_memory(source.type)])
                self._store(fresh, locations | members | {fresh})
            locations.add(fresh)
        self._extend(value, locations)

    def _visit_bodies(self, node: Node) -> None:
        for body in node.bodies:
            results: Sequence[Value] = body.outputs
            if node.kind == LOOP and body.inputs:
                self._flows_back = True
                self._flow(body.inputs[:1], node.inputs[:1])
                self._flow(body.inputs[1:], node.inputs[2:])
                self._visit_all(body)
                self._flow(body.inputs[1:], results[1:])
                self._flow(node.outputs, body.inputs[1:])
            elif body is node.subgraph or node.kind in (IF, GRAD_OF) or not body.inputs:
                self._flow(body.inputs, node.inputs)
                self._visit_all(body)
                self._flow(node.outputs, results)
            else:
                self._flows_back = True
                self._mix(body.inputs, node.inputs)
                self._visit_all(body)
                self._mix((*body.inputs, *node.outputs), (*node.inputs, *results))

    def _visit_all(self, block: Block) -> None:
        for node in block.nodes:
            self._visit(node)

    def _flow(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        if len(targets) != len(sources):
            self._mix(targets, sources)
            return
        for target, source in zip(targets, sources, strict=True):
            self._extend(target, self._locations([source]), any_kind=True)

    def _mix(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        reached = self._reach(sources)
        for target in targets:
            self._define(target, target, reached, ())

    def _allocate(self, site: object, is_container: bool) -> Location:
        if (site, is_container) not in self._allocations:
            self._allocations[site, is_container] = Location(is_container)
        location = self._allocations[site, is_container]
        return location.merged_into or location

    def _store(self, container: Location, members: set[Location]) -> None:
        if not members <= container.contents:
            container.contents |= members
            self._changed = True

    def _extend(self, value: Value, locations: Iterable[Location], any_kind: bool = False) -> None:
        kinds = _may_be(value.type)
        if any_kind and any(kinds):
            kinds = True, True
        old = _current(self._points_to.get(value, ()))
        new = old | {location for location in locations if kinds[location.is_container]}
        if len(new) > _LARGEST_SET:
            self._merge_with_outer(new)
        self._changed |= len(new) > len(old)
        self._points_to[value] = frozenset(_current(new))

    def _merge_with_outer(self, locations: set[Location]) -> None:
        for location in locations - {self._outer_tensor, self._outer_container}:
            outer = location.merged_into = self._outer_container if location.is_container else self._outer_tensor
            outer.contents = _current(outer.contents | location.contents)
            if location in self._written:
                self._written.add(outer)


def _inputs_at(node: Node, positions: Iterable[int]) -> list[Value]:
    return [node.inputs[position] for position in positions if position < len(node.inputs)]
