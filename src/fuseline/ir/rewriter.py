"""Applies rules to a graph, keeping its types, its names and the order of its effects."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from fuseline.errors import GraphError
from fuseline.ir.alias import AliasAnalysis, Footprint
from fuseline.ir.constants import is_constant
from fuseline.ir.custom import is_assumed_pure
from fuseline.ir.effects import assumed_effects, is_pure, known_effects, may_write, with_contents
from fuseline.ir.graph import NOWHERE, Block, Node, Value, nodes_between
from fuseline.ir.inference import infer_types
from fuseline.ir.isolation import visible_sharing
from fuseline.ir.patterns import Match
from fuseline.ir.printer import describe, print_type
from fuseline.ir.registry import PURE
from fuseline.ir.rules import Rule
from fuseline.ir.types import TENSOR, contradicts, without_requires_grad

_NEAR = 16
_REWRITES_PER_NODE = 100  # Rules that need more than this undo each other.


def rewrite(graph: Block, rules: Rule | Iterable[Rule], repeat: bool = False) -> int:
    """Apply rules throughout a graph and its blocks, and return how many times they fired.

    Of overlapping matches the one that ends first wins, and at one node the first rule. Only what the graph held at the
    start is matched, unless `repeat` is set: then rewriting goes on until no rule fires.
    """
    if not isinstance(graph, Block):
        raise GraphError(f"rewrite takes a graph of Fuseline's, not {type(graph).__name__}; use ir.parse(str(graph))")
    rules = [rules] if isinstance(rules, Rule) else list(rules)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise GraphError("rewrite takes rules; make each with ir.Rule(pattern, replacement)")
    return _Rewriter(graph, rules, repeat).run()


def rewrite_from(graph: Block, rules: Sequence[Rule], nodes: Iterable[Node] | None) -> int:
    """As `rewrite` with `repeat`, where at first a rule can fire only at these nodes, or with None at any."""
    return _Rewriter(graph, rules, True, nodes).run()


class _Rewriter:
    def __init__(self, graph: Block, rules: Sequence[Rule], repeat: bool, nodes: Iterable[Node] | None = None) -> None:
        self.graph = graph
        self.repeat = repeat
        self.rules: dict[str, list[Rule]] = {}
        for rule in rules:
            self.rules.setdefault(rule.pattern.root.kind, []).append(rule)
        self.depth = max((len(rule.pattern.nodes) for rule in rules), default=0)
        self.pending = list(graph.walk())[::-1]
        self.limit = _REWRITES_PER_NODE * (len(self.pending) + 10)
        if nodes is not None:
            self.pending = list(nodes)[::-1]
        self.count = 0
        # Without `repeat`, a match may not hold a new node, or an edge that a rewrite has pointed at a new value.
        self.created: set[Node] = set()
        self.redirected: set[tuple[Node, Value]] = set()
        self.changed: dict[Value, None] = {}  # With `repeat`, the values whose users are to be tried again.
        outermost = graph.graph
        writes = not outermost.only_primitives and any(map(may_write, outermost.nodes))
        self.aliases = AliasAnalysis(outermost) if writes else None
        self.impure: dict[Block, list[Node]] = {}
        self.trusted: set[Node] = set()  # Unknown operators that replaced pure nodes, and so are pure themselves.

    def run(self) -> int:
        while self.pending:
            node = self.pending.pop()
            if node.block and node.kind in self.rules:
                self._try_rules(node)
            if not self.pending:
                self.pending = self._affected()[::-1]
        return self.count

    def _affected(self) -> list[Node]:
        """The nodes at which the rewrites since the last call may have made a new match."""
        nodes: dict[Node, None] = {}
        values, self.changed = list(self.changed), {}
        for _ in range(self.depth):
            users = dict.fromkeys(use.node for value in values for use in value.uses if use.node not in nodes)
            nodes.update(users)
            values = [value for user in users for value in user.outputs]
        return list(nodes)

    def _try_rules(self, node: Node) -> None:
        operands = {value.node.kind for value in node.inputs if value.node}
        for rule in self.rules[node.kind]:
            if any(map(operands.isdisjoint, rule.pattern.operand_kinds)):
                continue
            for match in rule.pattern.matches(node):
                accepted = self._is_legal(rule, match) and (not rule.condition or rule.condition(match))
                if accepted and self._replace(rule, match):
                    self.count += 1
                    if self.count > self.limit:
                        raise rule.error(f"it still fires after {self.limit} rewrites; do the rules undo each other?")
                    return

    def _is_pure(self, node: Node) -> bool:
        return node in self.trusted or is_pure(node)

    def _is_legal(self, rule: Rule, match: Match) -> bool:
        if len(match.nodes) == 1 and self.repeat and self.graph.only_primitives and not self.aliases:
            return all(value.node is match.root for value in match.outputs)  # It moves past nothing.
        matched = set(match.nodes)
        if not self.repeat:
            edges = ((node, value) for node in matched for value in node.inputs if value.node in matched)
            if not self.created.isdisjoint(matched) or not self.redirected.isdisjoint(edges):
                return False
        pure = all(map(self._is_pure, matched))
        captured = {match.bindings.get(value) for value in rule.pattern.inputs if value.use_count}
        if not captured.isdisjoint(match.outputs):
            return False
        block = match.anchor.block
        assert block
        for value in (value for node in matched for value in node.outputs):
            if value not in match.outputs:
                private = value not in captured and all(use.node in matched for use in value.uses)
                if not private and not (rule.shared and pure):
                    return False
            elif value.node is not match.anchor:
                users = (use.node.ancestor_in(block) for use in value.uses if use.node not in matched)
                if any(user and user.is_before(match.anchor) for user in users):
                    return False
        if any(value.node not in matched for value in match.outputs):
            return False
        return (pure and not self.aliases) or self._keeps_effects(rule, match)

    def _footprint(self, node: Node) -> Footprint:
        if self.aliases:
            return self.aliases.footprint(node)
        return Footprint() if node in self.trusted else Footprint.of_order(node)

    def _keeps_effects(self, rule: Rule, match: Match) -> bool:
        """Whether the matched nodes can all run where the last one stands, in the pattern's order."""
        footprints = {node: self._footprint(node) for node in match.nodes}
        pure = all(map(self._is_pure, match.nodes))
        as_written = [node for wanted in rule.pattern.nodes if (node := match.bindings.get(wanted)) in footprints]
        for earlier, later in itertools.combinations(as_written, 2):
            if later.is_before(earlier) and footprints[later].conflict(footprints[earlier]):
                return False
        sinking = Footprint()
        for node, following in itertools.pairwise(match.nodes):
            sinking.add(footprints[node])
            if self.aliases:
                sinking.add(self.aliases.reading(node.outputs))  # A shared value may be written before its next use.
                if pure and not self.aliases.is_written(sinking):
                    continue
            crossed = self._impure_between(node, following) if pure else nodes_between(node, following)
            if any(sinking.conflict(self._footprint(other)) for other in crossed):
                return False
        return True

    def _impure_between(self, first: Node, last: Node) -> list[Node]:
        """Between distant nodes this bisects a cached list, so the time does not grow with the distance."""
        near = list(itertools.islice(nodes_between(first, last), _NEAR))
        if len(near) < _NEAR:
            return [node for node in near if not self._is_pure(node)]
        assert first.block
        if first.block not in self.impure:
            self.impure[first.block] = [node for node in first.block.nodes if not self._is_pure(node)]
        impure = self.impure[first.block]
        start = bisect.bisect_left(impure, True, key=first.is_before)
        return impure[start : bisect.bisect_left(impure, True, key=last.is_before)]

    def _replace(self, rule: Rule, match: Match) -> bool:
        start = match.anchor.previous
        accepted = False
        try:
            results = rule.build(match)
            added = list(nodes_between(start, match.anchor))
            if results is None or tuple(results) == match.outputs:
                return False
            self._check_results(rule, match, results, added)
            accepted = not (
                self._shares_written_memory(match, results, set(added)) or self._loses_sharing(match, added)
            )
        finally:
            if not accepted:
                for node in reversed(list(nodes_between(start, match.anchor))):
                    if not node.kind.startswith("fsl::guard"):  # A trace states each assumption only once.
                        node.erase()
        if accepted:
            self._commit(match, results, added)
        return accepted

    def _check_results(self, rule: Rule, match: Match, results: Sequence[Value], added: Sequence[Node]) -> None:
        for value in (*results, *(value for node in added for value in node.inputs)):
            if value in match.outputs:
                raise rule.error(f"the replacement uses {value}, which it replaces")
        for old, new in zip(match.outputs, results, strict=True):
            unstated = new.type == TENSOR and new.node in added
            if unstated or not contradicts(old.type, new.type):
                continue
            if contradicts(old.type, without_requires_grad(new.type)) or not _breaks_type_rules(match):
                assert old.node
                place = f"{describe(old.node)} has the type {print_type(old.type)}"
                raise rule.error(f"{place}, but its replacement has the type {print_type(new.type)}")

    def _shares_written_memory(self, match: Match, results: Sequence[Value], added: set[Node]) -> bool:
        """Whether a result would become a view of memory that it did not share, where a write could show that."""
        if not self.aliases:
            return False
        owners: dict[Value, Value] = {}
        matched = set(match.nodes)
        for old, new in zip(match.outputs, results, strict=True):
            # The old result must certainly have been a view of that memory. "May alias" is not enough.
            viewed = _bases(old, matched, _assumed_views)
            for base in _bases(new, added, _declared_views):
                other = owners.setdefault(base, old) if base.node in added else base
                written = self.aliases.has_writers(old) or self.aliases.has_writers(other)
                if written and viewed.isdisjoint(_bases(other, matched, _assumed_views)):
                    return True
        return False

    def _loses_sharing(self, match: Match, added: Sequence[Node]) -> bool:
        """Whether a custom operator would stand for a write or a view that the rest of the graph depends on."""
        is_custom = any(map(is_assumed_pure, added)) and not any(map(may_write, added))
        return bool(is_custom and self.aliases and visible_sharing(match.nodes, match.outputs, self.aliases, added))

    def _commit(self, match: Match, results: Sequence[Value], added: Sequence[Node]) -> None:
        fresh = {value for node in added for value in node.outputs}
        old_by_new = {}
        for old, new in zip(match.outputs, results, strict=True):
            if new in fresh and new not in old_by_new:
                new.type, new.name = old.type, old.name
                old_by_new[new] = old
        self._record_effects(match, added, old_by_new)
        for old, new in zip(match.outputs, results, strict=True):
            if not self.repeat:
                self.redirected.update((use.node, new) for use in old.uses)
            old.replace_uses(new)
        for node in added:
            if node.origin == NOWHERE:
                node.origin = match.anchor.origin
        operands = [value for node in match.nodes for value in node.inputs]
        constants = [node for wanted, node in match.bindings.items() if isinstance(wanted, Node) and is_constant(node)]
        producers = {value.node for value in results}
        unused = [node for node in added if node.outputs and node not in producers and is_pure(node)]
        for node in (*reversed(unused), *reversed(match.nodes), *constants):
            if node.block and not any(value.use_count for value in node.outputs):
                node.erase()
        inserted = [inner for node in added if node.block for inner in node.walk()]
        if self.repeat:
            self.pending.extend(reversed(inserted))
            self.changed.update(dict.fromkeys([*results, *(x for x in operands if not is_constant(x.node))]))
        else:
            self.created.update(inserted)

    def _record_effects(self, match: Match, added: Sequence[Node], old_by_new: dict[Value, Value]) -> None:
        if not self.graph.only_primitives and all(map(self._is_pure, match.nodes)):
            unknown = [node for outer in added for node in with_contents(outer) if known_effects(node) is None]
            self.trusted.update(unknown)
            if self.aliases:
                for node in unknown:
                    self.aliases.assume(node, PURE)
        if self.impure and not all(map(self._is_pure, (*match.nodes, *added))):
            self.impure.clear()
        if self.aliases:
            self.aliases.adopt(added)
            for new, old in old_by_new.items():
                self.aliases.join(new, old)
        elif not self.graph.only_primitives and any(node not in self.trusted and may_write(node) for node in added):
            self.aliases = AliasAnalysis(self.graph.graph)


def _breaks_type_rules(match: Match) -> bool:
    """Whether the matched nodes' stated types contradict inference, as a trace's `requires_grad` often does."""
    pairs = (pair for node in match.nodes for pair in zip(node.outputs, infer_types(node) or (), strict=False))
    return any(contradicts(value.type, type) for value, type in pairs)


def _assumed_views(node: Node) -> tuple[int, ...]:
    return assumed_effects(node).aliases


def _declared_views(node: Node) -> tuple[int, ...]:
    """A replacement's writes and unknown operators are taken to give no views: the rule's author is trusted."""
    effects = known_effects(node)
    return effects.aliases if effects and not effects.writes else ()


def _bases(value: Value, nodes: set[Node], views: Callable[[Node], tuple[int, ...]]) -> set[Value]:
    """The values that `value` is, or is a view of, looking back through `nodes`."""
    if value.node is None or value.node not in nodes:
        return {value}
    sources = [source for position, source in enumerate(value.node.inputs) if position in views(value.node)]
    return {base for source in sources for base in _bases(source, nodes, views)} or {value}
