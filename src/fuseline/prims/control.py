"""Control primitives: guards, checks, symbols bound from data, branches and loops.

`fsl::bind[symbols](x)` gives each symbol the value of one element of a small integer or bool tensor.

`fsl::if[symbols](condition)` runs one of two blocks, and has its results.

`fsl::loop[symbols](limit, proceed, *initial)` runs its block, `(iteration, *carried) -> (proceed, *carried, *rows)`,
until `limit` or until `proceed` is false. Its results are the carried values, then each row stacked over iterations.

In these two, `symbols` are sizes in the node's result types that differ between branches or iterations.
The node binds them.

`fsl::write_back[extent](input, result)` leaves `result` in the memory of one of the graph's inputs when the call ends.
The call is refused, before anything runs, unless each of that input's sizes is at least the one in `extent`.

`fsl::call[site](*tensors)` has a custom operator fill in its results. `ir/call_sites.py` describes the site.
"""

from __future__ import annotations

from fuseline.errors import InputError, RunError
from fuseline.ir import registry
from fuseline.ir.graph import Node
from fuseline.prims.define import ORDERED, Array, primitive

IF, LOOP, BIND, WRITE_BACK, CALL = "fsl::if", "fsl::loop", "fsl::bind", "fsl::write_back", "fsl::call"
GUARDS = frozenset(("fsl::guard", "fsl::guard_value"))

registry.register(registry.Operator(IF))
registry.register(registry.Operator(LOOP))
registry.register(registry.Operator(BIND, effects=ORDERED))
registry.register(registry.Operator(WRITE_BACK, effects=ORDERED))
registry.register(registry.Operator(CALL, effects=ORDERED))


@primitive("guard", lambda condition: None, ORDERED)
def guard(condition: int) -> None:
    """An assumption that this version of the graph was lowered under. It is tested before anything runs."""
    if not condition:
        raise InputError("the inputs' sizes fail a guard")


@primitive("guard_value", lambda x, value: None, ORDERED)
def guard_value(x: Array, value: Array) -> None:
    """The assumption that a small input holds exactly these bits."""
    if x.tobytes() != value.tobytes():
        raise InputError("an input's value fails a guard")


@primitive("check", lambda condition, message, values: None, ORDERED)
def check(condition: int, message: str, values: tuple[int, ...]) -> None:
    """Ends the run with an error unless `condition` holds. `values` fill the braces of `message`."""
    if not condition:
        raise RunError(message.format(*values))


def is_ordered(node: Node) -> bool:
    """Whether `node` must stay where it is even when nothing uses its results."""
    operator = registry.operator_of(node)
    if operator is None or operator.effects is not registry.PURE or node.attrs.get("symbols"):
        return True
    return bool(node.blocks) and any(is_ordered(inner) for block in node.blocks for inner in block.nodes)
