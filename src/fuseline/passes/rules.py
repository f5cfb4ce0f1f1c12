"""Rewrite rules over primitives, with replacements written as functions of tensors.

@rule(lambda x, inner, outer: fsl.transpose(fsl.transpose(x, axes=inner), axes=outer))
def merge_transposes(x: Tensor, inner: Axes, outer: Axes) -> Tensor:
    return t.transpose(x, [inner[axis] for axis in outer])
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from fuseline import trace as t
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.patterns import Match, Operators, Pattern, op
from fuseline.ir.rewriter import rewrite_from
from fuseline.ir.rules import Rule
from fuseline.ir.sealed import ask
from fuseline.prims.indices import views_above
from fuseline.prims.movement import VIEWS
from fuseline.trace import Tensor
from fuseline.trace.tensor import emit
from fuseline.weights.questions import common_value

fsl = op.fsl
Rules: TypeAlias = list[Rule]
MAY_BE_UNIFORM = ("constant", *(kind.removeprefix("fsl::") for kind in VIEWS))  # What `uniform_value` looks at.


class _AnyNode(Pattern):
    """Matches every node of its root's kind, whatever the operands."""

    def matches(self, root: Node) -> Iterator[Match]:
        yield Match({}, root, (root,), root.outputs, {})


def rule(
    *patterns: Callable[..., Value] | str, after: Iterable[str] = ()
) -> Callable[[Callable[..., Tensor | None]], Rules]:
    """Make a function the replacement for each pattern. A pattern is a function over `fsl`, or just a node's kind.

    The function gets the captures that it names, and the matched root as `node`. It returns None to decline, and a
    result that is too small is broadcast. A rule fires even if inner nodes have other uses; see `is_private`.
    `after` saves time: it names the primitives of which one must give an operand of the root for the rule to fire.
    """

    def define(function: Callable[..., Tensor | None]) -> Rules:
        names = list(inspect.signature(function).parameters)

        def replace(match: Match) -> Value | None:
            captures = (match.root if name == "node" else match[name] for name in names)
            with t.current().at(match.anchor, match.root.origin):
                result = function(*(Tensor(x) if isinstance(x, Value) else x for x in captures))
                if result is None:
                    return None
                shape = match.root.output.shape
                return (result if result.shape == shape else emit("broadcast", result, shape=shape)).value

        rules = [_make_rule(pattern, replace, function.__name__) for pattern in patterns]
        for made in rules if after else ():
            made.pattern.operand_kinds.append({f"fsl::{name}" for name in after})
        return rules

    return define


def _make_rule(pattern: Callable[..., Value] | str, replace: Callable[[Match], Value | None], name: str) -> Rule:
    if not isinstance(pattern, str):
        return Rule(pattern, replace, name=name, shared=True)

    def bare_node() -> Any:
        return Operators(tuple(pattern.split("::")))()

    made = Rule(bare_node, replace, name=name, shared=True)
    made.pattern = _AnyNode(bare_node)
    return made


def apply_rules(graph: Graph, rules: Iterable[Rules], nodes: Iterable[Node] | None = None) -> int:
    """Rewrite until no rule fires, and say how many did. Nodes that this leaves unused may remain.

    `nodes` are the only ones at which a rule can fire at first.
    """
    with t.Trace(graph):
        return rewrite_from(graph, [each for group in rules for each in group], nodes)


def operands(node: Node) -> list[Tensor]:
    return [Tensor(value) for value in node.inputs]


def rebuild(node: Node, *inputs: Tensor, **attrs: Any) -> Tensor:
    """The primitive of `node` on other operands, and with these attributes changed."""
    return Tensor(t.current().emit(node.kind, [x.value for x in inputs], node.attrs | attrs)[0])


def producer(x: Tensor, *names: str) -> Node | None:
    """The node that gives `x`, if it is one of these primitives."""
    node = x.value.node
    return node if node is not None and node.kind.removeprefix("fsl::") in names else None


def is_private(x: Tensor) -> bool:
    """Whether `x` has one use, so that rewriting its user does not compute it twice."""
    return x.value.use_count == 1


def under_views(x: Tensor) -> Tensor:
    views = views_above(x.value)
    return Tensor(views[-1].inputs[0]) if views else x


def uniform_value(x: Tensor, among: tuple[float, ...] | None = None) -> float | None:
    """The value of every element, if `x` is a constant or a view of one, and they all have the same bits.

    With `among`, any other value gives None too. The code then holds for all of those.
    """
    x = under_views(x)
    return ask(common_value, x.contents, among) if x.is_constant else None


def is_filled_with(x: Tensor, number: float) -> bool:
    return uniform_value(x, (number,)) is not None
