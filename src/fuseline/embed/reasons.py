"""Lowering that goes on past what native code cannot do, so that a refusal gives every reason at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuseline import trace as t
from fuseline.embed.operators import symbol_of
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.effects import with_contents
from fuseline.ir.graph import Node
from fuseline.ir.objects import Item
from fuseline.lower import calling
from fuseline.lower.evaluator import CALLS, Env, unknown_operators
from fuseline.lower.lowering import Lowering


class _Unknown:
    """Stands for each result of a node that could not be lowered."""


UNKNOWN = _Unknown()


class Refusal(UnsupportedError):
    """A model cannot be a library."""


def refusal(reasons: Iterable[str]) -> Refusal:
    listed = "".join(f"\n  - {reason}" for reason in dict.fromkeys(reasons))
    return Refusal(f"the model cannot be a C library, which has no interpreter and no fallback:{listed}")


def _is_unknown(item: Item) -> bool:
    return item is UNKNOWN or (isinstance(item, tuple) and any(map(_is_unknown, item)))


class ThoroughLowering(Lowering):
    """What depends on a node that failed is judged by its kind alone. The graph is of no use if there are `reasons`."""

    reasons: list[str]
    goes_on: bool  # Not at first, since a failure may only be the cue for another way of lowering a loop.

    def call_custom(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        symbol_of(self.operators.of(node))
        return super().call_custom(node, args, env)

    def run_node(self, node: Node, env: Env) -> None:
        trace = t.current()
        if not self.goes_on or trace.cursor.block is not trace.graph:
            return super().run_node(node, env)
        used = (env.get(value) for value in (*node.inputs, *node.captures())) if self.reasons else ()
        if node.kind in (*CALLS, "prim::TupleConstruct") or not any(map(_is_unknown, used)):
            try:
                return super().run_node(node, env)
            except UnsupportedError as error:
                if not (known := self._known_to_fail(node)) or node.blocks:
                    calling.locate(error, node)
                    self.reasons.append(str(error))
                self.reasons += known
            except FuselineError:
                if not self.reasons:
                    raise
        else:
            self.reasons += self._known_to_fail(node)
        env.update(dict.fromkeys(node.outputs, UNKNOWN))

    def _known_to_fail(self, node: Node) -> list[str]:
        nodes = list(with_contents(node))
        reasons = [f"{kind} is not supported" for kind in unknown_operators(nodes, self.operators)]
        for inner in nodes:
            operator = registry.operator_of(inner)
            if self.operators.runs(inner):
                try:
                    symbol_of(self.operators.of(inner))
                except UnsupportedError as error:
                    reasons.append(str(error))
            elif operator and not operator.lower and operator.host and all(x.host_only for x in operator.host):
                reasons.append(f"{inner.kind} runs only in the interpreter")
        return reasons
