"""Guards in an exported graph, which cannot be compiled again when one fails.

A guard that fixes a dynamic size is an error. An operator's guard that its operands are not empty is dropped. Any other
becomes a check at run time.
"""

from __future__ import annotations

from collections.abc import Mapping

from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Graph, Node
from fuseline.prims.control import GUARDS

# The operators through which a model asks about its sizes.
_SIZE_TESTS = ("::If", "aten::Bool", "aten::eq", "aten::ne", "aten::lt", "aten::le", "aten::gt", "aten::ge")


def narrows_the_model(graph: Graph) -> bool:
    """Whether a guard fixes a size, or picked one side of a branch."""
    conditions = ((node, node.attrs["condition"]) for node in graph.nodes if node.kind == "fsl::guard")
    return any(
        _fixed_symbols(condition)
        or node.origin.operator.endswith(_SIZE_TESTS if _holds_unless_empty(condition) else "::If")
        for node, condition in conditions
    )


def checks_fix_a_size(general: Graph, hinted: Graph) -> bool:
    """Whether `general`, lowered without hints, fails a check at all but the sizes that `hinted` was made for."""
    sizes = {size: size for value in hinted.inputs for size in value.shape if isinstance(size, Symbol)}
    conditions = (node.attrs["condition"] for node in general.nodes if node.kind == "fsl::check")
    on_inputs = (condition for condition in conditions if dims.symbols_of(condition) <= sizes.keys())
    return any(_fixed_symbols(condition, sizes) for condition in on_inputs)


def turn_into_checks(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind not in GUARDS:
            continue
        culprit = f"{node.origin}" or "the model"
        if node.kind == "fsl::guard_value":
            name = node.inputs[0].name
            raise UnsupportedError(f"cannot export '{name}' as an input: {culprit} needs its value to be fixed")
        condition = node.attrs["condition"]
        if fixed := _fixed_symbols(condition):
            sizes = " and ".join(f"'{symbol}' at {symbol.hint}" for symbol in fixed)
            raise UnsupportedError(f"cannot export with these dynamic dimensions: {culprit} fixes {sizes}")
        if node.origin.operator.endswith(_SIZE_TESTS) or not _holds_unless_empty(condition):
            attrs = {"condition": condition, "message": f"the model was exported for {condition}", "values": ()}
            Node("fsl::check", (), (), attrs, node.origin).insert_before(node)
        node.erase()


def _holds_unless_empty(condition: Dim) -> bool:
    sizes = [symbol for symbol in dims.symbols_of(condition) if symbol.interval[0] == 0 and symbol.interval[1] > 1]
    return dims.substitute(condition, {size: Symbol(f"{size}_", 1, size.interval[1]) for size in sizes}) == 1


def _fixed_symbols(condition: Dim, hinted: Mapping[Symbol, Symbol] | None = None) -> list[Symbol]:
    """The symbols of a condition that holds at no other sizes, as far as trying neighbours and multiples can tell."""
    hints = {symbol: (hinted or {}).get(symbol, symbol).hint or 0 for symbol in dims.symbols_of(condition)}
    moves = [(1, shift) for shift in (*range(-64, 0), *range(1, 65))] + [(factor, 0) for factor in (2, 3, 4)]
    for moved in [*({symbol} for symbol in hints), set(hints)]:
        for factor, shift in moves:
            sizes = {symbol: size * factor + shift if symbol in moved else size for symbol, size in hints.items()}
            valid = all(sizes[symbol] > 1 or symbol.interval[0] < 0 for symbol in moved)  # 1 broadcasts to anything.
            if valid and sizes != hints and dims.evaluate(condition, sizes):
                return []
    return sorted(hints, key=str)
